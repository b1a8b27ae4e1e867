"""Audit, fix and audit again. Each family's module has a `run(plan)` that returns a `Pair`."""
