"""Remembers what the upstream did for a while, since it may be replaced or reconfigured."""

import time
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T")

REMEMBERED_S = 600
_MOST_ENTRIES = 4096


class Recent(Generic[T]):
    """A bounded map whose entries expire."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, tuple[float, T]] = OrderedDict()

    def get(self, key: Hashable) -> T | None:
        entry = self._entries.get(key)
        return entry[1] if entry and time.monotonic() < entry[0] else None

    def put(self, key: Hashable, value: T, for_s: float = REMEMBERED_S) -> None:
        self._entries[key] = time.monotonic() + for_s, value
        if len(self._entries) > _MOST_ENTRIES:
            self._entries.popitem(last=False)
