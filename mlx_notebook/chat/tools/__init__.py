"""A turn with tools: its rounds of calls, the running of each call, and the thread that does it."""
