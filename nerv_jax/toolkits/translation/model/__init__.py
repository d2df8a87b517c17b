"""The attentional GRU translation models of dl4mt, Nematus, Amun and Marian."""
