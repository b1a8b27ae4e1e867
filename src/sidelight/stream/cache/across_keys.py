"""Whether a probe's prompt, cached under one key, answers sooner under the other."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from sidelight.stats import MinEffect, Plan
from sidelight.stats.live import is_larger
from sidelight.stats.one_sided import NEAR_MISS, OneSided
from sidelight.stream.cache.ladder import MIN_SAVING_S
from sidelight.stream.cache.probe import Probe, Round
from sidelight.stream.cache.search import Search

_STEADY = 0.75
"""The share of a key's own hits that must stand out from the noise."""


@dataclass(frozen=True)
class Outcome:
    probe: Probe
    rounds: list[Round]
    own_hits: int
    detectable_s: float
    comparison: OneSided | None = None
    """None where the other key plainly never hit."""

    @property
    def verdict(self) -> Literal["leak", "clear", "inconclusive"]:
        return self.comparison.verdict if self.comparison else "clear"

    @property
    def own_saving_s(self) -> float:
        return float(np.median([each.first_s - each.own_s for each in self.rounds]))

    @property
    def hits_for_own_key(self) -> bool:
        return self.own_hits >= 0.7 * len(self.rounds)


def glance(search: Search, probe: Probe, rounds: int = 2) -> tuple[Outcome, bool]:
    """A few rounds, and whether the other key seems to hit in them. That proves no leak."""
    taken: list[Round] = []
    hits, lag_s = 0, 0.0 if probe.other_tenant else search.ladder.other_lag_s
    while len(taken) < rounds + 2 * hits and (hits < 2 or len(taken) < 3):
        taken.append(probe.round())
        # Noise only ever slows a miss, so the quickest one is the truest.
        miss_s = min(each.first_s for each in taken)
        hits = sum(search.is_hit(miss_s, each.other_s - lag_s) for each in taken)
    margin_s = search.ladder.margin_s(float(np.median([each.first_s for each in taken])))
    return Outcome(probe, taken, _own_hits(search, taken), margin_s), hits >= 2


def compare(search: Search, probe: Probe, saving_s: float, plan: Plan, samples: int) -> Outcome:
    """Hits against misses in random order, able to see half of `saving_s`."""
    taken: list[Round] = []

    def other_s(miss: bool) -> float:
        taken.append(probe.round(same=not miss))
        return taken[-1].other_s

    lag_s = 0.0 if probe.other_tenant else search.ladder.other_lag_s

    def ruled_out_s(found: OneSided) -> float | None:
        """Noise only slows an answer, so however wide it is, hits come before the quickest miss."""
        least_s = found.min_effect.at(float(np.median(found.values)))
        if found.p_value < NEAR_MISS * found.looks:
            return None
        if found.beyond_floor <= least_s:
            return max(found.beyond_floor, MIN_SAVING_S)
        savings = found.b.min() - lag_s - np.array([each.own_s for each in taken])
        is_steady = np.mean(savings > least_s) >= _STEADY and plan.min_effect is None
        never_hits = found.a.min() >= found.b.min() - least_s
        return float(np.median(savings)) if is_steady and never_hits else None

    found = is_larger(
        other_s,
        plan=plan.or_min_effect(MinEffect(max(MIN_SAVING_S, saving_s / 2))),
        max_samples=samples,
        rng=probe.rng,
        ruled_out=lambda found: ruled_out_s(found) is not None,
    )
    if found.verdict == "inconclusive" and (reach_s := ruled_out_s(found)):
        same = [each for each, miss in zip(taken, found.is_b, strict=True) if not miss]
        return Outcome(probe, same, _own_hits(search, same), reach_s)
    return Outcome(probe, taken, _own_hits(search, taken), found.detectable, found)


def still_hits(leak: Outcome, changed: Probe) -> bool:
    """Whether a changed probe keeps most of a leak's saving, in the best of three rounds."""
    assert leak.comparison is not None
    hit_s, miss_s = np.quantile(leak.comparison.a, 0.25), np.quantile(leak.comparison.b, 0.25)
    hits: list[bool] = []
    while max(hits.count(True), hits.count(False)) < 2:
        hits.append(bool(changed.round().other_s < (hit_s + miss_s) / 2))
    return hits[-1]


def _own_hits(search: Search, rounds: list[Round]) -> int:
    return sum(search.is_hit(each.first_s, each.own_s) for each in rounds)
