"""This module tells the routed experts' matmuls from a router's or a shared expert's.

The routed experts' matrices come in families: slices of one tensor, or tensors of like shapes with similar names.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable

import torch
import torch.nn.functional as F
from torch import nn
from torch.fx import Node

from moe_compiler.lowering.capture.contractions import Contraction
from moe_compiler.lowering.capture.fake import aten, storage_of
from moe_compiler.lowering.capture.trace import Call, facts, tensor_of
from moe_compiler.lowering.decline import NoExperts
from moe_compiler.lowering.detect.dataflow import Dataflow, is_float
from moe_compiler.lowering.detect.region import tensor
from moe_compiler.lowering.paths import REGISTRIES, Item, Path, listed_modules
from moe_compiler.lowering.peft import is_adapter

_LAYER = "<layer>"  # stands for the number of a layer in an `nn.Sequential`


def expert_projections(module: nn.Module, flow: Dataflow) -> dict[Node, int]:
    """Map each traced matmul whose weight looks like one expert's to the number of matrices that are like it.

    Alike matrices are slices of one tensor, or have like shapes and names that differ only in a number or a key.
    """
    alike = _count_alike(module)
    sources: dict[Node, set[Node]] = {}  # for each node computed from weights alone, the stored tensors behind it
    given = {storage_of(tensor(node)) for node in flow.nodes if node.op == "placeholder" and is_float(node)}
    used = flow.ancestors([flow.nodes[-1], *(node for node in flow.nodes if given.intersection(facts(node).writes))])
    projections = {}
    for node in flow.nodes:
        about = facts(node)
        weights = [read for read in about.reads if read in sources]
        stored = set().union(*(sources[read] for read in weights))
        if about.path and about.value is not None and about.value.dim() >= 2:
            sources[node] = {node}
        elif stored and any(isinstance(op.target, Contraction) for op in about.ops):
            matrix = min(matrix_shape(tensor(read))[-2:].numel() for read in weights if tensor_of(read) is not None)
            counts = [_count(tensor(source), matrix, alike.get(facts(source).path or (), 1)) for source in stored]
            if max(counts) > 1 and used >> about.index & 1:
                projections[node] = max(counts)
        elif stored and not any(is_float(read) and read not in sources and tensor(read).dim() for read in about.reads):
            sources[node] = stored
    return projections


def attention_in_experts(flow: Dataflow, projections: Collection[Node]) -> dict[Call, Node]:
    """Map each call of an expert that applies attention to its routed rows, to a node of that attention.

    An expert here is one of several modules that one line calls, and that hold some of the `projections`.
    """
    callees: dict[Hashable, set[Call]] = defaultdict(set)
    for call in {call for node in projections for call in facts(node).call.chain}:
        if call.marker and facts(call.marker).ragged:
            callees[facts(call.marker).place.site].add(call)
    experts = set().union(*(calls for calls in callees.values() if len({call.path for call in calls}) > 1))
    found = ((node, experts.intersection(facts(node).call.chain)) for node in reversed(flow.nodes))
    return {call: node for node, calls in found if calls and _attends(flow, node) for call in calls}


def _attends(flow: Dataflow, node: Node) -> bool:
    """Tell whether a node is a call of attention, or a softmax of the products of two tensors of routed rows."""
    if node.target in (F.scaled_dot_product_attention, F.multi_head_attention_forward):
        return True
    if not any(op.traits.packet is aten._softmax for op in facts(node).ops):
        return False
    earlier = (each for each in flow.nodes if facts(each).call is facts(node).call and flow.feeds(each, node))
    matmuls = (each for each in earlier if any(isinstance(op.target, Contraction) for op in facts(each).ops))
    return any(sum(is_float(read) and facts(read).ragged for read in each.all_input_nodes) == 2 for each in matmuls)


def why_no_projections(flow: Dataflow) -> NoExperts:
    """Return the reason for a trace in which no matmul looks like an expert's."""
    nodes = [node for node in flow.nodes if any(op.traits.packet is aten.convolution for op in facts(node).ops)]
    visits = Counter(facts(node).place.site for node in nodes)
    if looped := [node for node in nodes if visits[facts(node).place.site] > 1]:
        reason = "it loops over convolutions with a kernel of several elements, a stride or groups, which mix tokens"
        return NoExperts(reason, facts(looped[0]).source)
    return NoExperts("it does not run a set of experts whose matrices are alike in name and shape")


def in_first_call(matmuls: list[Node]) -> list[Node]:
    """Return the experts' matmuls in the first call of a function that runs a loop, if later calls run the others.

    Otherwise return an empty list.
    """
    first = facts(matmuls[0])
    for depth in reversed(range(1, len(first.invocations))):
        own = [node for node in matmuls if facts(node).invocations[depth : depth + 1] == (first.invocations[depth],)]
        if len({facts(node).place.site for node in own}) < len(own) < len(matmuls):
            codes = {frame.code for node in matmuls for frame in facts(node).place.site[depth : depth + 1]}
            return own if len(codes) == 1 else []
    return []


def matrix_shape(weight: torch.Tensor) -> torch.Size:
    """Return a weight's shape, without the trailing axes of a 1 x 1 convolution kernel."""
    return weight.shape[:2] if weight.shape[2:].numel() == 1 else weight.shape


def _count(stored: torch.Tensor, matrix: int, alike: int) -> int:
    """Return how many experts' matrices a weight suggests: its first axis if stacked, or else a count of its likes.

    That count is the larger of `alike`, the number of similar tensors, and how often `matrix` elements fit in it.
    """
    return stored.shape[0] if len(matrix_shape(stored)) > 2 else max(alike, stored.numel() // max(matrix, 1))


def _count_alike(module: nn.Module) -> dict[Path, int]:
    """Return, for the path of each matrix in a module, how many matrices are in its family.

    A family's matrices have names that differ only in a number or in a key of a dict. They have one shape or, unless
    they are layers of an `nn.Sequential`, one size on the same axis, as experts of unequal inner size do.
    """
    families: dict[object, list[Path]] = defaultdict(list)

    def visit(owner: nn.Module, path: Path, patterns: list[tuple[str, ...]], name: tuple[str, ...]) -> None:
        for registry in REGISTRIES:
            for key, value in getattr(owner, registry).items():
                is_key = isinstance(owner, (nn.ModuleDict, nn.ParameterDict))
                blank = "#" if is_key else re.sub(r"\d+", "#", key)
                grown = [(*pattern, key) for pattern in patterns]
                if blank != key:
                    grown.append((*name, _LAYER if isinstance(owner, nn.Sequential) else blank))
                if key == "base_layer" and is_adapter(type(owner)):  # a wrapped layer counts under its old name
                    visit(value, (*path, registry, Item(key)), patterns, name)
                elif isinstance(value, nn.Module):
                    visit(value, (*path, registry, Item(key)), grown, (*name, key))
                elif value is not None and len(matrix_shape(value)) == 2:
                    for pattern in grown:
                        for size in [value.shape] if _LAYER in pattern else enumerate(value.shape[:2]):
                            families[pattern, size].append((*path, registry, Item(key)))
        for attribute, key, value in listed_modules(owner):
            if id(value) not in registered:
                registered.add(id(value))
                grown = [(*pattern, attribute, str(key)) for pattern in patterns] + [(*name, attribute, "#")]
                visit(value, (*path, attribute, Item(key)), grown, (*name, attribute, str(key)))

    registered = set(map(id, module.modules()))
    visit(module, (), [], ())
    return {path: len(family) for family in sorted(families.values(), key=len) for path in family}
