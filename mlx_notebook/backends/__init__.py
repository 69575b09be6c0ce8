"""Where a request goes: to the local engine, or through a recording."""
