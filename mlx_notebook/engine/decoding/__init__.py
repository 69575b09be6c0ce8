"""A request's row, and how its tokens are chosen: sampling, constraints, drafts and verification."""
