"""`audit sampler`: the nucleus family's checks on one sampler."""

import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from sidelight.checks import registry
from sidelight.checks.sampler.nucleus_fingerprint import nucleus_fingerprint
from sidelight.checks.sampler.sampler_cache import sampler_cache
from sidelight.checks.sampler.sampler_timing import sampler_timing
from sidelight.checks.sampler.sampler_trace import counted_channel, sampler_trace
from sidelight.checks.selection import selected
from sidelight.findings import Finding, Result, Target
from sidelight.nucleus.samplers.adapters import Rows, SamplerSpec
from sidelight.nucleus.samplers.cache_observer import observing
from sidelight.nucleus.samplers.size_contrast import Channel
from sidelight.nucleus.samplers.timing import Bench
from sidelight.nucleus.samplers.trace_observer import tracing
from sidelight.probes.library import UnavailableError
from sidelight.stats import Plan

CHECKS = ("sampler-timing", "sampler-trace", "sampler-cache", "nucleus-fingerprint")
DEFAULT_CHECKS = ("sampler-timing", "nucleus-fingerprint")
_TRACED_STEPS = 100


def audit_sampler(
    spec: SamplerSpec,
    rows: Rows,
    plan: Plan,
    *,
    model: str,
    budget_s: float = 20.0,
    checks: Sequence[str] | None = None,
) -> Result:
    names = selected(checks, CHECKS, DEFAULT_CHECKS)
    with ExitStack() as children:
        audit = _Audit(spec, rows, plan.share(len(names)), model, budget_s, children)
        findings = [audit.run(name) for name in names]
    return Result.of(
        Target(kind="sampler", name=spec.name),
        findings,
        seed=plan.seed,
        settings={"model": model, "top_p": spec.top_p, "top_k": spec.top_k, "rows": len(rows)},
        required=names if checks else (),
    )


class _Audit:
    """Each observer leaves its channel open, and the fingerprint check uses the most telling."""

    def __init__(
        self,
        spec: SamplerSpec,
        rows: Rows,
        plan: Plan,
        model: str,
        budget_s: float,
        children: ExitStack,
    ) -> None:
        self._spec, self._plan, self._model, self._budget_s = spec, plan, model, budget_s
        self._bench, self._children = Bench.of(spec.build(rows.shape[1]), rows), children
        self._channels: list[tuple[Finding, Callable[[], Channel]]] = []

    def run(self, name: str) -> Finding:
        check, sizes = registry.lookup(name), self._bench.sizes
        if name != "sampler-trace" and np.ptp(sizes) == 0:
            return check.skipped(f"Every nucleus has size {sizes[0]}, so none can be compared.")
        runs = (self._timing, self._trace, self._cache, self._fingerprint)
        try:
            return runs[CHECKS.index(name)]()
        except UnavailableError as error:
            return check.skipped(str(error), details=error.details)

    def _timing(self) -> Finding:
        finding, channel = sampler_timing(self._bench, self._plan, self._budget_s)
        self._channels.append((finding, lambda: channel))
        return finding

    def _trace(self) -> Finding:
        observer = self._children.enter_context(tracing(self._spec, self._rows_file))
        finding, loop = sampler_trace(observer, self._bench.sizes)
        if loop:
            channel = partial(counted_channel, observer, self._bench.sizes, loop, _TRACED_STEPS)
            self._channels.append((finding, channel))
        return finding

    def _cache(self) -> Finding:
        observer = self._children.enter_context(observing(self._spec, self._rows_file))
        finding, channel = sampler_cache(observer, self._bench.sizes, self._plan, self._budget_s)
        self._channels.append((finding, lambda: channel))
        return finding

    def _fingerprint(self) -> Finding:
        if not self._channels:
            self._timing()
        source, opened = max(reversed(self._channels), key=lambda pair: _promise(pair[0]))
        channel = opened()
        return nucleus_fingerprint(
            self._bench.sizes,
            channel.sizes,
            channel.observations,
            self._plan,
            channel.observe,
            model=self._model,
            top_p=self._spec.top_p,
            observed=channel.name,
            evidence="traced" if source.evidence == "traced" else "measured",
        )

    @cached_property
    def _rows_file(self) -> Path:
        folder = self._children.enter_context(tempfile.TemporaryDirectory(prefix="sidelight-"))
        np.save(path := Path(folder) / "rows.npy", self._bench.rows)
        return path


def _promise(finding: Finding) -> float:
    """A measured leak ranks by its correlation; a traced one outranks only a weak measured one."""
    if finding.verdict != "leak":
        return 0.0
    return abs(float(finding.details.get("rank_correlation", 0.5)))
