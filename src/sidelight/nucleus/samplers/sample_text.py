"""The real logits that drive a sampler audit."""

from pathlib import Path

import numpy as np

from sidelight.errors import SidelightError
from sidelight.files.disk import read_text
from sidelight.files.models import load_causal
from sidelight.nucleus.samplers.adapters import Rows
from sidelight.terminal import progress

MOST_ROWS = 2048
FEWEST_ROWS = 8
_LONGEST_TOKEN_CHARACTERS = 64
# The end of Franklin Roosevelt's message to Congress of 1941, which is public domain.
_BUNDLED = Path(__file__).with_suffix(".txt")


def text_rows(model_name: str, text_file: Path | None = None) -> Rows:
    """The model's logits after each of the text's first `MOST_ROWS` tokens."""
    text = read_text(text_file or _BUNDLED)
    if not text.strip():
        raise SidelightError(f"{text_file}: the file is empty; give a few hundred words")
    model, tokenizer = load_causal(model_name)
    from sidelight.nucleus.sizes.forward_pass import encode, logit_rows

    tokens = encode(tokenizer, text[: MOST_ROWS * _LONGEST_TOKEN_CHARACTERS])[:MOST_ROWS]
    if len(tokens) < FEWEST_ROWS:
        raise SidelightError(f"{text_file}: only {len(tokens)} tokens; give a few hundred words")
    blocks = []
    with progress("Reading the text", len(tokens)) as advance:
        for block in logit_rows(model, tokens):
            blocks.append(block.float().cpu().numpy())
            advance(len(block))
    return np.concatenate(blocks)
