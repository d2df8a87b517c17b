"""From a Paddle v1 config to a network and an optimiser."""
