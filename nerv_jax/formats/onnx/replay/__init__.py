"""An ONNX graph as plain data, and its replay as JAX operations. Nothing here needs `onnx`."""

from nerv_jax.formats.onnx.replay import (  # noqa: F401  (each adds its operators to the table)
    control,
    elementwise,
    fused,
    indexing,
    layout,
    networks,
    recurrent,
    reductions,
    signals,
    windows,
)
