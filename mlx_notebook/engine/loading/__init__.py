"""Finding, downloading and loading a model."""
