"""The range of --top-p, apart from the stored formats: under Valgrind, every import is slow."""

from sidelight.errors import SidelightError


def check_top_p(p: float) -> None:
    if not 0 <= p <= 1:
        raise SidelightError(f"--top-p must lie between 0 and 1, not {p}")
