"""A reply: its events so far, and what users read of it."""
