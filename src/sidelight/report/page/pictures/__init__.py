"""The pictures of a finding, drawn from its `raw` and `details` alone."""

from collections.abc import Callable
from typing import Any, NoReturn

from sidelight.findings import Finding
from sidelight.report.page.pictures import gemm, nucleus, stream
from sidelight.report.page.pictures.canvas import Listing, NothingToDrawError, Plot, drawing
from sidelight.report.page.pictures.classes import two_classes

_Draw = Callable[[Finding], Plot | Listing]

# A check that is not listed gets a histogram, if its samples come from a comparison.
_PICTURES: dict[str, tuple[_Draw, ...]] = {
    "sampler-timing": (nucleus.time_against_size,),
    "sampler-trace": (nucleus.instructions_against_size,),
    "sampler-cache": (nucleus.hits_against_size,),
    "nucleus-fingerprint": (nucleus.planted_passage, nucleus.share_identified),
    "token-length": (stream.sizes_and_lengths,),
    "speculation-bursts": (stream.bursts, stream.run_lengths),
    "draft-oracle": (stream.guesses, two_classes),
    "topic": (stream.topic_scores, stream.topic_timelines),
    "counters": (stream.stated_figures,),
    "gemm-shape": (gemm.ranges, gemm.layers),
}
# Samples may come from another release or another tool: the finding still stands.
_ODD_SAMPLES = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


class _Stored(dict[str, Any]):
    """A result need not keep its samples, so a missing field is no fault."""

    def __missing__(self, name: str) -> NoReturn:
        raise NothingToDrawError


def pictures(finding: Finding) -> list[Plot | Listing]:
    """A picture that fails leaves a listing that says so. One without samples is left out."""
    raw = _Stored({name: kept for name, kept in finding.raw.items() if kept not in ([], {}, None)})
    finding = finding.model_copy(update={"raw": raw, "details": _Stored(finding.details)})
    drawn = [_attempt(draw, finding) for draw in _PICTURES.get(finding.check, ())]
    if not any(drawn):
        drawn = [_attempt(two_classes, finding)]
    return [picture for picture in drawn if picture]


def _attempt(draw: _Draw, finding: Finding) -> Plot | Listing | None:
    try:
        with drawing():
            return draw(finding)
    except NothingToDrawError:
        return None
    except _ODD_SAMPLES as error:
        return Listing(
            "This picture could not be drawn from the saved samples. The verdict stands.",
            [(draw.__name__.replace("_", " "), f"{type(error).__name__}: {error}")],
        )
