"""Runs the demo's families, side by side except while the sampler is timed."""

import multiprocessing
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib import import_module

from sidelight.report.page.document import Pair
from sidelight.stats import Plan


def run(
    names: Sequence[str], plan: Plan, announce: Callable[[str], None], *, full: bool
) -> Iterator[tuple[str, Pair]]:
    """Yield each family's results as it finishes.

    The stream family mostly waits for one thread of its engine. So it runs in another process while
    the sampler's logits are computed, and ends before the sampler is timed.
    """
    if not {"stream", "nucleus"} <= set(names):
        for name in names:
            announce(name)
            yield name, _run(name, plan, full)
        return
    with multiprocessing.get_context("spawn").Pool(1, _leave_signals_to_the_parent) as pool:
        announce("stream")
        stream = pool.apply_async(_run, ("stream", plan, full))
        if "gemm" in names:
            announce("gemm")
            yield "gemm", _run("gemm", plan, full)
        announce("nucleus")
        from sidelight.demo import nucleus

        rows = nucleus.logits()
        yield "stream", stream.get()
    yield "nucleus", nucleus.run(plan, full=full, rows=rows)


def _run(name: str, plan: Plan, full: bool) -> Pair:
    pair: Pair = import_module(f"sidelight.demo.{name}").run(plan, full=full)
    return pair


def _leave_signals_to_the_parent() -> None:
    """The parent ends this process with SIGTERM, which must stop the engine and the proxy too."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
