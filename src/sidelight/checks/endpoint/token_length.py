"""token-length: do sizes on the wire follow token lengths?"""

from collections.abc import Sequence

from scipy import stats

from sidelight.checks.check import Check
from sidelight.findings import Finding, Quantity, Verdict
from sidelight.stats import MinEffect, Plan
from sidelight.stats.plan import least_effect
from sidelight.stream.analysis import length_fit
from sidelight.stream.analysis.lengths import (
    LengthLeak,
    Writes,
    comparable_writes,
    detectable_bits,
    measure_lengths,
)
from sidelight.stream.client import prompts
from sidelight.stream.client.endpoint import Endpoint
from sidelight.stream.client.workload import Cost, Workload
from sidelight.stream.records import KEPT_TRACES, Trace, stored

CHECK = Check(
    name="token-length",
    question="Do sizes on the wire follow token lengths?",
    observer="network",
    severity="high",
    fix="No engine setting hides this: put `sidelight proxy` in front, which sends chunks of one "
    "size on a fixed clock.",
    pictures=("sizes_and_lengths",),
)

MIN_BITS = MinEffect(0.5)
_MAX_ANSWERS = 24
_FEWEST_TOKENS = 40


def cost(workload: Workload) -> Cost:
    return Cost(_MAX_ANSWERS, _MAX_ANSWERS * 25, _MAX_ANSWERS * _answer_tokens(workload))


def run(endpoint: Endpoint, plan: Plan, workload: Workload) -> Finding:
    """Compare the size of each write with the length of the text that the client finds in it."""
    rng = plan.rng(CHECK.name)
    answers: list[Writes] = []
    traces: list[Trace] = []
    while len(answers) < _MAX_ANSWERS and _count(answers) < workload.length_samples:
        prompt = prompts.unpredictable(rng)
        reply = endpoint.generate(prompt, max_tokens=_answer_tokens(workload), temperature=1.0)
        answers.append(comparable_writes(reply))
        traces.append(reply.trace())
    leak = measure_lengths(answers, rng)
    reach = detectable_bits(leak.samples, plan.alpha)
    verdict = "leak" if leak.p_value <= plan.alpha else _without_leak(reach, plan)
    return CHECK.finding(
        verdict,
        _summary(verdict, leak, reach),
        p_value=leak.p_value,
        effect=_bits(leak.bits),
        detectable=None if reach is None else _bits(reach),
        samples=leak.samples,
        details={
            "exact": leak.exact,
            "exact_by_guessing": leak.guessed,
            "length_bits": leak.length_bits,
            "overhead_bytes": leak.overhead,
            "inferred": False,
        },
        raw={
            "sizes": [answer.sizes.tolist() for answer in answers],
            "lengths": [answer.lengths.tolist() for answer in answers],
            "events": [answer.events.tolist() for answer in answers],
            "wire": stored(traces),
        },
        **(
            {"severity": "medium"} if verdict == "leak" and leak.bits < leak.length_bits / 2 else {}
        ),
    )


def run_on_capture(traces: Sequence[Trace], plan: Plan) -> Finding:
    """With no text to compare, ask whether the sizes look like a constant plus token lengths."""
    fits = [fit for fit in length_fit.fit_lengths(traces) if length_fit.is_covered(fit)]
    counts = length_fit.length_counts(fits)
    p_value = length_fit.flat_padding_p(counts)
    details = {"inferred": True, "answers": len(traces), "answers_fitted": len(fits)}
    raw = stored(traces)
    if length_fit.looks_natural(counts) and p_value <= plan.alpha:
        overhead = int(stats.mode([fit.overhead for fit in fits]).mode)
        return CHECK.finding(
            "leak",
            f"In {len(fits):,} of {len(traces):,} answers, record sizes fit {overhead} bytes plus "
            "natural token lengths. This is inferred from the sizes: the text was not seen.",
            p_value=p_value,
            effect=_bits(stats.entropy(counts, base=2)),
            samples=int(counts.sum()),
            details=details
            | {
                "overhead_bytes": overhead,
                "distance_from_natural": length_fit.distance_from_natural(counts),
            },
            raw=raw | {"lengths": [fit.lengths.tolist() for fit in fits[:KEPT_TRACES]]},
        )
    bound, samples = length_fit.size_bits_bound(traces)
    verdict = _without_leak(bound, plan)
    summary = (
        f"Record sizes barely vary, so each can give away at most {bound:.2g} bits."
        if verdict == "clear"
        else "Record sizes do not show a constant plus natural token lengths, but they vary, or "
        "are too few, so a partial leak cannot be ruled out. `audit endpoint` can measure it."
    )
    return CHECK.finding(
        verdict, summary, detectable=_bits(bound), samples=samples, details=details, raw=raw
    )


def _answer_tokens(workload: Workload) -> int:
    return max(_FEWEST_TOKENS, workload.answer_tokens)


def _count(answers: Sequence[Writes]) -> int:
    return sum(len(answer.sizes) for answer in answers)


def _bits(value: float) -> Quantity:
    return Quantity(value=value, unit="bits")


def _without_leak(reach: float | None, plan: Plan) -> Verdict:
    least = least_effect(plan, MIN_BITS, length_fit.NATURAL_BITS)
    return "clear" if reach is not None and reach <= least else "inconclusive"


def _summary(verdict: Verdict, leak: LengthLeak, reach: float | None) -> str:
    if verdict == "leak":
        bits = f"{leak.bits:.2g} of the {leak.length_bits:.2g} bits in a length"
        if leak.overhead is not None:
            return (
                f"Each write is {leak.overhead} bytes plus its text: sizes give {leak.exact:.0%} "
                f"of token lengths exactly ({bits})."
            )
        return (
            f"Sizes still give away {bits}: {leak.exact:.0%} of lengths are read exactly, "
            f"against {leak.guessed:.0%} by guessing."
        )
    if reach is None:
        return f"{leak.samples} comparable writes are too few to tell; try --effort thorough."
    seen = f"Sizes do not follow the text in {leak.samples} writes"
    if verdict == "clear":
        return f"{seen}; {reach:.2g} bits a write would have shown."
    return f"{seen}, but only {reach:.2g} bits a write would have shown; try --effort thorough."
