"""Recurrences and losses on plain arrays: a reference and its fast twins."""
