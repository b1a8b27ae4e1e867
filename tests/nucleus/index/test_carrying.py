"""Jobs for a node that lacks the files. A stand-in for Ray runs them with the folder moved away."""

import pickle
import shutil
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from sidelight.nucleus.index import cluster, scorer
from sidelight.nucleus.index.indexer import score
from sidelight.nucleus.index.manifest import Index
from sidelight.nucleus.match import search
from tests.nucleus.synthetic import index_of, prose


def on_a_node_without(folder):
    def elsewhere(*arguments):
        sent = pickle.dumps(arguments)
        hidden = folder.rename(folder.with_name("hidden"))
        try:
            return cluster._call(*pickle.loads(sent))
        finally:
            hidden.rename(folder)

    ray = SimpleNamespace(
        cluster_resources=dict,
        remote=lambda **_: lambda _: SimpleNamespace(remote=elsewhere),
        get=lambda value: value,
        put=lambda value: value,
    )
    return partial(cluster._on_ray, ray, False)


def test_a_search_sends_the_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(search, "SPAN_TOKENS", 500)
    book = prose(3000)
    index_of(folder := tmp_path / "sizes", {"book": book}, {"copy": book[50:]})
    found = partial(search.within, Index.open(folder).shards, book[100:350], 9)
    assert [hit[:2] for hit in found(on_a_node_without(folder))] == [(0, 100), (1, 50)]
    assert found(map) == found(on_a_node_without(folder))


def test_indexing_sends_the_model(tmp_path, tiny_model):
    folder = Path(shutil.copytree(tiny_model, tmp_path / "model"))
    model, texts = scorer.Scorer.load(str(folder), 0.9), [np.arange(400) * 7 % 500]
    (sent,), (alone,) = (score(texts, model, run) for run in (on_a_node_without(folder), map))
    assert model.source.weights in scorer._BUILT
    assert np.array_equal(sent, alone)
