"""timings: do two classes of recorded durations differ?"""

import math

import numpy as np

from sidelight.checks.check import Check
from sidelight.files.durations import Durations
from sidelight.findings import Finding, seconds
from sidelight.stats import Comparison, Plan, compare
from sidelight.stats.order import order_pattern

CHECK = Check(
    name="timings",
    question="Do two classes of durations differ?",
    observer="tenant",
    severity="medium",
    fix="Do the same work for both classes, or release every answer at a fixed time.",
    effect_in="seconds",
)

_ORDER_WARNINGS = {
    "blocks": "The classes were not interleaved, so drift over time could explain the result.",
    "alternating": "The classes take strict turns and were not interleaved at random, so periodic "
    "drift or the effect of going first could explain the result.",
}


def timings(durations: Durations, plan: Plan) -> Finding:
    values, is_b = durations.seconds, durations.is_second
    comparison = compare(
        values[~is_b], values[is_b], alpha=plan.alpha, min_effect=plan.min_effect, order=is_b
    )
    return compared_durations(comparison, *durations.classes)


def compared_durations(comparison: Comparison, a: str, b: str) -> Finding:
    classes = ((a, comparison.a), (b, comparison.b))
    return CHECK.compared(
        comparison,
        _summary(comparison, a, b),
        details={
            "classes": {
                name: {"samples": len(taken), "median_s": float(np.median(taken))}
                for name, taken in classes
            },
            "tests": comparison.tests,
            "order": order_pattern(comparison.is_b),
        },
        raw=comparison.raw(a, b),
    )


def order_warnings(finding: Finding) -> list[str]:
    warning = _ORDER_WARNINGS.get(finding.details["order"])
    return [f"{warning} Measure them in random order, and keep that order."] if warning else []


def _summary(comparison: Comparison, a: str, b: str) -> str:
    if comparison.verdict == "leak":
        shifted = any(
            p <= comparison.alpha for test, p in comparison.tests.items() if "shift" in test
        )
        if not shifted and not abs(comparison.effect) >= comparison.detectable:
            return f'"{a}" and "{b}" differ in the spread or shape of their durations.'
        fast, slow = (a, b) if comparison.effect > 0 else (b, a)
        return f'"{fast}" is {seconds(abs(comparison.effect))} faster than "{slow}".'
    if np.ptp(comparison.values) == 0:
        return "Every duration is the same: the clock is too coarse to show a difference."
    if math.isinf(comparison.detectable):
        return f"{comparison.samples} samples are too few to show any difference."
    seen = f'No difference seen between "{a}" and "{b}"'
    if comparison.verdict == "clear":
        return f"{seen}; a shift of {seconds(comparison.detectable)} would have shown."
    return (
        f"{seen}, but only a shift of {seconds(comparison.detectable)} would have shown. "
        "Take more samples, or raise the minimum effect."
    )
