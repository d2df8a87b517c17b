"""dl4mt, Nematus, Amun and Marian: their models, vocabularies and beam search."""
