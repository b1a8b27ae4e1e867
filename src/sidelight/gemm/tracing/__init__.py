"""Records the BLAS calls of a child that Sidelight starts."""
