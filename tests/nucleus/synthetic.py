"""Indexes of made-up sizes that are distributed roughly like those of prose."""

import numpy as np

from sidelight.nucleus.index.manifest import Index
from sidelight.nucleus.index.shard import Label
from sidelight.nucleus.sizes.source import Source

SOURCE = Source(model="made-up", weights="w", tokenizer="t", top_p=0.9, window=64)


def prose(count, seed=0):
    return (np.random.default_rng(seed).gamma(0.5, 1200, count) + 1).astype(np.int64)


def index_of(folder, *shards, source=SOURCE):
    """Each shard is a dictionary from document name to sizes."""
    index = Index.create(folder, source)
    for shard in shards:
        index.add([Label(name) for name in shard], [np.asarray(s) for s in shard.values()])
    return index


def contents(index):
    return {
        (label.name, label.record): sizes.tolist()
        for shard in index.shards
        for label, sizes in zip(shard.labels(), shard.documents(), strict=True)
    }


def words(count, seed=0):
    """Text for the tiny model, one token a word."""
    return " ".join(f"w{n}" for n in np.random.default_rng(seed).integers(500, size=count))
