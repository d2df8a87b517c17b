"""The shapes in which Paddle's parameters are laid out, which their `dims` do not always say."""

import math
from typing import Any

Shape = tuple[int, ...]


def parameter_shape(parameter: Any) -> Shape:
    """The shape of a ParameterConfig. An LSTM's `[H, H, 4]` is really `[H, 4H]`."""
    dims = parameter.dims
    if not dims or (math.prod(dims) != parameter.size and not parameter.is_sparse):
        return (1, parameter.size)
    return (dims[0], 4 * dims[0]) if dims == (dims[0], dims[0], 4) else dims


def parameter_shapes(model: Any) -> dict[str, Shape]:
    """The shapes of a ModelConfig's parameters. In 2016 a CRF's `dims` were the wrong way round."""
    shapes = {name: parameter_shape(parameter) for name, parameter in model.parameters.items()}
    for layer in model.layers:
        for link in layer.inputs[:1] if layer.type in ("crf", "crf_decoding") else ():
            if shapes.get(link.input_parameter_name) == (layer.size, layer.size + 2):
                shapes[link.input_parameter_name] = (layer.size + 2, layer.size)
    return shapes
