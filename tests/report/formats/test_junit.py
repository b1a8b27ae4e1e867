from itertools import product

import pytest
from junitparser import JUnitXml

from sidelight.report.formats import junit
from sidelight.report.gate import Gate
from tests.report.results import SAVED, finding, result, with_markup

VERDICTS = ["leak", "clear", "inconclusive", "skipped"]


def parsed(*results, **gate):
    return JUnitXml.fromstring(junit.render(results, Gate(**gate)).encode())


def outcomes(report):
    return {c.name: [type(r).__name__ for r in c.result] for suite in report for c in suite}


def test_each_verdict_has_its_outcome_and_the_counts_agree():
    report = parsed(result(*(finding(verdict, verdict) for verdict in VERDICTS)))
    assert outcomes(report) == {
        "leak": ["Failure"],
        "clear": [],
        "inconclusive": ["Error"],
        "skipped": ["Skipped"],
    }
    for counted in (report, *report):
        assert (counted.tests, counted.failures, counted.errors, counted.skipped) == (4, 1, 1, 1)


@pytest.mark.parametrize("gate", [{}, {"fail_on": "high"}, {"baseline": result(finding("a"))}])
def test_the_report_is_red_exactly_when_the_exit_code_is(gate):
    for a, b, required in product(VERDICTS, VERDICTS, ([], ["b"])):
        audit = result(finding("a", a, severity="medium"), finding("b", b), required=required)
        report = parsed(audit, **gate)
        code = 1 if report.failures else 3 if report.errors else 0
        assert code == Gate(**gate).exit_code(audit), (a, b, required)


def test_an_accepted_leak_still_says_that_it_is_a_leak():
    ((case,),) = parsed(result(finding()), baseline=result(finding()))
    assert case.result[0].message.startswith("A leak, but in the baseline")


def test_markup_and_control_characters_stay_well_formed_text():
    suites = list(parsed(*map(with_markup, SAVED)))
    assert len(suites) == len(SAVED)
    assert all("<script>" in suite.name for suite in suites)
