"""The public settings of one call, checked and in the form that both kernels take."""

import math
import operator
import os
import sys
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

MAX_VOCABULARY = 1 << 24
# Outside this range the kernel's arithmetic could meet denormals.
_COLDEST, _HOTTEST = 1e-9, 1e9
_ONE = np.ones(1)
_NO_RANDOM = np.empty(0, dtype=np.uint32)


class Task(IntEnum):
    FILTER = 0
    DRAW = 1
    SIZE = 2


class Request(NamedTuple):
    """Each array holds one value for all rows, or one for each."""

    task: Task
    p: NDArray[np.float64]
    temperature: NDArray[np.float64] = _ONE
    top_k: int = 0
    random: NDArray[np.uint32] = _NO_RANDOM


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def batch_shape(logits: Any) -> tuple[int, ...]:
    shape = tuple(logits.shape)
    if not shape or not 0 < shape[-1] <= MAX_VOCABULARY:
        raise ValueError(
            f"logits must be [..., vocabulary] with 1 to {MAX_VOCABULARY:,} tokens, not {shape}"
        )
    return shape[:-1]


def per_row(name: str, value: Any, batch: tuple[int, ...], highest: float) -> NDArray[np.float64]:
    if isinstance(value, float | int):
        values, in_range = np.array([value], dtype=np.float64), 0 <= value <= highest
    else:
        values = np.asarray(value.tolist() if is_tensor(value) else value, dtype=np.float64)
        if values.shape == (*batch, 1):
            values = values[..., 0]
        try:
            values = np.broadcast_to(values, batch).flatten()
        except ValueError:
            raise ValueError(
                f"{name} must be one value or one a row, {batch}, not {values.shape}"
            ) from None
        in_range = bool(((values >= 0) & (values <= highest)).all())
    if not in_range:
        raise ValueError(f"{name} must lie between 0 and {highest:g}, not {value}")
    return values


def draw_request(logits: Any, p: Any, temperature: Any, top_k: int | None, seed: Any) -> Request:
    batch = batch_shape(logits)
    shares = per_row("p", p, batch, 1)
    temperatures = per_row("temperature", temperature, batch, _HOTTEST)
    if not (isinstance(temperature, float | int) and temperature >= _COLDEST):
        # Temperature 0 is greedy, which is the nucleus of p = 0.
        shares = shares * (temperatures > 0)
        temperatures = np.maximum(temperatures, _COLDEST)
    k = 0 if top_k is None else operator.index(top_k)
    if k < 0:
        raise ValueError(f"top_k must be a count of tokens, or None or 0 for all, not {top_k}")
    random = _random_words(seed, math.prod(batch), is_tensor(logits))
    return Request(Task.DRAW, shares, temperatures, min(k, MAX_VOCABULARY), random)


def _random_words(seed: Any, rows: int, for_tensor: bool) -> NDArray[np.uint32]:
    torch = sys.modules.get("torch")
    if torch and (isinstance(seed, torch.Generator) or (seed is None and for_tensor)):
        device = "cpu" if seed is None else seed.device
        words = torch.randint(1 << 32, (rows,), generator=seed, device=device)
        return np.asarray(words.cpu().numpy(), dtype=np.uint32)
    if seed is None:
        return np.frombuffer(os.urandom(4 * rows), dtype=np.uint32)
    return np.random.default_rng(seed).integers(1 << 32, size=rows, dtype=np.uint32)
