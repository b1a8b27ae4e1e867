"""Sends a new prompt under one key until it should be cached, and then under the other."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from sidelight.stream.client import prompts
from sidelight.stream.client.endpoint import Endpoint, Tenant
from sidelight.stream.records import Reply

Change = Literal["nothing", "the end", "the start"]

_TRIES = 3


class Prompt(NamedTuple):
    start: str
    end: str


class Round(NamedTuple):
    """The times of one prompt."""

    first_s: float
    own_s: float
    """Its last time under the key that primed it."""
    other_s: float


@dataclass(frozen=True)
class Probe:
    endpoint: Endpoint
    rng: np.random.Generator
    words: int
    primes: int = 0
    """How often a prompt is sent before the time at which it should hit."""
    end_words: int = 0
    """How many are new at each sending, to pass a response cache and reach a replica."""
    api: str | None = None
    stream: bool = True
    tokens: int = 1
    """With more than one, the whole answer is timed."""
    times_opening: bool = False
    """Whether to time the headers and the first write, which a hold on the text may let pass."""
    own_fields: Mapping[str, Any] | None = None
    other_fields: Mapping[str, Any] | None = None
    other_tenant: Tenant | None = None
    other_changes: Change = "nothing"

    def fresh(self) -> Prompt:
        """It shares not even its first word with an earlier one."""
        start = prompts.filler(self.rng, max(1, self.words - self.end_words - 1))
        return self.again(Prompt(f"{self.rng.bytes(3).hex()} {start}", ""))

    def again(self, prompt: Prompt) -> Prompt:
        return Prompt(prompt.start, f" {prompts.filler(self.rng, self.end_words)}".rstrip())

    def send(self, prompt: Prompt, *, as_other: bool = False) -> Reply:
        return self.endpoint.generate(
            # Some response caches keep only answers that end by themselves.
            "".join(prompt) + "\nReply with OK." * (self.tokens > 1),
            max_tokens=self.tokens,
            tenant=(self.other_tenant or self.endpoint.observer) if as_other else "first",
            api=self.api,
            stream=self.stream,
            cacheable=len(prompt.start),
            extra=self.other_fields if as_other else self.own_fields,
        )

    def time_of(self, reply: Reply) -> float:
        if self.times_opening:
            return (reply.headers_s + reply.chunks[0].at_s) / 2
        return reply.first_token_s if self.tokens == 1 else reply.end_s

    def miss_s(self, *, as_other: bool = False) -> float:
        for _ in range(_TRIES):
            reply = self.send(self.fresh(), as_other=as_other)
            if reply.attempts == 1:  # a retried miss may have been primed by its own first try
                break
        return self.time_of(reply)

    def primed(self) -> tuple[Prompt, list[Reply]]:
        """A new prompt as it was last sent, and every answer to it."""
        prompt = self.fresh()
        replies = [self.send(prompt)]
        for _ in range(self.primes):
            replies.append(self.send(prompt := self.again(prompt)))
        return prompt, replies

    def round(self, *, same: bool = True) -> Round:
        """Both classes send the same requests; only whether the two keys' prompts match differs."""
        for _ in range(_TRIES):
            prompt, own = self.primed()
            changed, unrelated = self._changed(prompt), self._changed(self.fresh())
            other = self.send(changed if same else unrelated, as_other=True)
            if other.attempts == own[0].attempts == 1:
                break
        return Round(*map(self.time_of, (own[0], own[-1], other)))

    def _changed(self, prompt: Prompt) -> Prompt:
        return {
            "nothing": prompt,
            "the end": prompt._replace(end=f"{prompt.end} now"),
            "the start": prompt._replace(start=f"Now {prompt.start}"),
        }[self.other_changes]
