"""Top-p the plain way, in float64, for the kernels to be tested against."""

import numpy as np
import torch
from scipy import stats

TOLERANCE = 1e-5
TORCH_TYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def softmax(row, temperature=1.0):
    with np.errstate(over="ignore"):
        weights = np.exp((row - row.max()) / temperature)
    return weights / weights.sum()


def mass_before(row, temperature=1.0):
    order = np.argsort(-row, kind="stable")
    ranked = softmax(row, temperature)[order]
    before = np.empty(len(row))
    before[order] = np.concatenate([[0], np.cumsum(ranked)[:-1]])
    return before


def nucleus(row, p, temperature=1.0, top_k=None, min_p=0, early_min_p=0):
    """The exact distribution of a draw."""
    row = row.astype(np.float64)
    if top_k:
        row[np.argsort(-row, kind="stable")[top_k:]] = -np.inf
    share_of_best = softmax(row, temperature) / softmax(row, temperature).max()
    row[share_of_best < early_min_p] = -np.inf
    kept = ((mass_before(row, temperature) < p) | (p == 1)) & (share_of_best >= min_p)
    kept[row.argmax()] = True
    return softmax(np.where(kept, row, -np.inf), temperature)


def tied_and_masked(dtype, length=300):
    row = np.random.default_rng(1).normal(size=length).round(1).astype(dtype)
    row[::11] = -np.inf
    return row


def fit(tokens, expected):
    """The p-value of the draws. Tokens too rare for the test are pooled."""
    counts, expected = np.bincount(tokens, minlength=len(expected)), expected * len(tokens)
    assert counts[expected == 0].sum() == 0
    cells = np.where(expected >= 5, np.arange(len(expected)), expected.argmax())
    counts, expected = np.bincount(cells, counts), np.bincount(cells, expected)
    return stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue


def assert_follows(tokens, expected):
    assert fit(tokens, expected) > 1e-4
    # The same test rejects a distribution that is somewhat wrong.
    wrong = expected * np.where(np.cumsum(expected > 0) % 2, 1.5, 1)
    assert fit(tokens, wrong / wrong.sum()) < 1e-4


def assert_kept(row, p, kept, before=None):
    row = row.astype(np.float64)
    finite = np.isfinite(row)
    assert kept[row.argmax()]
    assert not kept[~finite].any()
    if p == 1:
        assert kept[finite].all()
        return
    before = mass_before(row) if before is None else before
    assert kept[finite & (before < p - TOLERANCE)].all()
    assert not kept[before > p + TOLERANCE].any()
