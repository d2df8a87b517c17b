"""How a computation is carried out. None of these choices changes what it means."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import jax

from nerv_jax.compiler.precision import call_with_exact_products
from nerv_jax.errors import check_choice, check_count, check_kind
from nerv_jax.native import target

_Result = TypeVar("_Result")
_PRECISIONS = {"float32": "highest", "bfloat16": "BF16_BF16_F32"}
# Of these, the one that leaves the fewest steps over. Each step written out slows the compilation.
_GPU_UNROLLS = range(12, 6, -1)
# On a CPU, larger blocks lose more by leaving the cache together than `vmap` saves in calls.
_SMALL_WEIGHTS, _SMALL_WORK = 10_000, 100_000


@dataclass(frozen=True)
class Tuning:
    """Choices among kernels. A field left None is chosen by device and shape.

    Attributes:
        reference: use the plain step-by-step interpreter and ordinary autodiff.
        precision: of matrix products, "float32" or "bfloat16". Sums stay float32.
        unroll: time steps in one iteration of a scan.
        pad_to: recurrent products are padded to a multiple of this width.
        max_logits: the most logits that the softmax loss holds at once.
        loop: the back end of recurrences on a CPU, "native" (machine code) or "portable"
            (`lax.scan`). Forcing "native" on a step that it cannot take is an error.
        wavefront: run stacked recurrences in one loop, each a step behind the one that feeds it.
            It is off unless asked for.
    """

    reference: bool = False
    precision: str | None = None
    unroll: int | None = None
    pad_to: int | None = None
    max_logits: int | None = None
    loop: str | None = None
    wavefront: bool | None = None

    def __post_init__(self) -> None:
        if self.precision is not None:
            check_choice("precision", self.precision, _PRECISIONS)
        if self.loop is not None:
            check_choice("loop", self.loop, ("native", "portable"))
        check_kind("wavefront", self.wavefront, bool | None, "True or False")
        for name in ("unroll", "pad_to", "max_logits"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))

    def products(self) -> AbstractContextManager[Any]:
        """A context in which every matrix product has this precision."""
        return jax.default_matmul_precision(_PRECISIONS[self.precision or "float32"])

    def compute(self, function: Callable[[], _Result]) -> _Result:
        """`function()`, a pytree of arrays, with its real products at this precision."""
        with self.products():
            return (
                call_with_exact_products(function) if self.precision == "bfloat16" else function()
            )

    def for_training(self) -> "Tuning":
        """With the precision of a training step: bfloat16 on a GPU that has it, from Ampere on."""
        devices = jax.local_devices() if _on_gpu() else []
        versions = [str(getattr(device, "compute_capability", "")) for device in devices]
        is_old = any(v.replace(".", "").isdigit() and float(v) < 8 for v in versions)
        return replace(
            self, precision=self.precision or ("bfloat16" if devices and not is_old else "float32")
        )

    def expects_native_loop(self) -> bool:
        """Whether a step that the native loop can take will get it on the default device."""
        is_wanted = self.loop != "portable" and not self.reference
        return is_wanted and jax.default_backend() == "cpu" and target.host() is not None

    @property
    def stops_loops_early(self) -> bool:
        """Whether a recurrence spends no time on the steps after its last real frame."""
        return self.expects_native_loop() and not (self.unroll or self.wavefront)

    @property
    def shapes_portable_loop(self) -> bool:
        return bool(self.unroll or self.pad_to or self.wavefront or self.precision == "bfloat16")

    def unroll_for(self, steps: int) -> int:
        """A GPU gains from unrolling because each loop iteration costs a launch; a CPU does not."""
        if self.unroll is not None:
            return min(self.unroll, steps)
        if not _on_gpu():
            return 1
        if steps <= max(_GPU_UNROLLS):
            return steps
        return min(_GPU_UNROLLS, key=lambda count: steps % count)

    def padded(self, width: int) -> int:
        """`width` rounded up to what the device's matrix units like."""
        # XLA cuts a long sum into parts, and would pad the operand for that in a further kernel.
        multiple = self.pad_to or (max(32, 1 << width.bit_length() >> 5) if _on_gpu() else 1)
        return -(-width // multiple) * multiple

    def logit_limit(self) -> int:
        """Past this many logits the loss works in blocks and computes each block twice."""
        return self.max_logits or (2**29 if _on_gpu() else 2**27)

    def frames_a_call(self) -> int:
        """How many frames of a long stream go through a network at once."""
        return 8192 if _on_gpu() else 1024

    def joins_blocks(self, weights: int, frames: int) -> bool:
        """Whether equal blocks of so many weights run under one `vmap`, or one by one."""
        is_small = weights <= _SMALL_WEIGHTS and weights * frames <= _SMALL_WORK
        return not self.reference and (is_small or _on_gpu())


def _on_gpu() -> bool:
    return jax.default_backend() == "gpu"
