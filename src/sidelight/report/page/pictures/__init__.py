"""The pictures of a finding, drawn from its `raw` and `details` alone."""

from collections.abc import Callable

from sidelight.findings import Finding
from sidelight.report.page.pictures import gemm, nucleus, stream
from sidelight.report.page.pictures.canvas import Listing, Plot, drawing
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
# Samples may be absent, or come from another release or another tool: the finding still stands.
_ODD_SAMPLES = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


def pictures(finding: Finding) -> list[Plot | Listing]:
    drawn = [_attempt(draw, finding) for draw in _PICTURES.get(finding.check, ())]
    if not any(drawn):
        drawn = [_attempt(two_classes, finding)]
    return [picture for picture in drawn if picture]


def _attempt(draw: _Draw, finding: Finding) -> Plot | Listing | None:
    try:
        with drawing():
            return draw(finding)
    except _ODD_SAMPLES:
        return None
