"""The helpers that go from a sequence to one row, and back."""

from collections.abc import Callable
from typing import Any

from nerv_jax.toolkits.paddle.script.attributes import MaxPooling, bias_settings
from nerv_jax.toolkits.paddle.script.draft import LayerOutput
from nerv_jax.toolkits.paddle.script.layers import Name, make_layer, named, size_of


def pooling_layer(
    input: LayerOutput,
    pooling_type: Any = None,
    name: Name = None,
    bias_attr: Any = None,
    agg_level: str = "non-seq",
    stride: int = -1,
    layer_attr: Any = None,
) -> LayerOutput:
    """The maximum (by default), mean or sum over each sequence."""
    pooling = pooling_type or MaxPooling()
    return make_layer(
        named(name, "seq_pooling"),
        pooling.type,
        [input],
        size_of(input),
        bias=bias_settings(bias_attr, by_default=False),
        trans_type=agg_level,
        seq_pool_stride=stride,
        layer_attr=layer_attr,
        **pooling.fields,
    )


def _end_of_sequence(kind: str, **fields: Any) -> Callable[..., LayerOutput]:
    def helper(
        input: LayerOutput,
        name: Name = None,
        agg_level: str = "non-seq",
        stride: int = -1,
        layer_attr: Any = None,
    ) -> LayerOutput:
        return make_layer(
            named(name, kind),
            "seqlastins",
            [input],
            size_of(input),
            trans_type=agg_level,
            seq_pool_stride=stride,
            layer_attr=layer_attr,
            **fields,
        )

    helper.__name__ = helper.__qualname__ = kind  # for errors in a script's calls
    return helper


last_seq = _end_of_sequence("last_seq")
first_seq = _end_of_sequence("first_seq", select_first=True)


def expand_layer(
    input: LayerOutput,
    expand_as: LayerOutput,
    name: Name = None,
    bias_attr: Any = False,
    expand_level: str = "non-seq",
    layer_attr: Any = None,
) -> LayerOutput:
    """Each row of `input`, repeated over a sequence of `expand_as`."""
    return make_layer(
        named(name, "expand_layer"),
        "expand",
        [input, expand_as],
        size_of(input),
        bias=bias_settings(bias_attr, by_default=False),
        trans_type=expand_level,
        layer_attr=layer_attr,
    )
