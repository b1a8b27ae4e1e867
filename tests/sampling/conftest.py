from contextlib import contextmanager

import numpy as np
import pytest
import torch

from sidelight.sampling import cpu, device

PATHS = [*cpu.PATHS, "torch"]


def on_device_path(logits, request):
    """The accelerator's code, on a GPU if there is one and on the CPU if not."""
    where = "cuda" if torch.cuda.is_available() else "cpu"
    if isinstance(logits, torch.Tensor):
        return device.run(logits.to(where), request).cpu()
    return device.run(torch.from_numpy(np.array(logits)).to(where), request).cpu().numpy()


@contextmanager
def taking(path):
    """Send the public functions down one code path."""
    with pytest.MonkeyPatch.context() as patch:
        if path == "torch":
            patch.setattr(cpu, "run_array", on_device_path)
            patch.setattr(cpu, "run_tensor", on_device_path)
        else:
            patch.setattr(cpu, "path", cpu.PATHS.index(path))
        yield


@pytest.fixture(params=PATHS, scope="module")
def path(request):
    with taking(request.param):
        yield request.param


@pytest.fixture(scope="session")
def on_every_path():
    """Run a check on each path, for a test whose input and reference cost more than the call."""

    def run(check):
        for path in PATHS:
            with taking(path):
                try:
                    check()
                except AssertionError as error:
                    error.add_note(f"on the {path} path")
                    raise

    return run
