"""How much the sizes of writes say about the text in them, when both are known."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import special, stats

from sidelight.stats.rank_sum import Block, rank_sum
from sidelight.stream.records import Reply

Integers = NDArray[np.int64]

_LEVELS = 16
_SHUFFLES = 50


@dataclass(frozen=True, slots=True)
class Writes:
    """The writes of one answer that can be compared with each other."""

    sizes: Integers
    lengths: Integers
    events: Integers


@dataclass(frozen=True, slots=True)
class LengthLeak:
    samples: int
    p_value: float
    bits: float
    """What a size says about the length."""
    length_bits: float
    """What there is to say: the entropy of the lengths."""
    exact: float
    """The share of lengths read exactly from sizes."""
    guessed: float
    """The share that always guessing the commonest length gets right."""
    overhead: int | None
    """Size minus length, where most writes agree on it."""


def escaped_length(text: str) -> int:
    """Bytes inside a JSON string: a line break or a quote takes two."""
    return len(json.dumps(text, ensure_ascii=False).encode(errors="replace")) - 2


def comparable_writes(reply: Reply) -> Writes:
    """The writes with text, less the first and last, which may carry the role or the ending.

    Where nearly all writes have one size, an observer cannot set any of those apart, so all count.
    """
    spoken = [chunk for chunk in reply.chunks if chunk.texts]
    chunks = spoken[1:-1]
    if spoken:
        size, count = Counter(chunk.size for chunk in reply.chunks).most_common(1)[0]
        if count > 0.75 * len(reply.chunks) and all(chunk.size == size for chunk in spoken):
            chunks = [chunk for chunk in reply.chunks if chunk.size == size and count > 1]
    rows = [(chunk.size, escaped_length(chunk.text), len(chunk.texts)) for chunk in chunks]
    return Writes(*np.array(rows, np.int64).reshape(-1, 3).T)


def measure_lengths(answers: Sequence[Writes], rng: np.random.Generator) -> LengthLeak:
    answers = [answer for answer in answers if len(answer.sizes)]
    if not answers:
        return LengthLeak(0, 1.0, 0.0, 0.0, 0.0, 0.0, None)
    lengths = np.concatenate([answer.lengths for answer in answers])
    overheads = [_overhead(answer) for answer in answers]
    # Envelopes differ between answers, by the length of an id for one, and observers allow for it.
    known = [overhead for overhead in overheads if overhead is not None]
    overhead = _commonest(np.array(known)) if 2 * len(known) > len(answers) else None
    sizes = np.concatenate(
        [
            answer.sizes - (0 if overhead is None else overhead if own is None else own)
            for answer, own in zip(answers, overheads, strict=True)
        ]
    )
    entropy = _entropy(lengths)
    exact = _held_out_exact(sizes, lengths) if overhead is None else np.mean(sizes == lengths)
    return LengthLeak(
        samples=len(sizes),
        p_value=rank_sum(block for answer in answers for block in _blocks(answer)).higher,
        bits=entropy * _explained(_levels(sizes), _levels(lengths), rng),
        length_bits=entropy,
        exact=float(exact),
        guessed=float(np.mean(lengths == _commonest(lengths))),
        overhead=overhead,
    )


def detectable_bits(samples: int, alpha: float) -> float | None:
    """What sizes of length plus normal noise must give away to be found nine times in ten."""
    if samples <= 3:
        return None
    reach = (special.ndtri(0.9) - special.ndtri(alpha)) / math.sqrt(samples - 3)
    correlation = math.tanh(reach) / 0.78  # what is kept by halving sizes and ranking lengths
    return -0.5 * math.log2(1 - correlation**2) if correlation < 1 else None


def _blocks(answer: Writes) -> Iterator[Block]:
    """Compare like with like: two padded events in one write are no sign of longer tokens."""
    for events in np.unique(answer.events):
        sizes = answer.sizes[answer.events == events]
        cuts, counts = np.unique(sizes, return_counts=True)
        if len(cuts) > 1:
            evenest = cuts[np.argmin(np.abs(np.cumsum(counts)[:-1] - len(sizes) / 2))]
            yield answer.lengths[answer.events == events].astype(np.float64), sizes > evenest


def _overhead(answer: Writes) -> int | None:
    residuals = answer.sizes - answer.lengths
    commonest = _commonest(residuals)
    agreeing = answer.lengths[residuals == commonest]
    return commonest if 2 * len(agreeing) > len(residuals) and np.ptp(agreeing) else None


def _commonest(values: Integers) -> int:
    return int(stats.mode(values).mode)


def _held_out_exact(sizes: Integers, lengths: Integers) -> float:
    """Guess each length as the commonest among the other writes of its size."""
    tables: dict[int, Counter[int]] = {}
    pairs = list(zip(sizes.tolist(), lengths.tolist(), strict=True))
    for size, length in pairs:
        tables.setdefault(size, Counter())[length] += 1
    fallback, hits = _commonest(lengths), 0
    for size, length in pairs:
        others = tables[size] - Counter([length])
        hits += length == (others.most_common(1)[0][0] if others else fallback)
    return hits / len(pairs)


def _levels(values: Integers) -> Integers:
    distinct, levels = np.unique(values, return_inverse=True)
    if len(distinct) <= _LEVELS:
        return levels
    return np.searchsorted(np.quantile(values, np.arange(1, _LEVELS) / _LEVELS), values)


def _entropy(values: Integers) -> float:
    return float(stats.entropy(np.unique(values, return_counts=True)[1], base=2))


def _explained(sizes: Integers, lengths: Integers, rng: np.random.Generator) -> float:
    """The share of the lengths' entropy that sizes remove, beyond what shuffled sizes do."""

    def left(given: Integers) -> float:
        return _entropy(given * _LEVELS + lengths) - _entropy(given)

    by_chance = float(np.mean([left(rng.permutation(sizes)) for _ in range(_SHUFFLES)]))
    return max(0.0, 1 - left(sizes) / by_chance) if by_chance > 1e-9 else 0.0
