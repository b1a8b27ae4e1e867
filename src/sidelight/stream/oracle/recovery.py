"""Times guesses at known planted texts (canaries), then uses that to recover an unknown one."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
from scipy.stats import binom

from sidelight.findings import Verdict
from sidelight.stats import Comparison, MinEffect, Plan
from sidelight.stats.live import in_blocks, is_settled, looks_up_to
from sidelight.stats.one_sided import BLOCK, NEAR_MISS, OneSided
from sidelight.stream.oracle.probes import Prober, Trial
from sidelight.stream.oracle.routes import ALPHABET, CANARY_TOKENS, PASSAGE_TOKENS, Route
from sidelight.stream.oracle.search import Evidence, Recovery, search

Mechanism = Literal["speculation", "prefix-cache", "constrained-decoding", "speculation-or-grammar"]

MAX_TRIALS = 64
MAX_PROBES = 96
CHANCE_TOKENS = CANARY_TOKENS / len(ALPHABET)
# An accepted token saves one forward pass, and few deployments have a shorter one.
DEFAULT_MIN_EFFECT = MinEffect(0.005)
_LOOKS = looks_up_to(BLOCK, MAX_TRIALS)


@dataclass(frozen=True)
class RouteCalibration:
    """`comparison.a` holds the latencies of right guesses, and `comparison.b` of wrong ones."""

    route: Route
    comparison: Comparison
    bursts: Comparison | None = None
    """For a passage, `bursts.b` holds the burst sizes of right guesses, and `bursts.a` of wrong.

    On a CPU, checking a draft may take as long as writing it, and then only the bursts show it.
    """

    @property
    def leaks(self) -> bool:
        return any(test.verdict == "leak" for test in self._tests)

    @property
    def verdict(self) -> Verdict:
        if self.leaks:
            return "leak"
        has_doubt = self._bursts_are_borderline or self._is_too_coarse
        return "inconclusive" if has_doubt else self.comparison.verdict

    @property
    def p_value(self) -> float:
        return min(1.0, len(self._tests) * min(test.p_value for test in self._tests))

    @property
    def is_settled(self) -> bool:
        return self.leaks or (is_settled(self.comparison) and not self._bursts_are_borderline)

    @property
    def _tests(self) -> list[Comparison]:
        return [self.comparison] if self.bursts is None else [self.comparison, self.bursts]

    @property
    def _is_too_coarse(self) -> bool:
        """Whether even a wrong passage arrives in so few chunks that a saving could not show."""
        return self.bursts is not None and bool(np.median(self.bursts.a) > self.route.repeats)

    @property
    def _bursts_are_borderline(self) -> bool:
        if self.bursts is None:
            return False
        can_go_on = self.bursts.samples < MAX_TRIALS
        return self.bursts.p_value < NEAR_MISS * (self.bursts.looks if can_go_on else 1 / 4)

    @property
    def gap_s(self) -> float:
        """The seconds that one right guess saves, or one token of a right passage."""
        route = self.route
        return self.comparison.effect / (PASSAGE_TOKENS if route.is_passage else route.repeats)

    @property
    def mechanism(self) -> Mechanism:
        if self.route.guess_in == "prompt":
            return "prefix-cache"
        if not self.route.same_request:
            return "speculation"
        # If the canary is in the model's own prompt, a wrong guess also costs time because the
        # grammar must overrule the model. Only speculation makes a right guess almost instant, and
        # that cannot be seen in a sum of many guesses.
        if self.route.repeats > 1:
            return "speculation-or-grammar"
        right, wrong = np.quantile(self.comparison.a, 0.25), np.median(self.comparison.b)
        return "constrained-decoding" if right > wrong / 2 else "speculation"


@dataclass(frozen=True)
class Attempt:
    """One attempt to recover a canary, with the true canary for scoring it afterwards."""

    calibration: RouteCalibration
    canary: str
    recovery: Recovery

    @property
    def tokens_recovered(self) -> int:
        return sum(a == b for a, b in zip(self.canary, self.recovery.tokens, strict=True))

    @property
    def chance_p_value(self) -> float:
        """The chance that blind guesses get at least this many tokens."""
        return float(binom.sf(self.tokens_recovered - 1, CANARY_TOKENS, 1 / len(ALPHABET)))


def calibrate(prober: Prober, route: Route, plan: Plan) -> RouteCalibration:
    """Test whether right guesses at a planted text are answered faster than wrong ones.

    A request may make many guesses to add up the saving, so `--min-effect` is for one of them.
    """
    taken = in_blocks(
        lambda wrong: prober.measure(route, right=not wrong), _LOOKS, plan.rng(route.name)
    )
    for trials, is_wrong in taken:
        if (found := calibration_of(route, trials, is_wrong.tolist(), plan)).is_settled:
            break
    return found


def calibration_of(
    route: Route, trials: Sequence[Trial], is_wrong: Sequence[bool], plan: Plan
) -> RouteCalibration:
    """Compare the trials of right guesses with those of wrong ones."""
    test = partial(
        OneSided,
        alpha=plan.alpha / (2 if route.is_passage else 1),
        min_effect=_least_effect(route, plan),
        looks=len(_LOOKS),
        max_samples=MAX_TRIALS,
    )
    wrong, latencies = np.array(is_wrong), np.array([trial.latency_s for trial in trials])
    if not route.is_passage:
        return RouteCalibration(route, test(latencies, wrong))
    bursts = np.array([trial.burst for trial in trials])
    # Tokens that arrive together share one time, so a saving of less than their span may not show.
    span_s = float(np.median(((bursts - 1) * latencies / PASSAGE_TOKENS)[wrong]))
    return RouteCalibration(route, test(latencies, wrong, resolution=span_s), test(bursts, ~wrong))


def _least_effect(route: Route, plan: Plan) -> MinEffect:
    least = plan.min_effect or DEFAULT_MIN_EFFECT
    return least if least.relative else MinEffect(least.value * route.repeats)


def attempt(prober: Prober, calibration: RouteCalibration, rng: np.random.Generator) -> Attempt:
    """Plant a new random text (canary), and recover it with a probing method that leaks."""
    canary, probe = prober.challenge(calibration.route)
    evidence = Evidence(calibration.comparison.a, calibration.comparison.b)
    return Attempt(calibration, canary, search(probe, evidence, rng, MAX_PROBES))
