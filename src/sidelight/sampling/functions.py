"""The three things that can be asked of a row of logits."""

from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sidelight.sampling import cpu
from sidelight.sampling.request import (
    Request,
    Task,
    batch_shape,
    draw_request,
    is_tensor,
    per_row,
)

if TYPE_CHECKING:
    import torch

Logits = TypeVar("Logits", bound="NDArray[Any] | torch.Tensor")
PerRow: TypeAlias = "ArrayLike | torch.Tensor"
Seed: TypeAlias = "int | np.random.Generator | torch.Generator | None"


def top_p_filter(logits: Logits, p: PerRow) -> Logits:
    """A copy of `logits`, [..., vocabulary], with -inf outside each row's nucleus."""
    rows = _as_rows(logits)
    filtered: Logits = _run(rows, Request(Task.FILTER, per_row("p", p, batch_shape(rows), 1)))
    return filtered


def nucleus_sizes(logits: Logits, p: PerRow) -> Any:
    """How many tokens each row's nucleus holds."""
    rows = _as_rows(logits)
    return _run(rows, Request(Task.SIZE, per_row("p", p, batch_shape(rows), 1)))


def sample_top_p(
    logits: Logits,
    p: PerRow,
    *,
    temperature: PerRow = 1.0,
    top_k: int | None = None,
    seed: Seed = None,
) -> Any:
    """One token id a row, drawn after temperature, top-k and top-p, in that order.

    Temperature 0 picks the best token. With no `seed`, tensors draw from torch's default
    generator and arrays from the operating system's.
    """
    rows = _as_rows(logits)
    return _run(rows, draw_request(rows, p, temperature, top_k, seed))


def _as_rows(logits: Any) -> Any:
    return logits if is_tensor(logits) else np.asarray(logits)


def _run(logits: Any, request: Request) -> Any:
    if isinstance(logits, np.ndarray):
        return cpu.run_array(logits, request)[()]
    if logits.is_cpu:
        return cpu.run_tensor(logits, request)
    from sidelight.sampling import device

    return device.run(logits, request)
