"""Choosing a reply's tokens: sampling, constraints, drafts and verification."""
