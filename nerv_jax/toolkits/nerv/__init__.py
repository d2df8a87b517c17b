"""NERV: its chunk files, its layer tables and its form of batches."""
