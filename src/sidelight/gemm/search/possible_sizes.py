"""The sizes that a product could have had: by its clue, before any trace, or known exactly."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from sidelight.gemm.blocking import Shape
from sidelight.gemm.search.layer_ranges import Clue


class Evidence(Protocol):
    def allows_n(self, n: int) -> bool: ...
    def misfit(self, m: int, n: int | None, k: int) -> float | None: ...
    def some_m(self, n: int, k: int) -> int | None: ...
    def dense_misfits(self, widths: range, n: int, k: int) -> tuple[tuple[int, float], ...]: ...


class Anything:
    """An observer who knows only that there is a product."""

    def allows_n(self, n: int) -> bool:
        return True

    def misfit(self, m: int, n: int | None, k: int) -> float | None:
        return 0.0

    def some_m(self, n: int, k: int) -> int | None:
        return 1

    def dense_misfits(self, widths: range, n: int, k: int) -> tuple[tuple[int, float], ...]:
        return tuple((m, 0.0) for m in widths)


@dataclass(frozen=True)
class Only:
    """A clue narrowed to one shape. Scoring uses it to look for the truth among candidates."""

    shape: Shape
    clue: Clue

    def allows_n(self, n: int) -> bool:
        return n == self.shape[1] and self.clue.allows_n(n)

    def misfit(self, m: int, n: int | None, k: int) -> float | None:
        same = (m, n or self.shape[1], k) == self.shape
        return self.clue.misfit(m, n, k) if same else None

    def some_m(self, n: int, k: int) -> int | None:
        return self.shape[0]

    def dense_misfits(self, widths: range, n: int, k: int) -> tuple[tuple[int, float], ...]:
        m = self.shape[0]
        misfit = self.misfit(m, n, k) if m in widths else None
        return () if misfit is None else ((m, misfit),)


def output_layer(
    evidence: Evidence, outputs: int | None, n: int, k: int
) -> tuple[int, float] | None:
    """The width and misfit of the last layer. Its width is public, so it adds no candidates."""
    width = outputs or evidence.some_m(n, k)
    misfit = evidence.misfit(width, n, k) if width else None
    return (width, misfit) if width and misfit is not None else None


def common_n(clues: Sequence[Clue]) -> list[int]:
    """The batch sizes that all of these products allow, roundest first."""
    low = max(clue.product.n[0] for clue in clues)
    high = min(min(clue.product.n[1] for clue in clues), low + 1024)
    fitting = [n for n in range(low, high + 1) if all(clue.allows_n(n) for clue in clues)]
    vector = any(clue.product.path == "vector" for clue in clues)
    return sorted(fitting, key=lambda n: (not (vector and n == 1), -(n & -n), n))
