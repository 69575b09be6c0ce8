"""Every option: its one declaration, its check, and its conversion for a back end."""
