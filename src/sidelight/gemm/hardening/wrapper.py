"""`harden`: runs a torch model's products as identical tiles. See docs/gemm.md."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch.overrides import TorchFunctionMode

from sidelight.gemm.hardening.pacing import Pacer
from sidelight.gemm.hardening.tiled_ops import CutWeights, TiledOps
from sidelight.gemm.hardening.tiles import Tile, run_dummies

Model = TypeVar("Model", bound=torch.nn.Module)
# 208 columns pad the usual feature maps (196, 784 and 3,136 places) by only 6%.
TILE: Tile = (64, 208, 64)
THIN_TILES: tuple[Tile, ...] = ((1, 384, 128), (8, 256, 256))
"""For calls with so few rows, as in decoding, that reading the weights is most of the work."""
_MAIN_INPUTS = ("input_ids", "inputs_embeds", "decoder_input_ids")

_running = threading.local()


def harden(
    model: Model,
    *,
    budget: int | None = None,
    tile: Tile | None = None,
    pause_ms: float | None = None,
) -> Model:
    """Make `model` run its linear, convolution and attention products as identical tiles.

    The model is changed in place and returned, for inference on the CPU. Without a `budget`, the
    number of tiles shows the total work. With one, dummy tiles bring every call up to exactly that
    many, and a call that needs more raises `ValueError`. After a call, `model.tiles_used` holds
    the number that it needed. `tile` is the rows, columns and depth of one BLAS call.
    Given none of these options, a call of up to eight tokens or vectors gets a thinner tile.

    The gaps between tiles still show where each product ends. With `pause_ms`, tiles come in equal
    runs with a pause of that length after each, and all other work is done in the pauses.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"harden takes a torch.nn.Module, not {type(model).__name__}")
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise TypeError("harden cannot change TorchScript: give it the module before scripting")
    if budget is not None and (not isinstance(budget, int) or budget < 1):
        raise ValueError(f"budget must be a whole number of tiles above 0, not {budget!r}")
    thin = tile is None and budget is None and pause_ms is None
    tile = TILE if tile is None else tile
    if len(tile) != 3 or not all(isinstance(size, int) and size >= 2 for size in tile):
        raise ValueError(f"tile must be three whole numbers of at least 2, not {tile!r}")
    if pause_ms is not None and not 0 < pause_ms <= 1000:
        raise ValueError(f"pause_ms must be above 0 and at most 1000, not {pause_ms!r}")
    hardening = Hardening(model, (tile[0], tile[1], tile[2]), budget, pause_ms, thin)
    # Every submodule, because `generate` calls a model's encoder without calling the model.
    for module in model.modules():
        forward = module.forward
        if isinstance(forward, _TiledForward):
            forward = forward.__wrapped__
        else:
            module.register_load_state_dict_post_hook(_forget_weights)
        module.forward = _TiledForward(forward, hardening)
    return model


def _forget_weights(module: torch.nn.Module, _: object) -> None:
    """Weights made under inference_mode have no version to show a change. Pickles name this."""
    if hardening := hardening_of(module):
        hardening.weights = CutWeights()


@dataclass
class Hardening:
    model: torch.nn.Module
    tile: Tile
    budget: int | None
    pause_ms: float | None = None
    thin: bool = False
    """Whether a call's number of rows, which is public, may choose a thinner tile."""
    weights: CutWeights = field(default_factory=CutWeights)

    def tile_for(self, args: Any, kwargs: Any) -> Tile:
        given = (*args[:1], *map(kwargs.get, _MAIN_INPUTS), *kwargs.values())
        first = next((value for value in given if isinstance(value, torch.Tensor)), None)
        if not self.thin or first is None or first.dim() > 3:
            return self.tile
        rows = first.shape[:-1].numel() if first.is_floating_point() else first.numel()
        return next((tile for tile in THIN_TILES if rows <= tile[0]), self.tile)

    def call(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if torch._C._get_tracing_state():
            raise NotImplementedError("a trace of a hardened model would hold the untiled products")
        modules = list(self.model.modules())
        self.weights.refresh(modules)
        attends = any(isinstance(module, torch.nn.MultiheadAttention) for module in modules)
        pacer = Pacer(self.tile, self.pause_ms, self._dtype()) if self.pause_ms else None
        ops = TiledOps(self.tile_for(args, kwargs), self.weights, pacer)
        if pacer:
            pacer.flush(at_least_one=True)  # a run at each end, so that all work lies in pauses
        fast_paths = _NoFastPaths() if attends else nullcontext()
        with torch.no_grad(), fast_paths, pacer or nullcontext(), ops:
            result = forward(*args, **kwargs)
        if pacer:
            pacer.flush(at_least_one=True)
        used = vars(self.model)["tiles_used"] = (pacer or ops).tiles
        if self.budget is not None and used > self.budget:
            raise ValueError(f"this call needs {used} tiles; the budget is {self.budget}")
        if pacer:
            while pacer.tiles < (self.budget or 0):
                pacer.flush(at_least_one=True)
        elif self.budget:
            run_dummies(self.budget - used, self.tile, ops.dtype)
        return result

    def _dtype(self) -> torch.dtype:
        double = any(weight.dtype == torch.float64 for weight in self.model.parameters())
        return torch.float64 if double else torch.float32


@contextmanager
def unhardened() -> Iterator[None]:
    """Within the block, this thread runs hardened models as they were written."""
    _running.active = True
    try:
        yield
    finally:
        _running.active = False


def hardening_of(model: torch.nn.Module) -> Hardening | None:
    return model.forward.hardening if isinstance(model.forward, _TiledForward) else None


class _TiledForward:
    """A class, not a closure, so that a hardened model can be copied and pickled."""

    def __init__(self, forward: Callable[..., Any], hardening: Hardening) -> None:
        self.__wrapped__ = forward  # transformers reads the signature
        self.hardening = hardening

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if getattr(_running, "active", False):
            return self.__wrapped__(*args, **kwargs)
        with unhardened():  # the call's own modes now cover its submodules
            return self.hardening.call(self.__wrapped__, args, kwargs)


class _NoFastPaths(TorchFunctionMode):
    """While any such mode is on, torch.nn's attention layers avoid their one-piece kernels."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))
