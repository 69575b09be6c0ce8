"""Results by their request's key: in memory, or in a recording."""
