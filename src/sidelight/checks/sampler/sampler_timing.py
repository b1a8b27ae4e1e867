"""sampler-timing: does the sampling step's time follow the nucleus size?"""

from sidelight.checks.check import Check
from sidelight.checks.sampler.session import Session
from sidelight.findings import Finding, seconds
from sidelight.nucleus.samplers.size_contrast import Contrast, contrast
from sidelight.stats import MinEffect, Plan

CHECK = Check(
    name="sampler-timing",
    question="Does the sampling step's time follow the nucleus size?",
    observer="co-resident",
    severity="medium",
    fix="Sample with sidelight.sampling.sample_top_p, or pass ConstantTimeTopP to generate().",
    pictures=("time_against_size",),
    effect_in="seconds",
)
MIN_EFFECT = MinEffect(0.01, relative=True)


def run(session: Session, plan: Plan) -> Finding:
    """Time the step on rows drawn at random from the smaller and larger halves of the sizes."""
    session.require_varied_sizes()
    bench, rng = session.bench, plan.rng(CHECK.name)
    step_s = bench.time_rows(rng.integers(len(bench.rows), size=32)).mean()  # also warms up
    plan = plan.or_min_effect(MIN_EFFECT)
    timed = contrast(bench.time_rows, bench.sizes, plan, rng, most=session.budget_s / step_s)
    details = {
        "rank_correlation": timed.correlation,
        "median_s": timed.median,
        "mean_s": float(timed.comparison.values.mean()),
        "tests": timed.comparison.tests,
    }
    finding = CHECK.compared(timed.comparison, _summary(timed), details=details, raw=timed.raw())
    session.channels.append((finding, lambda: timed.channel("Step times", bench.time_rows)))
    return finding


def _summary(timed: Contrast) -> str:
    comparison, step = timed.comparison, seconds(timed.median)
    if comparison.verdict == "leak":
        direction = "longer" if comparison.effect > 0 else "less"
        return (
            f"A {step} step takes {seconds(abs(comparison.effect))} {direction} on a large "
            f"nucleus than on a small one (rank correlation {timed.correlation:.2f})."
        )
    seen = f"No sign that the {step} step follows the nucleus size"
    shift = f"{seconds(comparison.detectable)} ({comparison.detectable / timed.median:.2%})"
    if comparison.verdict == "clear":
        return f"{seen}; a shift of {shift} would have shown."
    return f"{seen}, but only a shift of {shift} would have shown. Raise --seconds."
