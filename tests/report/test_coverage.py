import pytest

from sidelight.cli.audit.options import _render
from sidelight.cli.output import show
from sidelight.findings import Coverage, Result
from sidelight.report.gate import Gate
from sidelight.report.page import document
from tests.report.results import SAVED, finding, result

FORMATS = ["text", "json", "sarif", "junit", "html"]


def written(saved, form, path):
    show(document.render([(saved, None)]) if form == "html" else _render(saved, Gate(), form), path)
    return path.read_text(encoding="utf-8")


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("verdict", ["clear", "leak", "inconclusive"])
def test_every_format_shows_what_was_not_probed(form, verdict, tmp_path):
    coverage = Coverage.of(["chat text"], {"reasoning": "the model produced none"})
    shown = written(result(finding(verdict=verdict, coverage=coverage)), form, tmp_path / "out")
    assert all(words in shown for words in ("chat text", "reasoning", "the model produced none"))


@pytest.mark.parametrize("form", ["text", "sarif", "junit", "html"])
def test_an_older_result_says_that_its_coverage_was_not_recorded(form, tmp_path):
    assert "not recorded" in written(Result.load(SAVED[-1]), form, tmp_path / "out")
