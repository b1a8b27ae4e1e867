"""A Ray cluster whose nodes each have their own network, and whose workers have their own /tmp.

The namespaces are joined only to each other, and end with the processes that hold them.
"""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing, suppress
from importlib.util import find_spec
from pathlib import Path

import pytest

from sidelight.nucleus.index.journal import JOURNAL
from sidelight.nucleus.index.manifest import Index
from sidelight.probes.process import launched
from tests.nucleus.synthetic import contents, index_of, prose, words

HEAD = "10.213.0.1"
# With this, Ray's processes take the address that they are given and look up no route.
ENVIRONMENT = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
# A busy machine must not pass for a dead node.
ENVIRONMENT |= {
    "RAY_worker_register_timeout_seconds": "3600",
    "RAY_health_check_timeout_ms": "30000",
}
NODE = """
import contextlib, subprocess, sys, time
from unittest.mock import patch

address, *options = sys.argv[1:]
print("apart", flush=True)
while address not in subprocess.check_output(["ip", "address"], text=True):
    time.sleep(0.1)
from ray._private.services import get_node
from ray.scripts.scripts import main

def patiently(*arguments):  # Ray gives its own processes only 30 s to start
    for _ in range(20):
        with contextlib.suppress(RuntimeError):
            return get_node(*arguments)
    return get_node(*arguments)

sys.argv = ["ray", "start", "--block", f"--node-ip-address={address}", *options]
sys.argv += ["--object-store-memory=200000000", '--resources={"TPU": 0}']
with (
    patch("ray._private.node.Node.start_api_server"),  # it would ask cloud metadata addresses
    patch("ray._private.services.get_node", patiently),
    patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", True),
    patch("ray._private.services.node_ip_address_from_perspective", lambda *_: address),
):
    main()
"""


def can_make_namespaces():
    tools = all(map(shutil.which, ("unshare", "nsenter", "ip")))
    return tools and not subprocess.run(["unshare", "--net", "--mount", "true"]).returncode


pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not find_spec("ray"), reason="needs the ray extra"),
    pytest.mark.skipif(not can_make_namespaces(), reason="needs iproute2, and root"),
]


def beside(node, *command):
    return ["nsenter", f"--target={node.pid}", "--net", *map(str, command)]


def ip(node, *lines):
    subprocess.run(beside(node, "ip", "-batch", "-"), input="\n".join(lines), text=True, check=True)


@pytest.fixture
def cluster():
    """A head that runs no job, and two workers that can see none of the test's files."""
    environment = os.environ | ENVIRONMENT | {"PYTHONUNBUFFERED": "1"}
    with ExitStack() as stack:

        def start(launcher, *options):
            command = ["unshare", "--net", *launcher, sys.executable, "-c", NODE, *options]
            node = stack.enter_context(launched("a node", command, environment))
            node.wait_for(lambda: "apart" in node.output(), 120)
            # The network outlives a killed node and refuses connections, so no timeout is awaited.
            stack.enter_context(Path(f"/proc/{node.pid}/ns/net").open())
            return node

        def wait_until_up(node):
            node.wait_for(lambda: "Ray runtime started" in node.output(), 600)

        folder = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))
        options = ["--head", "--num-cpus=0", "--include-dashboard=false", f"--temp-dir={folder}"]
        head = start([], HEAD, *options)
        ip(head, "link set lo up", "link add lan up type bridge", f"address add {HEAD}/24 dev lan")
        wait_until_up(head)
        hidden = " ".join(sorted({"/tmp", "/dev/shm", tempfile.gettempdir()}))
        hide = f'for f in {hidden}; do mkdir -p $f; mount -t tmpfs none $f; done; cd /; exec "$@"'
        apart = ["--pid", "--kill-child", "--mount-proc", "sh", "-ec", hide, "sh"]
        workers = []
        for number in (2, 3):
            address = f"10.213.0.{number}"
            workers.append(node := start(apart, address, f"--address={HEAD}:6379", "--num-cpus=1"))
            ip(head, f"link add to{number} up master lan type veth peer name eth0 netns {node.pid}")
            ip(node, "link set lo up", "link set eth0 up", f"address add {address}/24 dev eth0")
        for node in workers:
            wait_until_up(node)
        yield head, workers


def batches_scored(index):
    with (
        suppress(sqlite3.Error),
        closing(sqlite3.connect(f"file:{index / JOURNAL}?mode=ro", uri=True)) as journal,
    ):
        return journal.execute("SELECT count(*) FROM batches").fetchone()[0]
    return 0


def test_nodes_with_no_shared_folder_agree_with_one_machine_though_one_is_killed(
    fingerprint, tiny_model, cluster
):
    head, (doomed, _) = cluster
    book = prose(25_000)
    index_of(Path("sizes"), {"book": book}, {"copy": book[50:]})
    Path("trace.json").write_text(json.dumps((book[100:350] * 1e-6).tolist()))
    Path("a.txt").write_text(words(300_000))

    def on_cluster(*arguments):
        command = [sys.executable, "-m", "sidelight", "fingerprint", *arguments]
        command = beside(head, *command, "--ray", f"{HEAD}:6379")
        return launched("the command", command, os.environ | ENVIRONMENT)

    search = ("match", "sizes", "trace.json")
    with on_cluster(*search, "--out", "found.json") as searching:
        assert searching.wait(900) == 0, searching.output()
    found = json.loads(Path("found.json").read_text())
    assert found == fingerprint.json(*search)
    assert len(found["matches"]) == 2

    index = ("index", "a.txt", "--model", tiny_model, "--out")
    with on_cluster(*index, "spread") as indexing:
        indexing.wait_for(lambda: batches_scored(Path("spread")) >= 40, 900)
        doomed.kill()
        assert 0 < batches_scored(Path("spread")) < 300, "the node was to die midway"
        assert indexing.wait(900) == 0, indexing.output()
    fingerprint.text(*index, "alone")
    assert contents(Index.open(Path("spread"))) == contents(Index.open(Path("alone")))
