"""pytest's options for `assert_constant_time`. Every pytest run loads this, so it stays light."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Defaults:
    seconds: float | None = None
    seed: int | None = None
    out: Path | None = None


defaults = [Defaults()]
"""The last one holds: pytest can be run from within pytest."""


def pytest_addoption(parser: Any) -> None:
    option = parser.getgroup("sidelight", "assert_constant_time").addoption
    option("--sidelight-seconds", type=float, help="The budget of each assertion.")
    option("--sidelight-seed", type=int, help="Repeat the order of a run's measurements.")
    option("--sidelight-out", type=Path, metavar="DIR", help="Save each assertion's result here.")


def pytest_configure(config: Any) -> None:
    seconds, seed, out = (config.getoption(f"sidelight_{n}") for n in ("seconds", "seed", "out"))
    defaults.append(Defaults(seconds, seed, out and out.resolve()))
    config.add_cleanup(defaults.pop)
