"""This module works out which nodes of a trace depend on which."""

from __future__ import annotations

import functools
import operator
from collections import Counter

from torch.fx import Node

from moe_compiler.lowering.capture.fake import storage_of
from moe_compiler.lowering.capture.trace import Trace, facts, tensor_of


class Dataflow:
    """A dataflow holds the ancestors of each node in a trace, as a bit set over the nodes' indices.

    A node counts as its own ancestor. `dynamic` is the bit set of the nodes whose values change from call to call:
    tensor inputs and random ops.
    """

    def __init__(self, trace: Trace) -> None:
        self.nodes: list[Node] = list(trace.graph.nodes)
        self._ancestors: dict[Node, int] = {}
        for node in self.nodes:
            about = facts(node)
            ancestors = 1 << about.index
            for read in about.reads:
                ancestors |= self._ancestors[read]
            self._ancestors[node] = ancestors
        sources = (
            node for node in self.nodes if node.op == "placeholder" or any(op.is_random for op in facts(node).ops)
        )
        self.dynamic = self.bits([node for node in sources if not isinstance(facts(node).value, (int, float, tuple))])
        self.from_floats: set[Node] = set()  # reached from an input or a parameter by floating values alone
        for node in self.nodes:
            is_source = node.op == "placeholder" or facts(node).path
            if (is_float(node) or facts(node).value is None) and (
                is_source or self.from_floats.intersection(facts(node).reads)
            ):
                self.from_floats.add(node)

    @functools.cached_property
    def made_once(self) -> list[Node]:
        """The tensor nodes that depend on the inputs, have a fixed shape, and are made outside of any loop."""
        visits = Counter(
            facts(node).place.site for node in self.nodes if not facts(node).is_item and node.op != "placeholder"
        )
        nodes = [node for node in self.nodes if tensor_of(node) is not None and self.follows_inputs(node)]
        return [node for node in nodes if visits[facts(node).place.site] <= 1 or node.op == "placeholder"]

    @functools.cached_property
    def floats(self) -> set[Node]:
        """The nodes of floating tensors."""
        return set(filter(is_float, self.nodes))

    @functools.cached_property
    def alias_keys(self) -> dict[Node, tuple[int, int] | None]:
        """For each node, a key that is equal for views of all the same elements, or None if it has no tensor."""
        values = ((node, tensor_of(node)) for node in self.nodes)
        return {node: None if value is None else (storage_of(value), value.numel()) for node, value in values}

    def follows_inputs(self, node: Node) -> bool:
        """Tell whether a node's values change from call to call, while its shape does not depend on values."""
        return not facts(node).ragged and self.any_of(node, self.dynamic)

    @staticmethod
    def bits(nodes: list[Node]) -> int:
        """Return the bit set that holds exactly the given nodes."""
        return sum(1 << facts(node).index for node in set(nodes))

    def ancestors(self, nodes: list[Node]) -> int:
        """Return the bit set of the given nodes and of all nodes that they depend on."""
        return functools.reduce(operator.or_, (self._ancestors[node] for node in nodes), 0)

    def any_of(self, node: Node, bits: int) -> bool:
        """Tell whether a node is, or depends on, any node in a bit set."""
        return bool(self._ancestors[node] & bits)

    def all_of(self, node: Node, bits: int) -> bool:
        """Tell whether every node in a bit set is `node` or one of its ancestors."""
        return self._ancestors[node] & bits == bits

    def feeds(self, source: Node, node: Node) -> bool:
        """Tell whether `node` depends on `source`, or is `source`."""
        return self.any_of(node, 1 << facts(source).index)

    def earliest(self, nodes: list[Node]) -> list[Node]:
        """Return the given nodes that depend on none of the others, such as the experts' first-layer matmuls."""
        everything = self.bits(nodes)
        return [node for node in nodes if not self.any_of(node, everything - self.bits([node]))]


def arithmetic_behind(number: Node) -> list[Node]:
    """Return the nodes of the Python numbers that a traced number was computed from, itself included."""
    found, pending = dict[Node, None](), [number]
    while pending:
        if (node := pending.pop()) not in found and isinstance(facts(node).value, (int, float)):
            found[node] = None
            pending += node.all_input_nodes
    return list(found)


def is_float(node: Node) -> bool:
    return (value := tensor_of(node)) is not None and value.is_floating_point()
