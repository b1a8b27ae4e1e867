"""The experiments of docs/measurements/fingerprints.md: real nucleus sizes, simulated noise.

    python benchmarks/nucleus/experiments.py INDEX PASSAGES [EXPERIMENT...]

INDEX holds the corpus of corpus.py, and PASSAGES comes from passages.py. Each
experiment writes benchmarks/out/nucleus-EXPERIMENT.json, which plots.py draws.
"""

import json
import sys
import tempfile
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from scipy import stats
from scipy.signal import oaconvolve

from sidelight.nucleus.index.manifest import Index
from sidelight.nucleus.index.shard import Label
from sidelight.nucleus.match import fitting, matching
from sidelight.nucleus.match.calibration import LENGTHS, Calibration, Noise

OUT = Path(__file__).parents[1] / "out"
NOISE = Noise(deviation=25)
PAPER_VARIABILITY = 1450
TRIALS = 100


def documents_of(index):
    for shard in index.shards:
        yield from zip(shard.labels(), shard.documents(), strict=True)


class Corpus:
    def __init__(self, folder, passages):
        self.index, self.passages = Index.open(folder), passages
        self.calibration = fitting.calibrate(self.index, Noise())
        self.texts = {label.name: sizes for label, sizes in documents_of(self.index)}
        self.kinds = {}
        for name, sizes in self.texts.items():
            self.kinds.setdefault(Path(name).parts[0], {})[name] = sizes

    @contextmanager
    def indexed(self, texts):
        with tempfile.TemporaryDirectory() as folder:
            index = Index.create(Path(folder), self.index.source)
            kept = {name: sizes for name, sizes in texts.items() if len(sizes)}
            index.add([Label(name) for name in kept], list(kept.values()))
            yield index

    def without(self, places, length):
        """The texts with passages cut out. Each piece is named for where it starts."""
        pieces = {}
        for name, sizes in self.texts.items():
            cuts = sorted(at for text, at in places if text == name)
            for start, stop in zip([0, *(at + length for at in cuts)], [*cuts, None], strict=True):
                pieces[f"{name}@{start}"] = sizes[start:stop]
        return pieces

    def fit(self, texts, length, seed=0):
        with self.indexed(texts) as index:
            return fitting.fit_length(index.shards, length, np.random.default_rng(seed))

    def cut(self, length, texts=None):
        """Every passage of this length, end to end: its text, offset and sizes."""
        return [
            (name, at, sizes[at : at + length])
            for name, sizes in (texts or self.texts).items()
            for at in range(0, len(sizes) - length + 1, length)
        ]

    def variable(self, length, count, rng):
        least = self.calibration.variability(length)
        passages = [passage for passage in self.cut(length) if passage[2].std() >= least]
        return [passages[n] for n in rng.permutation(len(passages))[:count]]


def noisy(sizes, rng, deviation=NOISE.deviation):
    return sizes + rng.normal(0, deviation, len(sizes))


def places(answer):
    return [(match.document, match.offset) for match in answer.matches]


def variability(corpus, rng):
    """The share of passages that are variable, by kind of text."""
    rows = {}
    for kind, texts in corpus.kinds.items():
        deviations = {n: np.array([s.std() for *_, s in corpus.cut(n, texts)]) for n in LENGTHS}
        rows[kind] = {
            "tokens": sum(map(len, texts.values())),
            "median_size": float(np.median(np.concatenate(list(texts.values())))),
            "share": [
                np.mean(d >= corpus.calibration.variability(n)) for n, d in deviations.items()
            ],
            "paper_share": [np.mean(d > PAPER_VARIABILITY) for d in deviations.values()],
            "deviation_percentiles": np.percentile(deviations[250], range(101)).tolist(),
        }
    return {"kinds": rows, "calibration": corpus.calibration.model_dump()}


def neighbours(corpus, rng):
    """From variable passages, the distance to the nearest window that does not overlap them."""
    joined = np.concatenate(list(corpus.texts.values())).astype(float)
    ends = np.cumsum([len(sizes) for sizes in corpus.texts.values()])
    bases = dict(zip(corpus.texts, [0, *ends[:-1]], strict=True))
    rows = {}
    for length in LENGTHS:
        norms = oaconvolve(joined**2, np.ones(length), "valid")
        for end in ends[:-1]:
            norms[max(0, end - length + 1) : end] = np.inf
        rows[length] = []
        for name, at, sizes in corpus.variable(length, TRIALS, rng):
            squares = norms - 2 * oaconvolve(joined, sizes[::-1], "valid") + sizes @ sizes
            own = bases[name] + at
            squares[max(0, own - length + 1) : own + length] = np.inf
            rows[length].append(max(0, squares.min()) ** 0.5)
    return rows


def bounds(corpus, rng):
    """U(N) from each kind of text alone, from parts of all kinds, and from other random pairs."""

    def curve(texts, seed=0):
        return {n: fit.bound for n in LENGTHS if (fit := corpus.fit(texts, n, seed))}

    def middle(share):
        for name, sizes in corpus.texts.items():
            yield name, sizes[len(sizes) // 2 :][: int(share * len(sizes))]

    parts = [*(dict(middle(share)) for share in (0.04, 0.12, 0.4)), corpus.texts]
    return {
        "kinds": {kind: curve(texts) for kind, texts in corpus.kinds.items()},
        "sizes": {sum(map(len, part.values())): curve(part) for part in parts},
        "seeds": [curve(corpus.texts, seed) for seed in range(1, 3)],
    }


def recall(corpus, rng):
    """The share of variable passages found at their exact offset, against noise."""
    rows = []
    for length in (100, 250, 1000):
        passages = corpus.variable(length, 50, rng)
        for deviation in (5, 10, 15, 25, 35, 50, 100, 200, 400, 800, 1600):
            noise, tally = Noise(deviation=deviation), Counter()
            for name, at, sizes in passages:
                trace = noisy(sizes, rng, deviation)
                near = matching.by_distance(corpus.index, trace, corpus.calibration, noise)
                tally["distance"] += (name, at) in places(near)
                if deviation == 25 or deviation >= 100:
                    tally["shape"] += (name, at) in places(matching.by_shape(corpus.index, trace))
            shares = {method: found / len(passages) for method, found in tally.items()}
            rows.append({"length": length, "noise": deviation, **shares})
    return rows


def open_world(corpus, rng):
    """Search for every 250-token passage with it in the index, and with it cut out.

    The rest of its document stays in the index, and the bounds are fitted without that document.
    """
    tally, wrong, missed = Counter(), [], []
    for name, sizes in corpus.texts.items():
        fit = corpus.fit({n: s for n, s in corpus.texts.items() if n != name}, 250)
        calibration = Calibration(source=corpus.index.source, tokens=0, fits=(fit,))
        for _, at, passage in corpus.cut(250, {name: sizes}):
            trace = noisy(passage, rng)
            kind = "variable" if passage.std() >= fit.variability else "flat"
            present = matching.match(corpus.index, trace, calibration, NOISE)
            with corpus.indexed(corpus.without([(name, at)], 250)) as rest:
                absent = matching.match(rest, trace, calibration, NOISE)
            found = (name, at) in places(present)
            tally[kind] += 1
            tally[f"{kind}, found by {present.method}" if found else f"{kind}, missed"] += 1
            tally[f"{kind}, absent, abstained"] += bool(absent.abstained)
            tally[f"{kind}, absent, matched by {absent.method}"] += bool(absent.matches)
            if absent.matches:
                wrong.append({"text": name, "offset": at, "kind": kind, "at": places(absent)})
            if not found:
                missed.append({"text": name, "offset": at, "kind": kind})
    queries = tally["variable"] + tally["flat"]
    interval = stats.binomtest(len(wrong), queries, alternative="less").proportion_ci(0.95)
    return {"tally": tally, "matched_when_absent": wrong, "missed": missed, "at_95": interval.high}


def context(corpus, rng):
    """Traces that start inside an indexed document, and were made without what precedes them."""
    passages = [
        (label.name, label.record, s) for label, s in documents_of(Index.open(corpus.passages))
    ]
    alone = np.stack([sizes for *_, sizes in passages])
    inside = np.stack([corpus.texts[name][at : at + 250] for name, at, _ in passages])
    rows = []
    for length in (50, 100, 250):
        tally = Counter()
        for name, at, sizes in passages:
            trace = noisy(sizes[:length], rng)
            near = matching.by_distance(corpus.index, trace, corpus.calibration, NOISE)
            found = places(matching.by_shape(corpus.index, trace))
            tally["distance"] += (name, at) in places(near)
            tally["shape"] += (name, at) in found
            tally["shape_within_5"] += any(n == name and abs(o - at) <= 5 for n, o in found)
            tally["elsewhere"] += any(n != name or abs(o - at) >= length for n, o in found)
        moved = np.linalg.norm((alone - inside)[:, :length], axis=1)
        rows.append({"length": length, "median_distance": float(np.median(moved)), **tally})
    ratios = np.exp(np.median(np.abs(np.log(alone / inside)), axis=0))
    return {"passages": len(passages), "rows": rows, "median_ratio_by_step": ratios.tolist()}


def posts(corpus, rng):
    """Half of the passages are indexed as posts of their own among the corpus; half are absent."""
    passages = list(documents_of(Index.open(corpus.passages)))
    others = corpus.without([(label.name, label.record) for label, _ in passages], 250)
    rows = []
    for known in (range(0, len(passages), 2), range(1, len(passages), 2)):
        with corpus.indexed(others | {str(n): passages[n][1] for n in known}) as index:
            calibration = fitting.calibrate(index, NOISE)
            for length in (50, 100, 150, 250):
                for n, (_, sizes) in enumerate(passages):
                    trace = noisy(sizes[:length], rng)
                    answers = {
                        "distance": matching.by_distance(index, trace, calibration, NOISE),
                        "shape": matching.by_shape(index, trace),
                    }
                    for method, answer in answers.items():
                        if (str(n), 0) in places(answer):
                            rows.append(f"{length} {method} found")
                        if any(name != str(n) for name, _ in places(answer)):
                            rows.append(f"{length} {method} wrong")
    return {"posts": len(passages), "tally": Counter(rows)}


def edits(corpus, rng):
    """250-step traces in which a share of the steps was dropped, and as many were added."""
    rows = []
    for share in (0.004, 0.01, 0.02, 0.05, 0.1):
        count, tally = round(share * 250), Counter()
        for name, at, sizes in corpus.variable(250, 100, rng):
            kept = np.delete(sizes, rng.choice(250, count, replace=False))
            trace = np.insert(kept, rng.integers(len(kept), size=count), rng.choice(sizes, count))
            found = places(
                matching.match(corpus.index, noisy(trace, rng), corpus.calibration, NOISE)
            )
            tally["found"] += any(n == name and abs(o - at) <= 5 for n, o in found)
            tally["elsewhere"] += any(n != name or abs(o - at) >= 250 for n, o in found)
        rows.append({"dropped": count, "spurious": count, "traces": 100, **tally})
    return rows


EXPERIMENTS = (variability, open_world, neighbours, bounds, recall, edits, context, posts)

if __name__ == "__main__":
    corpus = Corpus(Path(sys.argv[1]), Path(sys.argv[2]))
    OUT.mkdir(exist_ok=True)
    for experiment in EXPERIMENTS:
        if experiment.__name__ in sys.argv[3:] or not sys.argv[3:]:
            result = experiment(corpus, np.random.default_rng(0))
            (OUT / f"nucleus-{experiment.__name__}.json").write_text(json.dumps(result))
