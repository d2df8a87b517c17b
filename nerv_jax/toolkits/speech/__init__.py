"""TNet and Kaldi nnet1: their models, features and labels; `forward` and `fine_tune`."""
