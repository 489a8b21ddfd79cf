"""Gives the parameters of an idle expert (one with no tokens) no gradient, as a loop that skips the expert does.

The backward kernels write zeros for an idle expert. Hooks on autograd's nodes replace those by `None` on their way to
the parameters. The parameters stay in the graph, so DistributedDataParallel is still notified of each.
`reducers` keeps those `None`s under data parallelism.
"""

from __future__ import annotations

import functools
import warnings
import weakref
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from ..lowering.capture.forwards import picks_implementation
from ..runtime import autograd_state
from ..runtime.torch_state import absolute_sums, constant_when_compiling, is_capturing, is_watched
from .lora import Adapted
from .reducers import FSDP_FILLS_GRADIENTS

Gradients = tuple[Tensor | None, ...]
Edges = Sequence[tuple[Any, int]]  # an autograd node's `next_functions`


def skip_idle_experts(
    module: nn.Module,
    total: Tensor,
    ids: Tensor,
    experts: int,
    weights: Any,
    starts: tuple[int, ...],
    adapted: tuple[int, ...],
    shared: tuple[int, ...],
    inputs: list[Tensor],
    unused: list[Tensor],
) -> Tensor:
    """Return the experts' result `total`, with a backward that skips each expert that `ids` does not name.

    `starts`, `adapted` and `shared` select among `weights`, as in `Skipping`. `inputs` are the other floating tensors
    that `total` was computed from, and `unused` those of them that get no gradient if all experts are idle.
    """
    if not total.requires_grad or _runs_no_loop(module):
        return total
    groups, is_under_fsdp = [], autograd_state.is_sharded_by_fsdp(module)
    if isinstance(weights, Adapted):
        groups += [group for operand, group in weights.factors if operand in adapted]
        unused = [*unused, *(factor for operand, factor in weights.stacks if operand in adapted)]
        weights = weights.base
    if hasattr(weights, "skippable"):  # a shard, whose experts serve the tokens of other ranks too
        ids, groups = weights.skippable(ids, starts, is_under_fsdp)
        if not groups:
            return total
        experts, unused = len(ids), []  # every rank must send gradients back, even if they are all zeros
    elif is_under_fsdp:
        if not getattr(module, FSDP_FILLS_GRADIENTS, False):
            return total
        unused = []  # the inputs lead to parameters outside the block, which must have gradients on all ranks or none
    if isinstance(weights, list):  # a quantised container has no separate tensors for each expert
        groups += [weights[start : start + experts] for start in starts]
        unused = [*unused, *(weights[place] for place in shared)]
    if not is_watched(total):
        _watch(total, ids, experts, groups, inputs, unused)
        return total
    tensors = [tensor for group in groups if any(each.requires_grad for each in group) for tensor in group]
    parameters = module.parameters() if unused else ()
    trained = [each for each in parameters if type(each) is nn.Parameter and each.requires_grad]
    return torch.ops.moe_compiler.skip_idle_experts(total, ids, experts, tensors, inputs, unused, trained)


def _runs_no_loop(module: Any) -> bool:
    """Tell whether transformers would run a module's experts by another implementation than the analysed loop.

    Those multiply by the whole stacks, which therefore get a gradient in every step.
    """
    return _picks_implementation(type(module)) and module.config._experts_implementation not in (None, "eager")


@constant_when_compiling
def _picks_implementation(cls: type) -> bool:
    """Answer `picks_implementation` as a constant, so that Dynamo does not trace its inspection of the class."""
    return picks_implementation(cls)


def _watch(
    total: Tensor, ids: Tensor, experts: int, groups: list[list[Tensor]], inputs: list[Tensor], unused: list[Tensor]
) -> None:
    """Hook the backward of `total` to drop idle experts' gradients, except while a CUDA graph is captured."""
    if (groups or unused) and not is_capturing(ids):
        _Pruner(total.grad_fn, _BusyExperts(ids, experts), groups, inputs, unused)


class _BusyExperts:
    """Flags the experts that have a token. The flags are copied to the host while the rest of the forward runs."""

    def __init__(self, ids: Tensor, experts: int) -> None:
        places = ids.flatten().long().clamp(-1, experts)  # both -1 and `experts` index the spare last flag
        self._flags = ids.new_zeros(experts + 1, dtype=torch.bool).index_fill_(0, places, True)
        self._arrival = None
        if ids.is_cuda:
            self._flags = self._flags.to("cpu", non_blocking=True)  # into pinned memory
            self._arrival = torch.cuda.current_stream(ids.device).record_event()

    @functools.cached_property
    def flags(self) -> list[bool]:
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._flags.tolist()[:-1]


class _Pruner:
    """Hooks the last node of a fused call, and drops idle experts' gradients there and in the nodes before it.

    It reads the flags only once that node has launched its kernels, and does no more if all experts are busy.
    """

    def __init__(
        self,
        root: Any,
        busy: _BusyExperts,
        groups: list[list[Tensor]],
        inputs: Sequence[Tensor] = (),
        unused: Sequence[Tensor] = (),
        peers: list[tuple[_BusyExperts, list[list[Tensor]]]] | None = None,
    ) -> None:
        """Hook `root`, the last autograd node of a fused call.

        Each of `groups` has one tensor for each expert. The search for earlier nodes stops at `inputs`. `unused` get no
        gradient if all experts are idle. If `root` is a compiled graph's node, `peers` are all the fused calls in that
        graph.
        """
        self._busy, self._groups, self._peers = busy, groups, peers
        self._boundary = {each.grad_fn for each in inputs}
        self._unused = {_edge_to(each) for each in unused if each.requires_grad}
        self._stacks = [each for each in unused if isinstance(each, nn.Parameter)]
        # The hook must not keep its own node alive. A Python node's edges, which may be hundreds, are listed later.
        self._root = weakref.ref(root) if isinstance(root, torch.autograd.function.BackwardCFunction) else None
        self._edges: Edges = () if self._root else root.next_functions
        self._places: list[int] | None = None
        root.register_hook(self._after_root)

    def _after_root(self, gradients: Gradients, _: Gradients) -> Gradients | None:
        if self._places is None:
            self._places = self._hook_earlier_nodes(gradients)
        return _drop(self._places, bool(self._peers), gradients) if self._places else None

    def _hook_earlier_nodes(self, gradients: Gradients) -> list[int]:
        """Hook the autograd nodes behind a fused call's last one, so that experts with no tokens get None as gradient.

        Return the indices of the `gradients` that the last node must itself replace by None.
        """
        if not (idle := self._idle_edges()):
            return []
        root: Any = self._root and self._root()
        edges = root.next_functions if root else self._edges
        boundary = self._boundary | {each.grad_fn for group in self._groups for each in group}
        own = _idle_among(idle, edges)
        missing = idle - {edge for place, edge in own.items() if gradients[place] is not None}
        for node in _nodes_behind(edges, boundary):
            # DDP or a collective may have split a compiled graph. Once all idle edges are found, the rest is not ours.
            if self._peers and not missing:
                break
            if found := _idle_among(idle, node.next_functions):
                node.register_hook(functools.partial(_drop, list(found), bool(self._peers)))
                missing -= set(found.values())
        if not any(self._busy.flags):  # the router may then get no gradient either
            for node in _nodes_behind(edges, {None}):
                autograd_state.silence_hooks_without_gradient(node)
        return list(own)

    def _idle_edges(self) -> set[Hashable]:
        """Return the autograd edges whose gradients are to be dropped: those to tensors that no busy expert uses."""
        if all(self._busy.flags):
            return set()
        tensors = [each for group in self._groups for each in group]
        if autograd_state.has_unknown_reducer(tensors + self._stacks):
            return set()
        idle = {_edge_to(each) for each in tensors if each.requires_grad}
        idle |= set() if any(self._busy.flags) else self._unused
        for busy, groups in self._peers or [(self._busy, self._groups)]:  # a tensor may serve several experts or calls
            idle -= {_edge_to(each) for group in groups for each, flag in zip(group, busy.flags, strict=True) if flag}
        return idle


def _drop(places: list[int], is_compiled: bool, gradients: Gradients, *_: Gradients) -> Gradients:
    """Return an autograd node's gradients with None at `places`, which belong to experts that got no tokens.

    A compiled graph has already added what its other code gives the same tensors, so there only zeros are dropped.
    """
    given = {place: gradient for place in places if (gradient := gradients[place]) is not None}
    dropped = set(given)
    if is_compiled and given:
        norms = absolute_sums(list(given.values()))
        dropped = {place for place, norm in zip(given, norms, strict=True) if norm == 0}
    return tuple(None if place in dropped else gradient for place, gradient in enumerate(gradients))


def _edge_to(tensor: Tensor) -> Hashable:
    """Return a key for the autograd edge that leads to a tensor.

    A leaf's key is its address, since compiled code may see an alias of it.
    """
    return tensor.data_ptr() if tensor.grad_fn is None else (tensor.grad_fn, tensor.output_nr)


def _edge(edge: tuple[Any, int]) -> Hashable:
    """Return a hashable key for an autograd edge from `next_functions`: a plain leaf's address, or else the edge."""
    leaf: Any = getattr(edge[0], "variable", None)
    return _edge_to(leaf) if type(leaf) in (Tensor, nn.Parameter) and leaf.layout == torch.strided else edge


def _idle_among(idle: set[Hashable], edges: Edges) -> dict[int, Hashable]:
    """Return, by index, the keys of the autograd `edges` that are in `idle`, as leading to experts that got no tokens.

    Also keep the hooks of those edges' leaves from being called with None.
    """
    found = {place: key for place, key in enumerate(map(_edge, edges)) if key in idle}
    for place in found:
        autograd_state.silence_hooks_without_gradient(edges[place][0])
    return found


def _nodes_behind(edges: Edges, boundary: set[Any]) -> Iterator[Any]:
    """Yield the autograd nodes reachable from `edges`, breadth first, stopping short of those in `boundary`."""
    seen, pending = {None, *boundary}, deque(edges)
    while pending:
        if (node := pending.popleft()[0]) not in seen:
            seen.add(node)
            yield node
            pending += node.next_functions


def _in_groups(tensors: list[Tensor], experts: int) -> list[list[Tensor]]:
    return [tensors[start : start + experts] for start in range(0, len(tensors), experts)]


def _skip_while_watched(
    total: Tensor,
    ids: Tensor,
    experts: int,
    tensors: list[Tensor],
    inputs: list[Tensor],
    unused: list[Tensor],
    parameters: list[Tensor] | None = None,
) -> Tensor:
    """Implement the op `skip_idle_experts`: return `total`, with a backward that drops idle experts' gradients.

    With real tensors, hook the autograd nodes now. While a graph is compiled, leave an op in it that will do so. Its
    backward has gradients only for its inputs, so those of the block's `parameters` that lead to `unused` join them.
    """
    if type(total) is Tensor and not total.is_meta:
        if total.requires_grad:
            _watch(total, ids, experts, _in_groups(tensors, experts), inputs, unused)
        return total.view_as(total)
    unused = [each for each in unused if each.requires_grad]
    if not (tensors or unused):
        return total.view_as(total)
    if parameters:
        unused += _leading_to(unused, parameters, inputs[0])
    # Adding the op's result changes no bit, and keeps the op from being removed as dead code.
    return total + torch.ops.moe_compiler.watch_idle_experts(ids, experts, tensors, total.dtype, unused)


def _leading_to(tensors: list[Tensor], parameters: list[Tensor], tokens: Tensor) -> list[Tensor]:
    """Return the `parameters` that `tensors` were computed from, such as a router's, but not those behind `tokens`."""
    earlier = set(_nodes_behind([(tokens.grad_fn, 0)], set()))
    nodes = set(_nodes_behind([(each.grad_fn, 0) for each in tensors], earlier))
    return [each for each in parameters if each.requires_grad and get_gradient_edge(each).node in nodes]


def _watch_compiled(
    ids: Tensor, experts: int, tensors: list[Tensor], dtype: torch.dtype, unused: list[Tensor] | None = None
) -> Tensor:
    """Hook the autograd node of the compiled graph that is running, whose backward cannot return None by itself."""
    if (root := autograd_state.node_being_recorded()) is not None:
        if not is_capturing(ids):
            call = _BusyExperts(ids, experts), _in_groups(tensors, experts)
            (peers := vars(root).setdefault("_moe_compiler_calls", [])).append(call)
            _Pruner(root, *call, unused=unused or (), peers=peers)
    elif not autograd_state.is_in_backward():
        warnings.warn(
            "moe-compiler cannot find this graph's autograd node, so idle experts get zeros in place of None.",
            stacklevel=2,
        )
    return ids.new_full((), -0.0, dtype=dtype)


_library = torch.library.Library("moe_compiler", "FRAGMENT")
_library.define(
    "skip_idle_experts(Tensor total, Tensor ids, SymInt experts, Tensor[] tensors, Tensor[] inputs, Tensor[] unused,"
    " Tensor[]? parameters=None) -> Tensor"
)
_library.impl("skip_idle_experts", _skip_while_watched, "CompositeImplicitAutograd")
_library.define(
    "watch_idle_experts(Tensor ids, SymInt experts, Tensor[] tensors, ScalarType dtype, Tensor[]? unused=None)"
    " -> Tensor",
    tags=(torch.Tag.cudagraph_unsafe,),  # a replay would not run it
)
_library.impl("watch_idle_experts", _watch_compiled, "CompositeExplicitAutograd")
_library.impl("watch_idle_experts", torch.library.fallthrough_kernel, "Autograd")
torch.library.register_fake(
    "moe_compiler::watch_idle_experts",
    lambda ids, experts, tensors, dtype, unused=None: ids.new_empty((), dtype=dtype),
    lib=_library,
)
