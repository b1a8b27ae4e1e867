"""Collects a model's true products and wiring, which are used only to score an inference."""

from collections.abc import Hashable, Sequence
from math import prod
from typing import Any

from sidelight.gemm.network import Network, Node, Shape, to_json


class Recorder:
    """Follows tensors, named by any key, through the operations that a `Network` is made of."""

    def __init__(self, input_key: Hashable) -> None:
        self.products: list[Shape] = []
        self._nodes = [Node("input")]
        self._made_by = {input_key: 0}

    def node(self, op: str, inputs: Sequence[Hashable], output: Hashable, **sizes: int) -> None:
        sources = sorted({self._made_by[key] for key in inputs if key in self._made_by})
        if not sources and op not in ("conv", "dense"):
            return
        if not op or (op in ("add", "concat") and len(sources) == 1):
            self._made_by[output] = sources[-1]
            return
        self._made_by[output] = len(self._nodes)
        self._nodes.append(Node(op, tuple(sources), **sizes))

    def follow(self, inputs: Sequence[Hashable], output: Hashable) -> None:
        """An operation that no candidate describes, such as a norm, an activation or a view."""
        self.node("", inputs, output)

    def conv(
        self,
        source: Hashable,
        output: Hashable,
        weight: Sequence[int],
        result: Sequence[int],
        stride: int,
        groups: int,
    ) -> None:
        shape = prod(result[2:]), weight[0] // groups, prod(weight[1:])
        self.products += [shape] * (result[0] * groups)
        self.node("conv", [source], output, width=weight[0], size=weight[-1], stride=stride)

    def matmul(
        self, inputs: Sequence[Hashable], output: Hashable, shape: Shape, count: int
    ) -> None:
        self.products += [shape] * count
        self.node("dense", inputs, output, width=shape[0])

    def pool(
        self, source: Hashable, output: Hashable, before: Sequence[int], after: Sequence[int]
    ) -> None:
        same = prod(before) == prod(after)
        self.node(
            "" if same else "global_pool" if prod(after[2:]) == 1 else "pool", [source], output
        )

    def truth(self, public_input: Sequence[int]) -> dict[str, Any]:
        network = Network(tuple(public_input), tuple(self._nodes))
        return {"products": self.products, "network": to_json(network)}
