"""The sampler-timing check: does a sampling step's time depend on how many tokens top-p keeps, or
on which token is drawn?
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from sidelight.audits.contract import Control, Declaration, Grid
from sidelight.audits.rare_paths import leaks_by_outliers, whose_outliers
from sidelight.audits.records import Array, Gap, Record, only
from sidelight.audits.sampler.session import SECRETS, Secret, Session
from sidelight.audits.sampler.subject import SUBJECT_RECORDS, Samples, of_subject, with_subject
from sidelight.findings import Coverage, Finding, seconds
from sidelight.nucleus.samplers import odd_inputs
from sidelight.nucleus.samplers.odd_inputs import OddInput
from sidelight.nucleus.samplers.size_contrast import SizeContrast, contrast
from sidelight.nucleus.samplers.timing import Bench
from sidelight.probes.library import UnavailableError
from sidelight.stats import MinEffect, Plan

CHECK = Declaration(
    name="sampler-timing",
    question="Does the sampling step's time follow the nucleus size or the token?",
    gives_away="A hint of each generated token, such as how predictable it was",
    observer="co-resident",
    severity="medium",
    fix="Call sidelight.sampling.protect(model), or sample with sidelight.sampling.sample_top_p.",
    pictures=("time_against_size",),
    effect_in="seconds",
)
MIN_EFFECT = MinEffect(0.01, relative=True)
MIN_BATCH_EFFECT = MinEffect(0.05, relative=True)
_CLASSES = {"nucleus size": ("small nuclei", "large nuclei"), "token": ("low ids", "high ids")}
_SWEEP_BUDGETS = 3
_TESTS_A_BATCH = 3  # the two secrets, and the odd inputs
_WORST_FIRST = ("leak", "inconclusive", "clear")
_MORE_TIME = "Raise --seconds."


class Text(Record):
    rows: int
    smallest_nucleus: int
    largest_nucleus: int
    batch_sizes: list[int]


class StepTimes(Samples):
    """The times of sampling steps, in two groups to compare. In group B, top-p kept more tokens or
    the drawn token had a higher id.
    """

    batch: int
    secret: Secret
    levels: Array
    """Each step's nucleus size or token id; for a batch, the mean."""


class OddStepTimes(Samples):
    """Sampling times that compare the slowest or the fastest row of logits (group B) with the other
    rows (group A).
    """

    batch: int
    nucleus_size: int
    margin_s: float


RECORDS = (Text, StepTimes, OddStepTimes, *SUBJECT_RECORDS)


@with_subject
def probe(session: Session, plan: Plan) -> Iterator[Record]:
    """Test whether step time depends on the nucleus size or on the token, at each batch size.

    Larger batches are skipped once a smaller one leaks.
    """
    sizes, batches = session.bench.sizes, sorted({1, *session.batch_sizes})
    smallest, largest = int(sizes.min()), int(sizes.max())
    text = Text(
        rows=len(sizes), smallest_nucleus=smallest, largest_nucleus=largest, batch_sizes=batches
    )
    taken: list[Record] = []
    for batch in batches:
        budget_s = session.budget_s / (1 if batch == 1 else len(batches) - 1)
        for secret in SECRETS:
            try:
                if any(
                    place.verdict == "leak" and place.batch < batch
                    for place in _results(taken, text, plan)
                ):
                    raise UnavailableError("a smaller batch already leaks")
                bench = session.bench_at(batch, secret, plan)
                found = list(_time(bench, batch, secret, _share(plan, text, batch), budget_s))
            except UnavailableError as error:
                found = [Gap(what=_name(secret, batch), why=str(error))]
            yield from found if taken else [text, *found]
            taken += found
    if places := _results(taken, text, plan):
        first = places[0]
        if first.secret == "nucleus size":
            channel = first.halves.channel("Step times", session.bench.time_rows)
            session.channels.append((verdict([text, *taken], plan), lambda: channel))
    session.require_varied_sizes()


def _share(plan: Plan, text: Text, batch: int) -> Plan:
    least = MIN_EFFECT if batch == 1 else MIN_BATCH_EFFECT
    return plan.share(len(text.batch_sizes) * _TESTS_A_BATCH).or_min_effect(least)


def _time(
    bench: Bench, batch: int, secret: Secret, plan: Plan, budget_s: float
) -> Iterator[Record]:
    rng, count = plan.rng(f"{CHECK.name} {batch} {secret}"), len(bench.sizes)
    try:
        step_s = bench.time_rows(rng.integers(count, size=max(32 // batch, 4))).mean()  # warms up
    except Exception as error:  # the user's code may raise anything
        if batch == 1:
            raise
        raise UnavailableError(f"it fails on a batch: {type(error).__name__}: {error}") from error
    if not np.ptp(bench.sizes):
        raise UnavailableError(f"every step has the same {secret}")
    halves = contrast(bench.time_rows, bench.sizes, plan, rng, budget_s / step_s, batch=batch)
    yield StepTimes.of(halves.comparison, batch=batch, secret=secret, levels=halves.sizes)
    affordable = count * halves.median <= _SWEEP_BUDGETS * budget_s
    if secret == "nucleus size" and affordable and halves.comparison.verdict != "leak":
        for odd in odd_inputs.odd_inputs(bench.time_rows, count, plan, rng):
            size = int(bench.sizes[odd.index])
            yield OddStepTimes.of(
                odd.comparison, batch=batch, nucleus_size=size, margin_s=odd.margin
            )


@dataclass(frozen=True)
class _TimingResult:
    """The timing result for one secret (nucleus size or token) at one batch size."""

    batch: int
    secret: Secret
    rows: int
    halves: SizeContrast
    odd: list[OddInput]
    """The slowest and fastest of the text's rows. Each one's `index` holds its nucleus size."""

    @property
    def odd_one(self) -> OddInput | None:
        return next((found for found in self.odd if found.is_leak), None)

    @property
    def control(self) -> Control:
        if self.halves.comparison.outliers.suspect:
            doubt = whose_outliers(self.halves.comparison, _CLASSES[self.secret])
            return Control(False, f"There may be a rare path: {doubt}.", _MORE_TIME)
        if self.secret == "token":
            return Control(True, "")
        if len(self.odd) < 2:
            return Control(
                False,
                "There was no time to run every row of logits once, so a rare slow path could be "
                "missed.",
                _MORE_TIME,
            )
        if math.isinf(self.odd[0].detectable):
            return Control(
                False,
                "Too few steps were timed to judge the slowest row of logits at this --alpha.",
            )
        extra = seconds(self.odd[0].detectable)
        return Control(
            True, f"An extra {extra} on any one of the {self.rows:,} rows would have shown."
        )

    @cached_property
    def verdict(self) -> str:
        verdict = "leak" if self.odd_one else self.halves.comparison.verdict
        return "inconclusive" if verdict == "clear" and not self.control.passed else verdict


def _results(records: Sequence[Record], text: Text, plan: Plan) -> list[_TimingResult]:
    places = []
    for times in only(StepTimes, records):
        share = _share(plan, text, times.batch)
        assert share.min_effect
        halves = SizeContrast(times.comparison(share.alpha, share.min_effect), times.levels)
        odd = [
            OddInput(
                each.nucleus_size,
                each.comparison(share.alpha / 2, odd_inputs.ENOUGH),
                each.margin_s,
            )
            for each in only(OddStepTimes, records)
            if each.batch == times.batch and times.secret == "nucleus size"
        ]
        places.append(_TimingResult(times.batch, times.secret, text.rows, halves, odd))
    return places


@of_subject(CHECK)
def verdict(records: Sequence[Record], plan: Plan) -> Finding:
    """Return the worst verdict among the timing tests, which cover the nucleus size and the drawn
    token at each batch size.
    """
    text = only(Text, records)[0]
    places = _results(records, text, plan)
    coverage = _coverage(records, text, places)
    by_secret = {
        secret: min(
            (p.verdict for p in places if p.secret == secret),
            key=_WORST_FIRST.index,
            default="inconclusive",
        )
        for secret in SECRETS
    }
    if not places or ("leak" not in by_secret.values() and len({p.secret for p in places}) < 2):
        return CHECK.finding(
            "inconclusive",
            "The check needs step times for both the nucleus size and the token, and did not get "
            "both.",
            coverage=coverage,
        )
    worst = min(places, key=lambda place: _WORST_FIRST.index(place.verdict))
    return _finding(worst, places, coverage, by_secret)


def _name(secret: Secret, batch: int) -> str:
    return f"the {secret} at batch size {batch}"


def _coverage(records: Sequence[Record], text: Text, places: list[_TimingResult]) -> Coverage:
    every_row = f"a slow or fast path on any one of {text.rows:,} rows"
    grid = Grid(
        [*(_name(secret, batch) for batch in text.batch_sizes for secret in SECRETS), every_row],
        rows=text.rows,
        largest_batch=max((place.batch for place in places), default=0),
    )
    for place in places:
        grid.probed(_name(place.secret, place.batch))
    if (swept := [p.odd for p in places if p.secret == "nucleus size"]) and all(swept):
        grid.probed(every_row)
    nuclei = f"its nuclei hold {text.smallest_nucleus:,} to {text.largest_nucleus:,} tokens"
    grid.skipped("paths that this text never takes", f"{nuclei}; give another with --text")
    grid.skipped(f"batch sizes above {text.batch_sizes[-1]}", "name them with --batch-sizes")
    return grid.coverage(records)


def _finding(
    worst: _TimingResult,
    places: list[_TimingResult],
    coverage: Coverage,
    by_secret: dict[Secret, str],
) -> Finding:
    halves, odd = worst.halves, worst.odd_one
    comparison = odd.comparison if odd else halves.comparison
    rare = odd is not None or leaks_by_outliers(comparison)
    raw = halves.comparison.raw(*_CLASSES[worst.secret]) | {"sizes": halves.sizes.tolist()}
    fields: dict[str, Any] = {"raw": raw}
    if odd:
        raw["odd_input"] = odd.comparison.raw("other rows", f"nucleus of {odd.index:,}")
    elif rare:
        fields["effect"] = seconds(abs(comparison.outliers.distance))
    details = {
        "secret": worst.secret,
        "verdicts": by_secret,
        "batch_size": worst.batch,
        "rare_path": rare,
        "rank_correlation": halves.correlation,
        "median_s": halves.median,
        "mean_s": float(halves.comparison.values.mean()),
        "tests": comparison.tests,
    }
    at = f"At batch size {worst.batch}: " if worst.batch > 1 else ""
    control = worst.control
    return CHECK.compared(
        comparison,
        at + (_leak(worst) if worst.verdict == "leak" else _no_sign(worst, places)),
        control=Control(control.passed, at + control.sentence, control.next_step),
        coverage=coverage,
        details=details,
        next_step=_MORE_TIME,
        **fields,
    )


def _leak(place: _TimingResult) -> str:
    comparison, step = place.halves.comparison, seconds(place.halves.median)
    if odd := place.odd_one:
        return (
            f"Some logits take another path: a {step} step takes {_longer(odd.comparison.effect)} "
            f"on one input, with a nucleus of {odd.index:,} tokens, than on the others."
        )
    if leaks_by_outliers(comparison):
        return (
            f"A {step} step has a rare path: {whose_outliers(comparison, _CLASSES[place.secret])}."
        )
    when = {
        "nucleus size": "on a large nucleus than on a small one",
        "token": "when it draws a token with a high id than one with a low id",
    }[place.secret]
    correlation = f"rank correlation {place.halves.correlation:.2f}"
    return f"A {step} step takes {_longer(comparison.effect)} {when} ({correlation})."


def _no_sign(worst: _TimingResult, places: list[_TimingResult]) -> str:
    comparison, median = worst.halves.comparison, worst.halves.median
    seen = f"No sign that the {seconds(median)} step follows"
    if math.isinf(comparison.detectable):
        return f"{seen} the {worst.secret}, but too few steps were timed to show it."
    if comparison.verdict != "clear":
        shift = f"{seconds(comparison.detectable)} ({comparison.detectable / median:.2%})"
        return f"{seen} the {worst.secret}, but only a shift of {shift} would have shown."
    least = max(each.halves.comparison.detectable for each in places if each.batch == worst.batch)
    shift = f"a shift of {seconds(least)} ({least / median:.2%}) would have shown"
    return f"{seen} the nucleus size or the token; {shift}. {worst.control.sentence}"


def _longer(effect_s: float) -> str:
    return f"{seconds(abs(effect_s))} {'longer' if effect_s > 0 else 'less'}"
