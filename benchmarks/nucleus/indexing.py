"""Measure the share of indexing time that the model's forward pass takes.

    python benchmarks/nucleus/indexing.py SECONDS INDEX PATH...

Does what `fingerprint index PATH... --out INDEX` does, resuming included, for about SECONDS. All of
it is timed except importing and loading the model, which does not grow with the corpus.
"""

import json
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

from sidelight.nucleus.index import scorer
from sidelight.nucleus.index.corpus import corpus_files, read_documents
from sidelight.nucleus.index.indexer import build


def main(limit_s: float, folder: Path, paths: list[str]):
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # as the command does
    began = time.perf_counter()
    scoring = scorer.Scorer.load("distilgpt2", 0.9)
    model, marks, tokens = scorer._loaded(scoring.location)[0], [], []
    model.register_forward_pre_hook(lambda *_: marks.append(-time.perf_counter()))
    model.register_forward_hook(lambda *_: marks.append(time.perf_counter()))

    def until_the_limit(function, batches):
        for batch in batches:
            if time.perf_counter() - began > limit_s:
                raise TimeoutError
            tokens.append(sum(window.scored_count for window in batch))
            yield function(batch)

    start = time.perf_counter()
    documents = read_documents(corpus_files(paths, leave_out=folder), "text")
    with suppress(TimeoutError):
        build(folder, documents, scoring, until_the_limit)
    seconds = time.perf_counter() - start
    result = {
        "tokens": sum(tokens),
        "loading_seconds": start - began,
        "indexing_seconds": seconds,
        "forward_share": sum(marks) / seconds,
        "tokens_a_second": sum(tokens) / seconds,
    }
    print(json.dumps(result, indent=1))


if __name__ == "__main__":
    main(float(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
