"""assert_constant_time on two leaks and two constant-time functions, with the other core busy.

Each run's samples are also given to dudect's test: Welch's t on the samples, on 100 croppings of
their upper tail and on their squared deviations, with an alarm when any |t| passes a threshold.
dudect reports "probably not constant time" above 10, and the literature uses 4.5. dudect itself
says nothing before 10,000 samples; here each of its tests waits for only 8 a class. It resumes.
"""

import hmac
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np

from sidelight.files.disk import write_atomic
from sidelight.sampling import sample_top_p
from sidelight.stats import compare
from sidelight.stats.live import compare_until_rare
from sidelight.testing import assert_constant_time

OUT = Path(__file__).parents[1] / "out" / "constant_time.json"
RUNS = 100
FEWEST = 8
THRESHOLDS = (4.5, 10)
SECRET = os.urandom(32)
NEAR_MISS = SECRET[:-1] + bytes([SECRET[-1] ^ 1])
VOCABULARY = 4096
rng = np.random.default_rng()


def early_exit(guess: bytes) -> bool:
    return all(a == b for a, b in zip(guess, SECRET, strict=True))


def sorted_top_p(logits: np.ndarray) -> int:
    ranked = np.argsort(-logits)
    weights = np.exp(logits[ranked] - logits[ranked[0]], dtype=np.float64)
    kept = weights[: np.searchsorted(np.cumsum(weights), 0.9 * weights.sum()) + 1]
    return ranked[rng.choice(len(kept), p=kept / kept.sum())]


def compare_digest(guess: bytes) -> bool:
    return hmac.compare_digest(guess, SECRET)


GUESSES = (lambda: NEAR_MISS, lambda: os.urandom(32))
LOGITS = [lambda s=scale: s * rng.standard_normal(VOCABULARY, np.float32) for scale in (5, 1)]
CASES = {
    "early-exit comparison": (early_exit, *GUESSES),
    "sort-based top-p": (sorted_top_p, *LOGITS),
    "hmac.compare_digest": (compare_digest, *GUESSES),
    "sample_top_p": (lambda logits: sample_top_p(logits, 0.9), *LOGITS),
    "hmac.compare_digest, True against False": (compare_digest, lambda: SECRET, GUESSES[1]),
}


def welch(values: np.ndarray, is_b: np.ndarray) -> float:
    a, b = values[~is_b], values[is_b]
    if min(len(a), len(b)) < FEWEST:
        return 0.0
    error = a.var(ddof=1) / len(a) + b.var(ddof=1) / len(b)
    return abs(a.mean() - b.mean()) / np.sqrt(error) if error else 0.0


def largest_t(values: np.ndarray, is_b: np.ndarray) -> float:
    if is_b.all() or not is_b.any():
        return 0.0
    crops = [values < limit for limit in np.quantile(values, 1 - 0.5 ** (np.arange(1, 101) / 10))]
    centred = values - np.where(is_b, values[is_b].mean(), values[~is_b].mean())
    cropped = (welch(values[kept], is_b[kept]) for kept in crops)
    return max(welch(values, is_b), welch(centred**2, is_b), *cropped)


def one_run(name: str) -> dict:
    """The verdict, and the first of the doubling looks at which each test raises an alarm."""
    seen = []

    def recording(*arguments, **options):
        seen.append(compare_until_rare(*arguments, **options))
        return seen[0]

    with patch("sidelight.testing.assertion.compare_until_rare", recording):
        try:
            assert_constant_time(*CASES[name])
        except AssertionError as failure:
            print(str(failure).splitlines()[0], file=sys.stderr)
    values, is_b = seen[0].values, seen[0].is_b
    looks = [1 << power for power in range(4, len(values).bit_length())]
    alarms = {}
    for look in looks:
        taken, labels = values[:look], is_b[:look]
        t = largest_t(taken, labels)
        raised = {f"dudect {threshold}": t > threshold for threshold in THRESHOLDS}
        if 0 < labels.sum() < look:
            ours = compare(taken[~labels], taken[labels], alpha=0.001 / len(looks), order=labels)
            raised["Sidelight"] = ours.verdict == "leak"
        alarms = {test: look for test, alarm in raised.items() if alarm} | alarms
    return {"verdict": seen[0].verdict, "samples": len(values), "alarms": alarms}


def main() -> None:
    runs = json.loads(OUT.read_text()) if OUT.exists() else {name: [] for name in CASES}
    busy = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        for name, done in runs.items():
            while len(done) < RUNS:
                done.append(one_run(name))
                write_atomic(OUT, json.dumps(runs))
    finally:
        busy.kill()
    for name, done in runs.items():
        verdicts = [run["verdict"] for run in done]
        print(name, {verdict: verdicts.count(verdict) for verdict in sorted(set(verdicts))})
        print(f"  median samples taken: {np.median([run['samples'] for run in done]):.0f}")
        for test in ("Sidelight", *(f"dudect {threshold}" for threshold in THRESHOLDS)):
            looks = [run["alarms"][test] for run in done if test in run["alarms"]]
            after = f", after a median of {np.median(looks):.0f} samples" if looks else ""
            print(f"  {test}: {len(looks)} alarms{after}")


if __name__ == "__main__":
    main()
