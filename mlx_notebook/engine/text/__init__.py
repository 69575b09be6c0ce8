"""Between text and tokens: chat templates, the vocabulary, reasoning and stop strings."""
