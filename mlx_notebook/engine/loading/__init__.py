"""Finding a model's files and reading all but its weights, and the device that will hold those."""
