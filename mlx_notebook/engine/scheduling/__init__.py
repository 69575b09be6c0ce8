"""The engine's thread, the admission of requests, and the step that runs them."""
