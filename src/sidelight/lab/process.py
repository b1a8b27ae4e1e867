"""Start an engine as a child process, wait until it answers, and always stop it."""

import ctypes
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict

import httpx

from sidelight.errors import SidelightError, require_extra
from sidelight.lab import llama_cpp
from sidelight.lab.settings import LabSettings

_START_LIMIT_S = 900  # the first start downloads the model
_STOP_LIMIT_S = 3
_PR_SET_PDEATHSIG = 1


class LabServer:
    """A running engine. `url` has no `/v1`."""

    def __init__(self, url: str, process: "subprocess.Popen[bytes]") -> None:
        self.url = url
        self._process = process
        self._log: deque[bytes] = deque(maxlen=20)
        # An unread pipe fills, and would then stall the engine in the middle of a measurement.
        self._reader = threading.Thread(target=self._log.extend, args=[process.stdout], daemon=True)
        self._reader.start()

    def wait(self) -> None:
        """Block until the engine stops, and raise its last words if it failed."""
        if self._process.wait():
            raise self._failure()

    def _wait_until_ready(self) -> None:
        deadline = time.monotonic() + _START_LIMIT_S
        with httpx.Client(trust_env=False, verify=False, timeout=5) as client:
            while self._process.poll() is None:
                try:
                    if client.get(f"{self.url}/health").is_success:
                        return
                except httpx.TransportError:
                    pass
                if time.monotonic() > deadline:
                    raise SidelightError(f"the engine did not answer within {_START_LIMIT_S} s")
                time.sleep(0.05)
        raise self._failure()

    def _failure(self) -> SidelightError:
        self._reader.join(_STOP_LIMIT_S)
        lines = [line.decode(errors="replace").strip() for line in self._log if line.strip()]
        errors = [line for line in lines if " E " in line or line.startswith("error")]
        cause = errors[0] if errors else lines[-1] if lines else "it left no message"
        return SidelightError(f"the engine stopped (status {self._process.returncode}): {cause}")

    def _stop(self) -> None:
        self._process.terminate()
        try:
            self._process.wait(_STOP_LIMIT_S)
        except subprocess.TimeoutExpired:
            pass
        finally:
            self._process.kill()
            self._process.wait()
            self._reader.join(_STOP_LIMIT_S)


@contextmanager
def serve(
    settings: LabSettings | None = None, *, host: str = "127.0.0.1", port: int = 0
) -> Iterator[LabServer]:
    """Run an engine for the length of the block. Port 0 picks a free one."""
    settings = settings or LabSettings()
    port = _available_port(host, port)
    command, environment = _launch(settings, host, port)
    reachable = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    url = str(httpx.URL(scheme="http", host=reachable, port=port))
    with subprocess.Popen(
        command,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        preexec_fn=_die_with_parent(),
    ) as process:
        server = LabServer(url, process)
        try:
            server._wait_until_ready()
            yield server
        finally:
            server._stop()


def _launch(settings: LabSettings, host: str, port: int) -> tuple[list[str], dict[str, str]]:
    # llama-server takes any option from these variables, which would overrule the settings.
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("LLAMA_ARG_", "LLAMA_API_KEY"))
    }
    if settings.engine == "llama-cpp":
        keys = {"LLAMA_API_KEY": ",".join(settings.api_keys)} if settings.api_keys else {}
        return llama_cpp.command_line(settings, host, port), environment | keys
    require_extra("models", "torch", "transformers")
    command = [sys.executable, "-P", "-m", "sidelight.lab.builtin.server", host, str(port)]
    return command, environment | {"SIDELIGHT_LAB_SETTINGS": json.dumps(asdict(settings))}


def _available_port(host: str, port: int) -> int:
    """Refusing a taken port here keeps another server's health route from passing for ours."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        with socket.create_server((host, port), family=family) as listener:
            return int(listener.getsockname()[1])
    except (OSError, OverflowError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (")[0]
        raise SidelightError(f"cannot listen on {host}:{port}: {cause}") from error


def _die_with_parent() -> Callable[[], object] | None:
    """Covers a parent that is killed outright. The signal follows the thread, not the process."""
    if sys.platform != "linux" or threading.current_thread() is not threading.main_thread():
        return None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
