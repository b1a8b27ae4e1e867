"""A text's nucleus sizes under a model."""
