"""token-length: do sizes on the wire follow token lengths?"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import stats

from sidelight.checks.check import Check, Control
from sidelight.checks.endpoint._ledger import IN_CAPTURES, LEAK_CAME_FIRST, Ledger
from sidelight.findings import Finding, Quantity, Verdict
from sidelight.protocols import APIS
from sidelight.protocols.api import Kind
from sidelight.stats import MinEffect, Plan
from sidelight.stats.one_sided import NEAR_MISS
from sidelight.stats.plan import least_effect
from sidelight.stream.analysis import length_fit
from sidelight.stream.analysis.dependence import Dependence, dependence
from sidelight.stream.analysis.lengths import LengthLeak, by_answer, measure_lengths
from sidelight.stream.analysis.writes import writes_of
from sidelight.stream.client.endpoint import Endpoint
from sidelight.stream.client.outputs import Output
from sidelight.stream.client.transport import ENCODINGS
from sidelight.stream.client.workload import Cost, Workload
from sidelight.stream.records import KEPT_TRACES, Reply, Trace, stored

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
_LOOKS = (1, 2, 3, 5, 8, 16, 32)
"""Numbers of answers."""
_FEWEST_TOKENS = 40
_OTHER_KINDS: tuple[Kind, ...] = ("reasoning", "tool calls")


@dataclass(frozen=True)
class _Seen:
    """One kind of output on one surface."""

    name: str
    kind: Kind
    replies: Sequence[Reply]
    found: Dependence
    plan: Plan
    """Of one look."""

    @property
    def reach(self) -> float | None:
        return self.found.detectable_bits(self.plan.alpha)

    @property
    def verdict(self) -> Verdict:
        if self.found.p_value <= self.plan.alpha:
            return "leak"
        return _without_leak(self.reach if self.found.p_value > NEAR_MISS / 4 else None, self.plan)

    def is_settled(self, samples: int) -> bool:
        """Compression leaves a faint dependence, so it earns every look, as a near miss does."""
        faint = self.found.varying and _encoding(self.replies)
        doubt = faint or self.found.has_too_few_odd or self.found.p_value < NEAR_MISS
        enough = self.verdict == "clear" and self.found.samples >= samples and not doubt
        return enough or self.verdict == "leak"


def cost(workload: Workload) -> Cost:
    answers = 6 * _LOOKS[-1]
    return Cost(answers, answers * _answer_tokens(workload))


def run(endpoint: Endpoint, plan: Plan, workload: Workload) -> Finding:
    """On every surface, compare the size of each write with the text that is in it."""
    ledger, rng = Ledger(endpoint), plan.rng(CHECK.name)
    seen: list[_Seen] = []
    leaks: list[_Seen] = []
    for api in endpoint.surfaces:
        ledger.skip(f"{api} text", LEAK_CAME_FIRST)
    with ledger.keeping(leaks):
        for each in _every_output(endpoint, plan, workload, ledger, rng):
            seen.append(each)
            leaks += [each] * (each.verdict == "leak")
            ledger.add(each.name)
            if encoding := _encoding(each.replies):
                ledger.add(endpoint.redacted(encoding))
            if leaks and not workload.is_exhaustive:
                break
    if not any(_encoding(each.replies) for each in seen):
        ledger.add(f"{ENCODINGS} offered, and none used")
    ledger.skip("the size of a whole answer", "the topic check measures what it gives away")
    undecided = [each for each in seen if each.verdict == "inconclusive"]
    return _finding((leaks or undecided or seen)[0], seen, ledger, rng)


def _every_output(
    endpoint: Endpoint, plan: Plan, workload: Workload, ledger: Ledger, rng: np.random.Generator
) -> Iterator[_Seen]:
    """The first surface's text has half of alpha, and the most samples."""
    main = plan.share(2 * len(_LOOKS))
    rest = main.share(3 * len(endpoint.surfaces))
    for api in endpoint.surfaces:
        plain = Output(endpoint, api, rng, _answer_tokens(workload))
        is_main = api == endpoint.api
        text = _sampled(plain, "text", main if is_main else rest, workload.length_samples * is_main)
        yield text
        for kind in (kind for kind in _OTHER_KINDS if kind in APIS[api].requests_for):
            with ledger.unless_refused(name := f"{api} {kind}"):
                if output := plain.of_kind(kind):
                    other = _sampled(output, kind, rest, 0)
                    if other.verdict != "inconclusive" or len(other.replies) == _LOOKS[-1]:
                        yield other
                    ledger.skip(name, "sent in too few writes to show single tokens")
                else:
                    ledger.skip(name, "the model produced none")
        if is_main and _encoding(text.replies):
            bare = replace(plain, headers={"accept-encoding": "identity"}, replies=[])
            yield replace(_sampled(bare, "text", rest, 0), name=f"{api} text, uncompressed")


def _sampled(output: Output, kind: Kind, plan: Plan, samples: int) -> _Seen:
    for answers in _LOOKS:
        replies = output.answers(answers, kind)
        writes = writes_of(replies, kind)
        seen = _Seen(f"{output.api} {kind}", kind, replies, dependence(writes), plan)
        is_scarce = len(writes) < (1 if kind == "text" else 3 * answers) and answers >= 3
        if is_scarce or seen.is_settled(samples):
            break
    return seen


def _encoding(replies: Sequence[Reply]) -> str:
    return replies[0].headers.get("content-encoding", "").removeprefix("identity")


def _finding(lead: _Seen, seen: list[_Seen], ledger: Ledger, rng: np.random.Generator) -> Finding:
    answers = by_answer(writes_of(lead.replies, lead.kind))
    leak, verdict = measure_lengths(answers, rng), lead.verdict
    reaches = [each.reach for each in ([lead] if verdict != "clear" else seen) if each.reach]
    leaking = [each.name for each in seen if each.verdict == "leak"]
    fields: dict[str, Any] = {}
    if verdict == "leak":
        summary = _leak_summary(lead, leak) + _also(leaking[1:])
        fields["severity"] = "medium" if leak.bits < leak.length_bits / 2 else "high"
        if _encoding(lead.replies):
            fields["fix"] = (
                f"Turn compression off for streams, since it undoes padding. {CHECK.fix}"
            )
    elif verdict == "clear":
        summary = (
            f"Sizes do not follow the text in {sum(each.found.samples for each in seen):,} writes; "
            f"{max(reaches):.2g} bits a write would have shown."
        )
    else:
        summary = _undecided_summary(lead)
    return CHECK.finding(
        verdict,
        summary,
        control=Control(True, "Texts of different lengths were read from the writes measured."),
        coverage=ledger.coverage,
        p_value=min(1.0, lead.found.p_value * len(_LOOKS)),
        effect=_bits(leak.bits),
        detectable=_bits(max(reaches)) if reaches else None,
        samples=lead.found.samples,
        details={
            "surface": lead.name,
            "leaking": leaking,
            "encoding": _encoding(lead.replies)[:8] or "identity",
            "exact": leak.exact,
            "exact_by_guessing": leak.guessed,
            "length_bits": leak.length_bits,
            "overhead_bytes": leak.overhead,
            "inferred": False,
        },
        raw={
            "sizes": [answer.sizes.tolist() for answer in answers],
            "lengths": [answer.lengths.tolist() for answer in answers],
            "wire": stored([reply.trace() for reply in lead.replies]),
        },
        **fields,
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
            coverage=IN_CAPTURES,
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
        verdict,
        summary,
        control=Control(True, f"The sizes of {samples:,} records bound what any can give away."),
        coverage=IN_CAPTURES,
        detectable=_bits(bound),
        samples=samples,
        details=details,
        raw=raw,
    )


def _answer_tokens(workload: Workload) -> int:
    return max(_FEWEST_TOKENS, workload.answer_tokens)


def _bits(value: float) -> Quantity:
    return Quantity(value=value, unit="bits")


def _without_leak(reach: float | None, plan: Plan) -> Verdict:
    least = least_effect(plan, MIN_BITS, length_fit.NATURAL_BITS)
    return "clear" if reach is not None and reach <= least else "inconclusive"


def _leak_summary(lead: _Seen, leak: LengthLeak) -> str:
    bits = f"{leak.bits:.2g} of the {leak.length_bits:.2g} bits in a length"
    if leak.overhead is not None:
        return (
            f"On {lead.name}, each write is {leak.overhead} bytes plus its text: sizes give "
            f"{leak.exact:.0%} of token lengths exactly ({bits})."
        )
    how = f", under {_encoding(lead.replies)[:8]}," if _encoding(lead.replies) else ","
    return (
        f"On {lead.name}{how} sizes follow the text and give away {bits}: {leak.exact:.0%} of "
        f"lengths are read exactly, against {leak.guessed:.0%} by guessing."
    )


def _also(names: list[str]) -> str:
    return f" It shows on {', '.join(names)} too." if names else ""


def _undecided_summary(lead: _Seen) -> str:
    if not any(lead.kind in reply.kinds for reply in lead.replies):
        return f"No {lead.name} was seen. If the model only reasons, turn that down with --body."
    if lead.reach is None:
        return f"On {lead.name}, {lead.found.samples} comparable writes are too few to tell."
    if lead.found.p_value <= NEAR_MISS:
        return f"On {lead.name}, sizes may follow the text, but faintly; try --effort thorough."
    return (
        f"On {lead.name}, only {lead.reach:.2g} bits a write would have shown in "
        f"{lead.found.samples} writes; try --effort thorough."
    )
