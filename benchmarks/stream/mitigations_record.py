"""Record the builtin engine under each engine-side mitigation, for `benchmarks.stream.mitigations`.

    python -m benchmarks.stream.mitigations_record none off cap constant-time dummy-jobs alert

A run continues where the last one stopped. Every engine gets the same prompts and seeds, and so
writes the same answers.
"""

import sys
from dataclasses import replace

import numpy as np

from benchmarks.stream.draft_oracle import Journal, client, lab_url, shuffled_guesses
from sidelight.proxy.launch import running
from sidelight.stats import Plan
from sidelight.stream.client.endpoint import Endpoint
from sidelight.stream.oracle import recovery as oracle
from sidelight.stream.oracle.probes import Prober
from sidelight.stream.oracle.routes import POOL
from sidelight.stream.oracle.search import Evidence, search

COUNTRIES = ("Portugal", "Japan", "Canada", "Morocco", "Iceland", "Peru", "Vietnam", "Greece")
PROMPTS = [f"Describe {country} in one short sentence." for country in COUNTRIES]
ROUNDS = 4
MAX_TOKENS = 128
REPEATED = POOL.repeated(preamble_letters=4)
# Its preamble outlasts the first bucket of the strict profile, below 40 tokens a second.
PATIENT = replace(POOL.repeated(preamble_letters=72), name="patient")
# Each engine's settings, and its trials for each route.
ENGINES = {
    "none": ({}, {POOL: 64, REPEATED: 24, PATIENT: 16}),
    "off": ({"speculation": "off"}, {POOL: 64}),
    "cap": ({"draft_window": 2}, {POOL: 48}),
    "constant-time": ({"constant_time": True}, {POOL: 64}),
    "dummy-jobs": ({"dummy_jobs": 0.1}, {POOL: 64}),
}
# Writing the guess twice puts random letters into each request.
ALERT_RUNS = {POOL: 2, replace(POOL, name="twice", repeats=2): 1}


class Keeping(Endpoint):
    def generate(self, *arguments, **options):
        self.last = super().generate(*arguments, **options)
        return self.last


def reads(reply):
    return [[chunk.at_s, chunk.data.decode()] for chunk in reply.chunks]


def record(name):
    options, trials = ENGINES[name]
    journal = Journal("mitigations", name)
    with lab_url(**{"speculation": "pool"} | options) as url, client(url, Keeping) as endpoint:
        # The pool grows with the answers, so they are recorded in one go or not at all.
        if not journal.rows:
            journal.add(answers=list(answers(endpoint)))
        rng = np.random.default_rng(len(journal.rows))
        prober = Prober(endpoint, rng)
        for route, count in trials.items():
            for right in shuffled_guesses(journal, route, count, rng):
                prober.trial(route, right=right)
                journal.add(route=route.name, right=right, reads=reads(endpoint.last))


def answers(endpoint):
    rng = np.random.default_rng(0)
    for group in range(ROUNDS):
        for label in rng.permutation(len(PROMPTS)).tolist():
            seed = {"seed": int(rng.integers(2**31))}
            reply = endpoint.generate(
                PROMPTS[label], max_tokens=MAX_TOKENS, temperature=0.3, extra=seed
            )
            yield {"label": str(label), "group": str(group), "reads": reads(reply)}


def record_alerts():
    """Through the real proxy: the probe of each recovery after which each alert had fired."""
    journal = Journal("mitigations", "alert")
    only_alerts = ("--profile", "off", "--engine", "plain", "--jitter-ms", "0")
    with lab_url(speculation="pool") as url:
        for route, count in ALERT_RUNS.items():
            for seed in range(len(journal.where(route=route.name)), count):
                with running(url, *only_alerts) as proxy, client(proxy.url) as endpoint:
                    journal.add(**watched_recovery(proxy, endpoint, route, Plan(seed=seed)))


def watched_recovery(proxy, endpoint, route, plan):
    prober = Prober(endpoint, plan.rng("canaries"))
    comparison = oracle.calibrate(prober, route, plan).comparison
    canary, probe = prober.challenge(route)
    fired = {"sweep": [], "acceptance": []}

    def watched(known, guess):
        latency = probe(known, guess)
        for kind, states in fired.items():
            states.append(proxy.metric("alerts_total", kind=kind) > 0)
        return latency

    evidence = Evidence(comparison.a, comparison.b)
    found = search(watched, evidence, plan.rng("order"), oracle.MAX_PROBES)
    outcome = {"recovered": found.tokens == canary, "probes": len(found.probes)}
    first = {kind: seen.index(True) + 1 if any(seen) else None for kind, seen in fired.items()}
    return {"route": route.name, **outcome, **first}


if __name__ == "__main__":
    if not sys.argv[1:] or not set(sys.argv[1:]) <= {*ENGINES, "alert"}:
        sys.exit(__doc__)
    for engine in sys.argv[1:]:
        record_alerts() if engine == "alert" else record(engine)
