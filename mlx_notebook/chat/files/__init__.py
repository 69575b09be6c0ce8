"""Conversations in files: our own sessions, and other tools' transcripts."""
