"""Between text and tokens: chat templates, the vocabulary, grammars, reasoning and stop strings."""
