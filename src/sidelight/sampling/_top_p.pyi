import numpy as np
from numpy.typing import NDArray

def paths() -> tuple[str, ...]: ...
def scratch_bytes(vocabulary: int, /) -> int: ...
def run(
    path: int,
    task: int,
    logits: NDArray[np.generic],
    logit_type: int,
    vocabulary: int,
    steps: NDArray[np.float64],
    random: NDArray[np.uint64],
    scratch: NDArray[np.uint8],
    out: NDArray[np.generic],
    /,
) -> bool:
    """Whether every row was valid."""
