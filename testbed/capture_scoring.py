"""How much of an engine's own record of its answers is recovered from a capture of them."""

import numpy as np

from sidelight.stream.analysis.bursts import accepted_runs, token_writes
from sidelight.stream.analysis.length_fit import fit_lengths
from sidelight.stream.capture.reader import read_captures


def spans(runs):
    ends = np.cumsum(runs).tolist()
    return set(zip([0, *ends], ends, strict=False))


def score(capture, truth):
    """A length counts if it stands in its place, and a run if it also starts and ends in place."""
    traces = read_captures([capture]).traces
    lengths = runs = 0
    for fit, true in zip(fit_lengths(traces), truth["lengths"], strict=True):
        lengths += sum(a == b for a, b in zip(fit.lengths.tolist(), true, strict=False))
    for writes, true in zip(token_writes(traces), truth["runs"], strict=True):
        runs += len(spans(accepted_runs(writes.gaps)) & spans(true))
    return {
        "lengths": (lengths, sum(map(len, truth["lengths"]))),
        "runs": (runs, sum(map(len, truth["runs"]))),
    }
