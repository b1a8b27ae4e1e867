"""Tensors on an accelerator: the C kernel's method as a fixed sequence of torch operations."""

import torch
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

    def column(values: object, dtype: torch.dtype) -> Tensor:
        return torch.tensor(values, dtype=dtype).to(rows.device, non_blocking=True)[:, None]

    scaled = (wide - wide.amax(-1, keepdim=True)) / column(request.temperature, wide.dtype)
    likelihood = scaled.clamp(min=_NEGLIGIBLE_LOG).float().exp()
    if 0 < request.top_k < rows.shape[-1]:
        ones = torch.ones_like(keys, dtype=torch.int64)
        likelihood = likelihood * _best_first(keys, bits, ones, ones[:, :1] * request.top_k)
    weights = (likelihood * (_TOTAL_WEIGHT / likelihood.sum(-1, keepdim=True))).round().long()
    target = (weights.sum(-1, keepdim=True) * column(request.p, torch.float32)).long().clamp(min=1)
    target = target.minimum(weights.sum(-1, keepdim=True))
    kept = torch.where(
        column(request.p == 1, torch.bool),
        rows.isfinite(),
        _best_first(keys, bits, weights, target),
    )

    if request.task is Task.FILTER:
        return torch.where(kept, rows, -torch.inf).reshape(logits.shape)
    if request.task is Task.SIZE:
        return kept.sum(-1).reshape(logits.shape[:-1])
    running = (weights * kept).cumsum(-1)
    total, random = running[:, -1:], column(request.random.astype("int64"), torch.int64)
    drawn = ((total >> 16) * random + (((total & 0xFFFF) * random) >> 16)) >> 16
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
