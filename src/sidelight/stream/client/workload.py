"""How much an endpoint audit asks of the server."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from sidelight.stream.client import prompts

Effort = Literal["quick", "default", "thorough"]


class Cost(NamedTuple):
    """The most that a check can use, retries apart."""

    requests: int
    prompt_tokens: int = 0
    answer_tokens: int = 0

    def within(self, requests: int) -> "Cost":
        """An estimate for a run that is stopped at `requests`."""
        share = min(1.0, requests / self.requests)
        return Cost(*(round(share * amount) for amount in self))


@dataclass(frozen=True)
class Workload:
    name: Effort = "default"
    answer_tokens: int = 48
    length_samples: int = 200
    """The writes that `token-length` wants."""
    max_samples: int = 64
    """The most for one comparison of two classes; 16 often decide it."""
    prefix_cost_s: float = 0.1
    """How long the server should need for the prefix whose caching is tested."""
    cache_details: bool = True
    """Whether to also test caching within a key, and `cache_salt`."""
    primes: int = 1
    natural_tokens: int = 256
    """The limit on answers that should end by themselves."""
    topics: Mapping[str, Sequence[str]] = field(default_factory=lambda: prompts.TOPICS)
    identify_rounds: int = 6
    identify_temperature: float | None = None
    """None leaves out the identification of one prompt among fifty."""


WORKLOADS: dict[Effort, Workload] = {
    "quick": Workload(
        name="quick",
        answer_tokens=12,
        length_samples=70,
        prefix_cost_s=0.04,
        cache_details=False,
        natural_tokens=64,
        identify_rounds=3,
    ),
    "default": Workload(),
    "thorough": Workload(
        name="thorough",
        answer_tokens=128,
        length_samples=1000,
        max_samples=256,
        prefix_cost_s=0.4,
        natural_tokens=512,
        identify_rounds=12,
    ),
}
