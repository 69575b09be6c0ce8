"""What the notebook and the terminal share: flags, wording and plain-text output."""
