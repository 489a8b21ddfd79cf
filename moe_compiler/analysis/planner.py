"""Gets plans for a module: finds the statements that hold its expert loop, and makes a plan for a call of them."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from ..lowering import budget, zero3
from ..lowering.capture import capture, collecting_rarely, isolated, selftest
from ..lowering.capture.forwards import picks_implementation
from ..lowering.decline import CannotRun, Decline, Unexamined, declining
from ..lowering.detect.propose import Extent
from ..lowering.example import CONSTANTS, Example, Held
from ..lowering.ir.block import MAX_EXPERTS, BlockSpec
from ..lowering.outline import Located, Site, locate
from ..lowering.paths import Path, resolve
from ..lowering.peft import is_adapter, state_of
from ..lowering.plan.block import Ops, Plan, lower_block
from ..ops import chains
from ..ops.capacity import within_capacity
from ..ops.experts import run_experts
from ..ops.idle_experts import skip_idle_experts
from ..ops.one_choice import run_one_choice
from ..ops.recompute import recomputing_if_sparse, recomputing_spec
from ..ops.routed import run_routed
from ..ops.router import run_router
from ..stores import store_of
from .crosscheck import crosscheck
from .gathered import with_local_ids
from .inputs import largest_weight
from .masks import with_tokens_kept
from .outlines import Outline
from .replicas import as_before


@collecting_rarely()
def discover(
    module: nn.Module,
    example: Example,
    outline: Outline | None,
    extent: Extent = Extent.EXPERTS,
    block: Path = (),
    owns_weights: bool = False,
) -> Located:
    """Trace an example call of a module, and return its expert loop's location and fused replacement (a plan).

    Raises `Decline` if there is none. A plan that `outline` already has is reused if it fits. `extent` says which parts
    to fuse, and `block` is the path to the child with the experts, if any. Set `owns_weights` if the experts' weights
    are to be quantised or sharded, which rules out a generic expert graph, and experts that are not all alike.
    """
    with declining(Unexamined):
        owns_weights |= store_of(resolve(module, block)) is not None
        subject = as_before(module)
    check_limits(subject)
    declines: dict[Hashable, Decline] = {}  # several guesses at the loop may lead to the same statements

    def plan_for(site: Site) -> Plan:
        loop = outline and outline.loops.get(site.key)
        known = loop and extent is Extent.EXPERTS and fitting_plan(loop.plain_plans, subject, site)
        known = None if known and owns_weights and not isinstance(known.spec, BlockSpec) else known
        if known:
            return known
        call = site.example
        key = (site.key, site.usual, site.takes_capacity_buffers, call.main, call_fingerprint(subject, call))
        if key in declines:
            raise declines[key]
        try:
            return new_plan(subject, site, call, extent, block, owns_weights)
        except Decline as decline:
            declines[key] = decline
            raise

    example = with_tokens_kept(subject, with_local_ids(module, example))
    return locate(subject, example, plan_for, extent, owns_weights)


@collecting_rarely()
def new_plan(
    module: nn.Module,
    site: Site,
    example: Example,
    extent: Extent = Extent.EXPERTS,
    block: Path = (),
    owns_weights: bool = False,
) -> Plan:
    """Build and return the fused replacement for an expert loop, after checking it numerically against the loop.

    `site` is the loop's statements, and `example` has inputs for them. Any failure is raised as `Decline`.
    """
    rows = None if owns_weights or store_of(resolve(module, block)) is not None else chains.ROW_OPS
    example = with_local_ids(module, example)
    for_training = recomputing_spec, skip_idle_experts, recomputing_if_sparse, run_one_choice
    ops = Ops(run_experts, run_router, within_capacity, rows, run_routed, *for_training)
    module = as_before(module)
    example = with_tokens_kept(module, example)
    given, example = example, example.map_tensors(torch.Tensor.contiguous)  # the guard requires this where it matters
    with budget.one_block():
        try:
            plan = lower_block(module, example, ops, site.usual, extent, block, site.takes_capacity_buffers)
        except CannotRun as failure:
            if _needs_its_strides(module, given):
                reason = "it cannot run on contiguous inputs, and so depends on how its caller lays them out"
                raise Decline(reason, failure.source) from None
            raise
        with declining(Decline):
            crosscheck(module, example, plan)
    return replace(plan, untrainable=plan.untrainable or site.untrainable)


def _needs_its_strides(module: nn.Module, example: Example) -> bool:
    """Tell whether an example call can be traced with its tensors' own strides, but not with contiguous ones."""

    def runs(call: Example) -> bool:
        with suppress(CannotRun):
            capture(module, call)
            return True
        return False

    is_contiguous = all(each.is_contiguous() for each in example.tensors)
    return not is_contiguous and runs(example) and not runs(example.map_tensors(torch.Tensor.contiguous))


def fitting_plan(plans: Iterable[Plan], module: nn.Module, site: Site) -> Plan | None:
    """Return the first of an expert loop's fused replacements that is valid for this module, or None.

    Each one's guard is tried with a single token of zeros, on the device of the module's weights.
    """
    with isolated(site.example):
        device = largest_weight(module).device
        blank = site.example.resized(1, 1).map_tensors(
            lambda tensor: torch.zeros_like(tensor, device=device) if tensor.is_meta else tensor.to(device)
        )
        try:
            values = tuple(resolve(module, each.path) if isinstance(each, Held) else each for each in blank.values)
        except (AttributeError, LookupError):
            return None
        plans = [plan for plan in plans if plan.device_type == site.example.device.type]
        return next((plan for plan in plans if plan.guard(module, values, blank.keywords) is not None), None)


def check_limits(module: nn.Module) -> None:
    """Raise `Decline` if the module visibly has too many experts, or if tracing does not work on this torch."""
    selftest.check()
    lists = (
        child for child in module.children() if isinstance(child, (nn.ModuleList, nn.ModuleDict, nn.ParameterList))
    )
    own = () if isinstance(module, nn.Conv1d) else module.parameters(recurse=False)
    stacks = (each for each in own if not is_lazy(each) and each.dim() == 3)
    if (count := max(map(len, [*lists, *stacks]), default=0)) > MAX_EXPERTS:
        raise Decline(f"it has {count:,} experts; at most {MAX_EXPERTS:,} are supported")


class Fingerprints(dict[int, Hashable]):
    """A cache of modules' fingerprints: hashes of their class, tensor shapes, settings, hooks and children.

    Modules with equal fingerprints are assumed to be declined for the same reason. Whether a plan fits a module is
    decided only by the plan's guard.
    """

    def of(self, module: nn.Module) -> Hashable:
        """Return a cached hash of a module's class, tensor shapes, settings and children, to recognise like blocks.

        Settings that hold the layer's number are ignored.
        """
        if isinstance(module, torch.jit.ScriptModule):
            return id(module)
        if id(module) not in self:
            cls: Any = type(module)
            named = [*module._parameters.items(), *module._buffers.items()]
            tensors = [(name, t) for name, t in named if t is not None]
            settings = {name: value for name, value in vars(module).items() if isinstance(value, CONSTANTS)}
            settings = {name: value for name, value in settings.items() if not zero3.is_bookkeeping(name)}
            parts = (
                (cls.__module__, cls.__qualname__, id(cls.forward)),
                tuple((name, type(t), t.shape, t.dtype, t.device) for name, t in tensors if not is_lazy(t)),
                tuple((name, self.of(child)) for name, child in module._modules.items() if child is not None),
                tuple(setting for setting in settings.items() if not _LAYER_NUMBER.search(setting[0])),
                (
                    bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks),
                    "forward" in vars(module),
                ),
                is_adapter(cls) and state_of(module),
                picks_implementation(cls) and vars(module)["config"]._experts_implementation,
            )
            self[id(module)] = hash(parts)
        return self[id(module)]


_LAYER_NUMBER = re.compile("layer_?(id|num|ind)")


def call_fingerprint(module: nn.Module, example: Example) -> Hashable:
    """Return a key that is equal for calls that would be declined alike, whatever their number of tokens."""

    def describe(index: int, value: Any) -> object:
        if example.is_traced(index):
            return getattr(value, "dtype", None), tuple(example.factors(index))
        return value if isinstance(value, CONSTANTS) else type(value)

    hooks = bool(nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks)
    modes = (example.keywords, example.device, example.grad, example.autocast, example.inference, hooks)
    return Fingerprints().of(module), tuple(describe(*each) for each in enumerate(example.values)), modes
