import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sidelight.lab.builtin.decoding import Decoder, chooser
from sidelight.lab.builtin.drafters import NgramPool, lookup_drafter

VOCABULARY = 7
PROMPT = [1, 2, 3]


def follows(tokens):
    return (3 * sum(tokens[-3:]) + len(tokens) // 5) % VOCABULARY


class Arithmetic:
    """A model whose next token is a function of its context. Keeps the shape of every pass."""

    def __init__(self):
        self.passes = []

    def logits(self, tokens, rows):
        self.passes.append((len(tokens), rows))
        ends = range(len(tokens) - rows + 1, len(tokens) + 1)
        return np.eye(VOCABULARY, dtype=np.float32)[[follows(tokens[:end]) for end in ends]]


def plain(prompt, count, stops=()):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(follows(tokens))
        if tokens[-1] in stops:
            break
    return tokens[len(prompt) :]


def always_wrong(context, count):
    return [(token + 1) % VOCABULARY for token in plain(context, count)]


def silent(context, count):
    return []


def decode(drafter, count=21, stops=(), choose=None, **options):
    decoder = Decoder(Arithmetic(), choose or chooser(0, 1, None), drafter, **options)
    return decoder, list(decoder.runs(PROMPT, count, stops))


def flat(runs):
    return [token for run in runs for token in run]


@given(
    seed=st.integers(0, 999),
    count=st.integers(0, 30),
    window=st.integers(0, 6),
    stops=st.sets(st.integers(0, VOCABULARY - 1), max_size=1),
    constant_time=st.booleans(),
    dummy_jobs=st.sampled_from([0, 0.5, 1]),
)
def test_any_drafts_give_plain_decoding(seed, count, stops, **options):
    rng = random.Random(seed)

    def erratic(context, count):
        drafted = plain(context, rng.randint(0, count))
        return [token if rng.random() < 0.7 else rng.randrange(VOCABULARY) for token in drafted]

    _, runs = decode(erratic, count, stops, dummy_rng=rng, **options)
    assert flat(runs) == plain(PROMPT, count, stops)


def test_drafts_do_not_change_a_sampled_answer():
    answers = [
        flat(decode(drafter, choose=chooser(0.4, 0.95, 5), window=4)[1])
        for drafter in (silent, plain, always_wrong)
    ]
    assert answers[0] == answers[1] == answers[2] != plain(PROMPT, 21)


@pytest.mark.parametrize(("window", "lengths"), [(4, [1, 5, 5, 5, 5]), (1, [1] + [2] * 10)])
def test_the_window_caps_each_accepted_run(window, lengths):
    decoder, runs = decode(plain, window=window)
    assert [len(run) for run in runs] == lengths
    assert decoder.accepted == decoder.drafted == 21 - len(lengths)


@pytest.mark.parametrize("constant_time", [True, False])
def test_only_constant_time_makes_the_same_passes_for_any_draft(constant_time):
    seen = set()
    for drafter in (plain, always_wrong, silent):
        decoder, runs = decode(drafter, window=4, constant_time=constant_time)
        seen.add((tuple(decoder.target.passes), tuple(map(len, runs))))
    assert len(seen) == (1 if constant_time else 3)


def test_dummy_jobs_add_passes_at_their_rate_and_break_up_runs():
    decoder, runs = decode(plain, 1001, window=4, dummy_jobs=0.25, dummy_rng=random.Random(0))
    assert 200 < len(decoder.target.passes) - 201 < 300
    assert {len(run) for run in runs} == {1, 2, 3, 4, 5}


def test_lookup_drafts_from_its_own_context_only():
    drafter = lookup_drafter()
    assert drafter([1, 2, 3, 4, 5], 3) == []
    assert drafter([1, 2, 3, 4, 5, 1, 2], 3) == [3, 4, 5]
    assert lookup_drafter()([9, 1, 2], 3) == []


def test_a_pool_prefers_the_longest_match_and_forgets_the_oldest():
    pool = NgramPool(capacity=8)
    pool.learn([1, 2, 3, 4])
    pool.learn([9, 2, 3, 5])
    assert (pool.draft([1, 2, 3], 1), pool.draft([8, 2, 3], 1)) == ([4], [5])
    pool.learn(range(20, 40))
    assert pool.draft([1, 2, 3], 1) == []
