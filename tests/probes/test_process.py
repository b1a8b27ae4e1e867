import subprocess
import sys
import time

import psutil
import pytest

from sidelight.errors import SidelightError
from sidelight.probes.process import launched

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the children are shell scripts")

PARENT = """
import time
from sidelight.probes.process import launched
with launched("the child", ["sleep", "100"]) as child:
    print(child.pid, flush=True)
    time.sleep(100)
"""


def ends(pid):
    try:
        process = psutil.Process(pid)
        return any(process.status() == "zombie" or time.sleep(0.05) for _ in range(600))
    except psutil.NoSuchProcess:
        return True


def test_a_child_that_ends_too_soon_gives_its_status_and_last_line():
    with (
        launched("the child", ["sh", "-c", "echo one; echo two >&2; exit 3"]) as child,
        pytest.raises(SidelightError, match=r"^the child stopped .*status 3\): two$"),
    ):
        child.wait_for(lambda: False, 60)


def test_a_child_is_asked_to_stop_first():
    script = "trap 'exit 7' TERM; echo ready; sleep 100 & wait"
    with launched("the child", ["sh", "-c", script], grace_s=60) as child:
        child.wait_for(child.output, 60)
    assert child.returncode == 7


def test_a_child_that_will_not_stop_is_killed_with_its_own_children():
    script = "trap '' TERM; sleep 100 & echo $!; wait"
    with launched("the child", ["sh", "-c", script], grace_s=0.1) as child:
        grandchild = int(child.wait_for(child.output, 60))
    assert child.returncode == -9
    assert ends(grandchild)


def test_a_child_ends_with_a_parent_that_is_killed():
    with subprocess.Popen([sys.executable, "-c", PARENT], stdout=subprocess.PIPE) as parent:
        child = int(parent.stdout.readline())
        parent.kill()
    assert ends(child)
