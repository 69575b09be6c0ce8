"""One prompt run over many rows, and scored."""
