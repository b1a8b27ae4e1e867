"""vLLM's sampling steps, in its order: temperature, min-p, top-k, top-p and the draw.

Settings stay on the logits' device, so nothing here waits for a GPU. No row is refused: one
request's NaN must not stop the engine.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sidelight.sampling import cpu, device
from sidelight.sampling.request import Request, Task

_GREEDY_BELOW = 1e-5
# On a device the method takes 40 bytes a logit, for which vLLM's memory profile may leave no room.
_LOGITS_AT_ONCE = 1 << 24


class Settings(NamedTuple):
    """A value for each row, or None if no row uses the step. No temperature means all greedy."""

    temperature: Tensor | None
    min_p: Tensor | None = None
    top_k: Tensor | None = None
    top_p: Tensor | None = None

    def of_rows(self, rows: Tensor | slice) -> "Settings":
        return Settings(*(None if values is None else values[rows] for values in self))


def draw(logits: Tensor, settings: Settings, random: Tensor) -> Tensor:
    """A token for each row, from a 64-bit word for each."""
    if logits.is_cpu:
        words = random.numpy().view(np.uint64)
        request = Request(Task.DRAW, _on_cpu(settings, greedy_p=0), words, strict=False)
        tokens: Tensor = cpu.run_tensor(logits, request)
        return tokens
    return draw_on_device(logits, settings, random)


def draw_on_device(logits: Tensor, settings: Settings, random: Tensor) -> Tensor:
    best = logits.argmax(-1)
    if settings.temperature is None:
        return best
    drawn = _in_parts(
        logits,
        settings,
        lambda rows, kept, weights: device.draw(weights * kept, random[rows, None]),
    )
    return torch.where(settings.temperature < _GREEDY_BELOW, best, drawn)


def processed(logits: Tensor, settings: Settings) -> Tensor:
    """The logits that the draw is from, which some modes of logprobs report."""
    if settings.temperature is None:
        return logits
    if logits.is_cpu:
        request = Request(Task.FILTER, _on_cpu(settings, greedy_p=1), strict=False)
        filtered: Tensor = cpu.run_tensor(logits, request)
    else:
        filtered = torch.where(
            _in_parts(logits, settings, lambda _, kept, __: kept), logits, -torch.inf
        )
    return filtered.float() / _on_device(settings).temperature


def accepted_runs(drawn: Tensor, drafts: Tensor, drafted: Tensor) -> Tensor:
    """How many of each request's drafts equal the tokens drawn in their places, from the first on.

    Keeping the drawn tokens up to the first that differs is exact for any drafter, and needs no
    probabilities. Unless drafts are themselves random, it accepts as often as vLLM's own rule.
    """
    return ((drawn == drafts) & drafted).cumprod(-1).sum(-1)


def _on_cpu(settings: Settings, greedy_p: float) -> NDArray[np.float64]:
    """As `request.steps_of`, which is too strict for settings that vLLM has accepted."""
    if settings.temperature is None:
        return np.array([[1, 0, 0, greedy_p, 0]], dtype=np.float64)
    temperature = settings.temperature.numpy()
    steps = np.zeros((len(temperature), 5))
    steps[:, 0], steps[:, 3] = temperature, 1
    for column, values in enumerate((settings.top_k, settings.min_p, settings.top_p), start=1):
        if values is not None:
            steps[:, column] = values.numpy()
    steps[temperature < _GREEDY_BELOW] = 1, 0, 0, greedy_p, 0
    steps[:, 0] = steps[:, 0].clip(max=1e9)
    return steps


def _in_parts(
    logits: Tensor, settings: Settings, use: Callable[[slice, Tensor, Tensor], Tensor]
) -> Tensor:
    """What `use` makes of each part's rows, kept tokens and weights, joined."""
    count = max(_LOGITS_AT_ONCE // logits.shape[-1], 1)
    parts = (slice(start, start + count) for start in range(0, len(logits) or 1, count))
    return torch.cat(
        [
            use(rows, *device.nucleus(logits[rows], _on_device(settings.of_rows(rows))))
            for rows in parts
        ]
    )


def _on_device(settings: Settings) -> device.Steps:
    temperature, given = settings.temperature, (settings.top_k, settings.min_p, settings.top_p)
    assert temperature is not None
    return device.Steps(
        torch.where(temperature < _GREEDY_BELOW, 1.0, temperature)[:, None],
        *(None if values is None else values[:, None] for values in given),
    )
