"""Running a model: spans of tokens in, logits out."""
