"""Streams, and export to other runtimes."""
