"""Tensors on an accelerator: the C kernel's method as a fixed sequence of torch operations."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sidelight.sampling.request import INVALID_ROW, Request, Task

_TOTAL_WEIGHT = 2.0**44
_NEGLIGIBLE_LOG = -60.0


class Steps(NamedTuple):
    """As in `request.steps_of`, each a column on the device. None saves the work of a step."""

    temperature: Tensor
    top_k: Tensor | None = None
    early_min_p: Tensor | None = None
    p: Tensor | None = None
    min_p: Tensor | None = None


def run(logits: Tensor, request: Request) -> Tensor:
    if not logits.is_floating_point():
        logits = logits.float()
    result = without_sync(logits.detach(), request)
    # The one wait for the device, after all the work is queued. NaN passes through the maximum.
    if not logits.amax(-1).isfinite().all():
        raise ValueError(INVALID_ROW)
    return result


def without_sync(logits: Tensor, request: Request) -> Tensor:
    rows = logits.reshape(-1, logits.shape[-1])

    def column(values: object, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.tensor(values, dtype=dtype).to(rows.device, non_blocking=True)[:, None]

    temperature, top_k, early_min_p, p, min_p = request.steps.T
    counts = np.where(top_k > 0, top_k, rows.shape[-1])
    steps = Steps(
        column(temperature, torch.promote_types(rows.dtype, torch.float32)),
        column(counts, torch.int64) if (counts < rows.shape[-1]).any() else None,
        column(early_min_p) if early_min_p.any() else None,
        column(p) if (p < 1).any() else None,
        column(min_p) if min_p.any() else None,
    )
    kept, weights = nucleus(rows, steps)
    if request.task is Task.FILTER:
        return torch.where(kept, rows, -torch.inf).reshape(logits.shape)
    if request.task is Task.SIZE:
        return kept.sum(-1).reshape(logits.shape[:-1])
    random = column(request.random.view(np.int64), torch.int64)
    return draw(weights * kept, random).reshape(logits.shape[:-1])


def nucleus(rows: Tensor, steps: Steps) -> tuple[Tensor, Tensor]:
    """Which tokens are kept, and whole-number weights that are in proportion for those."""
    keys, bits = _sortable(rows)
    wide = rows if rows.dtype is torch.float64 else rows.float()
    scaled = (wide - wide.amax(-1, keepdim=True)) / steps.temperature
    likelihood = scaled.clamp(min=_NEGLIGIBLE_LOG).float().exp()
    kept = rows.isfinite()
    if steps.top_k is not None:
        kept &= _best_first(keys, bits, torch.ones_like(keys, dtype=torch.int32), steps.top_k)
    if steps.early_min_p is not None:
        kept &= likelihood >= steps.early_min_p
    likelihood = likelihood * kept
    weights = (likelihood * (_TOTAL_WEIGHT / likelihood.sum(-1, keepdim=True))).round().long()
    if steps.p is not None:
        total = weights.sum(-1, keepdim=True)
        target = (total * steps.p).long().clamp(min=1).minimum(total)
        kept &= (steps.p == 1) | _best_first(keys, bits, weights, target)
    if steps.min_p is not None:
        kept &= likelihood >= steps.min_p
    return kept, weights


def draw(weights: Tensor, random: Tensor) -> Tensor:
    """`random` is a column of 64-bit words. Even a row of NaN gives a token of the vocabulary."""
    running = weights.cumsum(-1)
    # The total times the word as a fraction, 16 bits at a time so that no product overflows.
    drawn = torch.zeros_like(random)
    for shift in range(0, 64, 16):
        drawn = (drawn + running[:, -1:] * (random >> shift & 0xFFFF)) >> 16
    return (running[:, :-1] <= drawn).sum(-1)


def _sortable(rows: Tensor) -> tuple[Tensor, int]:
    """Integers in the order of the logits, and their width."""
    bits = 8 * rows.element_size()
    raw = rows.view({16: torch.int16, 32: torch.int32, 64: torch.int64}[bits])
    magnitude = raw & torch.iinfo(raw.dtype).max
    return torch.where(raw < 0, -magnitude, magnitude), bits


def _best_first(keys: Tensor, bits: int, weights: Tensor, target: Tensor) -> Tensor:
    """Which tokens have less than `target` of weight ranked before them."""

    def weight_of(chosen: Tensor) -> Tensor:
        return (weights * chosen).sum(-1, keepdim=True)

    zero = torch.zeros_like(keys[:, :1])
    last = torch.where(weight_of(keys >= 0) >= target, zero, torch.iinfo(keys.dtype).min)
    for bit in reversed(range(bits - 1)):
        trial = last + (1 << bit)
        last = torch.where(weight_of(keys >= trial) >= target, trial, last)
    above, tied = keys > last, keys == last
    before = weight_of(above) + (weights * tied).cumsum(-1) - weights
    return above | (tied & (before < target))
