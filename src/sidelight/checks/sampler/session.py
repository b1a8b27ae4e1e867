"""What the checks of one sampler audit share."""

import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from sidelight.findings import Finding
from sidelight.nucleus.samplers.adapters import SamplerSpec
from sidelight.nucleus.samplers.size_contrast import Channel
from sidelight.nucleus.samplers.timing import Bench
from sidelight.probes.library import UnavailableError


@dataclass
class Session:
    spec: SamplerSpec
    bench: Bench
    model: str
    budget_s: float
    children: ExitStack
    channels: list[tuple[Finding, Callable[[], Channel]]] = field(default_factory=list)
    """Each observer leaves its channel open, and the fingerprint check uses the most telling."""

    def require_varied_sizes(self) -> None:
        if np.ptp(sizes := self.bench.sizes) == 0:
            raise UnavailableError(f"Every nucleus has size {sizes[0]}, so none can be compared.")

    @cached_property
    def rows_file(self) -> Path:
        folder = self.children.enter_context(tempfile.TemporaryDirectory(prefix="sidelight-"))
        np.save(path := Path(folder) / "rows.npy", self.bench.rows)
        return path
