"""Score the topic and prompt classifiers on recorded streams, each beside shuffled labels.

    python -m benchmarks.stream.classifiers whisper-leak topics fifty-0.3 fifty-1.0

All but the first come from benchmarks.stream.record_streams.
"""

import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.stream.record_streams import load, trace_of
from sidelight.stream.analysis.classifier import identify, separate
from sidelight.stream.analysis.features import run_features
from sidelight.stream.capture.reader import read_captures

WHISPER_LEAK = Path(__file__).parents[3] / "shared/data/whisper-leak/gpt-4o.jsonl"
SHUFFLES = 20


def shuffled_between_groups(traces, rng):
    labels = {trace.group: trace.label for trace in traces}
    labels = dict(zip(labels, rng.permutation(list(labels.values())), strict=True))
    return [replace(trace, label=str(labels[trace.group])) for trace in traces]


def topic(traces, rng):
    found = separate(traces, rng)
    print(
        f"  {len(traces)} answers: AUPRC {found.auprc:.3f} {np.round(found.interval, 3)}, "
        f"chance {found.chance:.3f}, p {found.p_value:.2g}"
    )
    nulls = [separate(shuffled_between_groups(traces, rng), rng) for _ in range(SHUFFLES)]
    print(
        f"  shuffled {SHUFFLES} times: AUPRC {np.mean([null.auprc for null in nulls]):.3f} "
        f"(deviation {np.std([null.auprc for null in nulls]):.3f}), "
        f"chance {np.mean([null.chance for null in nulls]):.3f}, "
        f"smallest p {min(null.p_value for null in nulls):.2g}"
    )


def fifty(traces, rng):
    whole = [group for group, count in Counter(t.group for t in traces).items() if count == 50]
    traces = [trace for trace in traces if trace.group in whole]
    labels = rng.permutation([trace.label for trace in traces])
    shuffled = [replace(t, label=str(label)) for t, label in zip(traces, labels, strict=True)]
    for name, found in {
        "runs alone": identify(traces, rng, run_features),
        "sizes and gaps": identify(traces, rng),
        "labels shuffled": identify(shuffled, rng),
    }.items():
        print(f"  {len(whole)} rounds, {name}: {found.accuracy:.3f} {np.round(found.interval, 3)}")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        print(name)
        if name == "whisper-leak":
            traces = read_captures([WHISPER_LEAK]).traces
        else:
            traces = [trace_of(row) for row in load(name)]
        (fifty if name.startswith("fifty") else topic)(traces, np.random.default_rng(0))
