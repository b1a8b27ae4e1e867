"""The state that the checks of one sampler audit share."""

import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray

from sidelight.findings import Finding
from sidelight.nucleus.samplers import token_rows
from sidelight.nucleus.samplers.adapters import SamplerSpec
from sidelight.nucleus.samplers.size_contrast import Channel
from sidelight.nucleus.samplers.timing import Bench
from sidelight.probes.library import UnavailableError
from sidelight.stats import Plan

Secret = Literal["nucleus size", "token"]
SECRETS: tuple[Secret, ...] = get_args(Secret)
BATCH_SIZES = (1, 4, 32)
_TIMED_TOKEN_PAIRS = 64
_TRACED_TOKEN_SHARES = (0.005, 0.35, 0.65, 0.995)
SINGLE_ROWS = {"batch sizes above 1": "only sampler-timing can probe them"}


@dataclass
class Session:
    spec: SamplerSpec
    bench: Bench
    budget_s: float
    children: ExitStack
    batch_sizes: Sequence[int] = BATCH_SIZES
    channels: list[tuple[Finding, Callable[[], Channel]]] = field(default_factory=list)
    """The side channels that earlier checks measured. The fingerprint check uses the best one."""

    def require_varied_sizes(self) -> None:
        if np.ptp(sizes := self.bench.sizes) == 0:
            raise UnavailableError(
                f"Every nucleus has size {sizes[0]}, so small and large ones cannot be compared. "
                "Change --top-p or --text."
            )

    def bench_at(self, batch: int, secret: Secret, plan: Plan) -> Bench:
        """Return the sampler and the inputs for testing `secret` at this batch size.

        If the secret is the token, the result's `sizes` hold the token id that each row draws.
        """
        bench = self.bench
        if secret == "token":
            rows, tokens = token_rows.low_and_high(
                bench.rows, _TIMED_TOKEN_PAIRS, self.spec.temperature, plan.rng("tokens")
            )
            bench = Bench(bench.sampler, rows, tokens, np.arange(len(rows)))
        if batch == 1:
            return bench
        return bench.in_batches(replace(self.spec, batch=batch).build(bench.rows.shape[1]), batch)

    @property
    def traced_tokens(self) -> NDArray[np.int64]:
        return np.array([int(share * self.bench.rows.shape[1]) for share in _TRACED_TOKEN_SHARES])

    @cached_property
    def rows_file(self) -> Path:
        """Return the path of a .npy file of logits: one row for each token of the text, then one
        for each of `traced_tokens`, built so that the sampler must draw that token.
        """
        folder = self.children.enter_context(tempfile.TemporaryDirectory(prefix="sidelight-"))
        rows, tokens = self.bench.rows, self.traced_tokens
        drawing = token_rows.drawing(tokens, rows[[-1] * len(tokens)], self.spec.temperature)
        path = Path(folder) / "rows.npy"
        stored = np.lib.format.open_memmap(
            path, "w+", rows.dtype, (len(rows) + len(tokens), rows.shape[1])
        )
        np.concatenate([rows, drawing], out=stored)
        return path
