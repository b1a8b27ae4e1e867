"""Tensors on an accelerator: the C kernel's method as a fixed sequence of torch operations."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sidelight.sampling.request import Request, Task

_TOTAL_WEIGHT = 2.0**44
_NEGLIGIBLE_LOG = -60.0


def run(logits: Tensor, request: Request) -> Tensor:
    if not logits.is_floating_point():
        logits = logits.float()
    result = without_sync(logits.detach(), request)
    # The one wait for the device, after all the work is queued. NaN passes through the maximum.
    if not logits.amax(-1).isfinite().all():
        raise ValueError("each row of logits needs a finite value, and no NaN or +inf")
    return result


def without_sync(logits: Tensor, request: Request) -> Tensor:
    rows = logits.reshape(-1, logits.shape[-1])
    keys, bits = _sortable(rows)
    wide = rows if rows.dtype is torch.float64 else rows.float()

    def column(values: NDArray[Any], dtype: torch.dtype) -> Tensor:
        return torch.tensor(values, dtype=dtype).to(rows.device, non_blocking=True)[:, None]

    temperature, top_k, early_min_p, p, min_p = request.steps.T
    scaled = (wide - wide.amax(-1, keepdim=True)) / column(temperature, wide.dtype)
    likelihood = scaled.clamp(min=_NEGLIGIBLE_LOG).float().exp()
    if early_min_p.any():
        likelihood = likelihood * (likelihood >= column(early_min_p, torch.float32))
    counts = np.where(top_k > 0, top_k, rows.shape[-1])
    allowed = rows.isfinite() & (
        likelihood >= column(np.maximum(early_min_p, min_p), torch.float32)
    )
    if (counts < rows.shape[-1]).any():
        ones = torch.ones_like(keys, dtype=torch.int64)
        admitted = _best_first(
            keys, bits, ones, column(counts.clip(max=rows.shape[-1]), torch.int64)
        )
        likelihood, allowed = likelihood * admitted, allowed & admitted
    weights = (likelihood * (_TOTAL_WEIGHT / likelihood.sum(-1, keepdim=True))).round().long()
    total = weights.sum(-1, keepdim=True)
    kept = allowed
    if (p < 1).any():
        target = (total * column(p, torch.float32)).long().clamp(min=1).minimum(total)
        kept = allowed & (column(p == 1, torch.bool) | _best_first(keys, bits, weights, target))

    if request.task is Task.FILTER:
        return torch.where(kept, rows, -torch.inf).reshape(logits.shape)
    if request.task is Task.SIZE:
        return kept.sum(-1).reshape(logits.shape[:-1])
    running = (weights * kept).cumsum(-1)
    # The total times a 64-bit fraction, 16 bits at a time so that no product overflows.
    drawn = torch.zeros_like(total)
    for shift in range(0, 64, 16):
        digits = column((request.random >> shift & 0xFFFF).astype(np.int64), torch.int64)
        drawn = (drawn + running[:, -1:] * digits) >> 16
    return (running <= drawn).sum(-1).reshape(logits.shape[:-1])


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
