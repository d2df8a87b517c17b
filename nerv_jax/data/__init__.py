"""Vocabulary, text, batches and flags."""
