"""Letters to sounds on CMUdict, beside the same models in PyTorch."""
