"""A sweep's rows: as objects, as JSON, in its store, and as the few numbers that statistics need."""
