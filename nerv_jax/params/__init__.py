"""The numbers: an immutable mapping from id to array."""
