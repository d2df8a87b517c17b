"""What all streams of one model share: the kernel and its weights, or XLA's programs."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, Protocol, runtime_checkable

import jax
import numpy as np

from nerv_jax.compiler.cached import CachedJit
from nerv_jax.compiler.packed import PackedStep, PackedWeights
from nerv_jax.compiler.tuning import Tuning
from nerv_jax.graph.network import Network
from nerv_jax.graph.param_checks import needed_params
from nerv_jax.native.program import Product
from nerv_jax.params.repo import ParamRepo
from nerv_jax.serve.kernels import Recipe, kernel_for
from nerv_jax.serve.outline import Outline
from nerv_jax.serve.pieces import Pieces


@runtime_checkable
class Served(Protocol):
    """What serving needs of a `Model`."""

    @property
    def network(self) -> Network: ...

    @property
    def device_params(self) -> ParamRepo: ...

    @property
    def compiled(self) -> Callable[..., Any]: ...


class Programs:
    """A model's `Pieces` for one batch size. It holds no state of a stream.

    Attributes:
        weights: those of the native kernel, or the reason why there is none.
    """

    def __init__(
        self,
        model: Served,
        outputs: tuple[str, ...] | None,
        batch: int,
        precision: str,
        threads: int | None,
    ) -> None:
        outline, self.pieces, self._advance = traced(model.network, outputs)
        params = needed_params(model.network.wiring, outline.param_layers, model.device_params)
        self.batch, self._params = batch, params
        self._ready: dict[Any, Callable[..., Any]] = {}
        self._recipe = Recipe.of(params, precision, threads)
        kernel, self.state_kinds, self.output_kinds = _for_one_frame(
            self.pieces, self._recipe, batch
        )
        self.weights: PackedWeights | str = (
            kernel if isinstance(kernel, str) else kernel.packed(list(params.values()))
        )

    def advance(self, state: Any, piece: Sequence[Any], counts: Any, ending: Any) -> Any:
        """`Pieces.advance` in XLA, on this model's parameters."""
        arguments = self._params, state, piece, counts, ending
        form = ending is None, counts.dtype, *((x.shape, x.dtype) for x in piece)
        if form not in self._ready:  # finding the program would take longer than a small frame
            self._ready[form] = self._advance.prepared(*arguments)
        return self._ready[form](*arguments)

    def describe(self) -> str:
        if isinstance(self.weights, str):
            size = sum(kind.size * kind.dtype.itemsize for _, kind in self._recipe.kinds)
            return (
                f"XLA runs it, as there is no native kernel: {self.weights}\n"
                f"products: float32, with XLA's own threads\nweights: {size:,} bytes"
            )
        kernel = self.weights.step.kernel
        products = Counter(map(_described, kernel.tilings))
        lines = [f"one native kernel, {kernel.summary()}"]
        lines += [f"product {text}{f' ({n} times)' * (n > 1)}" for text, n in products.items()]
        if self._recipe.exact:
            lines.append(f"exact, as fixed transforms: {', '.join(sorted(self._recipe.exact))}")
        return "\n".join([*lines, f"weights: {self.weights.bytes:,} bytes"])


def _described(product: Product) -> str:
    sizes = (axis.size for axis in (*product.heads, *product.depth, product.width))
    dtype = "bfloat16" if product.rounds else product.right.dtype.name
    return f"{list(sizes)} in {dtype}"


def blank(pieces: Pieces, lead: tuple[int, ...], batch: int) -> list[np.ndarray]:
    """Inputs of zeros. `lead` goes ahead of those that have a time axis."""
    return [
        np.zeros(lead * bool(given.axis) + (batch, *given.frame), given.dtype)
        for given in pieces.inputs
    ]


# These two never see the parameters' values, so a model with new ones compiles nothing.
@functools.lru_cache(maxsize=32)
def traced(network: Network, outputs: tuple[str, ...] | None) -> tuple[Outline, Pieces, Any]:
    outline = Outline(network, outputs)
    pieces = Pieces(outline, Tuning())
    return outline, pieces, CachedJit(pieces.advance)


@functools.lru_cache(maxsize=32)
def _for_one_frame(
    pieces: Pieces, recipe: Recipe, batch: int
) -> tuple[PackedStep | str, dict[str, Any], list[Any]]:
    """The kernel's frames are the inputs, whether each row's is real, and `drained`. Its last
    output says whether each row's outputs are ready. Only look-ahead needs these last two."""
    count = len(pieces.inputs)

    @jax.jit  # so that it is traced once
    def step(params: Any, state: Sequence[Any], frames: Sequence[Any]) -> tuple[Any, Any]:
        inputs = [x[None] if g.axis else x for g, x in zip(pieces.inputs, frames, strict=False)]
        drained = frames[-1] if pieces.look_ahead else None
        outputs, ready, state = pieces.advance(params, state, inputs, frames[count], None, drained)
        return state, [y[0] for y in outputs] + [ready] * bool(pieces.look_ahead)

    kinds = pieces.state_kinds(dict(recipe.kinds), batch)
    states = list(kinds.values())
    frames = blank(pieces, (), batch) + [np.zeros(batch, np.int32)] * (1 + bool(pieces.look_ahead))
    outputs = jax.eval_shape(step, dict(recipe.kinds), states, frames)[1]
    outputs = outputs[: -1 if pieces.look_ahead else None]
    return kernel_for(step, recipe, states, frames), kinds, outputs
