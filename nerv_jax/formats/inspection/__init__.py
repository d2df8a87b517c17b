"""Looking into, comparing and averaging checkpoints, an array at a time."""
