"""What kind each of torch's operations is."""

import re
from functools import cache
from typing import Any

import torch

# Operations that multiply matrices inside one kernel. Running them would undo the defence quietly.
_UNTILED = re.compile(
    r"rnn|lstm|gru|conv(olution|_|\dd)|attention|_transformer_|trilinear|linear|matmul|mm$|cdist"
    r"|euclidean_dist|addmv"
)
_NOT_PRODUCTS = re.compile(r"upsample|interpolat")
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_TORCHS_OWN = ("aten", "prim", "prims", "profiler")


def is_custom(func: Any) -> bool:
    """Whether an operation comes from outside torch's core, so that it may do anything."""
    return func.namespace not in _TORCHS_OWN


@cache
def kind_of(func: Any) -> tuple[str, bool, bool]:
    """An operation's name, whether C++ builds it from others, and whether it multiplies."""
    name = func.overloadpacket.__name__
    known = torch._C._dispatch_has_kernel(func.name())
    composite = known and torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), COMPOSITE)
    multiplies = _UNTILED.search(name.removesuffix("_")) and not _NOT_PRODUCTS.search(name)
    return name, composite, bool(multiplies)
