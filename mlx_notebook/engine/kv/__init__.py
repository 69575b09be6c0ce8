"""The store of computed keys and values."""
