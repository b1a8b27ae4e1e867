"""A language model's architecture, read from its matrix multiplies and then hidden by tiles."""

from sidelight.checks.model.gemm_shape import gemm_shape
from sidelight.files.models import DEFAULT_MODEL
from sidelight.findings import Result, Target
from sidelight.gemm.model_tracing import Setup, trace_model
from sidelight.gemm.search.priors import Priors
from sidelight.report.page.document import Pair
from sidelight.stats import Plan

_TOKENS = 192  # with 128, MKL on Intel CPUs packs none of this model's layers
_PAUSE_MS = 8


def run(plan: Plan) -> Pair:
    plain, paced = Setup((_TOKENS,), 3), Setup((_TOKENS,), harden=True, pause_ms=_PAUSE_MS)
    before, after = _audit(plan, plain), _audit(plan, paced)
    plain_s, hardened_s = (result.findings[0].details["pass_s"] for result in (before, after))
    cost = f"{hardened_s / plain_s:.2f}× the time of a {_TOKENS}-token pass"
    return Pair(before, after, "GEMM", f"sidelight.gemm.harden(model, pause_ms={_PAUSE_MS})", cost)


def _audit(plan: Plan, setup: Setup) -> Result:
    traced = trace_model(DEFAULT_MODEL, setup)
    passes = len(traced.trace.passes)
    return Result.of(
        Target(kind="model", name=DEFAULT_MODEL),
        [gemm_shape(traced, Priors(), plan)],
        seed=plan.seed,
        settings={"input": traced.public.input, "passes": passes, "harden": setup.harden},
    )
