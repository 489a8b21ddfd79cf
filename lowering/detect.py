"""Propose regions from dataflow alone. These are guesses: `verify` decides."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn
from torch.fx import Node

from .capture.contractions import Contraction
from .capture.ghost import Op, Operand, aten, leaves, storage_of
from .capture.trace import Trace, facts, tensor_of
from .decline import Decline, NoExperts
from .paths import Item, Path
from .region import Region, close, holder, is_alias, tensor
from .spec import MAX_EXPERTS, MAX_TOP_K

_CHOOSERS = {aten.topk: 2, aten.sort: 1, aten.argmax: 1, aten.argmin: 1, aten.max: 1, aten.min: 1}  # the place of `dim`


@dataclass
class Candidate:
    region: Region
    experts: int
    choices: int | None  # if the ids are known to be distinct and in range(choices)


@dataclass
class Proposals:
    candidates: list[Candidate]  # the likeliest first
    failures: list[Decline]  # why other regions did not close


class Dataflow:
    """Ancestry in a trace, as bit sets."""

    def __init__(self, trace: Trace) -> None:
        self.nodes: list[Node] = list(trace.graph.nodes)
        self._ancestors: dict[Node, int] = {}
        for node in self.nodes:
            self._ancestors[node] = self.bits([node])
            for read in facts(node).reads:
                self._ancestors[node] |= self._ancestors[read]
        sources = (node for node in self.nodes if node.op == "placeholder" or any(op.is_random for op in facts(node).ops))
        self.dynamic = self.bits(list(sources))

    @staticmethod
    def bits(nodes: list[Node]) -> int:
        return sum(1 << facts(node).index for node in set(nodes))

    def any_of(self, node: Node, bits: int) -> bool:
        return bool(self._ancestors[node] & bits)

    def all_of(self, node: Node, bits: int) -> bool:
        return self._ancestors[node] & bits == bits

    def feeds(self, source: Node, node: Node) -> bool:
        return self.any_of(node, 1 << facts(source).index)


def propose(module: nn.Module, trace: Trace, tokens: int) -> Proposals:
    """Raises `NoExperts` if nothing in the trace looks like routing to experts."""
    flow = Dataflow(trace)
    projections = _expert_projections(module, trace, flow)
    if not projections:
        raise NoExperts("it does not run a set of experts")
    found, failures = [], []
    for ids in flow.nodes:
        top_k = _columns(ids, tokens)
        if not top_k or top_k > MAX_TOP_K or not _is_integer(ids) or facts(ids).ragged or not flow.any_of(ids, flow.dynamic):
            continue
        later = {node: count for node, count in projections.items() if not flow.feeds(node, ids)}
        routed = {node: count for node, count in later.items() if flow.feeds(ids, node)}
        experts = routed or {node: count for node, count in later.items() if 2 * count > max(later.values())}
        if not experts:
            continue
        choices = _choices(trace, ids)
        count = min(*experts.values(), choices or MAX_EXPERTS + 1)
        try:
            for rank, region in enumerate(_regions(trace, flow, tokens, ids, list(experts), count)):
                found.append(((-len(experts), len(region.inlined), top_k, facts(ids).index, rank), Candidate(region, count, choices)))
        except Decline as decline:
            failures.append(decline)
    if not found and not failures:
        raise NoExperts("no choice of experts for each token was found", facts(next(iter(projections))).source)
    return Proposals([candidate for _, candidate in sorted(found, key=lambda entry: entry[0])], failures)


def _regions(trace: Trace, flow: Dataflow, tokens: int, ids: Node, experts: list[Node], count: int) -> Iterator[Region]:
    expert_bits = flow.bits(experts)
    floats = [node for node in flow.nodes if _is_float(node) and _columns(node, tokens)]
    before = [node for node in floats if not flow.any_of(node, expert_bits) and not facts(node).ragged][::-1]
    unrouted = [node for node in before if not flow.feeds(ids, node) and tensor(node).dim() > 1]
    first_layer = [node for node in experts if not flow.any_of(node, expert_bits - flow.bits([node]))]
    depths = {size for node in first_layer for op in facts(node).ops for size in _contracted_sizes(op)}
    xs = [x for x in unrouted if tensor(x).shape[-1] in depths and flow.any_of(x, flow.dynamic)]
    xs = [x for x in xs if all(flow.feeds(x, node) for node in first_layer)]
    outs = [node for node in flow.nodes if facts(node).ops and flow.all_of(node, expert_bits)]
    outs = [node for node in outs if _is_float(result := holder(trace, node)) and tensor(result).shape[:-1].numel() == tokens]
    if not xs or not outs:
        raise Decline("no tensor gathers all experts' results for each token", facts(experts[-1]).source)
    x = next((x for x in xs if not _feeds_only_routing(x, first_layer, ids)), xs[0])

    failure, is_closed = None, False
    for out in outs[:3]:
        used = [node for node in before if flow.feeds(node, out) and flow.any_of(node, flow.dynamic)]
        narrow = [node for node in used if _columns(node, tokens) == _columns(ids, tokens) and not is_alias(node, x)]
        dense = [node for node in used if tensor(node).shape[-1] == count and tensor(node).dim() > 1 and not is_alias(node, x)]
        width = tensor(holder(trace, out)).shape[-1]
        bases = [node for node in unrouted if flow.feeds(node, out) and tensor(node).shape[-1] == width and not _is_fill(node)]
        bases = [node for node in bases if node is x or not any(flow.feeds(node, first) for first in first_layer)]
        kinds = [(narrow[:4], False), (dense[:4], True), ([None], False)]
        for options, is_dense in kinds:
            for base, weights in itertools.product([None, *bases[:2]], options):
                try:
                    yield _without_router(close(trace, x, ids, weights, is_dense, base, out))  # type: ignore[arg-type]
                except Decline as decline:
                    failure = failure or decline
                    continue
                is_closed = True
                if base is None and x in bases and _adds_tokens(out, x, flow, expert_bits):
                    yield close(trace, x, ids, weights, is_dense, x, out)  # type: ignore[arg-type]
                break
    if failure and not is_closed:
        raise failure


def _contracted_sizes(op: Op) -> set[int]:
    contraction = op.target
    axes = (zip(term, factor.tensor.shape, strict=True) for term, factor in zip(contraction.inputs, op.args, strict=True))
    return {size for letter, size in itertools.chain(*axes) if letter not in contraction.output}


def _feeds_only_routing(x: Node, first_layer: list[Node], ids: Node) -> bool:
    """As logits do, which look like tokens if there are as many experts as features."""
    width, pending, seen = tensor(x).shape[-1], list(first_layer), set()
    while pending:
        node = pending.pop()
        if node is x:
            return False
        if node not in seen:
            seen.add(node)
            is_wide = [read for read in facts(node).reads if (value := tensor_of(read)) is None or width in value.shape]
            pending += [read for read in is_wide if not is_alias(read, ids) and not _is_choice(read)]
    return True


def _is_choice(node: Node) -> bool:
    """A top-k, a sort or an argmax of floating values."""
    choices = [op for op in facts(node).ops if getattr(op.target, "overloadpacket", None) in _CHOOSERS]
    return any(op.inputs[0].tensor.is_floating_point() and len(op.inputs) == 1 for op in choices)


def _without_router(region: Region) -> Region:
    if choice := next(filter(_is_choice, reversed(region.nodes)), None):
        raise Decline("after choosing experts, it ranks values again, as a capacity limit does", facts(choice).source)
    return region


def _adds_tokens(out: Node, x: Node, flow: Dataflow, expert_bits: int) -> bool:
    """Do the tokens reach the result by a way that passes no expert?"""
    pending, seen = [out], set()
    while pending:
        node = pending.pop()
        if is_alias(node, x):
            return True
        if node not in seen and _is_float(node) | bool(facts(node).writes) and not flow.bits([node]) & expert_bits:
            seen.add(node)
            pending += facts(node).reads
    return False


def _expert_projections(module: nn.Module, trace: Trace, flow: Dataflow) -> dict[Node, int]:
    """The matmuls by one of several matrices that are stored alike, each with the number of those."""
    twins = _twins(module)
    sources: dict[Node, set[Node]] = {}  # for a node that is just weights, where they are stored
    projections = {}
    for node in flow.nodes:
        about = facts(node)
        weights = [read for read in about.reads if read in sources]
        stored = set().union(*(sources[read] for read in weights))
        if about.path and about.value is not None and about.value.dim() >= 2:
            sources[node] = {node}
        elif stored and any(isinstance(op.target, Contraction) for op in about.ops):
            matrix = min(tensor(read).shape[-2:].numel() for read in weights if tensor_of(read) is not None)
            counts = [_count(tensor(source), matrix, twins.get(facts(source).path or (), 1)) for source in stored]
            if max(counts) > 1 and flow.feeds(node, flow.nodes[-1]):
                projections[node] = max(counts)
        elif stored and not any(_is_float(read) and read not in sources and tensor(read).dim() for read in about.reads):
            sources[node] = stored
    return projections


def _count(stored: torch.Tensor, matrix: int, twins: int) -> int:
    return stored.shape[0] if stored.dim() > 2 else max(twins, stored.numel() // max(matrix, 1))


def _twins(module: nn.Module) -> dict[Path, int]:
    """For each matrix, how many have its shape and its name but for a number, or a key of a dict."""
    families: dict[object, list[Path]] = defaultdict(list)

    def visit(owner: nn.Module, path: Path, patterns: list[tuple[str, ...]], name: tuple[str, ...]) -> None:
        for registry in ("_parameters", "_buffers", "_modules"):
            for key, value in getattr(owner, registry).items():
                is_key = isinstance(owner, (nn.ModuleDict, nn.ParameterDict))
                blank = "#" if is_key else re.sub(r"\d+", "#", key)
                grown = [(*pattern, key) for pattern in patterns] + [(*name, blank)] * (blank != key)
                if isinstance(value, nn.Module):
                    visit(value, (*path, registry, Item(key)), grown, (*name, key))
                elif value is not None and value.dim() == 2:
                    for pattern in grown:
                        families[pattern, value.shape].append((*path, registry, Item(key)))

    visit(module, (), [], ())
    return {path: len(family) for family in sorted(families.values(), key=len) for path in family}


def _choices(trace: Trace, ids: Node) -> int | None:
    """How many things the ids were chosen from, if they come straight from a top-k, a sort or an argmax."""
    storage = storage_of(tensor(ids))
    if any(storage in facts(node).writes for node in trace.graph.nodes):
        return None
    for op in reversed([op for node in trace.graph.nodes for op in facts(node).ops]):
        if storage not in (storage_of(result.tensor) for result in leaves(op.result, Operand)):
            continue
        packet, source = getattr(op.target, "overloadpacket", None), next(leaves(op.args, Operand), None)
        if source and packet in (aten._to_copy, aten.clone):
            storage = storage_of(source.tensor)
        elif source and packet in _CHOOSERS and source.tensor.dim() > 1:
            place = _CHOOSERS[packet]
            dim = op.args[place] if len(op.args) > place else op.kwargs.get("dim", -1)
            is_last = isinstance(dim, int) and dim % source.tensor.dim() == source.tensor.dim() - 1
            return source.tensor.shape[-1] if is_last else None
    return None


def _columns(node: Node, tokens: int) -> int | None:
    """`n`, if the value is [tokens, n] or [*token axes, n]; 1 if it is just [*token axes]."""
    value = tensor_of(node)
    if value is None or not value.dim():
        return None
    return 1 if value.numel() == tokens else value.shape[-1] if value.shape[:-1].numel() == tokens else None


def _is_float(node: Node) -> bool:
    return (value := tensor_of(node)) is not None and value.is_floating_point()


def _is_integer(node: Node) -> bool:
    return not tensor(node).is_floating_point() and tensor(node).dtype != torch.bool


def _is_fill(node: Node) -> bool:
    return not any(map(_is_float, facts(node).reads))
