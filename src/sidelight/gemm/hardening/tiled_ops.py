"""Replaces each of torch's matrix products with a tiled one, as it is dispatched."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sidelight.gemm.hardening.operations import COMPOSITE, is_custom, kind_of
from sidelight.gemm.hardening.pacing import Pacer
from sidelight.gemm.hardening.tiles import Bands, Tile, cut, multiply, tile_count

_ON_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_BATCHED_TILES = 64
"""Small products of one batch, such as attention heads, are cut this many tiles at a time."""


class _Kept(NamedTuple):
    version: int
    sample: Tensor
    matrix: Tensor
    """Held, so that its address is not given to another tensor."""
    bands: Bands


class CutWeights:
    """A model's weights, cut into tiles once and again whenever they change."""

    def __init__(self) -> None:
        self._storages: dict[int, dict[tuple[Any, ...], _Kept]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return CutWeights, ()  # addresses mean nothing in a copy

    def refresh(self, modules: Sequence[torch.nn.Module]) -> None:
        weights = (weight for module in modules for weight in module._parameters.values())
        addresses = (
            w.untyped_storage().data_ptr() for w in weights if w is not None and w.dim() > 1
        )
        self._storages = {address: self._storages.get(address, {}) for address in addresses}

    def holds(self, value: Any) -> bool:
        plain = isinstance(value, Tensor) and value.layout == torch.strided and value.dim() > 1
        return plain and value.untyped_storage().data_ptr() in self._storages

    def cut(self, matrix: Tensor, tile: Tile, owner: Tensor, *, left: bool) -> Bands:
        views = self._storages.get(matrix.untyped_storage().data_ptr())
        if views is None:
            return cut(matrix, tile, left=left, keep=False)
        key = (tile, left, matrix.storage_offset(), matrix.shape, matrix.stride())
        version = 0 if owner.is_inference() else owner._version
        # A change through `.data` leaves the version as it was, so some values are compared too.
        sample = matrix[:, :: 1 + matrix.shape[1] // 4, :: 1 + matrix.shape[2] // 4]
        kept = views.get(key)
        if kept is None or kept.version != version or not torch.equal(kept.sample, sample):
            bands = cut(matrix, tile, left=left, keep=True)
            kept = views[key] = _Kept(version, sample.clone(), matrix, bands)
        return kept.bands


class TiledOps(TorchDispatchMode):
    def __init__(self, tile: Tile, weights: CutWeights, pacer: Pacer | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.tiles = 0
        self.dtype = torch.float32
        self._tile, self._weights, self._pacer = tile, weights, pacer
        self._tiled: dict[str, Callable[..., Any]] = {
            "mm": self._mm,
            "bmm": self._mm,
            "addmm": self._addmm,
            "baddbmm": self._addmm,
            "mv": lambda a, b: self._mm(a, b[:, None])[:, 0],
            "dot": lambda a, b: self._mm(a[None], b[:, None])[0, 0],
            "mkldnn_rnn_layer": self._lstm,
            "convolution": self._convolution,
            "_scaled_dot_product_flash_attention_for_cpu": self._attention,
        }

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch imports its compiler, and enters it for every operation

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, composite, multiplies = kind_of(func)
        kwargs = dict(kwargs or {})
        if is_custom(func) and not composite:
            return self._custom(func, args, kwargs)
        if not is_custom(func) and (tiled := self._tiled.get(name.removesuffix("_"))):
            out = args[0] if name.endswith("_") else kwargs.pop("out", None)
            result = tiled(*args, **kwargs)
            if self._pacer:
                self._pacer.flush()
            return result if out is None else out.resize_(result.shape).copy_(result)
        if composite:
            # Under inference_mode, `linear` and the like arrive whole.
            with self:
                return func._op_dk(COMPOSITE, *args, **kwargs)
        if multiplies:
            raise NotImplementedError(f"harden cannot tile {func}, whose products would still show")
        return func(*args, **kwargs)

    def _custom(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Its own code runs under this mode, which tiles the products that it asks torch for."""
        tiles, given = self.tiles, tree_leaves((args, kwargs))
        with self:
            result = func.redispatch(_ON_CPU, *args, **kwargs)
        weighted = any(
            isinstance(leaf, torch.ScriptObject) or self._weights.holds(leaf) for leaf in given
        )
        if self.tiles == tiles and (weighted or kind_of(func)[2]):
            raise NotImplementedError(f"harden cannot tile {func}, which runs loops of its own")
        return result

    def _multiply(self, a: Tensor, b: Tensor, owners: tuple[Tensor, Tensor], out: Tensor) -> None:
        """A batch of products. `owners` are the tensors whose versions show a change of weights."""
        if a.device.type != "cpu" or a.dtype not in (torch.float32, torch.float64):
            raise NotImplementedError(
                f"harden tiles float32 and float64 on the CPU, not {a.dtype} on {a.device}"
            )
        (count, rows, depth), columns = a.shape, b.shape[2]
        if (count, depth) != b.shape[:2] or a.dtype != b.dtype:
            described = (f"{tuple(x.squeeze(0).shape)} {x.dtype}" for x in (a, b))
            raise RuntimeError(f"{' and '.join(described)} cannot be multiplied")
        tiles = tile_count(rows, columns, depth, self._tile)
        if not tiles * count:
            out.zero_()
            return
        if (fewer := tile_count(columns, rows, depth, self._tile)) < tiles:
            a, b, owners, out, tiles = b.mT, a.mT, owners[::-1], out.mT, fewer
        self.tiles += tiles * count
        self.dtype = a.dtype
        if self._pacer:
            for one in zip(a, b, out, strict=True):
                self._pacer.multiply(*one)
            return
        size = max(1, _BATCHED_TILES // tiles)
        parts = zip(*(x.split(size) for x in (a, b, out)), strict=True)
        for x, y, result in parts if count > size else [(a, b, out)]:
            left = self._weights.cut(x, self._tile, owners[0], left=True)
            multiply(left, self._weights.cut(y, self._tile, owners[1], left=False), result)

    def _mm(self, a: Tensor, b: Tensor) -> Tensor:
        result = a.new_empty(*a.shape[:-1], b.shape[-1])
        x, y, out = (a, b, result) if a.dim() == 3 else (a[None], b[None], result[None])
        self._multiply(x, y, (a, b), out)
        return result

    def _addmm(self, bias: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
        result = self._mm(a, b) if alpha == 1 else self._mm(a, b).mul_(alpha)
        return result.add_(bias, alpha=beta) if beta else result

    def _convolution(
        self,
        images: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        stride: Sequence[int],
        padding: Sequence[int],
        dilation: Sequence[int],
        transposed: bool,
        _output_padding: Sequence[int],
        groups: int,
    ) -> Tensor:
        if transposed:
            raise NotImplementedError("harden cannot tile a transposed convolution")
        axes = range(weight.dim() - 2)
        margins = [padding[axis % len(padding)] for axis in reversed(axes) for _ in range(2)]
        windows = torch.constant_pad_nd(images, margins) if any(margins) else images
        for axis in axes:
            gap = dilation[axis % len(dilation)]
            reach = (weight.shape[2 + axis] - 1) * gap + 1
            windows = windows.unfold(2 + axis, reach, stride[axis % len(stride)])[..., ::gap]
        places = windows.shape[2 : 2 + len(axes)]
        # One column for each place in each image, and one row for each weight of a filter.
        order = [1, *(2 + len(axes) + axis for axis in axes), 0, *(2 + axis for axis in axes)]
        columns = windows.permute(order).reshape(groups, -1, len(images) * math.prod(places))
        filters = weight.reshape(groups, len(weight) // groups, -1)
        result: Tensor = columns.new_empty(len(weight), columns.shape[2])
        self._multiply(filters, columns, (weight, images), result.unflatten(0, (groups, -1)))
        result = result.unflatten(1, (len(images), *places)).transpose(0, 1)
        layouts = {suggest_memory_format(x) for x in (images, weight)} - {torch.contiguous_format}
        result = result.contiguous(memory_format=next(iter(layouts), torch.contiguous_format))
        return result if bias is None else result.add_(bias.view(-1, *[1] * len(axes)))

    def _lstm(self, steps: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        """One direction of one layer, which torch would hand to oneDNN whole. Time comes first."""
        inward, onward, *biases, hidden, cell, reverse = rest[:7]
        has_biases = rest[11]
        gates = self._mm(steps.flatten(0, 1), inward.T).unflatten(0, steps.shape[:2])
        gates += sum(biases) if has_biases else 0
        outputs = steps.new_empty(len(steps), *hidden.shape)
        for at in range(len(steps))[:: -1 if reverse else 1]:
            enter, forget, new, leave = self._addmm(gates[at], hidden, onward.T).chunk(4, 1)
            cell = forget.sigmoid() * cell + enter.sigmoid() * new.tanh()
            outputs[at] = hidden = leave.sigmoid() * cell.tanh()
        return outputs, hidden, cell, steps.new_empty(0, dtype=torch.uint8)

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        attn_mask: Tensor | None = None,
        scale: float | None = None,
    ) -> tuple[Tensor, Tensor]:
        batch, heads, queries, head = query.shape
        if key.shape[1] != heads:
            key, value = (x.repeat_interleave(heads // x.shape[1], 1) for x in (key, value))
        scaled = query * (head**-0.5 if scale is None else scale)
        scores = self._mm(scaled.flatten(0, 1), key.flatten(0, 1).mT).unflatten(0, (batch, heads))
        if is_causal:
            scores += scores.new_full(scores.shape[2:], -math.inf).triu_(1)
        if attn_mask is not None:
            scores += attn_mask
        weights = scores.softmax(-1) if attn_mask is None else torch._safe_softmax(scores, -1)
        result = self._mm(weights.flatten(0, 1), value.flatten(0, 1)).unflatten(0, (batch, heads))
        # Callers take views that need torch's layout. The second result serves only training.
        return torch.empty_like(query).copy_(result), result.new_zeros(batch, heads, queries)
