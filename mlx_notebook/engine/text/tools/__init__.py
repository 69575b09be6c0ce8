"""Tool calls as each family of models writes them: showing tools, holding a call to a grammar, and reading it."""
