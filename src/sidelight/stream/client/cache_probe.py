"""Times a prompt whose prefix was, or was not, sent just before."""

import math
import secrets
import statistics
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from sidelight.stats import Plan
from sidelight.stats.live import is_larger
from sidelight.stats.one_sided import OneSided
from sidelight.stream.client import prompts
from sidelight.stream.client.endpoint import Endpoint, Rejected, Tenant
from sidelight.stream.records import Reply

PREFIX_WORDS = tuple(round(32 * 1.5**step) for step in range(11))
_TRIES = 3
CALIBRATION_REQUESTS = _TRIES * (1 + len(PREFIX_WORDS))
_TOO_LONG = (400, 413, 422, 500)


@dataclass(frozen=True, slots=True)
class Prefix:
    words: int
    cost_s: float
    """The time that it adds to the first token, which is the most that a hit can save."""


def fresh_prefix(words: int, rng: np.random.Generator) -> str:
    # The opening ignores the seed: a repeated run would find its own misses still in the cache.
    return f"{secrets.token_hex(4)} {prompts.words(rng, words)}"


def choose_prefix(endpoint: Endpoint, cost_s: float, rng: np.random.Generator) -> Prefix:
    """The shortest prefix that reliably costs `cost_s`, or the longest that the server takes.

    A fixed length would be too slow on a CPU, and on a GPU too cheap for a hit to show.
    """

    def latency_s(words: int) -> float:
        return endpoint.generate(fresh_prefix(words, rng), max_tokens=1).first_token_s

    base_s = statistics.median(latency_s(1) for _ in range(_TRIES))
    chosen = None
    for words in PREFIX_WORDS:
        least_s = math.inf
        try:
            for _ in range(_TRIES):
                if least_s >= cost_s:
                    least_s = min(least_s, latency_s(words) - base_s)
        except Rejected as refusal:
            if chosen is None or refusal.status not in _TOO_LONG:
                raise
            break
        chosen = Prefix(words, max(0.0, least_s))
        if least_s >= cost_s:
            break
    assert chosen is not None
    return chosen


@dataclass(frozen=True)
class CacheProbe:
    endpoint: Endpoint
    prefix: Prefix
    primes: int
    rng: np.random.Generator

    def compare(
        self,
        tenant: Tenant,
        plan: Plan,
        max_samples: int,
        prime_fields: Mapping[str, Any] | None = None,
        probe_fields: Mapping[str, Any] | None = None,
    ) -> OneSided:
        """Hits against misses for `tenant`, primed under the first key.

        Both classes send the same requests; only whether the two prefixes match differs.
        """

        def first_token_s(hit: bool) -> float:
            for _ in range(_TRIES):
                reply = probe(hit)
                if reply.attempts == 1:  # a retried miss may have been primed by its own first try
                    break
            return reply.first_token_s

        def probe(hit: bool) -> Reply:
            primed, unrelated = (fresh_prefix(self.prefix.words, self.rng) for _ in range(2))
            for _ in range(self.primes):
                self.endpoint.generate(f"{primed} Yes?", max_tokens=1, extra=prime_fields)
            prompt = f"{primed if hit else unrelated} No?"
            return self.endpoint.generate(prompt, max_tokens=1, tenant=tenant, extra=probe_fields)

        return is_larger(
            lambda miss: first_token_s(hit=not miss),
            plan=plan,
            max_samples=max_samples,
            rng=self.rng,
        )
