"""Which cell is running, and where its turns belong in a conversation."""
