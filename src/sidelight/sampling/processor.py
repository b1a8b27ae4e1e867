"""The sampler as a logits processor for transformers' `generate`."""

import inspect
import sys
import warnings
from functools import partial
from itertools import dropwhile
from typing import TYPE_CHECKING

import numpy as np

from sidelight.sampling.functions import PerRow, Seed, sample_top_p

if TYPE_CHECKING:
    import torch

_RANKING_METHODS = ("beam", "contrastive")
_UNUSED = (
    "ConstantTimeTopP was never called. If it was given to generate() with "
    'cache_implementation="paged", transformers dropped it and sampled in its own way.'
)


class ConstantTimeTopP:
    """Pass as `generate(..., do_sample=False, logits_processor=[ConstantTimeTopP(0.9)])`.

    transformers runs custom processors before its own temperature, top-k, top-p, min-p and draw,
    so this does all five and leaves one finite logit for greedy decoding to find.
    """

    _is_unused = False

    def __init__(
        self,
        p: PerRow,
        *,
        temperature: PerRow = 1.0,
        top_k: int | None = None,
        min_p: PerRow = 0.0,
        seed: Seed = None,
    ) -> None:
        self._draw = partial(sample_top_p, p=p, temperature=temperature, top_k=top_k, min_p=min_p)
        # A number becomes a generator once, or every step would draw the same.
        self._seed = np.random.default_rng(seed) if isinstance(seed, int | np.integer) else seed
        # Bad settings fail here, not inside `generate`.
        batch = np.broadcast_shapes(np.shape(p), np.shape(temperature), np.shape(min_p))
        self._draw(np.zeros((*batch, 1)), seed=0)
        self._is_unused = "transformers" in sys.modules

    def __del__(self) -> None:
        # Continuous batching never looks at the processors, so this is the only sign of it.
        if self._is_unused:
            warnings.warn(_UNUSED, RuntimeWarning, stacklevel=2)

    def __call__(self, input_ids: "torch.Tensor", scores: "torch.Tensor") -> "torch.Tensor":
        import torch

        self._is_unused = False
        _check_callers(self)
        token = self._draw(scores, seed=self._seed)
        # Arithmetic on every position: writing at the token's index would put it in an address.
        positions = torch.arange(scores.shape[-1], dtype=torch.float32, device=scores.device)
        distance: torch.Tensor = (positions - token[..., None].float()).abs_().clamp_(max=1)
        largest = torch.finfo(torch.float32).max
        return distance.mul_(-largest).mul_(2).to(scores.dtype)


def _check_callers(processor: ConstantTimeTopP) -> None:
    """transformers tells a processor nothing of how it decodes. Only the call stack shows that."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if not frame.f_globals.get("__name__", "").startswith("transformers"):
            continue
        for method in _RANKING_METHODS:
            if method in frame.f_code.co_name:
                raise ValueError(
                    f"ConstantTimeTopP cannot be used with {method} search, which ranks several "
                    "tokens where it leaves one. Set num_beams=1, and repeat the prompt in a batch "
                    "for several samples."
                )
        if frame.f_code.co_qualname == "LogitsProcessorList.__call__":
            later = dropwhile(lambda each: each is not processor, frame.f_locals["self"])
            if any("Watermark" in type(each).__name__ for each in later):
                raise ValueError(
                    "ConstantTimeTopP draws before the watermark is applied, so the text would "
                    "carry none. Put the watermark's processor before it in logits_processor."
                )
