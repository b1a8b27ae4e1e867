import sys
import textwrap
from pathlib import Path

import pytest


@pytest.fixture
def traced(cli, tmp_path, monkeypatch, tracer):
    """Trace a Python program on one thread. Returns the run, with the trace's path in `.trace`."""
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")

    def run(program, *options):
        path = tmp_path / "trace.json"
        command = [sys.executable, "-c", textwrap.dedent(program)]
        done = cli("architecture", "trace", "--out", path, *options, "--", *command)
        done.trace = path
        return done

    return run


@pytest.fixture(scope="session")
def stored_trace():
    """Three passes of 256 -> 1024 -> 512 -> 100 on a batch of 40, from NumPy on AVX-512."""
    return Path(__file__).parents[1] / "formats" / "trace-1.json"
