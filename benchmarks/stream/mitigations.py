"""The table in docs/measurements/mitigations.md, from the recordings of `mitigations_record`.

    python -m benchmarks.stream.mitigations

Defences that sit in front of the engine are applied to its recordings on a virtual clock.
"""

import random

import numpy as np
from scipy.stats import mannwhitneyu

from benchmarks.stream.baselines import replay_baseline
from benchmarks.stream.draft_oracle import Journal, replayed
from benchmarks.stream.mitigations_record import ENGINES
from sidelight.proxy.shaping.profiles import PROFILES
from sidelight.proxy.shaping.replay import replay
from sidelight.stream.analysis.classifier import identify
from sidelight.stream.analysis.features import run_features
from sidelight.stream.client.replies import parse_stream
from sidelight.stream.oracle.probes import latency, spans_after
from sidelight.stream.oracle.routes import ALPHABET
from sidelight.stream.oracle.search import signal_to_noise
from sidelight.stream.records import Chunk

ALPHA = 0.001
_random = random.Random(0)


def jittered(reads):
    first_s = reads[0][0] + _random.uniform(0.003, 0.008)
    return [(max(at_s, first_s), data) for at_s, data in reads]


# Each row's engine, and what stands between it and the client.
ROWS = {
    "No defence": ("none", list),
    "1. Draft window of 2": ("cap", list),
    "2. Constant-time replay": ("constant-time", list),
    "3. Dummy jobs, 0.1 a token": ("dummy-jobs", list),
    "4. Jitter of 3–8 ms": ("none", jittered),
    "Random padding": ("none", lambda reads: replay_baseline("padding", reads, _random.random())),
    "Batching": ("none", lambda reads: replay_baseline("batching", reads)),
    "balanced": ("none", lambda reads: replay(reads, PROFILES["balanced"])),
    "strict": ("none", lambda reads: replay(reads, PROFILES["strict"])),
    "Speculation off": ("off", list),
}


def reply_of(row, defence):
    reads = defence([(at_s, text.encode()) for at_s, text in row["reads"]])
    return parse_stream(Chunk(at_s, len(data), data) for at_s, data in reads)


def answers_of(engine, defence):
    rows = Journal("mitigations", engine).rows[0]["answers"]
    return rows, [reply_of(row, defence) for row in rows]


def leak_left(rows, replies, features=None):
    traces = [r.trace(row["label"], row["group"]) for row, r in zip(rows, replies, strict=True)]
    found = identify(traces, np.random.default_rng(0), features)
    return f"{found.accuracy:.0%} ({found.interval[0]:.0%}–{found.interval[1]:.0%})"


def costs(replies):
    """Mean milliseconds to the first token, the last token and the end, and mean bytes."""
    rows = []
    for reply in replies:
        last_s = max(chunk.at_s for chunk in reply.chunks if chunk.texts)
        sent = sum(chunk.size for chunk in reply.chunks)
        rows.append((reply.first_token_s * 1e3, last_s * 1e3, reply.end_s * 1e3, sent))
    return np.mean(rows, axis=0)


def guess_spans(reply):
    """In these probes, only guesses are written in the canary's alphabet."""
    return spans_after(reply, [at for at, letter in enumerate(reply.text) if letter in ALPHABET])


def oracle_cells(engine, defence):
    """For each route: its signal-to-noise ratio, and the probes that a recovery takes."""
    journal = Journal("mitigations", engine)
    for route in ENGINES[engine][1]:
        replies = [
            [reply_of(row, defence) for row in journal.where(route=route.name, right=right)]
            for right in (True, False)
        ]
        spans = [list(map(guess_spans, each)) for each in replies]
        right, wrong = (list(map(latency, each)) for each in spans)
        ends = ([each[-1][1] for each in kind] for kind in spans)
        cell = (
            f"{route.name}: gap {(np.median(wrong) - np.median(right)) * 1e3:.1f} ms, SNR "
            f"{signal_to_noise(right, wrong):.1f} ({signal_to_noise(*ends):.2f} on total latency)"
        )
        p_value = mannwhitneyu(right, wrong, alternative="less").pvalue
        if p_value < ALPHA:
            found, probes, _ = replayed(*spans)
            yield f"{cell}, {probes:.0f} probes find {found:.0%}"
        else:
            yield f"{cell}, no gap shown (p = {p_value:.2g})"


def main():
    _, plain = answers_of("none", list)
    _, plain_ms, _, plain_bytes = costs(plain)
    counts = [reply.payloads[-1]["timings"] for reply in plain]
    accepted, drafted = (sum(c.get(k, 0) for c in counts) for k in ("draft_n_accepted", "draft_n"))
    print(
        f"{len(plain)} answers of {np.mean([r.usage('completion_tokens') for r in plain]):.0f} "
        f"tokens and {plain_bytes:.0f} bytes; {sum(r.finish_reason == 'stop' for r in plain)} end "
        f"naturally; {accepted / drafted:.0%} of drafted tokens are accepted"
    )
    for name, (engine, defence) in ROWS.items():
        rows, replies = answers_of(engine, defence)
        first_ms, last_ms, end_ms, sent = costs(replies)
        same = sum(a.text == b.text for a, b in zip(replies, plain, strict=True))
        print(
            f"{name} ({same} answers unchanged)\n  prompt named: {leak_left(rows, replies)}; "
            f"from runs alone: {leak_left(rows, replies, run_features)}\n"
            f"  first token {first_ms:.0f} ms, last {last_ms:.0f} ms ({last_ms / plain_ms:.2f}×), "
            f"end {end_ms:.0f} ms, bytes {sent / plain_bytes:.2f}×"
        )
        for cell in oracle_cells(engine, defence):
            print(f"  {cell}")
    print("5. Alerts, by the probe after which each had fired:")
    for row in Journal("mitigations", "alert").rows:
        print(f"  {row}")


if __name__ == "__main__":
    main()
