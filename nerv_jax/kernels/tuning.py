"""How a computation is carried out. None of these choices changes what it means."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from nerv_jax.errors import check_choice, check_count

_PRECISIONS = {"float32": "highest", "bfloat16": "BF16_BF16_F32"}
_FULL_UNROLL_STEPS = 40
_BOUNDED_UNROLL = 16


@dataclass(frozen=True)
class Tuning:
    """Choices among kernels. A field left None is chosen by device and shape.

    Attributes:
        reference: use the plain step-by-step interpreter and ordinary autodiff.
        precision: of matrix products, "float32" or "bfloat16". Sums stay float32.
        unroll: time steps in one iteration of a scan.
        pad_to: recurrent products are padded to a multiple of this width.
        max_logits: the most logits that the softmax loss holds at once.
    """

    reference: bool = False
    precision: str | None = None
    unroll: int | None = None
    pad_to: int | None = None
    max_logits: int | None = None

    def __post_init__(self) -> None:
        if self.precision is not None:
            check_choice("precision", self.precision, _PRECISIONS)
        for name in ("unroll", "pad_to", "max_logits"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))

    def products(self) -> AbstractContextManager[Any]:
        """A context in which every matrix product has this precision."""
        return jax.default_matmul_precision(_PRECISIONS[self.precision or "float32"])

    def operand(self, array: jax.Array) -> jax.Array:
        """`array` in the type in which it enters a product."""
        return array.astype(jnp.bfloat16) if self.precision == "bfloat16" else array

    def contract(self, subscripts: str, first: jax.Array, second: jax.Array) -> jax.Array:
        """An einsum at this precision, summed in at least float32."""
        return jnp.einsum(
            subscripts,
            self.operand(first),
            self.operand(second),
            precision="default" if self.precision == "bfloat16" else "highest",
            preferred_element_type=jnp.result_type(first, second, jnp.float32),
        )

    def unroll_for(self, steps: int) -> int:
        """A GPU gains from unrolling because each loop iteration costs a launch; a CPU does not."""
        if self.unroll is not None:
            return min(self.unroll, steps)
        if not on_gpu():
            return 1
        return steps if steps <= _FULL_UNROLL_STEPS else _BOUNDED_UNROLL

    def padded(self, width: int) -> int:
        """`width` rounded up to what the device's matrix units like."""
        multiple = self.pad_to or (32 if on_gpu() else 1)
        return -(-width // multiple) * multiple

    def logit_limit(self) -> int:
        """Past this many logits the loss works in blocks and computes each block twice."""
        return self.max_logits or (2**29 if on_gpu() else 2**27)


def on_gpu() -> bool:
    """Whether JAX computes on a GPU by default."""
    return jax.default_backend() == "gpu"
