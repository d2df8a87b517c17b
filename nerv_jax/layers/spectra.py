"""Sound to spectra and back. A frame of sound is `hop` samples, so all share one time axis."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nerv_jax.errors import (
    NervWarning,
    UsageError,
    check_amount,
    check_choice,
    check_count,
    check_kind,
)
from nerv_jax.layers.base import Context, Layer, Outputs, Params, Port, SequenceLayer
from nerv_jax.layers.convolution import TapLayer
from nerv_jax.layers.registry import register
from nerv_jax.ops.cells import row
from nerv_jax.ops.recurrence import recur

# Of the angle that goes once round over the window, so they are the periodic forms.
_WINDOWS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "hann": lambda angle: 0.5 - 0.5 * np.cos(angle),
    "sqrt_hann": lambda angle: np.sin(angle / 2),
    "hamming": lambda angle: 0.54 - 0.46 * np.cos(angle),
    "rectangular": np.ones_like,
}
_LEAST_OVERLAP = 1e-8  # of the largest; dividing by less would leave no digit of float32
_SLANEY_KNEE, _SLANEY_STEP = 1000.0, np.log(6.4) / 27  # linear up to 15 mels, then logarithmic


@dataclass(frozen=True)
class _Windowed(Layer):
    size: int
    hop: int
    window: str | Sequence[float] = "hann"

    def __post_init__(self) -> None:
        name = type(self).__name__
        check_count(f"The hop of {name}", self.hop)
        check_count(f"The size of {name}, with a hop of {self.hop},", self.size, max(2, self.hop))
        if isinstance(self.window, str):
            check_choice("window", self.window, _WINDOWS)
        else:
            values = np.asarray(self.window)
            is_real = values.ndim == 1 and values.dtype.kind in "fiu" and np.isfinite(values).all()
            if not is_real or not 0 < len(values) <= self.size:
                raise UsageError(
                    f"The window of {name} is one of {', '.join(_WINDOWS)}, or up to {self.size} "
                    f"finite numbers, and not {self.window!r:.60}."
                )
            object.__setattr__(self, "window", tuple(values.astype(float).tolist()))
        super().__post_init__()

    @property
    def bins(self) -> int:
        """The number of frequencies, from 0 to half the sampling rate."""
        return self.size // 2 + 1

    def _weights(self) -> np.ndarray:
        if isinstance(self.window, str):
            return _WINDOWS[self.window](2 * np.pi * np.arange(self.size) / self.size)
        spare = self.size - len(self.window)
        return np.pad(self.window, (spare // 2, spare - spare // 2))


@register("STFT")
@dataclass(frozen=True)
class STFT(_Windowed, TapLayer):
    """The short-time Fourier transform, of sound `[time, batch, hop]`, over `size` samples.

    `output` is "magnitude" or "power", `bins` wide, or "complex": the real parts and then the
    imaginary ones. A list of these gives a port of each name. `window` is "hann", "sqrt_hann",
    "hamming", "rectangular", or numbers, which lie in the middle if they are fewer than `size`.
    A `causal` window ends with the frame's last sample. Otherwise it is centred on the first, as
    by `torch.stft(center=True, pad_mode="constant")`. Samples outside a sequence are zeros.

    >>> [port.width for port in STFT(512, 128, output=["complex", "power"]).output_ports()]
    [514, 257]
    """

    output: str | Sequence[str] = field(default="complex", kw_only=True)
    causal: bool = field(default=True, kw_only=True)

    def __post_init__(self) -> None:
        check_kind("STFT's output", self.output, str | list | tuple, "a name or a list of them")
        for name in self._outputs or [""]:
            check_choice("output", name, ("complex", "magnitude", "power"))
        check_kind("STFT's causal", self.causal, bool, "True or False")
        super().__post_init__()

    @property
    def _outputs(self) -> Sequence[str]:
        return [self.output] if isinstance(self.output, str) else self.output

    @property
    def _earlier(self) -> int:
        """How many samples of a window come before its frame."""
        return self.size - self.hop if self.causal else self.size // 2

    @property
    def offsets(self) -> tuple[int, ...]:
        """The frames that an output reads, counted from its own."""
        last_sample = self.size - self._earlier - 1
        return tuple(range(-self._earlier // self.hop, last_sample // self.hop + 1))

    def input_ports(self) -> Sequence[Port]:
        return [Port("input", self.hop)]

    def output_ports(self) -> Sequence[Port]:
        return [Port(name, self.bins * (1 + (name == "complex"))) for name in self._outputs]

    def of_taps(self, params: Params, taps: Array) -> Outputs:
        start = -self._earlier % self.hop
        x = lax.collapse(taps, 2)[..., start : start + self.size]
        z = _batch_first(jnp.fft.rfft, x * row(jnp.asarray(self._weights(), x.dtype), x), self.size)
        power = z.real * z.real + z.imag * z.imag
        is_silent = power == 0  # where the root has no derivative
        results = {
            "complex": lambda: jnp.concatenate([z.real, z.imag], axis=-1),
            "magnitude": lambda: jnp.where(is_silent, 0, jnp.sqrt(jnp.where(is_silent, 1, power))),
            "power": lambda: power,
        }
        return [results[name]() for name in self._outputs]


@register("ISTFT")
@dataclass(frozen=True)
class ISTFT(_Windowed, SequenceLayer):
    """Complex spectra `[time, batch, 2 bins]` to sound `[time, batch, hop]`, by overlap-add.

    After the causal `STFT` of the same arguments it gives the sound back, `size - hop` samples
    late: a sample is complete when the last window that holds it has come.
    """

    finite: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        overlap = self._overlap()
        if not overlap.min() > _LEAST_OVERLAP * overlap.max():
            raise UsageError(
                f"At a hop of {self.hop}, the windows of {self.size} samples leave some samples "
                "without weight, so ISTFT cannot restore them. Shorten the hop."
            )

    def input_ports(self) -> Sequence[Port]:
        return [Port("input", 2 * self.bins)]

    def output_ports(self) -> Sequence[Port]:
        return [Port("output", self.hop)]

    def initial_state(self, params: Params, batch: int) -> Any:
        return jnp.zeros((batch, self.size - self.hop)) if self.size > self.hop else None

    def scan(
        self, params: Params, inputs: Sequence[Any], state: Any, context: Context
    ) -> tuple[Outputs, Any]:
        def step(tail: Array, frame: Array) -> tuple[Array, Array]:
            total = frame + jnp.pad(tail, [(0, 0), (0, self.hop)])
            return total[:, self.hop :], total[:, : self.hop]

        x = _batch_first(jnp.fft.irfft, lax.complex(*jnp.split(inputs[0], 2, axis=-1)), self.size)
        dual = self._weights() / np.resize(self._overlap(), self.size)
        x *= row(jnp.asarray(dual, x.dtype), x)
        if self.size == self.hop:
            return x, None
        initial = self.initial_state(params, x.shape[1])
        state, sound = recur(step, initial, state, x, context.frames, context.tuning)
        return sound, state

    def _overlap(self) -> np.ndarray:
        """For each place in a frame, the sum of the squared weights of the windows over it."""
        return np.pad(self._weights() ** 2, (0, -self.size % self.hop)).reshape(-1, self.hop).sum(0)


def _batch_first(transform: Callable[[Array, int], Array], x: Array, size: int) -> Array:
    """XLA's FFT on a CPU fails if any but its first axis is divided among devices."""
    return transform(x.swapaxes(0, 1), size).swapaxes(0, 1)


@register("MelBank")
@dataclass(frozen=True)
class MelBank(Layer):
    """Triangular filters, from the powers or magnitudes of an `STFT` of `size` to `[..., bands]`.

    They are evenly spaced in mels from `low` to `high` Hz, by default half the sampling `rate`.
    The defaults are torchaudio's, and `scale="slaney", equal_area=True` are librosa's. With
    `log_floor` the output is `log(max(x, log_floor))`. The filters are no parameters.
    """

    size: int
    bands: int
    rate: float
    low: float = field(default=0.0, kw_only=True)
    high: float | None = field(default=None, kw_only=True)
    scale: str = field(default="htk", kw_only=True)
    equal_area: bool = field(default=False, kw_only=True)
    log_floor: float | None = field(default=None, kw_only=True)
    finite: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_count("The size of MelBank", self.size, least=2)
        super().__post_init__()
        check_choice("scale", self.scale, ("htk", "slaney"))
        check_amount("MelBank's rate", self.rate, may_be_zero=False)
        check_amount("MelBank's low", self.low)
        check_amount("MelBank's high", self._highest)
        if self.log_floor is not None:
            check_amount("MelBank's log_floor", self.log_floor, may_be_zero=False)
        if not self.low < self._highest <= self.rate / 2:
            raise UsageError(
                f"MelBank needs low < high <= rate / 2, and has {self.low}, {self._highest} and "
                f"{self.rate / 2} Hz."
            )
        if empty := int((self.filters.max(axis=0) == 0).sum()):
            warnings.warn(
                f"{empty} of MelBank's {self.bands} filters lie between two frequencies of an STFT "
                f"of size {self.size}, and give zeros. Take fewer bands or a larger size.",
                NervWarning,
                stacklevel=3,
            )

    @property
    def _highest(self) -> float:
        return self.rate / 2 if self.high is None else self.high

    @property
    def filters(self) -> np.ndarray:
        """The matrix `[bins, bands]`."""
        mels = np.linspace(self._in_mels(self.low), self._in_mels(self._highest), self.bands + 2)
        edges, hertz = self._in_hertz(mels), np.fft.rfftfreq(self.size, 1 / self.rate)[:, None]
        left, peak, right = edges[:-2], edges[1:-1], edges[2:]
        slopes = np.minimum((hertz - left) / (peak - left), (right - hertz) / (right - peak))
        return np.maximum(slopes, 0) * (2 / (right - left) if self.equal_area else 1)

    def input_ports(self) -> Sequence[Port]:
        return [Port("input", self.size // 2 + 1)]

    def output_ports(self) -> Sequence[Port]:
        return [Port("output", self.bands)]

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        filters = jnp.asarray(self.filters, inputs[0].dtype)
        y = jnp.matmul(inputs[0], filters, precision=lax.Precision.HIGHEST)
        return y if self.log_floor is None else jnp.log(jnp.maximum(y, self.log_floor))

    def _in_mels(self, hertz: float) -> float:
        if self.scale == "htk":
            return 2595 * np.log10(1 + hertz / 700)
        share = hertz / _SLANEY_KNEE
        return 15 * share if share < 1 else 15 + np.log(share) / _SLANEY_STEP

    def _in_hertz(self, mels: np.ndarray) -> np.ndarray:
        if self.scale == "htk":
            return 700 * (10 ** (mels / 2595) - 1)
        return _SLANEY_KNEE * np.where(mels < 15, mels / 15, np.exp((mels - 15) * _SLANEY_STEP))
