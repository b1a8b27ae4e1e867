"""Count the leaks that default audits report of a mock that has none, while the CPU is busy.

    python -m benchmarks.stream.false_alarms [--audits 100] [--at-once 10] [--busy 1]

The audits and their servers share one process and compete for its interpreter lock, beside --busy
spinning processes. The mocks take turns among four paces, from none to 5 ms a token, and three
ways of hiding sizes. Each has a prompt cache for each key.
"""

import argparse
import itertools
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from sidelight.checks.endpoint.audit import audit_endpoint
from sidelight.stats import Plan
from sidelight.stream.client.budget import Budget
from sidelight.stream.client.endpoint import Endpoint
from testbed.mock_engine import KEYS, sealed, serving

PACES_S = (0, 0.001, 0.003, 0.005)
SHAPES = ({"padding": 256}, {"padding": "random"}, {"padding": 256, "buffering": "random"})


def audit(seed, kind):
    step_s, shape = kind
    engine = sealed(seed=seed, step_s=step_s, noise_s=step_s / 10, word_s=0.001, **shape)
    keys = {"key": KEYS[0], "other_key": KEYS[1]}
    with serving(engine) as url, Endpoint(url, budget=Budget(), timeout_s=900, **keys) as endpoint:
        findings = audit_endpoint(endpoint, Plan(seed=seed)).findings
    print(seed, kind, *(finding.verdict for finding in findings), file=sys.stderr, flush=True)
    return findings


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--audits", type=int, default=100)
    parser.add_argument("--at-once", type=int, default=10)
    parser.add_argument("--busy", type=int, default=1)
    options = parser.parse_args()
    kinds = itertools.cycle(itertools.product(PACES_S, SHAPES))
    with ExitStack() as load, ThreadPoolExecutor(options.at_once) as pool:
        for _ in range(options.busy):
            spinner = subprocess.Popen([sys.executable, "-c", "while True: pass"])
            load.callback(load.enter_context(spinner).kill)
        audits = list(pool.map(audit, range(options.audits), kinds))
    alarms = sum(any(finding.verdict == "leak" for finding in findings) for findings in audits)
    print(f"{alarms} of {len(audits)} audits reported a leak")
    counts = Counter((f.check, f.verdict) for findings in audits for f in findings)
    for (check, verdict), count in sorted(counts.items()):
        print(f"  {check}: {verdict} {count}")
