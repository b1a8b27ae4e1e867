"""The probing methods ("routes") that test a guess at a canary, and the text that each sends."""

from dataclasses import dataclass, replace
from string import ascii_letters, ascii_uppercase
from typing import Literal, Self

import numpy as np

ALPHABET = "0123456789abcdef"
CANARY_TOKENS = 4
_LABELS = "ghijklmnopqrstuvwxyz"
_REPEATS = 8
PASSAGE_TOKENS = 2 * len(ascii_letters)
_LONGEST_MATCH_TOKENS = 25
_PASSAGE_GUESSES = (PASSAGE_TOKENS - _LONGEST_MATCH_TOKENS) // 2
"""The fewest forward passes that a drafter saves on a passage: one for every two tokens."""


@dataclass(frozen=True)
class Route:
    name: str
    guess_in: Literal["output", "prompt"]
    """Whether the guess is placed in the forced output or in the prompt.

    Guesses in the output share one prompt, so no prefix cache can tell them apart. A guess in the
    prompt asks for one token, so nothing is drafted.
    """
    same_request: bool = False
    """The canary is in the probe's own prompt, as a hidden system prompt would be."""
    in_a_response: bool = False
    """The canary is also planted as a response, which is all that some pools keep."""
    lead_lines: int = 2
    label_lines: int = 1
    tail_lines: int = 0
    cue_tokens: int = 3
    """How many tokens before a guess go in the output, if the prompt cannot end with them."""
    repeats: int = 1
    """How many guesses one request makes."""
    preamble_letters: int = 0
    is_passage: bool = False
    """The request writes a whole planted passage, so every character of it is a guess."""

    @property
    def source(self) -> tuple[str, bool]:
        """Routes with the same source look for the same leak."""
        return self.guess_in, self.same_request

    @property
    def calibration_places(self) -> range:
        """The canary positions to calibrate on.

        A prompt route uses only the first, because its latency includes prefill and so depends on
        the prompt's length.
        """
        return range(1 if self.guess_in == "prompt" else CANARY_TOKENS)

    def repeated(self, preamble_letters: int = 0) -> Self:
        """Return a version of this route that repeats the guess, so that small savings add up.

        This recovers a canary from a paced or noisy stream. The preamble keeps the engine busy
        until any first-token delay is over.
        """
        name = f"{self.name}-repeated"
        return replace(self, name=name, repeats=_REPEATS, preamble_letters=preamble_letters)

    def passage(self) -> Self:
        """Return a version of this route that guesses a whole passage at once.

        The savings add up in one wait, so they show even on a stream that is sent on a slow clock.
        It can tell whether there is a leak, but cannot search for a canary.
        """
        return replace(
            self,
            name=f"{self.name}-passage",
            repeats=_PASSAGE_GUESSES,
            in_a_response=True,
            is_passage=True,
        )


POOL = Route("pool", "output")
CONTEXT = Route("context", "output", same_request=True)
# llama.cpp's ngram-mod by default needs 24 tokens to match, and 48 to follow.
LONG_POOL = Route("long-pool", "output", lead_lines=13, tail_lines=24, cue_tokens=25)
# vLLM's suffix decoding shares only responses between requests.
RESPONSE_POOL = Route("response-pool", "output", in_a_response=True)
# The label after a right guess is cached too, and spans a 16-token block of a paged cache.
PREFIX = Route("prefix", "prompt", lead_lines=8, label_lines=8)

SOURCES = ((POOL, LONG_POOL, RESPONSE_POOL), (CONTEXT,))
"""The routes that guess in the output, grouped by where the canary is.

The check stops at the first that leaks, so the routes that cross keys come first.
"""


@dataclass(frozen=True)
class Frame:
    """The text around a canary, which the prober knows: a lead, and a label before each token.

    Everything is one character a line. Tokenizers do not merge across a newline, so constrained
    decoding has only one way to spell a guess.
    """

    lead: str
    labels: tuple[str, ...]
    tail: str

    @classmethod
    def random(cls, route: Route, rng: np.random.Generator) -> Self:
        def filler(lines: int) -> str:
            return "".join(rng.choice(list(ascii_uppercase), lines))

        # Distinct labels keep a short n-gram from matching at the wrong place in the canary.
        marks = rng.choice(list(_LABELS), CANARY_TOKENS + 1, replace=False)
        labels = tuple(filler(route.label_lines - 1) + mark for mark in marks)
        return cls(filler(route.lead_lines), labels, filler(route.tail_lines))

    def before(self, known: str) -> str:
        """Return the planted text up to the canary token that follows the `known` tokens."""
        pairs = zip(known, self.labels[1:], strict=False)
        return lines(self.lead + self.labels[0] + "".join(token + label for token, label in pairs))

    def around(self, canary: str) -> str:
        return self.before(canary) + lines(self.tail)


def lines(characters: str) -> str:
    return "".join(f"{character}\n" for character in characters)


def passage(rng: np.random.Generator) -> str:
    """Return all the letters in a random order, with a random digit after each.

    Tokenizers keep letters and digits apart, so each character is a token. No letter occurs twice,
    so a drafter that has seen the passage can follow it, and one that has not can predict nothing.
    """
    letters = rng.permutation(list(ascii_letters))
    return "".join(f"{letter}{rng.integers(10)}" for letter in letters)


def junk(rng: np.random.Generator, letters: int) -> str:
    """Text that no drafter can guess."""
    return "".join(rng.choice(list(ascii_uppercase + _LABELS), letters))
