"""Audit, fix and audit again. Each family's module has a `run` that returns a `Pair`."""
