"""This module proposes regions (traced expert loops) from dataflow alone. They are guesses, which `verify` tests."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import nn
from torch.fx import Node

from moe_compiler.lowering.capture.contractions import Contraction
from moe_compiler.lowering.capture.fake import Op, aten, storage_of
from moe_compiler.lowering.capture.trace import Trace, facts, tensor_of
from moe_compiler.lowering.decline import Decline, NoExperts
from moe_compiler.lowering.detect import choices
from moe_compiler.lowering.detect.choices import Choice, columns, is_choice
from moe_compiler.lowering.detect.choices import Provenance as Provenance
from moe_compiler.lowering.detect.dataflow import Dataflow, is_float
from moe_compiler.lowering.detect.families import expert_projections
from moe_compiler.lowering.detect.region import Edges, Layout, Region, close, holder, is_alias, tensor
from moe_compiler.lowering.ir.block import MAX_EXPERTS, MAX_TOP_K
from moe_compiler.lowering.ir.selection import Form

MAX_OF_A_FORM = 3  # how many tensors are tried as each of the rarer forms, and as masks


class Extent(enum.Flag):
    """An extent says what a plan fuses along with the routed experts."""

    EXPERTS = 0
    ROUTER = enum.auto()
    SHARED_EXPERT = enum.auto()


@dataclass
class Candidate:
    """A candidate is a proposed region (traced expert loop) that has not been verified yet."""

    region: Region
    experts: int
    ids: Provenance
    projections: int  # the experts' matmuls, as a bit set
    extent: Extent


@dataclass
class Proposals:
    """Proposals hold the candidate regions that were found in one trace, and why other guesses failed."""

    candidates: list[Candidate]  # the likeliest first
    failures: list[Decline]  # why other regions did not close
    rarer: Callable[[], list[Candidate]] = list  # seeks more candidates on demand: with masks, or not routed by ids


def propose(
    module: nn.Module,
    trace: Trace,
    counts: tuple[int, ...],
    extent: Extent = Extent.EXPERTS,
    is_replaced: bool = True,
    seeks_rarer: bool = True,
) -> Proposals:
    """Return guesses at which nodes of a module's trace form its loop over experts, the likeliest first.

    `counts` are the sizes of the token axes. With `is_replaced`, the nodes that steer Python control flow count as part
    of the loop. Raises `NoExperts` if nothing in the trace looks like routing to experts.
    """
    proposer = _Proposer(module, trace, counts, extent, is_replaced)
    usual = list(choices.ids_for_tokens(trace, proposer.flow, proposer.tokens))
    candidates, failures = proposer.candidates(usual)
    proposals = Proposals(candidates, failures)
    if seeks_rarer and extent is Extent.EXPERTS:
        proposals.rarer = lambda: proposer.rarer(usual)
    if not candidates:
        proposals = Proposals(proposals.rarer(), failures)
    if not proposals.candidates and not failures:
        first = next(iter(proposer.projections))
        raise NoExperts(
            "no choice of experts was found for each token, or for each sequence along its first axis",
            facts(first).source,
        )
    return proposals


class _Proposer:
    """A proposer turns guesses at a trace's expert ids into ranked candidate regions."""

    def __init__(
        self, module: nn.Module, trace: Trace, counts: tuple[int, ...], extent: Extent, is_replaced: bool
    ) -> None:
        self.trace, self.extent, self.is_replaced = trace, extent, is_replaced
        self.flow, self.batch, self.tokens = Dataflow(trace), counts[0], torch.Size(counts).numel()
        self.projections = expert_projections(module, self.flow)
        if not self.projections:
            raise NoExperts("it does not run a set of experts whose matrices are equal in shape")

    def rarer(self, usual: list[Choice]) -> list[Candidate]:
        """Return guesses at the expert loop for less common ways to route, such as masks, tables and token lists."""
        counts = set(self.projections.values())
        others = list(choices.other_choices(self.trace, self.flow, self.tokens, self.batch, counts))
        # Gates that no test or limit reads are a soft mixture, in which every expert runs anyway.
        others = [each for each in others if each.form is not Form.GATES or self._is_tested(each.nodes[0])]
        found = self.candidates(choices.repeated_choices(usual))[0][:MAX_OF_A_FORM]
        found += self.candidates(usual, with_masks=True)[0][:MAX_OF_A_FORM]
        single = _one_view_of_each(each for each in reversed(usual) if each.width == 1)
        found += self.candidates(single, around_moves=True)[0][:MAX_OF_A_FORM]
        for form in (Form.SEQUENCES, Form.LISTS, Form.TABLE, Form.LAST, Form.GATES):
            distinct = _one_view_of_each(each for each in others if each.form is form)
            groups = (self.candidates([each])[0] or self.candidates([each], True)[0] for each in distinct)
            found += [each for group in itertools.islice(filter(None, groups), MAX_OF_A_FORM) for each in group[:2]]
        return found

    def _is_tested(self, gates: Node) -> bool:
        flow = self.flow
        flags = (node for node in flow.nodes if tensor_of(node) is not None and not is_float(node))
        return any(flow.feeds(gates, node) for node in flags)

    def candidates(
        self, options: Iterable[Choice], with_masks: bool = False, around_moves: bool = False
    ) -> tuple[list[Candidate], list[Decline]]:
        """Return the expert loops that follow from guesses at the ids, the likeliest first, and why others failed."""
        flow = self.flow
        found, failures, fused, too_many = [], [], _inputs_of_fused_blocks(flow), None
        for choice in options:
            ids, top_k, provenance = choice.nodes[0], choice.width, choice.provenance
            if top_k > MAX_TOP_K:
                too_many = Decline(f"it chooses {top_k} experts for each token; at most {MAX_TOP_K} are supported")
                continue
            if storage_of(tensor(ids)) in fused or not (experts := self._experts_after(ids)):
                continue
            count = min(*(self.projections[node] for node in experts), provenance.choices or MAX_EXPERTS + 1)
            cuts = _Cuts(self.trace, flow, self.tokens, choice, experts, count, around_moves)
            try:
                for rank, region in enumerate(cuts.regions(self.extent, self.is_replaced, with_masks)):
                    # Prefer the earliest ids if a top-k chose them, and the latest if arithmetic computed them.
                    place = (not provenance.distinct, facts(ids).index * (1 if provenance.distinct else -1))
                    ranks_values = any(map(is_choice, region.nodes))
                    order = (ranks_values, -len(experts), len(region.inlined), top_k, rank, place)
                    found.append((order, Candidate(region, count, provenance, flow.bits(experts), self.extent)))
            except Decline as decline:
                failures.append(decline)
        if too_many and not found:
            failures.append(too_many)
        distinct: dict[Hashable, Candidate] = {}  # a view of the same ids is the same guess
        for _, candidate in sorted(found, key=lambda entry: entry[0]):
            region, value = candidate.region, tensor(candidate.region.ids)
            distinct.setdefault(
                (storage_of(value), value.numel(), region.weights, region.layout, region.edges.mask, region.out),
                candidate,
            )
        return list(distinct.values()), failures

    def _experts_after(self, ids: Node) -> list[Node]:
        """Return the matmuls of the experts that a tensor of ids may route to."""
        flow = self.flow
        later = _first_two_layers(flow, [node for node in self.projections if not flow.feeds(node, ids)])
        if routed := [node for node in later if flow.feeds(ids, node)]:
            feeding = flow.ancestors(routed)
            return [node for node in later if flow.bits([node]) & feeding]
        # Every expert runs on every token. A smaller family beside them is shared experts.
        most = max((self.projections[node] for node in later), default=0)
        return [node for node in later if 2 * self.projections[node] > most]


def _one_view_of_each(latest_first: Iterable[Choice]) -> Iterable[Choice]:
    """Deduplicate guesses at the expert ids, keeping the earliest in the trace of those that share a storage."""
    return {storage_of(tensor(each.nodes[0])): each for each in latest_first}.values()


def _inputs_of_fused_blocks(flow: Dataflow) -> set[int]:
    """Return the storages that this package's own ops read. In an FX graph, some blocks may be fused already."""
    ops = (op for node in flow.nodes for op in facts(node).ops if getattr(op.target, "namespace", "") == "moe_compiler")
    return {storage_of(argument.tensor) for op in ops for argument in op.inputs}


def _first_two_layers(flow: Dataflow, projections: list[Node]) -> list[Node]:
    """Return the matmuls of the first two layers among `projections`. Deeper ones belong to later blocks."""
    everything, first = flow.bits(projections), flow.bits(flow.earliest(projections))
    return [node for node in projections if not flow.any_of(node, everything & ~first & ~flow.bits([node]))]


class _Cuts:
    """This class finds where a region's tokens, routing weights and result may be, given its ids and its matmuls.

    With one expert for each token, routed tokens that are sorted by expert have the input's shape too. `around_moves`
    passes over such tensors: it starts the region before the ids are sorted or picked from, and ends it after the
    results are moved back.
    """

    def __init__(
        self,
        trace: Trace,
        flow: Dataflow,
        tokens: int,
        choice: Choice,
        experts: list[Node],
        count: int,
        around_moves: bool,
    ) -> None:
        self.trace, self.flow, self.tokens = trace, flow, tokens
        self.choice, self.ids, self.experts, self.count = choice, choice.nodes[0], experts, count
        self.expert_bits, self.around_moves = flow.bits(experts), around_moves
        dispatch = [node for node in flow.nodes if around_moves and (_sorts_integers(node) or facts(node).ragged)]
        inside = self.expert_bits | (flow.bits(dispatch) & ~flow.ancestors([self.ids]))
        rows = [
            node for node in reversed(flow.nodes) if is_float(node) and columns(node, tokens) and not facts(node).ragged
        ]
        self.before = [node for node in rows if flow.any_of(node, flow.dynamic) and not flow.any_of(node, inside)]
        self.unrouted = [node for node in self.before if not flow.feeds(self.ids, node) and tensor(node).dim() > 1]

    def regions(self, extent: Extent, is_replaced: bool, with_masks: bool) -> Iterator[Region]:
        """Yield a candidate expert loop for each plausible output node and layout of the routing weights.

        Raises `Decline` if all that were tried fail.
        """
        with_shared = Extent.SHARED_EXPERT in extent
        x, outs = self._tokens(), [out for out in self._results() if not with_shared or self._adds_more(out)][:3]
        if x is None:
            return  # everything depends on these integers, as it does on a model's input ids
        if not outs:
            raise Decline("no tensor gathers all experts' results for each token", facts(self.experts[-1]).source)
        failures, is_closed = [], False
        for out, layout in itertools.product(outs, self._layouts()):
            masks: Sequence[Node | None] = self._masks(out) if with_masks else [None]
            for mask, weights in itertools.product(masks, self._all_weights(x, out, layout) if layout else [()]):
                try:
                    edges = Edges(
                        x, self.choice.nodes, weights, None if with_shared else self._base(x, out, weights), mask
                    )
                    cut = layout or Layout(self.choice.form, "slot", self.choice.axes)
                    region = close(self.trace, edges, cut, out, Extent.ROUTER in extent, is_replaced)
                    yield self._without_router(region)
                except Decline as decline:
                    failures.append(decline)
                    continue
                is_closed = True
                break
        if failures and not is_closed:
            raise failures[0]

    def _layouts(self) -> list[Layout | None]:
        """Return the layouts of routing weights to try: one per top-k slot, expert or token, or None if unweighted."""
        form, axes = self.choice.form, self.choice.axes
        slot, expert, token = (Layout(form, each, axes) for each in ("slot", "expert", "token"))
        if form.has_ids:
            return [slot, expert, None]
        return [expert] if form is Form.GATES else [slot, expert, None] if form is Form.LISTS else [expert, token, None]

    def _masks(self, out: Node) -> list[Node]:
        """Return the nodes that may be masks, with a flag for each token, slot or expert, the latest first.

        A tensor that is not boolean counts only if it is not computed from the ids.
        """
        flow, widths = self.flow, (1, self.choice.width, self.count)
        options = [node for node in choices.made_once(flow) if not is_alias(node, self.ids)]
        options = [node for node in options if not is_float(node) or choices.holds_floating_flags(node)]
        options = [node for node in options if columns(node, self.tokens) in widths and flow.feeds(node, out)]
        options = [node for node in options if tensor(node).dtype == torch.bool or not flow.feeds(self.ids, node)]
        options = [
            node for node in options if not flow.feeds(node, self.ids) and not flow.any_of(node, self.expert_bits)
        ]
        firsts = {storage_of(tensor(node)): node for node in reversed(options)}
        return [*firsts.values()][:MAX_OF_A_FORM]

    def _without_router(self, region: Region) -> Region:
        """Return a candidate expert loop unchanged, or raise `Decline` if it ranks or uses the router's scores itself.

        It may still rank tokens by their routing weights, as a capacity limit does.
        """
        for node in filter(is_choice, reversed(region.nodes)):
            if choices.finds_a_flag(self.flow, node):
                continue
            if choices.chooses_for_each_token(node, self.tokens):
                raise Decline("after choosing experts, it ranks each token's scores again", facts(node).source)
            if not region.weights or not self.flow.feeds(region.weights, node):
                raise Decline("it ranks tokens by other values than their routing weights", facts(node).source)
        scores = self.flow.ancestors(list(region.edges.ids))
        for node in (
            node for node in region.nodes if facts(node).ops and is_float(node) and node in self.flow.from_floats
        ):
            if scores >> facts(node).index & 1:
                raise Decline("the experts use the router's scores other than as their weights", facts(node).source)
        return region

    def _tokens(self) -> Node | None:
        """Return the node that most likely holds the experts' input tokens, or None if there is none."""
        flow = self.flow
        first_layer = flow.earliest(self.experts)
        depths = {size for node in first_layer for op in facts(node).ops for size in _contracted_sizes(op)}
        options = [
            x for x in self.unrouted if tensor(x).shape[-1] in depths and all(flow.feeds(x, n) for n in first_layer)
        ]
        return next(
            (x for x in options if not _feeds_only_routing(x, first_layer, self.ids)), next(iter(options), None)
        )

    def _results(self) -> list[Node]:
        """Return the nodes that depend on all experts' matmuls and have a row for each token, the earliest first."""
        complete = [node for node in self.flow.nodes if facts(node).ops and self.flow.all_of(node, self.expert_bits)]
        if self.around_moves:
            complete = list(itertools.dropwhile(lambda node: not _moves_rows(node), complete))
        results = ((node, holder(self.trace, node)) for node in complete)
        return [
            node for node, result in results if is_float(result) and tensor(result).shape[:-1].numel() == self.tokens
        ]

    def _adds_more(self, out: Node) -> bool:
        """Tell whether `out` depends on two or more matmuls that are neither the router's nor the routed experts'."""
        others = self.flow.ancestors([out]) & ~self.flow.ancestors([self.ids, *self.experts])
        matmuls = [
            node for node in self.flow.nodes if any(isinstance(op.target, Contraction) for op in facts(node).ops)
        ]
        return (others & self.flow.bits(matmuls)).bit_count() >= 2

    def _all_weights(self, x: Node, out: Node, layout: Layout) -> list[tuple[Node, ...]]:
        """Return the guesses at the routing weights, each as the tuple of nodes that would hold them.

        Where each slot has an ids tensor of its own, the last tensors with one value for each token are taken as the
        slots' weights.
        """
        slots = len(self.choice.nodes)
        if slots == 1 or layout.weights != "slot":
            return [(node,) for node in self._weights(x, out, layout)]
        options = [node for node in self.before if columns(node, self.tokens) == 1 and node in self.flow.from_floats]
        options = [node for node in options if (facts(node).ops or facts(node).is_item) and self.flow.feeds(node, out)]
        latest = tuple({storage_of(tensor(node)): node for node in reversed(options)}.values())[-slots:]
        return [latest] if len(latest) == slots else []

    def _weights(self, x: Node, out: Node, layout: Layout) -> list[Node]:
        """Return the traced nodes that may hold the routing weights, the latest first, so renormalising stays unfused.

        Nodes that feed all later options come before the rest, since only they can be the loop's sole source of
        weights.
        """
        if layout.form is Form.GATES:
            return [self.ids]
        dense, ids = layout.weights == "expert", tensor(self.ids)
        width = {"slot": self.choice.width, "expert": self.count, "token": 1}[layout.weights]
        if layout.form is Form.SEQUENCES or (layout.form is Form.LISTS and not dense):
            options = [node for node in reversed(choices.made_once(self.flow)) if is_float(node)]
            options = [node for node in options if not self.flow.any_of(node, self.expert_bits)]
            is_listed = layout.form is Form.LISTS
            options = [
                n for n in options if (tensor(n).shape == ids.shape if is_listed else columns(n, len(ids)) == width)
            ]
        else:
            options = [node for node in self.before if columns(node, self.tokens) == width]
        options = [node for node in options if self.flow.feeds(node, out)]
        options = [node for node in options if node in self.flow.from_floats and not is_alias(node, x)]
        options = [
            node for node in options if (tensor(node).dim() > 1 or not dense) and not self._is_view_in_loop(node)
        ]
        sources = [
            node for index, node in enumerate(options) if all(self.flow.feeds(node, later) for later in options[:index])
        ]
        return list(dict.fromkeys([*sources[:3], *options[:3]]))

    def _is_view_in_loop(self, node: Node) -> bool:
        alike = (
            other for other in self.before if other is not node and facts(other).place.site == facts(node).place.site
        )
        return any(is_alias(other, node) for other in alike)

    def _base(self, x: Node, out: Node, weights: tuple[Node, ...]) -> Node | None:
        """Return a tensor that reaches the result past all experts and all routing, such as a residual, or None."""
        width = tensor(holder(self.trace, out)).shape[-1]
        options = {node for node in self.unrouted if tensor(node).shape[-1] == width}
        pending, seen = [out], set(self.experts)
        while pending:
            node = pending.pop()
            if node in seen or any(is_alias(node, edge) for edge in (*self.choice.nodes, *weights)):
                continue
            is_copy = [getattr(op.target, "overloadpacket", None) for op in facts(node).ops] == [aten.clone]
            if node in options and not (is_copy and is_alias(node.all_input_nodes[0], x)):
                return node
            seen.add(node)
            pending += [read for read in facts(node).reads if is_float(read) or facts(read).writes]
        return None


def _sorts_integers(node: Node) -> bool:
    sorts = (op for op in facts(node).ops if getattr(op.target, "overloadpacket", None) in (aten.sort, aten.argsort))
    return any(not op.inputs[0].tensor.is_floating_point() for op in sorts)


def _moves_rows(node: Node) -> bool:
    """Tell whether a node gathers or scatters values by a tensor of positions, or by a mask."""
    names = (getattr(op.target, "__name__", "") for op in facts(node).ops)
    return any(name.startswith(("index", "gather", "scatter")) for name in names)


def _contracted_sizes(op: Op) -> set[int]:
    contraction = op.target
    axes = (
        zip(term, factor.tensor.shape, strict=True) for term, factor in zip(contraction.inputs, op.args, strict=True)
    )
    return {size for letter, size in itertools.chain(*axes) if letter not in contraction.output}


def _feeds_only_routing(x: Node, first_layer: list[Node], ids: Node) -> bool:
    """Tell whether `x` reaches the experts' first matmuls only by way of the routing.

    Router logits do, and they look like tokens if there are as many experts as features.
    """
    width, pending, seen = tensor(x).shape[-1], list(first_layer), set()
    while pending:
        node = pending.pop()
        if node is x:
            return False
        if node not in seen:
            seen.add(node)
            is_wide = [read for read in facts(node).reads if (value := tensor_of(read)) is None or width in value.shape]
            pending += [read for read in is_wide if not is_alias(read, ids) and not is_choice(read)]
    return True
