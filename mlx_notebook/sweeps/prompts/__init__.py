"""From a row to its request: its message, its examples, and a prompt that is frozen as data."""
