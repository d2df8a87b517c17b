"""Language models on text: training, scoring and rescoring."""
