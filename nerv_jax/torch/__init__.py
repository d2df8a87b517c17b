"""Our loop inside PyTorch code. PyTorch itself loads at the first call."""

from collections.abc import Callable
from typing import Any

from nerv_jax import late_names

__all__ = ["scan"]


def scan(cell: Callable[[Any, Any], tuple[Any, Any]], carry: Any, xs: Any) -> tuple[Any, Any]:
    """A Python loop of `carry, y = cell(carry, x)` over the first axis of `xs`, compiled.

    It gives the last carry and every `y`, stacked. Autograd takes gradients to the carry,
    the inputs and every tensor that the cell reads, such as its parameters.

    Args:
        cell: an `nn.Module` or a function. It must do the same operations at every step.
        carry: a tensor on the CPU, or tuples, lists and dicts of them. So are `xs` and `y`.
    """
    torch = late_names.optional("torch", "torch", "nj.torch.scan")
    from nerv_jax.torch.function import run

    return (torch.compiler.disable(run) if torch.compiler.is_compiling() else run)(cell, carry, xs)
