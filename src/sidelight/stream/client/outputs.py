"""Gets a model to write text, to reason or to call a tool, on one surface."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from sidelight.protocols import APIS
from sidelight.protocols.api import Kind
from sidelight.protocols.wire_json import Json
from sidelight.stream.client import prompts
from sidelight.stream.client.endpoint import MAX_ATTEMPTS, Endpoint, Rejected
from sidelight.stream.records import Reply

MOST_TOKENS = 1536
_ENOUGH_LETTERS = 40
_TAKEN_IN_VAIN = 2
_TO_SEE_REASONING = 8


@dataclass
class Output:
    endpoint: Endpoint
    api: str
    rng: np.random.Generator
    tokens: int
    fields: Json = field(default_factory=dict)
    headers: Mapping[str, str] = field(default_factory=dict)
    replies: list[Reply] = field(default_factory=list)

    def answers(self, count: int, kind: Kind) -> list[Reply]:
        """The first `count`. The limit grows while reasoning leaves no room for `kind`."""
        while len(self.replies) < count:
            self.replies.append(reply := self._ask(self.tokens))
            letters = sum(len(chunk.text) for chunk in reply.chunks if kind in chunk.kinds)
            crowded = "reasoning" in reply.kinds and letters < _ENOUGH_LETTERS
            if crowded and reply.finish_reason == "length" and self.tokens < MOST_TOKENS:
                self.tokens = min(4 * self.tokens, MOST_TOKENS)
        return self.replies[:count]

    def of_kind(self, kind: Kind) -> "Output | None":
        """The first way of asking that brings `kind`. Raises where the server refuses them all."""
        if any(kind in reply.kinds for reply in self.replies):
            return self
        taken, refusal = 0, None
        for fields in APIS[self.api].requests_for[kind]:
            other = replace(self, fields=fields, replies=[])
            try:
                reply = other._ask(_TO_SEE_REASONING if kind == "reasoning" else self.tokens, 1)
            except Rejected as error:
                refusal = error
                continue
            if kind in reply.kinds:
                return replace(other, replies=[reply])
            if (taken := taken + 1) == _TAKEN_IN_VAIN:
                break
        if refusal and not taken:
            raise refusal
        return None

    def _ask(self, tokens: int, attempts: int = MAX_ATTEMPTS) -> Reply:
        return self.endpoint.generate(
            (prompts.for_a_tool if "tools" in self.fields else prompts.varied)(self.rng),
            max_tokens=tokens,
            temperature=1.0,
            api=self.api,
            extra=self.fields,
            headers=self.headers,
            attempts=attempts,
        )
