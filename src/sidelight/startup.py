"""What every process of Sidelight's own does before its heavy imports."""

import gc


def collect_rarely() -> None:
    """By default, a quarter of the time that torch and transformers take to load is collection."""
    gc.set_threshold(100_000)
