"""Prompts as Jinja templates over the user's variables."""
