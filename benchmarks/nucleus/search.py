"""Time the search against its peers, and from ten million to a billion positions.

    python benchmarks/nucleus/search.py make INDEX SCRATCH    # writes 2 GB
    python benchmarks/nucleus/search.py peers SCRATCH
    python benchmarks/nucleus/search.py scale SCRATCH

The positions are synthetic: runs of 16 sizes, resampled from the real ones in INDEX. Each query is
250 of them with normal noise of deviation 25, and the radius is INDEX's own U(N) − d(N).
"""

import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from threading import Event

import numpy as np

from sidelight.nucleus.index.manifest import Index
from sidelight.nucleus.index.runners import on_threads
from sidelight.nucleus.index.shard import Label
from sidelight.nucleus.match import fitting, matching
from sidelight.nucleus.match import search as scans
from sidelight.nucleus.match.calibration import CALIBRATION, Calibration, Noise
from sidelight.nucleus.match.search import FASTEST, within

SHARD_TOKENS, SHARDS, RUN, STEPS = 5_000_000, 200, 16, 250
NOISE = Noise(deviation=25)
OUT = Path(__file__).parents[1] / "out"


def make(real: Path, scratch: Path):
    source, rng = Index.open(real), np.random.default_rng(0)
    sizes = np.concatenate([d for shard in source.shards for d in shard.documents()])
    runs = np.lib.stride_tricks.sliding_window_view(sizes, RUN)
    index = Index.create(scratch, source.source)
    fitting.current(source).save(scratch / CALIBRATION)
    for number in range(SHARDS):
        drawn = runs[rng.integers(len(runs), size=SHARD_TOKENS // RUN)].ravel()
        index.add([Label(f"synthetic-{number}")], [drawn])


def opened(scratch: Path, shards: int):
    index = Index.open(scratch)
    first = index.manifest.model_copy(update={"shards": index.manifest.shards[:shards]})
    return Index(scratch, first), Calibration.load(scratch / CALIBRATION)


def queries(index, calibration, count):
    """Variable traces from the first shard, each with its position."""
    rng, mapped, found = np.random.default_rng(1), index.shards[0].map(), []
    while len(found) < count:
        at = int(rng.integers(SHARD_TOKENS - STEPS))
        trace = mapped.low[at : at + STEPS] + rng.normal(0, NOISE.deviation, STEPS)
        if not matching.abstention(trace, calibration, NOISE):
            found.append((at, trace))
    return found


def median_seconds(search, asked):
    """Each search must find its query's position. The first call only warms up."""
    times = []
    for at, trace in [asked[0], *asked]:
        start = time.perf_counter()
        positions = search(trace)
        times.append(time.perf_counter() - start)
        assert at in positions
    return float(np.median(times[1:]))


def peers(scratch: Path):
    import stumpy
    from scipy.signal import oaconvolve

    index, calibration = opened(scratch, 2)
    radius = calibration.bound(STEPS) - NOISE.bound(STEPS)
    asked = queries(index, calibration, 7)
    # The peers are given their best case: floats in memory, and all that no query changes.
    series = [shard.map().low.astype(np.float64) for shard in index.shards]
    norms = [oaconvolve(s * s, np.ones(STEPS), "valid") for s in series]

    def by_scipy(trace, n):
        squares = norms[n] - 2 * oaconvolve(series[n], trace[::-1], "valid")
        return np.flatnonzero(squares <= radius**2 - trace @ trace)

    def by_stumpy(trace, n):
        distances = stumpy.mass(trace, series[n], normalize=False, T_subseq_isfinite=finite)
        return np.flatnonzero(distances <= radius)

    finite = np.ones(len(norms[0]), bool)
    rows = []
    for threads, run in ((1, map), (len(os.sched_getaffinity(0)), on_threads)):

        def ours(trace, path=FASTEST, run=run):
            scans.FASTEST = path
            return [hit.position for hit in within(index.shards, trace, radius, run)]

        def peer(scan, run=run):
            return lambda trace: np.concatenate(list(run(partial(scan, trace), [0, 1])))

        assert ours(asked[0][1]) == peer(by_scipy)(asked[0][1]).tolist()
        searches = {
            "sidelight": (ours, 7),
            "sidelight, portable": (lambda trace, ours=ours: ours(trace, "portable"), 7),
            "oaconvolve": (peer(by_scipy), 7),
            "stumpy": (peer(by_stumpy), 1),
        }
        if FASTEST == "avx512":
            searches["sidelight, avx2"] = (lambda trace, ours=ours: ours(trace, "avx2"), 7)
        seconds = {name: median_seconds(s, asked[:n]) for name, (s, n) in searches.items()}
        ratios = {name: s / seconds["sidelight"] for name, s in seconds.items()}
        rows.append({"threads": threads, "seconds": seconds, "times_sidelight": ratios})
    return {"positions": index.tokens, "path": FASTEST, "radius": radius, "rows": rows}


def scale(scratch: Path):
    def watch_memory():
        peak = 0
        while not done.wait(0.02):
            status = Path("/proc/self/status").read_text()
            peak = max(peak, int(status.partition("RssAnon:")[2].split()[0]))
        return peak / 1024

    def at_size(shards):
        index, calibration = opened(scratch, shards)
        asked = queries(index, calibration, 7)

        def offsets(answer):
            others.append(len(answer.matches) - 1)
            return [match.offset for match in answer.matches]

        others = []
        by_distance = median_seconds(
            lambda trace: offsets(matching.by_distance(index, trace, calibration, NOISE)), asked
        )
        (at, trace), start = asked[0], time.perf_counter()
        assert at in offsets(matching.by_shape(index, trace))
        by_shape = time.perf_counter() - start
        seconds = {"distance": by_distance, "shape": by_shape}
        return {"positions": index.tokens, "seconds": seconds, "other_matches": sum(others)}

    done = Event()
    with ThreadPoolExecutor(1) as pool:
        peak = pool.submit(watch_memory)
        try:
            rows = [at_size(shards) for shards in (2, 20, 200)]
        finally:
            done.set()
    return {"threads": len(os.sched_getaffinity(0)), "private_mib": peak.result(), "rows": rows}


if __name__ == "__main__":
    step = sys.argv[1]
    if result := {"make": make, "peers": peers, "scale": scale}[step](*map(Path, sys.argv[2:])):
        OUT.mkdir(exist_ok=True)
        (OUT / f"nucleus-{step}.json").write_text(json.dumps(result))
        print(json.dumps(result, indent=1))
