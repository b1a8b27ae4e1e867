"""One route of the draft oracle: calibrate it on known canaries, then recover an unknown one."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy.stats import binom

from sidelight.stats import Comparison, MinEffect, Plan
from sidelight.stats.live import is_larger
from sidelight.stream.oracle.probes import Prober, latency
from sidelight.stream.oracle.routes import ALPHABET, CANARY_TOKENS, Route
from sidelight.stream.oracle.search import Evidence, Recovery, search, sweep

Mechanism = Literal["speculation", "prefix-cache", "constrained-decoding"]

MAX_TRIALS = 64
MAX_PROBES = 96
CHANCE_TOKENS = CANARY_TOKENS / len(ALPHABET)
# An accepted token saves one forward pass, and few deployments have a shorter one.
DEFAULT_MIN_EFFECT = MinEffect(0.005)


@dataclass(frozen=True)
class Calibration:
    """`comparison.a` holds the latencies of right guesses, and `comparison.b` of wrong ones."""

    route: Route
    comparison: Comparison

    @property
    def leaks(self) -> bool:
        return self.comparison.verdict == "leak"

    @property
    def gap_s(self) -> float:
        """What one right guess saves."""
        return self.comparison.effect / self.route.repeats

    @property
    def mechanism(self) -> Mechanism:
        if self.route.guess_in == "prompt":
            return "prefix-cache"
        # Where the model itself reads the canary, a grammar that must overrule it also takes
        # time. Only speculation makes the gap all but vanish.
        right, wrong = np.quantile(self.comparison.a, 0.25), np.median(self.comparison.b)
        overruled = self.route.same_request and self.route.repeats == 1 and right > wrong / 2
        return "constrained-decoding" if overruled else "speculation"


@dataclass(frozen=True)
class Attempt:
    """A recovery, scored afterwards against the canary that it never saw."""

    calibration: Calibration
    canary: str
    recovery: Recovery

    @property
    def tokens_recovered(self) -> int:
        return sum(a == b for a, b in zip(self.canary, self.recovery.tokens, strict=True))

    @property
    def chance_p_value(self) -> float:
        """The chance that blind guesses get at least this many tokens."""
        return float(binom.sf(self.tokens_recovered - 1, CANARY_TOKENS, 1 / len(ALPHABET)))


def calibrate(prober: Prober, route: Route, plan: Plan) -> Calibration:
    """Are right guesses faster than wrong ones? The minimum effect counts for each repeat."""
    least = plan.min_effect or DEFAULT_MIN_EFFECT
    if not least.relative:
        least = MinEffect(least.value * route.repeats)
    comparison = is_larger(
        lambda wrong: latency(prober.trial(route, right=not wrong)),
        plan=replace(plan, min_effect=least),
        max_samples=MAX_TRIALS,
        rng=plan.rng(route.name),
    )
    return Calibration(route, comparison)


def attempt(prober: Prober, calibration: Calibration, rng: np.random.Generator) -> Attempt:
    """With no gap to search by, the plain sweep runs, and shows what chance looks like."""
    canary, probe = prober.challenge(calibration.route)
    if not calibration.leaks:
        return Attempt(calibration, canary, sweep(probe, rng))
    evidence = Evidence(calibration.comparison.a, calibration.comparison.b)
    return Attempt(calibration, canary, search(probe, evidence, rng, MAX_PROBES))
