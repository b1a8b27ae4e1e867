"""Runs the demo's families, side by side except while the sampler is timed."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import import_module

from sidelight.demo.background import in_background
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
    announce("stream")
    with in_background(partial(_run, "stream", plan, full)) as stream:
        if "gemm" in names:
            announce("gemm")
            yield "gemm", _run("gemm", plan, full)
        announce("nucleus")
        from sidelight.demo import nucleus

        rows = nucleus.logits()
        yield "stream", stream()
    yield "nucleus", nucleus.run(plan, full=full, rows=rows)


def _run(name: str, plan: Plan, full: bool) -> Pair:
    pair: Pair = import_module(f"sidelight.demo.{name}").run(plan, full=full)
    return pair
