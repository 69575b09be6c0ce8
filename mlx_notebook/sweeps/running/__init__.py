"""Sending a sweep's rows, and grading their replies."""
