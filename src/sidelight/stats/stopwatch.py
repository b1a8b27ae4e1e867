"""The conditions under which a call in this process is timed."""

import gc
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def undisturbed() -> Iterator[None]:
    """No garbage collection, and torch on one thread, which would otherwise wait on a busy core."""
    with ExitStack() as restore:
        if gc.isenabled():
            gc.disable()
            restore.callback(gc.enable)
        if torch := sys.modules.get("torch"):
            restore.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        yield


@contextmanager
def time_queued() -> Iterator[Callable[[], int]]:
    """A clock of the nanoseconds for which this thread was ready to run, but had no core.

    Sleeping and waiting for a device do not count. Without Linux's statistics it stands still.
    """
    try:
        statistics = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
    except OSError:
        yield int
        return
    try:
        yield lambda: int(os.pread(statistics, 96, 0).split()[1])
    finally:
        os.close(statistics)
