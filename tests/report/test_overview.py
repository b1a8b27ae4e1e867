"""No format reads better than the exit code, whatever the results hold."""

import json
import re
from xml.etree import ElementTree

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from rich.console import Console

from sidelight.findings import Coverage, seconds
from sidelight.report.comparison import compare_results
from sidelight.report.formats import junit, sarif, text
from sidelight.report.gate import Gate, worst_code
from sidelight.report.overview import Overview, Pair
from sidelight.report.page.document import render
from tests.report.results import MARKUP, finding, result

CHECKS = st.sampled_from(["topic", "counters", "timings", "a-later-check"])
SEVERITIES = st.sampled_from(["info", "low", "medium", "high"])
FINDINGS = st.builds(
    finding,
    CHECKS,
    st.sampled_from(["clear", "clear", "leak", "inconclusive", "skipped"]),
    severity=SEVERITIES,
    summary=st.just("It was looked at."),
    effect=st.sampled_from([None, seconds(0), seconds(0.2), seconds(9)]),
    coverage=st.sampled_from([None, Coverage(), Coverage.of(["text"], {MARKUP: MARKUP})]),
)
RESULTS = st.builds(
    lambda findings, **fields: result(*findings, **fields),
    st.lists(FINDINGS, max_size=3),
    name=st.sampled_from(["a", "b"]),
    required=st.lists(CHECKS, max_size=1),
    error=st.sampled_from([None, None, None, "Refused."]),
)
PAIRS = st.lists(st.builds(Pair, RESULTS, st.none() | RESULTS), min_size=1, max_size=3)
GATES = st.builds(Gate, SEVERITIES, st.lists(RESULTS, max_size=2))
CLEAR = result(finding("topic", "clear"))
SAYS = {
    1: "to fix",
    2: "not audited",
    3: "inconclusive|[Uu]ndecided|not shown to be fixed|left out",
}


def shown(renderable):
    with (console := Console(width=1000)).capture() as captured:
        console.print(renderable)
    return captured.get()


@settings(max_examples=200)
@given(PAIRS, GATES)
@example([Pair(CLEAR), Pair(CLEAR, result())], Gate())
@pytest.mark.heavy
def test_no_format_reads_better_than_the_exit_code(pairs, gate):
    results = [pair.latest for pair in pairs]
    left_out = [3] if Overview.of(map(Pair, results), gate).dropped else []
    code = worst_code([*map(gate.exit_code, results), *left_out])
    page, fleet = render(pairs, gate), shown(text.render_fleet(Overview.of(pairs, gate)))
    suites = ElementTree.fromstring(junit.render(results, gate))
    (run,) = json.loads(sarif.render(results, gate))["runs"]
    red = 1 if int(suites.get("failures")) else "error" if int(suites.get("errors")) else 0

    as_compared = [
        compare_results(p.before, p.after).exit_code(gate) if p.after else gate.exit_code(p.before)
        for p in pairs
    ]
    assert worst_code([*as_compared, *left_out]) in (code, code or 3)
    as_compared += [3] if Overview.of(pairs, gate).dropped else []
    assert f"(exit code {worst_code(as_compared)})" in page
    assert set(re.findall('href="#(.*?)"', page)) <= set(re.findall('id="(.*?)"', page))
    assert (red, run["invocations"][0]["exitCode"]) == (code if code < 2 else "error", code)
    if code:
        assert re.search(SAYS[code], re.search("<h1>(.*)</h1>", page)[1])
        assert re.search(SAYS[code], fleet)
        assert any((alert["ruleId"] == "undecided") == (code != 1) for alert in run["results"])
    for one in results:
        words = ["", "leak", "failed", "inconclusive|undecided|unconfirmed"][gate.exit_code(one)]
        assert re.search(words, shown(text.render(one, gate)))


def test_each_finding_is_new_worse_unchanged_fixed_or_unconfirmed():
    known = result(*map(finding, "bcde"), finding("a", "clear"), finding("f"))
    grown = finding("b", effect=seconds(3.6))
    now = result(finding("a"), grown, finding("c"), finding("d", "clear"), finding("e", "skipped"))
    (target,) = Overview.of([Pair(now)], Gate(baseline=known)).targets
    statuses = [entry.status for entry in sorted(target.entries, key=lambda entry: entry.check)]
    assert statuses == ["new", "worse", "unchanged", "fixed", "unconfirmed", "unconfirmed"]
    page = render([Pair(now)], Gate(baseline=known))
    assert "18 times as large" in page
    assert page.count("does not fail the build") == 1
