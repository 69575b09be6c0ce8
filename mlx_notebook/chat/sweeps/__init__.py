"""One prompt run over many rows, and graded."""
