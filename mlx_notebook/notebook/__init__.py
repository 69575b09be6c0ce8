"""The magics and their views. They parse, delegate to `chat`, and show what comes back."""
