"""Matrix products of any shape, computed as BLAS calls of one shape."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat
from math import prod

import torch
from torch import Tensor

from sidelight.gemm.network import blocks

Tile = tuple[int, int, int]
"""Rows, columns and depth of one call: C (rows by columns) += A (rows by depth) B."""
Bands = list[Sequence[Tensor]]
"""For each band of rows of A, or of columns of B, its tiles along the depth."""
Step = tuple[Tensor, Tensor, Tensor]
"""One call's C, A and B."""
_Tiles = tuple[Tensor, Sequence[Tensor]]


class _Scratch(threading.local):
    """Tiles that one product after another reuses. Fresh memory would cost more than the copies."""

    def __init__(self) -> None:
        self._pools: dict[tuple[object, ...], _Tiles] = {}

    def tiles(self, role: str, count: int, height: int, width: int, dtype: torch.dtype) -> _Tiles:
        key = role, height, width, dtype
        if key not in self._pools or len(self._pools[key][1]) < count:
            with torch.inference_mode(False):  # or no later call outside it could write here
                self._pools[key] = _fresh(count, height, width, dtype)
        memory, tiles = self._pools[key]
        return memory[:count], tiles


scratch = _Scratch()


def _fresh(count: int, height: int, width: int, dtype: torch.dtype) -> _Tiles:
    memory = torch.empty(count, height, width, dtype=dtype, device="cpu")
    return memory, memory.unbind()


def tile_count(rows: int, columns: int, depth: int, tile: Tile) -> int:
    return prod(map(blocks, (rows, columns, depth), tile))


def _spans(size: int, block: int) -> Iterator[tuple[slice, slice, int]]:
    """The whole blocks and then the remainder: their places in a matrix and a grid, and size."""
    whole, rest = divmod(size, block)
    if whole:
        yield slice(whole * block), slice(whole), block
    if rest:
        yield slice(whole * block, size), slice(whole, whole + 1), rest


def _regions(matrix: Tensor, grid: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Matching views of a matrix and of its grid, which is [down, height, across, width]."""
    for rows, down, height in _spans(matrix.shape[0], grid.shape[1]):
        for columns, across, width in _spans(matrix.shape[1], grid.shape[3]):
            part = grid[down, :height, across, :width]
            yield matrix[rows, columns].view(part.shape), part


def cut(matrix: Tensor, tile: Tile, *, left: bool, keep: bool) -> Bands:
    """Each tile is contiguous, so BLAS sees the same strides whatever the matrix was.

    Without `keep`, the tiles last only until this thread cuts the next matrix for that side.
    """
    height, width = (tile[0], tile[2]) if left else (tile[2], tile[1])
    down, across = blocks(matrix.shape[0], height), blocks(matrix.shape[1], width)
    size = down * across, height, width, matrix.dtype
    memory, tiles = _fresh(*size) if keep else scratch.tiles("A" if left else "B", *size)
    bands, depth = (down, across) if left else (across, down)
    grid = memory.view(bands, depth, height, width).permute((0, 2, 1, 3) if left else (1, 2, 0, 3))
    if rest := matrix.shape[0] % height:
        grid[-1, rest:].zero_()
    if rest := matrix.shape[1] % width:
        grid[:, :, -1, rest:].zero_()
    for source, part in _regions(matrix, grid):
        part.copy_(source)
    return [tiles[band * depth : (band + 1) * depth] for band in range(bands)]


def multiply(left: Bands, right: Bands, result: Tensor) -> None:
    height, width = left[0][0].shape[0], right[0][0].shape[1]
    memory, sums = scratch.tiles("C", len(left) * len(right), height, width, result.dtype)
    # Every tile accumulates, the first one too: overwriting would call BLAS's `beta` routine.
    # That, or any bookkeeping between tiles, would mark where each sum begins, and so the depth.
    memory.zero_()
    steps = [
        (sums[down * len(right) + across], a, b)
        for across, other in enumerate(right)
        for down, band in enumerate(left)
        for a, b in zip(band, other, strict=True)
    ]
    accumulate(steps)
    grid = memory.view(len(left), len(right), height, width).transpose(1, 2)
    for target, part in _regions(result, grid):
        target.copy_(part)


def accumulate(steps: Iterable[Step]) -> None:
    # A model's tiles run inside an operation, below autograd, and dummies outside any. Unless both
    # take one path through torch, the dummies' gaps are half as long again, and can be counted.
    with torch._C._AutoDispatchBelowADInplaceOrView(), torch._C.DisableTorchFunction():
        for total, a, b in steps:
            total.addmm_(a, b)


def run_dummies(count: int, tile: Tile, dtype: torch.dtype) -> None:
    rows, columns, depth = tile
    a, b = torch.ones(rows, depth, dtype=dtype), torch.ones(depth, columns, dtype=dtype)
    accumulate(repeat((torch.zeros(rows, columns, dtype=dtype), a, b), count))
