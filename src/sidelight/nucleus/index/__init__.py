"""A corpus's nucleus sizes, stored for search."""
