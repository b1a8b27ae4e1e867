"""Score post-length passages of an indexed corpus alone, without the text that precedes them.

    cd CORPUS && python benchmarks/nucleus/passages.py INDEX OUT

CORPUS is the folder from which INDEX was made. OUT becomes an index of the passages, in which
`record` is the token offset of each in its document. Passages start a sentence, and none overlap.
"""

import sys
from pathlib import Path

import numpy as np

from sidelight.files.disk import read_text
from sidelight.nucleus.index.indexer import score
from sidelight.nucleus.index.manifest import Index
from sidelight.nucleus.index.scorer import Scorer
from sidelight.nucleus.index.shard import Label

COUNT, LENGTH = 100, 250


def main(index: Index, out: Path) -> None:
    scorer = Scorer.load(index.source.model, index.source.top_p)
    [stop], passages = scorer.encode("."), []
    for name in (label.name for shard in index.shards for label in shard.labels()):
        tokens = scorer.encode(read_text(Path(name)))
        starts = np.flatnonzero(tokens[: -LENGTH - 1] == stop) + 1
        _, firsts = np.unique(starts // LENGTH, return_index=True)
        for start in starts[firsts][2::2].tolist():
            passages.append((Label(name, start), tokens[start : start + LENGTH]))
    chosen = np.random.default_rng(0).choice(len(passages), COUNT, replace=False)
    labels, texts = zip(*(passages[n] for n in chosen), strict=True)
    sizes = score(texts, scorer)
    Index.create(out, scorer.source).add(labels, sizes)


if __name__ == "__main__":
    main(Index.open(Path(sys.argv[1])), Path(sys.argv[2]))
