"""What each JAX primitive is in the native back end. A primitive's rule stands in one place."""

from nerv_jax.compiler.rules import (  # noqa: F401  (each adds its rules to the table)
    complex_numbers,
    control,
    elementwise,
    indexing,
    keys,
    layout,
    linear_algebra,
    sums,
)
