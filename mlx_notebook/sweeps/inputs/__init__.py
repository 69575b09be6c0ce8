"""What a sweep varies: its tables and lists, and the grid of their combinations."""
