"""`Model`: a network with its parameters, run on whole sequences."""

import functools
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from nerv_jax.compiler.tuning import Tuning
from nerv_jax.errors import DataError, check_count, check_kind
from nerv_jax.graph import padding
from nerv_jax.graph.lengths import USUAL_PASSES, shared_lengths
from nerv_jax.graph.network import Network
from nerv_jax.graph.outputs import prediction_ports
from nerv_jax.graph.param_checks import check_all_read, needed_params
from nerv_jax.params.repo import ParamRepo
from nerv_jax.serve.stream import Stream
from nerv_jax.serve.whole import streamed

_MOST_COMPILED = 8  # each may hold a packed copy of the weights


@dataclass(frozen=True)
class Model:
    """A network and its parameters.

    `metadata` is JSON data that is saved with the model: what a format needs to write it back.
    """

    network: Network
    params: ParamRepo
    metadata: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not isinstance(self.params, ParamRepo):
            object.__setattr__(self, "params", ParamRepo(self.params))
        check_kind("network", self.network, Network, "a Network")
        check_all_read(self.network.wiring, self.params, self.network.stored_unread)

    def __call__(self, *inputs: Any, outputs: Sequence[str] | None = None) -> Any:
        """Run one sequence, `[time, dim]` or ids `[time]` a port; see `predict` for the result."""
        if (found := streamed(self, inputs, outputs)) is not None:
            return found
        return self.predict(*([x] for x in inputs), batch_size=1, outputs=outputs)[0]

    def predict(
        self, *sequences: Sequence[Any], batch_size: int = 32, outputs: Sequence[str] | None = None
    ) -> list[Any]:
        """Run a list of sequences a port, in batches; the answers are unpadded and in order.

        An answer is `[time, dim]`, or `[dim]` if pooled, or a tuple of these for several outputs.
        If the targets of loss layers are left out, the predictions that they judge are returned.
        """
        check_count("batch_size", batch_size)
        wiring = self.network.wiring
        if not 0 < len(sequences) <= len(wiring.inputs):
            raise DataError(f"The network has {len(wiring.inputs)} inputs; got {len(sequences)}.")
        if outputs is None and len(sequences) < len(wiring.inputs):
            outputs = prediction_ports(self.network)
        axes = [wiring.axis(end) for end in wiring.inputs[: len(sequences)]]
        columns = [
            padding.as_sequences(column, f"Input {number}, sequence ") if axis else list(column)
            for number, (column, axis) in enumerate(zip(sequences, axes, strict=True), start=1)
        ]
        for number, (column, axis) in enumerate(zip(columns, axes, strict=True), start=1):
            readers = wiring.readers[wiring.inputs[number - 1]]
            if any(wiring.port(reader).kind != "target" for reader, _ in readers):
                padding.check_no_gaps(column, f"input {number}", per_frame=bool(axis))
        lengths = padding.lengths_by_axis(columns, axes)
        order = np.argsort(sum(lengths.values(), np.zeros(len(columns[0]))), kind="stable")
        slots = min(batch_size, 1 << max(len(order) - 1, 0).bit_length())
        plan = self.network.plan(outputs)
        output_axes = [wiring.axis(feed.source) for feed in plan.outputs]
        answers: list[Any] = [None] * len(order)
        groups = [order[first : first + slots] for first in range(0, len(order), slots)]
        steps = {axis: self._padded_lengths(own, groups, slots) for axis, own in lengths.items()}
        for number, chosen in enumerate(groups):
            padded = {axis: own[number] for axis, own in steps.items()}
            inputs, flags = padding.pad_batch(columns, axes, chosen, slots, padded)
            results, _ = self.network.apply(
                self.device_params, inputs, None, flags, outputs=outputs
            )
            arrays = list(zip(map(np.asarray, results), output_axes, strict=True))
            for slot, index in enumerate(chosen):
                own = [
                    (y[: lengths[axis][index], slot] if axis else y[slot]).copy()
                    for y, axis in arrays
                ]
                answers[index] = own[0] if len(own) == 1 else tuple(own)
        return answers

    def _padded_lengths(
        self, lengths: np.ndarray, groups: list[np.ndarray], slots: int
    ) -> list[int]:
        own = [padding.bucket_length(int(lengths[chosen].max())) for chosen in groups]
        if len(set(own)) < 2 or not Tuning().stops_loops_early:
            return own
        shared = shared_lengths(self.network.wiring, Counter(own), slots, USUAL_PASSES)
        return [shared[length] for length in own]

    def stream(
        self,
        batch_size: int | None = None,
        precision: str | None = None,
        threads: int | None = None,
        *,
        outputs: Sequence[str] | None = None,
    ) -> Stream:
        """A `Stream` of one sequence, or of `batch_size` side by side, that takes it in pieces.

        Args:
            precision: of the large weights and their products: "float32", "bfloat16" or "int8".
            threads: the most that a call may use. By default, up to 8 of the usable cores.
            outputs: ports to give in place of the predictions.
        """
        return Stream(self, batch_size, precision, threads, outputs=outputs)

    @functools.cached_property
    def compiled(self) -> Callable[..., Any]:
        """`(build, *more)` to `build(self, *more)`, made once. For the library's own use."""
        model = weakref.proxy(self)  # a cycle would keep the weights until garbage is collected
        return functools.lru_cache(_MOST_COMPILED)(lambda build, *more: build(model, *more))

    def __getstate__(self) -> dict[str, Any]:
        return {"network": self.network, "params": self.params, "metadata": self.metadata}

    @functools.cached_property
    def device_params(self) -> ParamRepo:
        """The parameters that the network uses, copied to the device once."""
        wiring = self.network.wiring
        with jax.ensure_compile_time_eval():  # the first use may be in a caller's trace
            return ParamRepo(needed_params(wiring, list(wiring.layers), self.params))
