import numpy as np
import pytest
import torch

from sidelight.sampling import cpu, device


def on_device_path(logits, request):
    """The accelerator's code, on a GPU if there is one and on the CPU if not."""
    where = "cuda" if torch.cuda.is_available() else "cpu"
    if isinstance(logits, torch.Tensor):
        return device.run(logits.to(where), request).cpu()
    return device.run(torch.from_numpy(np.array(logits)).to(where), request).cpu().numpy()


@pytest.fixture(params=[*cpu.PATHS, "torch"], scope="module")
def path(request):
    """Send the public functions down each code path that this machine can run."""
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "torch":
            patch.setattr(cpu, "run_array", on_device_path)
            patch.setattr(cpu, "run_tensor", on_device_path)
        else:
            patch.setattr(cpu, "path", cpu.PATHS.index(request.param))
        yield request.param
