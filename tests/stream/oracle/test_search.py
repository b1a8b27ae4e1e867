import numpy as np
import pytest

from sidelight.stream.oracle.routes import ALPHABET, POOL, Frame
from sidelight.stream.oracle.search import Evidence, search, signal_to_noise, sweep


def recoveries(latency, runs=40, max_probes=96):
    """Tokens right and probes used in each run, where `latency(rng, right)` times one guess."""
    rng = np.random.default_rng(0)
    for _ in range(runs):
        canary = "".join(rng.choice(list(ALPHABET), 4))
        evidence = Evidence(*([latency(rng, right) for _ in range(32)] for right in (True, False)))

        def probe(known, guess, canary=canary):
            return latency(rng, canary.startswith(known + guess))

        found = search(probe, evidence, rng, max_probes)
        yield sum(a == b for a, b in zip(found.tokens, canary, strict=True)), len(found.probes)


def test_a_clean_gap_takes_fewer_probes_than_the_sweep():
    right, probes = zip(*recoveries(lambda rng, hit: rng.normal(0 if hit else 14, 1)), strict=True)
    assert set(right) == {4}
    assert np.median(probes) < 64


@pytest.mark.parametrize(
    "latency",
    [
        lambda rng, hit: rng.normal(0 if hit else 14, 7),
        lambda rng, hit: 0 if hit else 80 * (rng.random() < 0.5),
        lambda rng, hit: rng.normal(0 if hit else 14, 1) + 500 * (rng.random() < 0.1),
    ],
    ids=["jitter", "ticks", "stalls"],
)
def test_noise_costs_probes_but_not_the_canary(latency):
    assert np.mean([right == 4 for right, _ in recoveries(latency, max_probes=2000)]) >= 0.9


def test_without_a_gap_the_search_is_at_chance_and_keeps_to_its_limit():
    right, probes = zip(*recoveries(lambda rng, hit: rng.normal(14, 1)), strict=True)
    assert np.mean(right) < 0.6
    assert max(probes) <= 96


def test_the_sweep_takes_64_probes_and_slides_on_what_it_found():
    found = sweep(
        lambda known, guess: not "c0fe".startswith(known + guess), np.random.default_rng(0)
    )
    assert (found.tokens, len(found.probes)) == ("c0fe", 64)


def test_identical_latencies_are_no_evidence():
    assert Evidence([0.08] * 8, [0.08] * 8)(0.0) == 0
    assert signal_to_noise([0.08] * 8, [0.08] * 8) == 0
    assert signal_to_noise([0, 2], [3, 5]) == 3


def test_a_frame_holds_no_token_of_the_alphabet_but_the_canary():
    frame = Frame.random(POOL, np.random.default_rng(0))
    assert [c for c in frame.around("c0fe") if c in ALPHABET] == list("c0fe")
    assert frame.around("c0fe").startswith(frame.before("c0") + "f\n")
