import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

from sidelight.nucleus.match import _search
from sidelight.nucleus.match.search import LEVEL_FLOOR, LEVELS, correlated, within
from tests.nucleus.synthetic import index_of, prose


@pytest.fixture(scope="module", params=_search.paths())
def path(request):
    with patch("sidelight.nucleus.match.search.FASTEST", request.param):
        yield


every_path = pytest.mark.usefixtures("path")


def on_each_path(scan, shards, span, *arguments):
    """A corpus and its brute-force answer cost far more than a scan, so all paths share them."""
    with tempfile.TemporaryDirectory() as folder, spans_of(span):
        stored, found = index_of(Path(folder), *shards).shards, {}
        for name in _search.paths():
            with patch("sidelight.nucleus.match.search.FASTEST", name):
                found[name] = scan(stored, *arguments)
    return found.items()


def spans_of(tokens):
    return patch("sidelight.nucleus.match.search.SPAN_TOKENS", tokens)


def every_window(shards, steps):
    for number, shard in enumerate(shards):
        base = 0
        for sizes in shard.values():
            if len(sizes) >= steps:
                for offset, window in enumerate(sliding_window_view(sizes, steps)):
                    yield (number, base + offset), window
            base += len(sizes)


@st.composite
def corpora(draw):
    """Shards of documents, and a trace that is a noisy copy of a stretch of them."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    low, high = draw(
        st.sampled_from([(1, 3), (1, 6000), (65_500, 65_600), (1, 65_536), (1, 300_000)])
    )
    lengths = st.lists(st.integers(1, 400), min_size=1, max_size=3)
    shards = [
        {f"d{n}": rng.integers(low, high, size) for n, size in enumerate(sizes)}
        for sizes in draw(st.lists(lengths, min_size=1, max_size=3))
    ]
    joined = np.concatenate([sizes for shard in shards for sizes in shard.values()])
    trace = joined[rng.integers(len(joined)) :][: draw(st.integers(1, 70))]
    noise = draw(st.sampled_from([0, 0.4, 25, 3000, 1e5]))
    return shards, trace + rng.normal(0, noise, len(trace)), draw(st.integers(50, 2000))


@settings(max_examples=120)
@given(corpora(), st.floats(0, 1))
def test_distance_search_equals_brute_force(corpus, quantile):
    shards, trace, span = corpus
    distances = {at: np.linalg.norm(w - trace) for at, w in every_window(shards, len(trace))}
    # The radius only just holds one window, which is where a wrong lower bound would show.
    edge = np.quantile([*distances.values()] or [5], quantile**4, method="lower")
    radius = edge * (1 + 1e-12)
    expected = {at: distance for at, distance in distances.items() if distance <= radius}
    for name, hits in on_each_path(within, shards, span, trace, radius):
        assert [(hit.shard, hit.position) for hit in hits] == list(expected), name
        np.testing.assert_allclose([h.score for h in hits], [*expected.values()], 1e-6, 1e-12)


@settings(max_examples=60)
@given(corpora(), st.floats(0.05, 0.95))
def test_correlation_search_equals_brute_force(corpus, threshold):
    shards, trace, span = corpus
    queries = np.stack([trace, trace[::-1]]) - trace.mean()
    queries /= np.linalg.norm(queries[0]) or 1
    exact = {}
    for at, window in every_window(shards, len(trace)):
        levels = LEVELS[np.minimum(window, len(LEVELS) - 1)].astype(float)
        for number, query in enumerate(queries):
            exact[*at, number] = query @ levels / max(levels.std(), LEVEL_FLOOR) / len(trace) ** 0.5
    for name, (hits, _) in on_each_path(correlated, shards, span, queries, threshold):
        found = {(hit.shard, hit.position, hit.query): hit.score for hit in hits}
        np.testing.assert_allclose([*found.values()], [exact[key] for key in found], 0, 1e-4)
        assert all(abs(r) >= threshold - 1e-4 for r in found.values()), name
        assert {key for key, r in exact.items() if abs(r) > threshold + 1e-4} <= set(found), name


@every_path
def test_power_is_the_sum_of_squared_correlations_cut_to_the_threshold(tmp_path):
    sizes, query = prose(5000), np.random.default_rng(1).normal(size=40)
    query = (query - query.mean()) / query.std() / 40**0.5
    r = np.array([np.corrcoef(w, query)[0, 1] for w in sliding_window_view(LEVELS[sizes], 40)])
    _, power = correlated(index_of(tmp_path, {"a": sizes}).shards, query[None], 0.3)
    assert power[0] == pytest.approx(np.minimum(r**2, 0.09).sum(), rel=1e-3)


@every_path
def test_sizes_that_differ_by_65536_are_not_confused(tmp_path):
    sizes = prose(500)
    index = index_of(tmp_path, {"low": sizes, "high": sizes + 65_536})
    assert [h.position for h in within(index.shards, sizes[9:99], 10)] == [9]
    assert [h.position for h in within(index.shards, sizes[9:99] + 65_536, 10)] == [509]


@pytest.mark.parametrize(
    ("stop", "trace", "order"),
    [(10, [1, 2], [0, 1]), (5, [1, 2], [0, 2]), (5, [1, np.nan], [0, 1]), (5, [], [])],
)
def test_the_kernel_refuses_to_read_outside_its_buffers(stop, trace, order):
    shard = np.zeros(10, np.uint16), np.zeros(0, np.uint8)
    with pytest.raises(ValueError, match="unfit"):
        _search.within("portable", *shard, 0, stop, np.array(trace, float), np.array(order), 1.0)
