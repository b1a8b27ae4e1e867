"""Child process: multiplies given shapes on one BLAS library, for calibration."""

import ctypes
import mmap
from collections.abc import Callable
from typing import Any

from sidelight.errors import SidelightError

_SPELLINGS = ("{}gemm_", "scipy_{}gemm_", "scipy_{}gemm_64_", "{}gemm_64_")


def gemm_of(library: str, precision: str, elements: int) -> Callable[[int, int, int], None]:
    """`C = A B` for any m, n and k whose matrices each hold at most `elements` values."""
    single = precision == "float32"
    loaded = ctypes.CDLL(library)
    names = [spelling.format("s" if single else "d") for spelling in _SPELLINGS]
    routine = next((getattr(loaded, name) for name in names if hasattr(loaded, name)), None)
    if routine is None:
        raise SidelightError("it exports no gemm routine")
    real = ctypes.c_float if single else ctypes.c_double
    size = elements * ctypes.sizeof(real)
    a, b, c = ((real * elements).from_buffer(mmap.mmap(-1, size)) for _ in range(3))
    one, zero = ctypes.byref(real(1)), ctypes.byref(real(0))

    def gemm(m: int, n: int, k: int) -> None:
        # On a little-endian CPU, a 64-bit integer by reference suits both integer widths.
        rows, columns, depth = (ctypes.byref(ctypes.c_int64(value)) for value in (m, n, k))
        routine(b"N", b"N", rows, columns, depth, one, a, rows, b, depth, zero, c, rows)

    return gemm


def run(job: dict[str, Any]) -> dict[str, Any]:
    elements = max(max(m * k, k * n, m * n) for m, n, k in job["shapes"])
    gemm = gemm_of(job["library"], job["precision"], elements)
    for shape in job["shapes"]:
        gemm(*shape)
    return {}
