"""The `sidelight lab` commands."""
