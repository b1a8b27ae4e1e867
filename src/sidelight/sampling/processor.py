"""The sampler as a logits processor for transformers' `generate`."""

from typing import TYPE_CHECKING

import numpy as np

from sidelight.sampling.functions import PerRow, Seed, sample_top_p

if TYPE_CHECKING:
    import torch


class ConstantTimeTopP:
    """Pass as `generate(..., do_sample=False, logits_processor=[ConstantTimeTopP(0.9)])`.

    transformers runs custom processors before its own temperature, top-k, top-p and draw, so this
    does all four and leaves one finite logit for greedy decoding to find.
    """

    def __init__(
        self, p: PerRow, *, temperature: PerRow = 1.0, top_k: int | None = None, seed: Seed = None
    ) -> None:
        self._p, self._temperature, self._top_k = p, temperature, top_k
        # A number becomes a generator once, or every step would draw the same.
        self._seed = np.random.default_rng(seed) if isinstance(seed, int | np.integer) else seed
        # Bad settings fail here, not inside `generate`.
        batch = np.broadcast_shapes(np.shape(p), np.shape(temperature))
        sample_top_p(np.zeros((*batch, 1)), p, temperature=temperature, top_k=top_k, seed=0)

    def __call__(self, input_ids: "torch.Tensor", scores: "torch.Tensor") -> "torch.Tensor":
        import torch

        token = sample_top_p(
            scores, self._p, temperature=self._temperature, top_k=self._top_k, seed=self._seed
        )
        # Arithmetic on every position: writing at the token's index would put it in an address.
        positions = torch.arange(scores.shape[-1], dtype=torch.float32, device=scores.device)
        distance: torch.Tensor = (positions - token[..., None].float()).abs_().clamp_(max=1)
        largest = torch.finfo(torch.float32).max
        return distance.mul_(-largest).mul_(2).to(scores.dtype)
