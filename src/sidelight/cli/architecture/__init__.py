"""The `sidelight architecture` commands."""
