"""Projections, and the helpers that sum them or set them side by side."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from nerv_jax.toolkits.paddle.script.attributes import (
    activation_name,
    bias_settings,
    weight_settings,
)
from nerv_jax.toolkits.paddle.script.draft import LayerOutput, Table, listed, require
from nerv_jax.toolkits.paddle.script.layers import Name, image_fields, make_layer, named, size_of


@dataclass
class _Projection:
    type: str
    input: LayerOutput
    size: int  # 0 until the layer tells it
    settings: Table | None = None
    fields: Table = field(default_factory=dict)

    def weight(self, size: int) -> tuple[list[int], Table] | None:
        if self.settings is None:
            return None
        width = self.input.size
        dims = {"trans_fc": [size, width], "dot_mul": [1, size], "scaling": [1, 1]}
        if self.type == "context":
            start, length = self.fields["context_start"], self.fields["context_length"]
            rows = max(0, -start) + max(0, start + length - 1)
            return ([rows, width], self.settings) if rows else None
        return dims.get(self.type, [width, size]), self.settings

    def link(self, layer: str, index: int, size: int) -> Table:
        sizes = {"input_size": self.input.size, "output_size": size}
        return {
            "proj_conf": {"type": self.type, "name": f"_{layer}.w{index}"} | sizes | self.fields
        }


@dataclass
class _Product:
    input: LayerOutput
    other: LayerOutput
    size: int
    scale: float


def full_matrix_projection(input: LayerOutput, size: int = 0, param_attr: Any = None) -> Any:
    """`input @ weight`."""
    return _Projection("fc", input, size, weight_settings(param_attr))


def trans_full_matrix_projection(input: LayerOutput, size: int = 0, param_attr: Any = None) -> Any:
    """`input @ weight.T`."""
    return _Projection("trans_fc", input, size, weight_settings(param_attr))


def table_projection(input: LayerOutput, size: int = 0, param_attr: Any = None) -> Any:
    """The row of a table for each id."""
    return _Projection("table", input, size, weight_settings(param_attr))


def dotmul_projection(input: LayerOutput, param_attr: Any = None) -> Any:
    """`input` times a learned vector."""
    return _Projection("dot_mul", input, size_of(input), weight_settings(param_attr))


def scaling_projection(input: LayerOutput, param_attr: Any = None) -> Any:
    """`input` times a learned number."""
    return _Projection("scaling", input, size_of(input), weight_settings(param_attr))


def identity_projection(
    input: LayerOutput, offset: int | None = None, size: int | None = None
) -> Any:
    """`input`, or its columns from `offset` on."""
    if offset is None:
        return _Projection("identity", input, size_of(input))
    return _Projection("identity_offset", input, size or 0, fields={"offset": offset})


def slice_projection(input: LayerOutput, slices: Sequence[tuple[int, int]]) -> Any:
    """The column ranges `slices` of `input`, joined."""
    ranges = [{"start": start, "end": end} for start, end in slices]
    size = sum(end - start for start, end in slices)
    return _Projection("slice", input, size, fields={"slices": ranges})


def context_projection(
    input: LayerOutput, context_len: int, context_start: int | None = None, padding_attr: Any = None
) -> Any:
    """`context_len` neighbouring steps, joined. Padding is learned unless `padding_attr=False`."""
    padding = bias_settings(padding_attr, by_default=True)
    fields = {
        "context_start": -(context_len - 1) // 2 if context_start is None else context_start,
        "context_length": context_len,
        "trainable_padding": padding is not None,
    }
    return _Projection("context", input, size_of(input) * context_len, padding, fields)


def dotmul_operator(a: LayerOutput, b: LayerOutput, scale: float = 1) -> Any:
    """`scale * a * b`."""
    require(size_of(a) == size_of(b), "dotmul_operator needs two inputs of one size.")
    return _Product(a, b, a.size, scale)


class _Mixed(LayerOutput):
    """A mixed layer that takes terms by `+=` until its `with` block ends."""

    def __init__(self, name: str, size: int, act: str, bias: Table | None, attr: Any) -> None:
        super().__init__(name, size, "mixed", [], act)
        self._bias, self._attr = bias, attr
        self._terms: list[Any] = []
        self._open = True

    def __iadd__(self, term: Any) -> Self:
        require(self._open, f"The mixed layer {self.name!r} is finished, and takes no more terms.")
        require(
            isinstance(term, _Projection | _Product),
            f"A mixed layer takes projections, such as identity_projection(x), not {term!r:.80}.",
        )
        self._terms.append(term)
        self.parents += [term.input, term.other] if isinstance(term, _Product) else [term.input]
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: Any, *_: Any) -> None:
        if error_type is None:
            self._finish()

    def _finish(self) -> None:
        self._open = False
        sizes = {self.size, *(term.size for term in self._terms)} - {0}
        require(self._terms and sizes, f"The mixed layer {self.name!r} needs terms and a size.")
        require(len(sizes) == 1, f"The mixed layer {self.name!r} mixes the sizes {sorted(sizes)}.")
        size = self.size = sizes.pop()
        inputs = [term.input for term in self._terms]
        weights, links, operators = [], [], []
        for index, term in enumerate(self._terms):
            is_product = isinstance(term, _Product)
            weights.append(None if is_product else term.weight(size))
            links.append({} if is_product else term.link(self.name, index, size))
            if is_product:
                operators.append(
                    {"type": "dot_mul", "input_indices": [index, len(inputs)]}
                    | {"input_sizes": [size, size], "output_size": size, "dotmul_scale": term.scale}
                )
                inputs.append(term.other)
        make_layer(
            self.name,
            "mixed",
            inputs,
            size,
            act=self.activation,
            weights=weights,
            input_fields=links,
            operator_confs=operators,
            bias=self._bias,
            bias_size=None if self._bias is None else size,
            layer_attr=self._attr,
        )


def mixed_layer(
    size: int = 0,
    input: Any = None,
    name: Name = None,
    act: Any = None,
    bias_attr: Any = False,
    layer_attr: Any = None,
) -> Any:
    """The sum of the projections `input`, or of those added by `+=` in a `with` block."""
    bias = bias_settings(bias_attr, by_default=False)
    layer = _Mixed(named(name, "mixed"), size, activation_name(act), bias, layer_attr)
    if input is not None:
        with layer:
            for term in listed(input):
                layer += term
    return layer


def embedding_layer(
    input: LayerOutput, size: int, name: Name = None, param_attr: Any = None, layer_attr: Any = None
) -> LayerOutput:
    """The row of a table for each id."""
    table = table_projection(input, size, param_attr)
    return mixed_layer(size, table, named(name, "embedding"), layer_attr=layer_attr)


def concat_layer(
    input: Any, act: Any = None, name: Name = None, layer_attr: Any = None, bias_attr: Any = None
) -> LayerOutput:
    """Layers, or projections, side by side."""
    parts, name = listed(input), named(name, "concat")
    bias = bias_settings(bias_attr, by_default=False)
    if not any(isinstance(part, _Projection) for part in parts):
        require(bias is None, "Only a concat_layer of projections takes a bias.")
        return make_layer(
            name,
            "concat",
            parts,
            sum(map(size_of, parts)),
            act=activation_name(act),
            layer_attr=layer_attr,
            **image_fields(parts[0]),
        )
    require(
        all(isinstance(part, _Projection) and part.size for part in parts),
        "concat_layer takes either layers, or projections that each have a size.",
    )
    size = sum(part.size for part in parts)
    return make_layer(
        name,
        "concat2",
        [part.input for part in parts],
        size,
        act=activation_name(act),
        weights=[part.weight(part.size) for part in parts],
        input_fields=[part.link(name, index, part.size) for index, part in enumerate(parts)],
        bias=bias,
        bias_size=None if bias is None else size,
        layer_attr=layer_attr,
    )
