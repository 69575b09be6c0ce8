"""Replies kept in a file, to be replayed or verified on any machine."""
