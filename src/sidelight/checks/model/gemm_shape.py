"""gemm-shape: how far do the loop counts of a model's matrix multiplies narrow its architecture?"""

from statistics import median
from typing import Any

from sidelight.checks.check import Check, Control
from sidelight.findings import Coverage, Finding, Quantity, Verdict
from sidelight.gemm.model_tracing import TracedModel
from sidelight.gemm.search.inference import Inference, infer, long_gaps
from sidelight.gemm.search.priors import Priors
from sidelight.gemm.search.scoring import score
from sidelight.gemm.summary import count_text, product_rows, ranking_rows, summarise
from sidelight.gemm.verification import verify

CHECK = Check(
    name="gemm-shape",
    question="How far do loop counts narrow the architecture?",
    gives_away="The model's architecture",
    observer="co-resident",
    severity="medium",
    evidence="traced",
    pictures=("ranges", "layers"),
    fix="Serve sidelight.gemm.harden(model, budget=...), or share no cache with other tenants.",
)

_STORED_PRODUCTS = 4096


def gemm_shape(
    traced: TracedModel, priors: Priors, *, top: int = 8, verified: bool = False
) -> Finding:
    inference = infer(traced.trace, priors, traced.public, top=top, hardened=traced.hardened)
    ranked = [candidate.architecture for candidate in inference.best]
    details = summarise(inference, priors)
    if verified and ranked:
        ranking = verify(inference, traced.python, in_torch=not traced.replayed)
        ranked = [entry.architecture for entry in ranking]
        details["verification"] = ranking_rows(ranking, inference)
    details |= {
        "layers": ranked[0].layers() if ranked else [],
        "observer": traced.trace.observer,
        "replayed": traced.replayed,
        "hardened": traced.hardened,
        "budget": traced.budget,
        "long_gaps": long_gaps(inference) if traced.hardened and inference.bounds else None,
        "pass_s": median(end - start for start, end in traced.trace.passes) / 1e9,
        # The truth is first read here, when the inference is over.
        "score": score(inference, ranked, traced.truth, priors, traced.public),
    }
    verdict, summary = _conclusion(inference, traced, details["score"])
    narrowed = details["score"]["among_candidates"]
    return CHECK.finding(
        verdict,
        summary + " The products were replayed on NumPy's BLAS." * traced.replayed,
        control=_control(inference),
        coverage=_coverage(inference, traced),
        evidence="traced" if traced.trace.observer == "traced" else "simulated",
        effect=Quantity(value=inference.bits, unit="bits") if narrowed else None,
        detectable=Quantity(value=1, unit="product unlike the rest")
        if verdict == "clear"
        else None,
        samples=len(traced.trace.events),
        details=details,
        raw={
            "products": product_rows(
                [bound.product for bound in inference.bounds[:_STORED_PRODUCTS]]
            ),
            "truth": traced.truth.products[:_STORED_PRODUCTS],
            "best": ranked[0].products()[:_STORED_PRODUCTS] if ranked else [],
        },
    )


def _control(inference: Inference) -> Control:
    if not inference.bounds:
        return Control(False, "The tracer saw no matrix product. Check --input and --python.")
    return Control(True, f"The tracer saw {len(inference.bounds):,} matrix products in a pass.")


def _coverage(inference: Inference, traced: TracedModel) -> Coverage:
    gaps = {"other input shapes": "one was traced; give another with --input"}
    if traced.hardened:
        gaps["the time between tiles"] = "only loop counts were judged"
    else:
        gaps |= dict.fromkeys(inference.reading.not_covered, "the tracer counts no loops there")
    if traced.rerouted:
        gaps["oneDNN"] = "convolutions were sent through BLAS to be traced"
    return Coverage.of(["loop counts of the matrix products that run in BLAS"], gaps)


def _conclusion(
    inference: Inference, traced: TracedModel, scored: dict[str, Any]
) -> tuple[Verdict, str]:
    if traced.hardened and inference.uniform:
        if unknown := [library for library in traced.trace.libraries if not library.blocking]:
            return "inconclusive", (
                f"Every traced product is the same tile, but {unknown[0]} is an unknown build, "
                "which may run routines that were not watched."
            )
        if traced.trace.not_covered or inference.reading.bypassed:
            return "inconclusive", _uncovered("Every traced product is the same tile", inference)
        shown = "the budget" if traced.budget else "the total work"
        return "clear", (
            f"Every pass is {len(inference.bounds):,} identical tiles, so loop counts bound no "
            f"layer's size. Their number shows {shown}, and the gaps between them can still show "
            "where layers end."
        )
    if inference.after and scored["among_candidates"]:
        first = " The best of them is the true one." * (scored["rank"] == 1)
        return "leak", (
            f"The matrix multiplies narrow this model from {count_text(inference.before)} possible "
            f"architectures to {count_text(inference.after)}.{first}"
        )
    bounded = sum(bound.product.path == "blocked" for bound in inference.bounds)
    if bounded:
        left = count_text(inference.after)
        missed = f"The true architecture is not among the {left} that the priors leave."
        return "leak", (
            f"Loop counts bound the sizes of {bounded:,} of this model's {len(inference.bounds):,} "
            f"matrix products. {missed if inference.after else ' '.join(inference.notes)}"
        )
    return "inconclusive", _uncovered("No product ran loops that can be counted", inference)


def _uncovered(opening: str, inference: Inference) -> str:
    return f"{opening}, but some work is not covered: {'; '.join(inference.reading.not_covered)}."


def coverage_warnings(traced: TracedModel, finding: Finding) -> list[str]:
    if finding.verdict == "clear":
        return []  # tiles may all take the small kernel, and nothing else ran
    warnings = [f"Not covered: {what}." for what in finding.details["not_covered"]]
    if traced.rerouted:
        warnings.append(
            "Convolutions were sent through BLAS to be traced. By default torch gives them to "
            "oneDNN, whose loops are not covered."
        )
    return warnings
