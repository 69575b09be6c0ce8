"""A session's history: a log of operations, and the conversation that they give."""
