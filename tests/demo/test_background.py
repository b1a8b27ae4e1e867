import os
import sys
import time
from functools import partial

import pytest

from sidelight.demo.background import in_background
from sidelight.errors import SidelightError
from sidelight.probes.process import launched


def fail():
    raise SidelightError("the engine did not start")


def serve(pid_file):
    with launched("server", [sys.executable, "-c", "import time; time.sleep(60)"]) as server:
        pid_file.write_text(f"{server.pid}\n")
        time.sleep(60)


def test_the_job_runs_in_another_process():
    with in_background(os.getpid) as result:
        assert result() != os.getpid()


@pytest.mark.parametrize(
    ("job", "said"), [(fail, "the engine did not start"), (partial(os._exit, 9), "was killed")]
)
def test_a_job_that_fails_or_dies_gives_an_error_and_no_endless_wait(job, said):
    with in_background(job) as result, pytest.raises(SidelightError, match=said):
        result()


def test_ctrl_c_stops_the_job_and_the_server_that_it_started(tmp_path):
    pid_file = tmp_path / "pid"

    def interrupt_once_it_serves():
        with in_background(partial(serve, pid_file)):
            for _ in range(1200):
                if pid_file.exists() and pid_file.read_text().endswith("\n"):
                    raise KeyboardInterrupt
                time.sleep(0.05)

    with pytest.raises(KeyboardInterrupt):
        interrupt_once_it_serves()
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid_file.read_text()), 0)
