"""Runs `sidelight proxy` as a child process on free loopback ports."""

import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
from prometheus_client.parser import text_string_to_metric_families

from sidelight.errors import SidelightError
from sidelight.files.disk import read_text

_START_S = 60


@dataclass(frozen=True)
class RunningProxy:
    url: str
    metrics_url: str
    process: subprocess.Popen[bytes]
    log_path: Path

    def log(self) -> str:
        return read_text(self.log_path)

    def metric(self, name: str, **labels: str) -> float:
        """The sum of the samples called `sidelight_proxy_NAME` that have `labels`."""
        page = httpx.get(self.metrics_url, trust_env=False).text
        return sum(
            sample.value
            for family in text_string_to_metric_families(page)
            for sample in family.samples
            if sample.name == f"sidelight_proxy_{name}" and labels.items() <= sample.labels.items()
        )


@contextmanager
def running(upstream: str, *options: str) -> Iterator[RunningProxy]:
    command = [sys.executable, "-P", "-m", "sidelight", "proxy", "--upstream", upstream]
    command += ["--listen", "127.0.0.1:0", "--metrics-listen", "127.0.0.1:0"]
    command += ["--config", os.devnull, "--shutdown-timeout", "1", *options]
    with TemporaryDirectory(prefix="sidelight-") as folder:
        log_path = Path(folder, "proxy.log")
        with log_path.open("wb") as log, subprocess.Popen(command, stderr=log) as process:
            try:
                yield RunningProxy(*_addresses(process, log_path), process, log_path)
            finally:
                process.terminate()
                try:
                    process.wait(10)
                except subprocess.TimeoutExpired:
                    process.kill()


def _addresses(process: subprocess.Popen[bytes], log_path: Path) -> tuple[str, str]:
    """The socket listens by the time it is announced, so a request may be sent at once."""
    for _ in range(_START_S * 50):
        exited, log = process.poll() is not None, read_text(log_path)
        if found := re.search(r"metrics on (\S+).*listening on (\S+)\n", log, re.DOTALL):
            return found[2], found[1]
        if exited:
            raise SidelightError(f"the proxy did not start: {log.strip()}")
        time.sleep(0.02)
    raise SidelightError(f"the proxy did not start within {_START_S} s")
