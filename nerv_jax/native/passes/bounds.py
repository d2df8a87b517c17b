"""The last defence against code that would leave its arrays."""

from nerv_jax.native.kernel import Kernel
from nerv_jax.native.program import assigns


def check_bounds(kernel: Kernel) -> Kernel:
    """Data indexes only through `Clamped`, so every index has bounds that are known here."""
    for assign in assigns(kernel.program.items):
        for place in (assign.place, *assign.reads):
            for index, size in zip(place.indices, place.array.shape, strict=True):
                low, high = index.bounds
                if low < 0 or high >= size or not place.axes.issubset(assign.axes):
                    raise IndexError(f"The native loop would index {size} values by {low}..{high}.")
    return kernel
