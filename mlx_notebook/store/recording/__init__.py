"""A recording: the file of results that is committed beside a notebook."""
