"""How much an endpoint audit asks of the server."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from sidelight.stream.client import prompts

Effort = Literal["quick", "default", "thorough"]


class Cost(NamedTuple):
    """The most that a check can use, retries apart."""

    requests: int
    answer_tokens: int = 0


@dataclass(frozen=True)
class Workload:
    name: Effort = "default"
    answer_tokens: int = 48
    length_samples: int = 200
    """The writes that `token-length` wants."""
    max_samples: int = 64
    """The most for one comparison of two classes; 16 often decide it."""
    prefix_cost_s: float = 0.04
    """How long the server should need for the prefix whose caching is tested."""
    is_exhaustive: bool = True
    """Whether to go on after a leak, for the other surfaces and for `cache_salt`."""
    prompt_tokens: int = 10_000_000
    """The budget, where the user gives none."""
    patience_s: float = 45.0
    """The longest that a search for replicas may take at a size where it is optional."""
    primes: int = 1
    """The fewest times that a prompt is sent before it counts as cached."""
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
        is_exhaustive=False,
        prompt_tokens=3_000_000,
        patience_s=10.0,
        natural_tokens=64,
        identify_rounds=3,
    ),
    "default": Workload(),
    "thorough": Workload(
        name="thorough",
        answer_tokens=128,
        length_samples=1000,
        max_samples=256,
        prefix_cost_s=0.2,
        prompt_tokens=40_000_000,
        patience_s=600.0,
        natural_tokens=512,
        identify_rounds=12,
    ),
}
