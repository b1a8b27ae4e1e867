"""Keep a function constant-time with one line of a test. See docs/testing.md."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sidelight.testing.assertion import InconclusiveError, assert_constant_time

__all__ = ["InconclusiveError", "assert_constant_time"]


def __getattr__(name: str) -> Any:
    # Every pytest run loads the plugin in this package, and must not pay for SciPy.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("sidelight.testing.assertion"), name)
