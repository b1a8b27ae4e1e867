"""The `sidelight audit` commands."""
