"""The helpers for plain layers. Names and defaults are Paddle's."""

from collections.abc import Sequence
from typing import Any

from nerv_jax.toolkits.paddle.script.attributes import (
    ExtraLayerAttribute,
    activation_name,
    bias_settings,
    weight_settings,
)
from nerv_jax.toolkits.paddle.script.draft import (
    CURRENT,
    LayerOutput,
    Table,
    default_by_year,
    given,
    listed,
    require,
)

Name = str | None


def make_layer(
    name: str,
    type: str,
    inputs: Sequence[LayerOutput],
    size: int | None,
    *,
    act: str = "",
    weights: Sequence[tuple[Sequence[int], Table] | None] = (),
    bias: Table | None = None,
    bias_width: int | None = None,
    input_fields: Sequence[Table] = (),
    layer_attr: Any = None,
    **fields: Any,
) -> LayerOutput:
    """Add a layer, then the `weights` (dims and settings) of its inputs, then its bias."""
    draft = CURRENT.get()
    owner = draft.full_name(name)
    links = [{"input_layer_name": draft.resolve(layer)} for layer in inputs]
    for link, extra in zip(links, input_fields, strict=False):
        link |= extra
    for index, weight in enumerate(weights):
        if weight:
            links[index]["input_parameter_name"] = draft.add_parameter(
                f"_{owner}.w{index}", *weight
            )
    if bias is not None:
        dims = [1, bias_width or size or 0]
        fields["bias_parameter_name"] = draft.add_parameter(f"_{owner}.wbias", dims, bias)
    require(
        layer_attr is None or isinstance(layer_attr, ExtraLayerAttribute),
        f"A layer_attr must be an ExtraAttr(...), not {layer_attr!r}.",
    )
    fields |= layer_attr.fields if layer_attr else {}
    draft.add_layer(name, given(type=type, size=size, active_type=act, inputs=links, **fields))
    return LayerOutput(name, size or 1, type, list(inputs), act)


def named(name: Name, prefix: str) -> str:
    """`name`, or else the next automatic name with `prefix`."""
    return CURRENT.get().name(name, prefix)


def size_of(layer: Any) -> int:
    """The width of a layer that is read here."""
    CURRENT.get().resolve(layer)
    return layer.size


def image_fields(layer: LayerOutput) -> Table:
    """The picture shape that `addto` and `concat` copy from their first input."""
    draft = CURRENT.get()
    config = draft.layers[draft.resolve(layer)]
    return {key: config.get(key, int(key == "depth")) for key in ("height", "width", "depth")}


def data_layer(
    name: str,
    size: int,
    depth: int | None = None,
    height: int | None = None,
    width: int | None = None,
    layer_attr: Any = None,
) -> LayerOutput:
    """An input: `size` numbers, or an id below `size`."""
    shape: Table = {"height": height, "width": width} if height and width else {}
    return make_layer(
        named(name, "data_layer"), "data", [], size, layer_attr=layer_attr, depth=depth, **shape
    )


def fc_layer(
    input: Any,
    size: int,
    act: Any = None,
    name: Name = None,
    param_attr: Any = None,
    bias_attr: Any = None,
    layer_attr: Any = None,
) -> LayerOutput:
    """`act(sum of input @ weight + bias)`, by default with tanh."""
    inputs = listed(input)
    attrs = param_attr if isinstance(param_attr, list | tuple) else [param_attr] * len(inputs)
    require(len(attrs) == len(inputs), "fc_layer needs one param_attr for each input.")
    weights = [([size_of(x), size], weight_settings(a)) for x, a in zip(inputs, attrs, strict=True)]
    return make_layer(
        named(name, "fc_layer"),
        "fc",
        inputs,
        size,
        act=activation_name(act, "tanh"),
        weights=weights,
        bias=bias_settings(bias_attr, by_default=True),
        layer_attr=layer_attr,
    )


def addto_layer(
    input: Any, act: Any = None, name: Name = None, bias_attr: Any = None, layer_attr: Any = None
) -> LayerOutput:
    """The sum of the inputs."""
    inputs = listed(input)
    sizes = [size_of(layer) for layer in inputs]
    require(len(set(sizes)) == 1, f"addto_layer needs inputs of one size, not {sizes}.")
    return make_layer(
        named(name, "addto"),
        "addto",
        inputs,
        sizes[0],
        act=activation_name(act),
        bias=bias_settings(bias_attr, by_default=False),
        layer_attr=layer_attr,
        **image_fields(inputs[0]),
    )


def dropout_layer(input: LayerOutput, dropout_rate: float, name: Name = None) -> LayerOutput:
    """Dropout."""
    attr = ExtraLayerAttribute(drop_rate=dropout_rate)
    return addto_layer(input, name=named(name, "dropout"), layer_attr=attr)


def scaling_layer(
    input: LayerOutput, weight: LayerOutput, name: Name = None, layer_attr: Any = None
) -> LayerOutput:
    """Each row of `input` times the one number in that row of `weight`."""
    require(size_of(weight) == 1, "The weight of a scaling_layer must have size 1.")
    name = named(name, "scaling_layer")
    return make_layer(name, "scaling", [weight, input], size_of(input), layer_attr=layer_attr)


def slope_intercept_layer(
    input: LayerOutput,
    name: Name = None,
    slope: float = 1.0,
    intercept: float = 0.0,
    layer_attr: Any = None,
) -> LayerOutput:
    """`slope * input + intercept`."""
    return make_layer(
        named(name, "slope_intercept_layer"),
        "slope_intercept",
        [input],
        size_of(input),
        slope=slope,
        intercept=intercept,
        layer_attr=layer_attr,
    )


def cos_sim(
    a: LayerOutput,
    b: LayerOutput,
    scale: float | None = None,
    size: int = 1,
    name: Name = None,
    layer_attr: Any = None,
) -> LayerOutput:
    """`scale` times the cosine of two rows."""
    require(size == 1, "cos_sim is supported with size=1 only.")
    require(size_of(a) == size_of(b), "cos_sim needs two inputs of one size.")
    if scale is None:
        scale = default_by_year("cos_sim", "scale", 5, 1)
    name = named(name, "cos_sim")
    return make_layer(name, "cos", [a, b], 1, cos_scale=scale, layer_attr=layer_attr)


def maxid_layer(input: LayerOutput, name: Name = None, layer_attr: Any = None) -> LayerOutput:
    """The index of each row's largest value."""
    name = named(name, "maxid_layer")
    return make_layer(name, "maxid", [input], size_of(input), layer_attr=layer_attr)


def repeat_layer(
    input: LayerOutput,
    num_repeats: int,
    as_row_vector: bool = True,
    act: Any = None,
    name: Name = None,
    layer_attr: Any = None,
) -> LayerOutput:
    """Each row, or else each of its numbers, `num_repeats` times in turn."""
    return make_layer(
        named(name, "repeat_layer"),
        "featmap_expand",
        [input],
        size_of(input) * num_repeats,
        act=activation_name(act),
        num_filters=num_repeats,
        user_arg=None if as_row_vector else "as_col_vec",
        layer_attr=layer_attr,
    )


def batch_norm_layer(
    input: LayerOutput,
    act: Any = None,
    name: Name = None,
    *,
    bias_attr: Any = None,
    param_attr: Any = None,
    layer_attr: Any = None,
    epsilon: float = 1e-5,
    moving_average_fraction: float = 0.9,
    use_global_stats: bool | None = None,
    **of_images: Any,
) -> LayerOutput:
    """Each column, normalised over the rows of the batch."""
    size = size_of(input)
    require(
        use_global_stats is False and of_images.get("num_channels") in (None, size),
        "batch_norm_layer is supported on plain vectors with use_global_stats=False only. Image "
        "layers and moving statistics are not.",
    )
    scale = weight_settings(param_attr) if param_attr else {"initial_mean": 1, "initial_std": 0}
    moving = [1, size], {"initial_mean": 0, "initial_std": 0, "is_static": True, "is_shared": True}
    return make_layer(
        named(name, "batch_norm"),
        "batch_norm",
        [input] * 3,
        size,
        act=activation_name(act, "relu"),
        weights=[([1, size], scale), moving, moving],
        bias=bias_settings(bias_attr, by_default=True),
        input_fields=[{"image_conf": {"channels": size, "img_size": 1, "img_size_y": 1}}],
        epsilon=epsilon,
        moving_average_fraction=moving_average_fraction,
        use_global_stats=False,
        layer_attr=layer_attr,
    )


def printer_layer(input: Any, format: str | None = None, name: Name = None) -> None:
    """Record that Paddle printed these layers. To see one here, ask for it with `outputs=`."""
    inputs = listed(input)
    usual = "\n".join(f"layer={CURRENT.get().resolve(layer)} %s" for layer in inputs)
    make_layer(named(name, "print"), "print", inputs, None, user_arg=format or usual)


print_layer = printer_layer
