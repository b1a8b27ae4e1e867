"""Ever longer prompts, up to the server's limit, and the time that it takes to read each."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count

from sidelight.stats import MinEffect, Plan
from sidelight.stats.live import is_larger
from sidelight.stats.one_sided import OneSided
from sidelight.stream.cache.probe import Probe
from sidelight.stream.client.endpoint import Dropped, Rejected
from sidelight.stream.client.transport import Overdue
from sidelight.stream.client.workload import Workload

WORDS = (48, 160, 480, 1200, 5000, 16_000, 32_000)
"""A word is a token or more. Caches work in blocks of up to 1,024, from as many as 4,096."""
MIN_SAVING_S = 0.02

_PAST_A_HOLD = 96_000
_HOLD_S = 0.2
_TOO_LONG = (400, 403, 413, 422, 500)
_SHRINK = 0.85
_HIT_SHARES = (0.15, 0.4)
"""Of the reading time: what a hit must save on a quiet server, and on a noisy one."""
_LEAST_MARGIN_S = 0.012


@dataclass(frozen=True)
class Rung:
    words: int
    cost_s: float
    """What reading it adds to the first token, which is the most that a prefix hit can save."""
    is_visible: bool
    """Whether that stands clear of the noise, and of any hold on the first token."""
    is_last: bool = False


class Ladder:
    """Measures each rung once, when it is first needed."""

    def __init__(self, probe: Probe, workload: Workload, least_s: float) -> None:
        self._probe, self._workload, self._least_s = probe, workload, least_s
        short = replace(probe, words=6)
        times = sorted(short.miss_s() for _ in range(5))
        self.base_s = times[2]
        other_s = statistics.median(short.miss_s(as_other=True) for _ in range(3))
        self.other_lag_s = max(0.0, other_s - self.base_s)
        """How much longer the other key waits for any answer, on a lower tier for one."""
        self._wanted_s = max(workload.prefix_cost_s, 5 * (times[3] - times[0]), self.base_s / 2)
        self.delay: OneSided | None = None
        """The longest prompt against a short one, where no rung was plainly the slower."""
        self.cut_short: str | None = None
        """What ended the climb, where that was not the server's limit on prompts."""
        self.hit_share = _HIT_SHARES[1]
        self._rungs: list[Rung] = []
        self._climb = self._climbing()

    def __iter__(self) -> Iterator[Rung]:
        for index in count():
            if index == len(self._rungs):
                if (rung := next(self._climb, None)) is None:
                    return
                self._rungs.append(rung)
            yield self._rungs[index]

    @property
    def top(self) -> Rung:
        """The highest that has been measured."""
        return self._rungs[-1]

    def shows_reading(self, probe: Probe) -> bool:
        """Whether the time that a long prompt takes, hidden from this ladder, shows to `probe`."""
        long, short = (replace(probe, words=words) for words in (min(self.top.words, WORDS[-1]), 6))
        return all(long.miss_s() - short.miss_s() > self._least_s for _ in range(3))

    def margin_s(self, miss_s: float) -> float:
        """How much sooner than a miss an answer must come to count as a hit."""
        return max(_LEAST_MARGIN_S, self.hit_share * (miss_s - self.base_s))

    def _climbing(self) -> Iterator[Rung]:
        last = None
        for words in (*WORDS, _PAST_A_HOLD):
            if last and words == _PAST_A_HOLD and (last.is_visible or self.base_s < _HOLD_S):
                break
            try:
                rung = self._measured(words, last)
            except (Overdue, Rejected) as error:
                if last is None:
                    raise
                self.cut_short = str(error)
                break
            if rung is None:
                break
            yield (last := rung)
            if rung.is_last:
                break
        if last and not last.is_visible:
            yield self._tested_for_delay(last)

    def _measured(self, wanted: int, last: Rung | None) -> Rung | None:
        """At `wanted` words or at the server's limit. None where that is hardly above `last`."""
        words, least = wanted, 1.15 * last.words if last else 16
        while words >= least:
            probe = replace(self._probe, words=words)
            try:
                reply = probe.send(probe.fresh())
            except (Rejected, Dropped) as refusal:
                other_cause = isinstance(refusal, Rejected) and refusal.status not in _TOO_LONG
                if other_cause or (last is None and words * _SHRINK < least):
                    raise
                words = int(words * _SHRINK)
                continue
            if last and last.words <= (read := reply.usage("prompt_tokens") or words) < 0.7 * words:
                words = int(read * _SHRINK)  # the server cut the prompt, and did not say so
                continue
            miss_s = probe.time_of(reply) if reply.attempts == 1 else probe.miss_s()
            if last and last.is_visible:
                return Rung(words, max(0.0, miss_s - self.base_s), True, is_last=words < wanted)
            costs = [miss_s - self.base_s]
            while len(costs) < 4 and min(costs) >= self._wanted_s:
                costs.append(probe.miss_s() - self.base_s)
            if is_visible := min(costs) >= self._wanted_s:
                low, high = _HIT_SHARES
                self.hit_share = min(max(low, 4 * (max(costs) / min(costs) - 1)), high)
            return Rung(words, max(0.0, min(costs)), is_visible, is_last=words < wanted)
        return None

    def _tested_for_delay(self, last: Rung) -> Rung:
        self.delay = is_larger(
            lambda long: replace(self._probe, words=last.words if long else 6).miss_s(),
            plan=Plan(alpha=0.01, min_effect=MinEffect(self._least_s)),
            max_samples=self._workload.max_samples,
            rng=self._probe.rng,
        )
        is_visible = self.delay.verdict == "leak" and self.delay.effect >= 0.75 * self._least_s
        return Rung(last.words, max(0.0, self.delay.effect), is_visible, is_last=True)
