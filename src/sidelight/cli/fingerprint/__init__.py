"""The `sidelight fingerprint` commands."""
