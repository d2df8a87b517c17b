"""The one config system: its schema, its three spellings, and what is built from it."""
