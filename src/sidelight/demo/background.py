"""Runs one job in a child process, which ends when its caller does."""

import multiprocessing
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import TypeVar

from sidelight.errors import SidelightError

T = TypeVar("T")


@contextmanager
def in_background(job: Callable[[], T]) -> Iterator[Callable[[], T]]:
    """Start `job`, and yield a function that waits for its result or raises its error.

    A process pool would wait forever for a child that was killed, as it is when memory runs out.
    """
    context = multiprocessing.get_context("spawn")
    receiving, sending = context.Pipe(duplex=False)
    child = context.Process(target=_work, args=(job, sending))
    with sending:
        child.start()

    def result() -> T:
        try:
            outcome: T | Exception = receiving.recv()
        except EOFError:
            raise SidelightError(
                "a process of the demo was killed; if memory ran out, run one --family at a time"
            ) from None
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    try:
        yield result
    finally:
        child.terminate()
        child.join()
        receiving.close()


def _work(job: Callable[[], object], sending: Connection) -> None:
    # The parent handles Ctrl-C and then sends SIGTERM, which must stop the job's servers too.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        sending.send(job())
    except Exception as error:
        error.add_note(traceback.format_exc())
        sending.send(error)
