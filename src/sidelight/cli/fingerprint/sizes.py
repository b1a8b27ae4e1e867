from pathlib import Path
from typing import Annotated

import typer

from sidelight.cli.fingerprint.options import Model, TopP, Window
from sidelight.cli.output import DataFormat, Out, emit
from sidelight.errors import SidelightError
from sidelight.files.models import DEFAULT_MODEL


def command(
    file: Annotated[Path, typer.Argument(help="A text file.")],
    model: Model = DEFAULT_MODEL,
    top_p: TopP = 0.9,
    window: Window = None,
    output_format: DataFormat = None,
    out: Out = None,
) -> None:
    """Print the nucleus size of the distribution that follows each token of a text."""
    import numpy as np

    from sidelight.files.disk import read_text
    from sidelight.nucleus.index.corpus import DOCUMENT_BYTES
    from sidelight.nucleus.index.indexer import score
    from sidelight.nucleus.index.scorer import Scorer
    from sidelight.nucleus.match.trace import VERSION

    text = read_text(file, limit_bytes=DOCUMENT_BYTES)
    if not text.strip():
        raise SidelightError(f"{file}: the file is empty; it needs some text")
    scorer = Scorer.load(model, top_p, window)
    tokens = scorer.encode(text)
    if not len(tokens):
        raise SidelightError(f"{file}: the tokenizer of {model} finds no tokens in it")
    [sizes] = score([tokens], scorer)
    summary = (
        f"{len(sizes):,} sizes under {scorer.source}: median {np.median(sizes):,.0f}, "
        f"deviation {sizes.std():,.0f}, largest {sizes.max():,}\n{' '.join(map(str, sizes))}"
    )
    trace = {"version": VERSION, **scorer.source.model_dump(), "sizes": sizes.tolist()}
    emit(trace, summary, output_format, out)
