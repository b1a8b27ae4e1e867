"""A model as a plain value: it can go to another process, which loads the model once."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from sidelight.errors import SidelightError, require_extra
from sidelight.files.models import load_causal
from sidelight.nucleus.index.shard import Sizes
from sidelight.nucleus.sizes.source import Source, describe, weights_digest
from sidelight.nucleus.sizes.top_p import check_top_p
from sidelight.nucleus.sizes.windows import Tokens, Window


@dataclass(frozen=True)
class Scorer:
    location: str
    source: Source

    @classmethod
    def load(cls, name: str, top_p: float, window: int | None = None) -> "Scorer":
        check_top_p(top_p)
        require_extra("models", "torch", "transformers")
        from sidelight.nucleus.sizes.forward_pass import window_length

        location = str(Path(name).resolve()) if Path(name).is_dir() else name
        model, tokenizer, _ = _loaded(location)
        return cls(location, describe(name, model, tokenizer, top_p, window_length(model, window)))

    def encode(self, text: str) -> Tokens:
        from sidelight.nucleus.sizes.forward_pass import encode

        return encode(_loaded(self.location)[1], text)

    def __call__(self, batch: Sequence[Window]) -> Sizes:
        import torch

        from sidelight.nucleus.sizes.forward_pass import batch_sizes

        model, _, weights = _loaded(self.location)
        if weights != self.source.weights:
            raise SidelightError(f"a worker has another revision of {self.source.model}")
        if torch.cuda.is_available():
            model.to("cuda")
        return batch_sizes(model, batch, self.source.top_p)


@lru_cache(maxsize=1)
def _loaded(location: str) -> tuple[Any, Any, str]:
    import torch

    model, tokenizer = load_causal(location)
    # GPT-2 spells its GELU as eight passes over memory; torch has the same function as one.
    for name, module in list(model.named_modules()):
        if type(module).__name__ == "NewGELUActivation":
            model.set_submodule(name, torch.nn.GELU(approximate="tanh"))
    return model, tokenizer, weights_digest(model)
