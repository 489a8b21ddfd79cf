"""Under DDP and `fully_shard`, takes away the gradient of a parameter that no rank has used, such as an idle expert's.

Those wrappers reduce a tensor for every parameter, so they turn `None` into zeros. Each rank notes which parameters
have had no gradient since theirs was last cleared. After a backward that synchronises, one all-reduce over the
wrapper's own group finds those that had none on any rank.

The wrapper starts that all-reduce, and not a block. Whether it does follows from the model's structure alone. So every
rank takes part, even one that has skipped a block or run it unfused. A roll call at the first step makes sure that
all ranks have rewritten the model.
"""

from __future__ import annotations

import functools
import weakref
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..lowering.capture.forwards import ORIGINAL_CLASS
from ..lowering.guards import STORE
from ..runtime import autograd_state, reducer_state
from ..runtime.reducer_state import FsdpGroup, FsdpParameter
from ..runtime.roll_call import RollCall
from ..runtime.torch_state import is_capturing

FSDP_FILLS_GRADIENTS = "_moe_compiler_fsdp_fills_gradients"  # set on a block whose ranks may differ in their gradients
_FSDP_USAGE = "_moe_compiler_usage"

_rewrites = 0  # a wrapper's blocks are listed again whenever this has grown
_ddp_usages = weakref.WeakKeyDictionary[DistributedDataParallel, "_DdpUsage"]()


def watch_reducers() -> None:
    """Follow the steps of all DDP and `fully_shard` wrappers from now on. Call it whenever a module is rewritten."""
    global _rewrites
    if not _rewrites and dist.is_available():
        reducer_state.after_ddp_forward(_expect_ddp_backward)
        reducer_state.around_fsdp_steps(_find_fsdp_blocks, _note_fsdp_gradients, _drop_unused_under_fsdp)
    _rewrites += 1


def _blocks_in(roots: Iterable[nn.Module]) -> list[nn.Module]:
    return [module for root in roots for module in root.modules() if hasattr(type(module), ORIGINAL_CLASS)]


def _may_list_experts(block: nn.Module) -> bool:
    """Tell whether a block may have parameters for each expert: several of one shape, and as many as any stack holds.

    A weight container's parameters do not count, since they may differ between ranks.
    """
    shapes = Counter(each.shape for name, each in block.named_parameters() if STORE not in name.split("."))
    stacks = [shape[0] for shape in shapes if len(shape) == 3 and 1 not in shape]
    return max(shapes.values(), default=0) >= max(2, min(stacks, default=0))


def _drop_unused(parameters: Sequence[Tensor], is_unused: list[bool], roll_calls: list[RollCall]) -> None:
    """Set the gradient of each parameter to None if all ranks of the process groups flag it. This is a collective."""
    groups = [each.group for each in roll_calls if each.is_complete]
    if len(groups) < len(roll_calls):  # the other groups pass this on, so that no rank of a mesh drops anything
        is_unused = [False] * len(is_unused)
    flags = torch.tensor(is_unused, dtype=torch.int32, device="cpu").to(roll_calls[0].device, non_blocking=True)
    for group in groups:
        dist.all_reduce(flags, dist.ReduceOp.MIN, group)
    if any(is_unused):  # otherwise the answer is known, and the host need not wait for it
        for parameter, flag in zip(parameters, flags.tolist(), strict=True):
            if flag:
                parameter.grad = None


class _DdpUsage:
    """Notes which of a DDP wrapper's parameters get no gradient on this rank, in a backward that synchronises.

    Under `no_sync`, nothing needs noting: an unused parameter's `.grad` stays None.
    """

    def __init__(self) -> None:
        self.rewrites, self.has_blocks, self.lists_experts = 0, False, False
        self._parameters, self._roll_calls = list[Tensor](), list[RollCall]()
        self._is_unused: list[bool] | None = None  # None until the backward has reached a parameter
        self._fills = self._drops = False

    def expect_backward(self, ddp: DistributedDataParallel) -> None:
        """Get ready for a backward in which the wrapper reduces the gradients."""
        self._fills = ddp.static_graph and self.has_blocks  # it never again reduces a parameter that it saw unused
        finds_unused = ddp.find_unused_parameters and not ddp.static_graph  # it then leaves None by itself
        self._drops = self.lists_experts and not finds_unused and reducer_state.allows_collectives(ddp)
        self._is_unused = None
        if (self._fills or self._drops) and not self._parameters:
            self._parameters = reducer_state.reduced_by(ddp)
            for index, parameter in enumerate(self._parameters):  # DDP keeps these nodes alive
                node = torch.autograd.graph.get_gradient_edge(parameter).node
                node.register_prehook(functools.partial(self._before_accumulation, index))
        if self._drops and self._parameters and not self._roll_calls:
            self._roll_calls = [RollCall(ddp.process_group, self._parameters[0].device)]

    def _before_accumulation(self, index: int, gradients: tuple[Tensor | None, ...]) -> None:
        if self._drops and self._is_unused is None:
            self._is_unused = [each.grad is None for each in self._parameters]
            autograd_state.after_backward(self._finish)
        if gradients[0] is not None:
            if self._is_unused is not None:
                self._is_unused[index] = False
        elif self._fills and (parameter := self._parameters[index]).grad is None:
            parameter.grad = reducer_state.zero_gradient(parameter)

    def _finish(self) -> None:
        is_unused, self._is_unused, self._fills, self._drops = self._is_unused, None, False, False
        if is_unused and not is_capturing(self._parameters[0]):
            _drop_unused(self._parameters, is_unused, self._roll_calls)


def _expect_ddp_backward(ddp: DistributedDataParallel) -> None:
    if (usage := _ddp_usages.get(ddp)) is None:
        usage = _ddp_usages[ddp] = _DdpUsage()
    if usage.rewrites != _rewrites:
        blocks = _blocks_in([ddp.module])
        usage.rewrites, usage.has_blocks = _rewrites, bool(blocks)
        usage.lists_experts = any(map(_may_list_experts, blocks))
    usage.expect_backward(ddp)


@dataclass
class _FsdpUsage:
    """Notes which of the blocks' parameters in one group of `fully_shard` have had no gradient on this rank."""

    rewrites: int = 0
    parameters: list[FsdpParameter] = field(default_factory=list)
    roll_calls: list[RollCall] = field(default_factory=list)
    is_unused: dict[FsdpParameter, bool] = field(default_factory=dict)  # empty until gradients have been reduced


def _fsdp_usage(group: FsdpGroup) -> _FsdpUsage:
    return group.__dict__.setdefault(_FSDP_USAGE, _FsdpUsage())


def _find_fsdp_blocks(group: FsdpGroup) -> None:
    if (usage := _fsdp_usage(group)).rewrites != _rewrites and autograd_state.has_several_ranks():
        blocks = list(filter(_may_list_experts, _blocks_in(group.modules)))
        usage.rewrites = _rewrites
        usage.parameters = reducer_state.parameters_in(group, {each for block in blocks for each in block.modules()})
        if usage.parameters and not usage.roll_calls:
            usage.roll_calls = [RollCall(each, group.device) for each in reducer_state.process_groups_of(group)]
        for block in blocks:
            vars(block)[FSDP_FILLS_GRADIENTS] = True


def _note_fsdp_gradients(group: FsdpGroup) -> None:
    """Note which parameters have no gradient, and give them zeros, since all ranks must reduce the same ones."""
    if (usage := _fsdp_usage(group)).parameters:
        used = set(reducer_state.fill_missing_gradients(group, usage.parameters))
        for each in usage.parameters:
            usage.is_unused[each] = each not in used and usage.is_unused.get(each, each.sharded_param.grad is None)


def _drop_unused_under_fsdp(group: FsdpGroup) -> None:
    usage = _fsdp_usage(group)
    noted, usage.is_unused = usage.is_unused, {}
    trained = {each: flag for each, flag in noted.items() if each.sharded_param.requires_grad}
    if trained and not (group.device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
        shards = [each.sharded_param for each in trained]
        _drop_unused(shards, list(trained.values()), usage.roll_calls)
