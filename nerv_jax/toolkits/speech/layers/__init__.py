"""The components of TNet and Kaldi nnet1 that our general layers do not cover."""

from nerv_jax.toolkits.speech.layers import kaldi, kaldi_sequences, tnet

__all__ = ["kaldi", "kaldi_sequences", "tnet"]
