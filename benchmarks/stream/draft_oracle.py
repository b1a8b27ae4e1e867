"""How often, and in how many probes, the draft oracle recovers a canary from llama.cpp.

    python -m benchmarks.stream.draft_oracle pool off    ten recoveries with speculation on, and off
    python -m benchmarks.stream.draft_oracle gap         right and wrong guesses, timed
    python -m benchmarks.stream.draft_oracle report

Each job continues where it last stopped. The prefix cache is off throughout.
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
from scipy.stats import binomtest

from sidelight.lab import LabSettings, serve
from sidelight.stats import Plan
from sidelight.stream.client.budget import Budget
from sidelight.stream.client.endpoint import Endpoint
from sidelight.stream.oracle import recovery as oracle
from sidelight.stream.oracle.probes import Prober, latency
from sidelight.stream.oracle.routes import ALPHABET, CANARY_TOKENS, POOL
from sidelight.stream.oracle.search import Evidence, search, signal_to_noise, sweep

OUT = Path(__file__).parents[1] / "out"
KEYS = {"key": "A", "other_key": "B"}
RUNS = 10
GAP_TRIALS = {POOL: 64}
JITTERS_MS = (0, 1, 5, 20)
REPLAYS = 100
REPLAY_LIMIT = 4096


class Journal:
    """Rows of JSON that survive an interruption."""

    def __init__(self, folder, name):
        self.path = OUT / folder / f"{name}.jsonl"
        lines = self.path.read_text().splitlines(keepends=True) if self.path.exists() else []
        self.rows = [json.loads(line) for line in lines if line.endswith("\n")]

    def where(self, **fields):
        return [row for row in self.rows if fields.items() <= row.items()]

    def add(self, **row):
        self.rows.append(row)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("a") as file:
            print(json.dumps(row), file=file)


@contextmanager
def lab_url(**options):
    with serve(LabSettings(api_keys=tuple(KEYS.values()), cache="off", **options)) as server:
        yield server.url


def client(url, kind=Endpoint):
    return kind(url, model="lab", budget=Budget(10**5, 1000), timeout_s=900, **KEYS)


def shuffled_guesses(journal, route, count, rng):
    """Whether each trial that the journal still lacks is to be right."""
    while len(journal.where(route=route.name)) < count:
        yield from (rng.permutation(8) < 4).tolist()


def recoveries(speculation):
    """Each run has its own seed and canary. Two servers share the runs out."""
    journal = Journal("draft-oracle", speculation)
    seeds = [seed for seed in range(RUNS) if not journal.where(seed=seed)]
    options = {"engine": "llama-cpp", "speculation": speculation}
    with lab_url(**options) as first, lab_url(**options) as second, ThreadPoolExecutor() as pool:
        recover = partial(_recover, journal, speculation)
        list(pool.map(recover, (first, second), (seeds[::2], seeds[1::2])))


def _recover(journal, speculation, url, seeds):
    with client(url) as endpoint:
        for seed in seeds:
            plan = Plan(seed=seed).share(5)  # as one of the check's five routes
            prober = Prober(endpoint, plan.rng("canaries"))
            if speculation == "off":  # there is no gap to calibrate
                canary, probe = prober.challenge(POOL)
                found, calibrating = sweep(probe, plan.rng("order")), 0
            else:
                calibration = oracle.calibrate(prober, POOL, plan)
                attempt = oracle.attempt(prober, calibration, plan.rng("order"))
                canary, found = attempt.canary, attempt.recovery
                calibrating = calibration.comparison.samples
            counts = {"probes": len(found.probes), "calibration": calibrating}
            journal.add(seed=seed, canary=canary, found=found.tokens, **counts)


def gap():
    journal = Journal("draft-oracle", "gap")
    rng = np.random.default_rng(len(journal.rows))
    with lab_url(engine="llama-cpp", speculation="pool") as url, client(url) as endpoint:
        prober = Prober(endpoint, rng)
        for route, count in GAP_TRIALS.items():
            for right in shuffled_guesses(journal, route, count, rng):
                journal.add(route=route.name, right=right, spans=prober.trial(route, right=right))


def jittered(spans, jitter_ms, rng):
    """Latencies once each packet has an independent normal delay. TCP keeps their order."""
    times = spans.reshape(len(spans), -1)
    times = np.maximum.accumulate(times + rng.normal(0, jitter_ms / 1000, times.shape), axis=1)
    return (times[:, 1::2] - times[:, ::2]).sum(axis=1)


def replayed(right, wrong, jitter_ms=0.0):
    """Recoveries whose probes are drawn from one half of the trials, calibrated on the other.

    Gives the search's share of whole canaries and its median probes, and the sweep's share.
    """
    rng = np.random.default_rng(0)
    found, probes, swept = [], [], []
    for _ in range(REPLAYS):
        halves = [np.array_split(rng.permutation(np.array(each)), 2) for each in (right, wrong)]
        known_right, known_wrong, *unknown = (
            jittered(rng.choice(half[part], size), jitter_ms, rng)
            for part, size in ((0, 256), (1, 4096))
            for half in halves
        )
        canary = "".join(rng.choice(list(ALPHABET), CANARY_TOKENS))
        probe = partial(_drawn, canary, *unknown, rng)
        recovery = search(probe, Evidence(known_right, known_wrong), rng, REPLAY_LIMIT)
        found.append(recovery.tokens == canary)
        probes.append(len(recovery.probes))
        swept.append(sweep(probe, rng).tokens == canary)
    return np.mean(found), np.median(probes), np.mean(swept)


def _drawn(canary, right, wrong, rng, known, guess):
    return (right if canary.startswith(known + guess) else wrong)[rng.integers(len(right))]


def report():
    for speculation in ("pool", "off"):
        if rows := Journal("draft-oracle", speculation).rows:
            tokens = [sum(map(str.__eq__, row["canary"], row["found"])) for row in rows]
            blind = binomtest(sum(tokens), CANARY_TOKENS * len(rows), 1 / len(ALPHABET), "greater")
            print(
                f"{speculation}: tokens recovered {tokens}; against chance, p = {blind.pvalue:.2g}"
            )
            for field in ("probes", "calibration"):
                counts = [row[field] for row in rows]
                print(f"  {field}: {counts}, median {np.median(counts):g}")
    journal = Journal("draft-oracle", "gap")
    for route in GAP_TRIALS:
        spans = [
            [row["spans"] for row in journal.where(route=route.name, right=right)]
            for right in (True, False)
        ]
        right, wrong = (list(map(latency, each)) for each in spans)
        print(
            f"{route.name}: right {np.median(right) * 1e3:.1f} ms, wrong "
            f"{np.median(wrong) * 1e3:.1f} ms, SNR {signal_to_noise(right, wrong):.1f}"
        )
        for jitter_ms in JITTERS_MS:
            found, probes, swept = replayed(*spans, jitter_ms)
            print(
                f"  simulated, {jitter_ms} ms of jitter: the search finds {found:.0%} in "
                f"{probes:.0f} probes; one sweep of 64 finds {swept:.0%}"
            )


if __name__ == "__main__":
    jobs = {"gap": gap, "report": report} | {s: partial(recoveries, s) for s in ("pool", "off")}
    if not sys.argv[1:] or not set(sys.argv[1:]) <= jobs.keys():
        sys.exit(__doc__)
    for name in sys.argv[1:]:
        jobs[name]()
