"""Scoring, sampling, beam search and rescoring."""
