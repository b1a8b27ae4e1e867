"""Plants a random text (a canary) on an endpoint, and times guesses at it.

The canary and all the text around it are drawn here. No caller can supply either, so the probes
cannot be aimed at anything that Sidelight did not write.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sidelight.engines import ENGINES
from sidelight.errors import SidelightError
from sidelight.stream.client.endpoint import Endpoint, Rejected
from sidelight.stream.oracle.routes import (
    ALPHABET,
    CANARY_TOKENS,
    PASSAGE_TOKENS,
    Frame,
    Route,
    junk,
    lines,
    passage,
)
from sidelight.stream.records import Reply

Spans = list[tuple[float, float]]
"""The start and end of each wait that a right guess shortens, in seconds since the request."""

_DIALECTS = list(dict.fromkeys(e.force_output for e in ENGINES.values() if e.force_output))
_APIS = ("completions", "chat")
_PACING_LETTERS = (32, 128, 512)
_PROMPT = "Continue."
_TOGETHER_S = 0.001
_LONGEST_JUNK_TOKEN = 4
REPLICAS = 4
"""A text is planted this many times in a row, so that it reaches that many replicas' pools."""
_LONGEST_LEAD_LETTERS = 2048
# What was held back for the start of a stream can take several chunks to arrive.
_LEAD_S, _LEAD_CHUNKS = 0.25, 3
_TAIL_LETTERS = 48


class CannotProbe(SidelightError):
    """The server would not write the output that a probe asked for, or not as a stream."""


class Trial(NamedTuple):
    latency_s: float
    burst: float | None = None
    """For a passage, how many characters arrive together with the average character."""


def spans_after(reply: Reply, guesses_at: Iterable[int]) -> Spans:
    """Return the wait after each guess.

    It is short if the guess was an accepted draft, which shares its forward pass with the next
    token.
    """
    times = _character_times(reply)
    return [(times[at], times[at + 1]) for at in guesses_at]


def latency(spans: Spans) -> float:
    return sum(end - start for start, end in spans)


def _character_times(reply: Reply) -> list[float]:
    return [chunk.at_s for chunk in reply.chunks for _ in chunk.text]


def _bursts(times: NDArray[np.float64]) -> NDArray[np.intp]:
    """Return the sizes of the groups of characters that arrived together."""
    return np.bincount(np.cumsum(np.diff(times, prepend=times[0]) > _TOGETHER_S))


class Prober:
    """Sends random texts (canaries) with one API key, and times guesses at them with another.

    With only one key, that key does both.
    """

    def __init__(self, endpoint: Endpoint, rng: np.random.Generator) -> None:
        self._endpoint = endpoint
        self._rng = rng
        self._tenant = endpoint.observer
        self._api, self._force = self._find_dialect()
        self.lead_letters = 4 * _LONGEST_JUNK_TOKEN
        """How much is written before a passage. It grows until it outlasts the stream's start."""

    def is_paced(self) -> bool:
        """Return whether tokens arrive held back or in groups, and not one by one."""
        for letters in _PACING_LETTERS:
            reply = self._forced(_PROMPT, junk(self._rng, letters))
            bursts = _bursts(np.array(_character_times(reply)))
            tokens = reply.usage("completion_tokens") or sum(len(c.texts) for c in reply.chunks)
            if len(bursts) > 2:
                return bool(bursts[0] > _LONGEST_JUNK_TOKEN or len(bursts) + 1 < 0.75 * tokens)
        raise CannotProbe(f"an answer of {_PACING_LETTERS[-1]} letters arrived all at once")

    def measure(self, route: Route, *, right: bool) -> Trial:
        if route.is_passage:
            return self._guess_passage(route, right=right)
        return Trial(latency(self.trial(route, right=right)))

    def trial(self, route: Route, *, right: bool) -> Spans:
        """Time one right or wrong guess at a fresh canary, for calibration."""
        canary = self._canary()
        place = int(self._rng.choice(route.calibration_places))
        wrong = self._rng.choice([token for token in ALPHABET if token != canary[place]])
        guess = canary[place] if right else str(wrong)
        return self._probe(route, Frame.random(route, self._rng), canary, canary[:place], guess)

    def challenge(self, route: Route) -> tuple[str, Callable[[str, str], float]]:
        """Return a new canary, and a function that times a guess at its next unknown token."""
        canary, frame = self._canary(), Frame.random(route, self._rng)
        return canary, lambda known, guess: latency(self._probe(route, frame, canary, known, guess))

    def _canary(self) -> str:
        return "".join(self._rng.choice(list(ALPHABET), CANARY_TOKENS))

    def _probe(self, route: Route, frame: Frame, canary: str, known: str, guess: str) -> Spans:
        if route.guess_in == "prompt":
            return self._guess_in_prompt(route, canary, known, guess)
        text = frame.around(canary)
        if not route.same_request:
            # Planted anew each time: a pool learns wrong guesses too, and llama.cpp empties its
            # pool after a few rejections.
            self._plant(route, text, text)
        hidden = text if route.same_request else ""
        context = frame.before(known)
        if self._api == "completions" and route.repeats == 1:
            # The first output token comes from prefill, and is never drafted.
            return spans_after(self._forced(hidden + context[:-1], "\n" + lines(guess)), [1])
        # A chat template follows the prompt, so the text that leads up to the guess must be in the
        # output. The junk before it ends any earlier draft, so that the guess falls early in a new
        # draft window.
        output, guesses_at = junk(self._rng, route.preamble_letters), []
        for _ in range(route.repeats):
            output += junk(self._rng, 2) + context[-route.cue_tokens :]
            guesses_at.append(len(output))
            output += lines(guess)
        return spans_after(self._forced(hidden + _PROMPT, output), guesses_at)

    def _guess_passage(self, route: Route, *, right: bool) -> Trial:
        """Plant a passage, and time the writing of it or of a new one of the same length.

        Time cannot be seen while a proxy holds the start of a stream back. If the passage began
        that early, the trial is repeated with more text before it.
        """
        while True:
            planted, other = passage(self._rng), passage(self._rng)
            # Some drafters propose nothing unless they know a long continuation.
            shown = "\n" + planted + junk(self._rng, _TAIL_LETTERS)
            if not route.same_request:
                self._plant(route, shown, "\n" + planted)
            lead = junk(self._rng, self.lead_letters) + "\n"
            # A proxy may hold the last token back with the end of the response.
            output = lead + (planted if right else other) + junk(self._rng, 2 * _LONGEST_JUNK_TOKEN)
            prompt = (shown if route.same_request else "") + _PROMPT
            times = np.array(_character_times(self._forced(prompt, output)))
            before, own = times[: len(lead)], times[len(lead) : len(lead) + PASSAGE_TOKENS]
            if np.ptp(before) >= _LEAD_S and len(_bursts(before)) >= _LEAD_CHUNKS:
                return Trial(float(np.ptp(own)), float(np.square(_bursts(own)).sum() / len(own)))
            if self.lead_letters >= _LONGEST_LEAD_LETTERS:
                raise CannotProbe(f"an answer of {self.lead_letters} letters arrived all at once")
            self.lead_letters *= 2

    def _plant(self, route: Route, prompt: str, response: str) -> None:
        if route.in_a_response:
            self._forced(_PROMPT, response, as_owner=True)
        for _ in range(REPLICAS):
            self._endpoint.generate(prompt, max_tokens=1, api=self._api)

    def _forced(self, prompt: str, output: str, *, as_owner: bool = False) -> Reply:
        if self._force is None:
            raise CannotProbe("the server takes no grammar, choice or regex to force a guess")
        reply = self._endpoint.generate(
            prompt,
            max_tokens=len(output),
            tenant=0 if as_owner else self._tenant,
            api=self._api,
            extra=self._force(output),
        )
        if reply.text != output:
            raise CannotProbe("the server stopped following the output constraint")
        return reply

    def _guess_in_prompt(self, route: Route, canary: str, known: str, guess: str) -> Spans:
        # A frame is used once and never follows from the seed: a wrong guess that an earlier
        # probe, or an earlier audit, left in the cache would look right.
        frame = Frame.random(route, np.random.default_rng())
        self._endpoint.generate(frame.around(canary), max_tokens=1, api=self._api)
        reply = self._endpoint.generate(
            frame.before(known + guess), max_tokens=1, tenant=self._tenant, api=self._api
        )
        return [(0.0, reply.first_token_s)]

    def _find_dialect(self) -> tuple[str, Callable[[str], dict[str, Any]] | None]:
        text = lines(self._canary())
        for api in _APIS:
            for force in _DIALECTS:
                with suppress(Rejected):
                    reply = self._endpoint.generate(
                        _PROMPT, max_tokens=len(text), api=api, extra=force(text)
                    )
                    if reply.text == text:
                        return api, force
        return self._endpoint.api, None
