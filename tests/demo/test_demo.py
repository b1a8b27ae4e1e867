import json
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from sidelight.demo.interrupts import finished
from sidelight.findings import Result
from sidelight.report.overview import Pair
from testbed.deployments import Counter, Deployment, Server, serving
from tests.report.results import finding, result

CLOSED = {"before": "leak", "after": "clear"}


def demo(cli, family, folder, *options):
    """What the demo says of one family, whose pictures must all have been drawn."""
    run = cli("demo", "--family", family, "--out", folder, "--format", "json", *options)
    assert run.code == 0, run.stderr
    assert "no samples that can be drawn" not in (folder / "report.html").read_text()
    return json.loads(run.stdout)["families"][family]


@pytest.mark.models
@pytest.mark.heavy
def test_the_nucleus_loop_closes_a_real_leak_without_llama_cpp(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("sidelight.demo.nucleus.find_libllama", lambda: None)
    verdicts = demo(cli, "nucleus", tmp_path)["verdicts"]
    assert [sides["before"] for sides in verdicts.values()] == ["leak", "leak"]
    assert verdicts["nucleus-fingerprint"]["after"] == "clear"
    assert Result.load(tmp_path / "nucleus-after.json").target.name == "sidelight"
    assert "sample_top_p" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("full", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.heavy
def test_the_stream_loop_closes_every_leak_of_a_simulated_engine(cli, tmp_path, monkeypatch, full):
    @contextmanager
    def serve(settings):
        engine = Deployment.of(
            keys=settings.api_keys,
            prefix_cache=settings.cache,
            speculation=settings.speculation,
            step_s=0.02,
            padding="none",
            counters=(Counter(),),
        )
        with serving(Server(engine)) as url:
            yield SimpleNamespace(url=url)

    monkeypatch.setattr("sidelight.demo.stream.serve", serve)
    found = demo(cli, "stream", tmp_path, *["--full"] * full)
    checks = ("token-length", "speculation-bursts", *("counters", "prompt-cache") * full)
    assert found["verdicts"] == dict.fromkeys(checks, CLOSED)
    assert float(found["cost"].partition("× the bytes")[0]) > 0


@pytest.mark.usefixtures("tracer")
@pytest.mark.heavy
def test_the_gemm_loop_hides_the_layers_of_a_small_network(cli, tmp_path):
    found = demo(cli, "gemm", tmp_path)
    (after,) = Result.load(tmp_path / "gemm-after.json").findings
    assert after.verdict == "clear"
    assert "hidden widths 1152, 1664, 1152" in after.summary
    assert float(found["cost"].partition("× the time")[0]) > 0
    (before,) = Result.load(tmp_path / "gemm-before.json").findings
    unknown = any("unknown build" in line for line in before.details["not_covered"])
    assert before.verdict == "leak" or unknown  # some CPUs' BLAS follows no known loops


def test_an_unknown_family_is_one_line(cli):
    run = cli("demo", "--family", "power")
    assert (run.code, run.stderr.count("\n")) == (2, 1)
    assert '"power" is not one of nucleus, stream, gemm' in run.stderr


def test_ctrl_c_keeps_the_finished_loops_and_names_the_rest(cli, tmp_path, monkeypatch):
    closed = Pair(result(finding()), result(finding(verdict="clear")))
    cut_short = result(finding(verdict="inconclusive", reason="interrupted"))
    monkeypatch.setattr("sidelight.demo.gemm.run", lambda plan, full: closed)
    monkeypatch.setattr("sidelight.demo.stream.run", lambda plan, full: finished(cut_short))
    run = cli("demo", "--family", "gemm", "--family", "stream", "--out", tmp_path)
    assert (run.code, "with --family stream." in run.stderr) == (130, True)
    assert "1 leak fixed" in (tmp_path / "report.html").read_text()
