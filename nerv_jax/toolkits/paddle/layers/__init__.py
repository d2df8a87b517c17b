"""The layers of Paddle v1 that ours do not cover. Importing this package registers them."""

from nerv_jax.toolkits.paddle.layers import cells, costs, frames, groups, sequences

__all__ = ["cells", "costs", "frames", "groups", "sequences"]
