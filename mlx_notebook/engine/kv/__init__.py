"""The store of computed keys and values (KV), which serves any runner."""
