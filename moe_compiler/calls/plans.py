"""Defines `PlanCache`, which runs the analyses that calls of a block need, once for each kind of call."""

from __future__ import annotations

import copy
import logging
import types
from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ..analysis.inputs import invent, largest_weight, observe, with_likelier_growth
from ..analysis.outlines import LoopSite, Outline
from ..analysis.planner import call_fingerprint, discover, new_plan
from ..analysis.replicas import as_before
from ..lowering import budget, diffusers, zero3
from ..lowering.capture import collecting_afterwards, one_at_a_time
from ..lowering.decline import Decline, Unexamined, declining
from ..lowering.detect.propose import Extent
from ..lowering.example import CONSTANTS, Example
from ..lowering.guards import STORE
from ..lowering.ir.grouping import groupings_of
from ..lowering.marks import original_forward
from ..lowering.outline import Located, runs_experts_elsewhere
from ..lowering.paths import Item, resolve
from ..lowering.peft import is_adapter, why_unfusable
from ..lowering.plan.block import Plan
from ..lowering.privates import is_transformed
from ..lowering.thread_state import interruptible
from ..quantization.arithmetic import note_adapters
from ..runtime.loader import interpreting, why_no_kernels
from ..runtime.torch_state import constant_when_compiling, is_exporting, is_exporting_to_onnx
from .keys import (
    STATE,
    CallKey,
    Keywords,
    Shapes,
    Values,
    blank_like,
    example_of,
    key_of,
    kind_of,
    one_token,
    sketch,
    why_not_now,
)
from .pacing import Pace

# Set on a module that may have router-fused plans: the name of the child with the experts, or "" for the module itself.
ROUTER_FUSION = "_moe_compiler_shortcut"
MAX_REPLANS = 8  # the most plans that are kept for one block and kind of call, besides its first

# A plan with the experts' weights (or the store that holds them), or else None and why no plan can run.
Choice = tuple[Plan | None, Any]

_log = logging.getLogger("moe_compiler")


class PlanCache:
    """Holds the plans of a model's rewritten blocks of one class, and the outcome of each analysis that has run.

    The plans are in `outline`, by loop site, and their guards say which call may use them. `refusals` keeps an analysis
    from running twice: it has the reason why it gave no plan, or "" if nothing is amiss. A block that keeps changing
    is analysed only as often as its `Pace` allows.
    """

    def __init__(self, outline: Outline, override: Callable[[nn.Module, str], None]) -> None:
        """Create an empty cache. `override` replaces a named method of a block, so that its calls can reach plans."""
        self.outline, self._override = outline, override
        self.refusals: dict[CallKey, str] = {}
        self.last_example: Example | None = None
        self.calls_a_block = False  # the loop calls another rewritten block, which counts and reports unfused calls
        self._paces: dict[Hashable, Pace] = defaultdict(Pace)  # by kind of call
        self._made: dict[Hashable, list[Plan]] = defaultdict(list)  # by kind of call and block, the oldest first

    def for_a_copy(self) -> PlanCache:
        """Return the cache for a deep copy of the model. It shares all that is known, and counts analyses anew."""
        other = copy.copy(self)
        other._paces, other._made = defaultdict(Pace), defaultdict(list)
        return other

    def add(self, module: nn.Module, located: Located) -> None:
        """Register an expert loop's plan, and override the block's method on the way to the loop, to use it."""
        self.outline.add(located.site, located.plan)
        self.outline.leave_as_it_is(original_forward(type(module)))
        self._override(module, located.site.method)

    def remember(self, module: nn.Module, example: Example, located: Located | None, reason: str = "") -> None:
        """Record that calls with the example's modes and argument ranks need no new search for the loop.

        If the forward never asks about training mode or grad mode, this is recorded for all four combinations.
        """
        key = key_of("loop", module, example.values, example.keywords)._replace(grad=example.grad)
        self.refusals[key] = reason
        if located and not located.depends_on_modes:
            both = (False, True)
            self.refusals |= {key._replace(training=training, grad=grad): reason for training in both for grad in both}
        values = tuple(each if isinstance(each, (torch.Tensor, *CONSTANTS)) else None for each in example.values)
        self.last_example = replace(example, values=values)

    def prepare(self, module: nn.Module, values: Values, keywords: Keywords, fuse_router: bool) -> Decline | None:
        """Run the analyses that must precede a new kind of call: find its expert loop, and maybe fuse its router.

        Return the `Decline` if the loop was looked for and not found. Nothing is done, or recorded, if this call cannot
        be analysed now.
        """
        if why_not_now(values):
            return None
        example, decline = example_of(values, keywords), None
        if example is None and STORE in module._modules:  # with a container, an empty call needs a plan too
            example = example_of(one_token(sketch(values)), keywords)
        if example is None:
            return None
        with one_at_a_time:
            is_in_child = bool(vars(module).get(ROUTER_FUSION))  # that child is a rewritten block itself
            is_new = not is_in_child and key_of("loop", module, values, keywords) not in self.refusals
            if is_new and self._may_search(module, "new kind of call"):
                decline = self.find_loop(module, example)
            if fuse_router:
                self._fuse_router(module, values, keywords)
        return decline

    @interruptible
    def find_loop(self, module: nn.Module, example: Example) -> Decline | None:
        """Find the expert loop that an example call reaches, and register a plan for it.

        Return the `Decline` if that fails, or else None.
        """
        note_adapters(module)  # an unpickled block comes here first, and its pickle may not say if there are any
        with one_at_a_time, collecting_afterwards():
            example = with_likelier_growth(module, example)
            self.calls_a_block = self.calls_a_block or _calls_a_block(module, example)
            try:
                self.add(module, located := discover(module, example, self.outline))
            except Decline as decline:
                self.outline.leave_as_it_is(original_forward(type(module)))  # or its call would search it again
                self.remember(module, example, None, decline.described)
                return type(decline)(decline.reason, decline.source)  # without its traceback
            self.remember(module, example, located)
            return None

    def learn_function(self, module: nn.Module, function: types.FunctionType) -> None:
        """Mark a new or changed function that a block calls as examined, after searching the block for its loop again.

        If new functions keep coming, as closures do, most are left unexamined.
        """
        with one_at_a_time:
            if not self.outline.knows(function) and self._may_search(module, "new function"):
                if self.last_example and not vars(module).get(ROUTER_FUSION):
                    self.find_loop(module, self.last_example.now(self.last_example.device, torch.is_grad_enabled()))
                for key in [key for key in self.refusals if key.analysis == "router"]:
                    del self.refusals[key]
                self.outline.leave_as_it_is(function)

    def add_plan_for(self, module: nn.Module, loop: LoopSite, values: Values, keywords: Keywords) -> str:
        """Make and register a plan for an expert loop, for inputs that none of its present plans accepts.

        Return why that failed, or "" on success.
        """
        if problem := why_not_now(values):
            return problem
        if (adapters := loop.plain_plans[-1].adapters) and (problem := why_unfusable(module, adapters)):
            return problem
        fitted = ((site, site.example.refitted(values, keywords)) for site in loop.forms)
        site, example = next(((site, example) for site, example in fitted if example), (loop.site, None))
        if example is None:
            return "its loop is given other kinds of value than those that were analysed"
        example = example.now(values[example.main].device, torch.is_grad_enabled())
        key = key_of("plan", module, values, keywords, (loop.number, call_fingerprint(module, example)))
        with one_at_a_time:
            fits = (plan.guard(module, values, keywords) is not None for plan in loop.plain_plans)
            if key in self.refusals or any(fits):
                return self.refusals.get(key, "")  # or another thread has just made one
            kind, (block, call) = (loop.number, kind_of(module, example)), _block_and_call(module)
            pace, made = self._paces[kind], self._made[kind, block]
            settings = (made or loop.plain_plans)[-1].settings.read(module, values)
            if not pace.admits(block, call, settings):
                _drop(loop, made, keep=0)
                return pace.reason
            with collecting_afterwards():
                try:
                    plan = interruptible(new_plan)(module, site, example)
                    if plan.guard(module, values, keywords) is None:
                        raise Decline(_why_unfit(module, values, example))
                except Decline as decline:
                    pace.charge(block, settings, is_declined=True)
                    return self.refusals.setdefault(key, decline.described)
            pace.charge(block, plan.settings.read(module, values))
            loop.add(plan)
            made.append(plan)
            _drop(loop, made, keep=MAX_REPLANS)
            return ""

    def why_missed(self, module: nn.Module, values: Values, keywords: Keywords) -> str:
        """Return why a block's call that reached no known expert loop ran its experts unfused.

        Return "" if it ran none, as in LayerDrop, or if it cannot be analysed and a loop is known. A loop that is newly
        found here is fused for later calls.
        """
        if self.calls_a_block:
            return ""
        if (problem := why_not_now(values)) or (example := example_of(values, keywords)) is None:
            is_empty = any(isinstance(value, torch.Tensor) and 0 in value.shape for value in values)
            if self.outline.loops or is_empty or is_exporting_to_onnx():
                return ""
            return problem or "none of its arguments is a floating-point tensor of shape [..., tokens, hidden]"
        key = key_of("miss", module, values, keywords, (_switches(module), example.tokens.bit_length()))
        with one_at_a_time:
            pace, (block, call) = self._paces["miss"], _block_and_call(module)
            if key not in self.refusals and pace.admits(block, call, {}):
                sites = [loop.site for loop in self.outline.plain_loops]
                why_no_loop = self.refusals.get(key_of("loop", module, values, keywords), "")
                with collecting_afterwards():
                    runs_elsewhere = interruptible(runs_experts_elsewhere)(as_before(module), example, sites)
                if runs_elsewhere:
                    pace.charge(block, {})
                if not runs_elsewhere:
                    self.refusals[key] = "" if sites else why_no_loop
                elif why_no_loop:
                    self.refusals[key] = why_no_loop
                elif decline := self.find_loop(module, example):
                    self.refusals[key] = decline.described
                elif self._finds_more_loops(module, example, len(sites)):
                    return "it has come to run its experts in other code, which is fused from the next call on"
                else:
                    self.refusals[key] = "for these inputs, it runs its experts in other code than the fused loop"
            return self.refusals.get(key, "")

    def why_graph_misses(self, module: nn.Module, values: Values, keywords: Keywords, shapes: Shapes) -> str:
        """Return why a compiled call of these shapes will run its experts outside all known loops, or "" if not.

        A graph cannot tell that afterwards, as an eager call does. `values` are made-up arguments of the same kinds.
        Where sizes are left open, a small and a large one must both miss.
        """

        def misses(open_size: int) -> bool:
            example = example_of(blank_like(values, shapes, open_size), keywords)
            sites = [loop.site for loop in self.outline.plain_loops]
            with collecting_afterwards():
                return bool(example and interruptible(runs_experts_elsewhere)(as_before(module), example, sites, True))

        key = key_of("miss", module, values, keywords, (_switches(module), shapes))
        with one_at_a_time:
            if key not in self.refusals:
                reason = self.why_missed(module, blank_like(values, shapes, 2), keywords) if misses(2) else ""
                self.refusals[key] = reason if reason and misses(2) and misses(64) else ""  # a loop may be new by now
            return self.refusals[key]

    def _finds_more_loops(self, module: nn.Module, example: Example, known: int) -> bool:
        """Search a block again with each token axis of size one held fixed, and tell if it has over `known` loops now.

        The usual search resizes those axes, and so misses a branch that serves only decoding, or only a batch of one.
        """

        def has_more() -> bool:
            return known < len(self.outline.plain_loops)

        axes, last = range(len(example.counts)), self.last_example
        for fixed in reversed(axes) if example.values[example.main].dim() == len(axes) + 1 > 2 else ():
            if example.counts[fixed] == 1 and not has_more():
                self.find_loop(module, example.with_token_axes(tuple(axis for axis in axes if axis != fixed)))
        self.last_example = last
        return has_more()

    @interruptible
    def fuse_router_ahead(self, module: nn.Module) -> None:
        """Make the inference plans that fuse a module's router with its experts, from made-up inputs, before any call.

        Do nothing in training mode, if the router cannot be fused here, or if this was tried for the module's class.
        """
        weight, was_tried = largest_weight(module), any(key.analysis == "router" for key in self.refusals)
        if not was_tried and not module.training and can_fuse_router(weight):
            with suppress(Decline), declining(Unexamined), torch.no_grad():
                example = invent(as_before(module), None).resized(1, 1)
                blank = example.map_tensors(lambda tensor: torch.zeros_like(tensor, device=weight.device))
                if not why_not_now(blank.values):
                    self._fuse_router(module, blank.values, blank.keywords)

    def _fuse_router(self, module: nn.Module, values: Values, keywords: Keywords) -> None:
        """Make the plans that fuse a module's router with its experts, for calls like this one, if not yet tried.

        A shared expert is fused too, but only for calls that need no gradients. Where no such plan applies, the user's
        statements run and reach the experts' own plan. That is no fallback, so the reasons are only logged.
        """
        x, key = values[0], key_of("router", module, values, keywords)
        if key in self.refusals or _is_exported_or_transformed() or (example := example_of(values, keywords)) is None:
            return
        if not isinstance(x, torch.Tensor):
            self.refusals[key] = "its first argument is not its tokens"
        elif obstacle := why_no_kernels(x.dtype, x.device):
            self.refusals[key] = obstacle
        else:
            reason = self.refusals.get(key._replace(grad=not key.grad))  # that plan serves both modes
            if reason is None:
                reason = self._add_wider_plan(module, example, Extent.ROUTER)
            self.refusals[key] = reason
            if not (key.grad and any(each.requires_grad for each in (x, *module.parameters()))):
                extent = Extent.SHARED_EXPERT | (Extent.EXPERTS if reason else Extent.ROUTER)
                self._add_wider_plan(module, example, extent)

    @interruptible
    @collecting_afterwards()
    def _add_wider_plan(self, module: nn.Module, example: Example, extent: Extent) -> str:
        """Register a plan that fuses a block's experts with its router, its shared expert or both, as `extent` says.

        Log the outcome, and return why that failed, or "" on success.
        """
        name, holder = type(module).__name__, vars(module)[ROUTER_FUSION]
        names = {Extent.ROUTER: "router", Extent.SHARED_EXPERT: "shared expert"}
        parts = " and ".join(name for part, name in names.items() if part in extent)
        try:
            with one_at_a_time:
                located = discover(module, example, None, extent, ("_modules", Item(holder)) if holder else ())
                if located.plan.adapters and Extent.SHARED_EXPERT in extent:
                    raise Decline("its experts have adapters")
                self.add(module, located)
        except Decline as decline:
            _log.info("%s is not fused with its %s: %s", name, parts, decline.described)
            return decline.described
        _log.info("%s is fused with its %s", name, parts)
        if extent is Extent.ROUTER and located.plan.untrainable:
            _log.info("%s keeps its own router in training: %s", name, located.plan.untrainable)
        return ""

    def _may_search(self, module: nn.Module, cause: str) -> bool:
        """Tell whether a block may be searched for its loop now, for a cause that might come on every call."""
        pace, (block, call) = self._paces[cause], _block_and_call(module)
        if is_admitted := pace.admits(block, call, {}):
            pace.charge(block, {})
        return is_admitted


def _calls_a_block(module: nn.Module, example: Example) -> bool:
    """Tell whether a call of a rewritten block reaches another within it, as a waiting block's experts may be."""
    inner = [name for name, each in module.named_modules() if name and STATE in vars(each)]
    if not inner or is_adapter(type(module)):
        return False
    with suppress(Decline), budget.one_block(), declining(Unexamined):
        seen, _ = observe(subject := as_before(module), example)
        return any(id(subject.get_submodule(name)) in seen for name in inner)
    return False


def _switches(module: nn.Module) -> tuple[bool | str, ...]:
    """Return a block's flags and strings, which may choose the code that runs its experts."""
    return tuple(each for each in vars(module).values() if isinstance(each, (bool, str)))


def _block_and_call(module: nn.Module) -> tuple[int, int]:
    """Return a number that stands for a rewritten block, and how many eager calls it has had.

    Modules whose calls are not counted, such as the replicas that DataParallel makes for each call, all get (0, 0).
    """
    state = getattr(module, STATE, None)
    tally = state and state.tallies.get(id(module))
    return (id(module), tally.calls) if tally else (0, 0)


def _drop(loop: LoopSite, made: list[Plan], keep: int) -> None:
    """Drop the plans that were `made` for a block from its loop site, except for the first and the last `keep`."""
    stale = slice(1, max(len(made) - keep, 1))
    loop.drop(made[stale])
    del made[stale]


def hooked_layers(module: nn.Module, loop: LoopSite) -> list[nn.Module]:
    """Return the layers that a block's expert loop calls, and whose weights diffusers' hooks offload or cast."""
    layers: list[nn.Module] = []
    for path in () if STORE in module._modules else loop.plain_plans[-1].layers:
        with suppress(AttributeError, LookupError):  # the block may have changed since that plan was made
            layer = resolve(module, path)
            layers += layer.modules() if is_adapter(type(layer)) else [layer]  # a trace leaves out LoRA's factors
    return list(filter(diffusers.moves_weights, dict.fromkeys(layers)))


def can_fuse_router(x: torch.Tensor) -> bool:
    """Tell whether a router may be fused for these tokens now: on a GPU, or in Triton's interpreter."""
    return (x.is_cuda or _interpreting()) and not _is_exported_or_transformed()


def _is_exported_or_transformed() -> bool:
    """Tell whether an export or a torch.func transform is active. Both keep the model's own router."""
    return is_exporting() or is_exporting_to_onnx() or is_transformed()


@constant_when_compiling
def _interpreting() -> bool:
    return interpreting()


def _why_unfit(module: nn.Module, values: Values, example: Example) -> str:
    """Return the likely reason why a new plan's guard rejects the very call that the plan was made for."""
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    if any(map(zero3.is_released, module.parameters())):
        return zero3.PARTITIONED
    if STORE in module._modules:
        return "its experts are no longer those whose weights were stored"
    if any(example.groupings(n) and not groupings_of(each, example.tokens) for n, each in enumerate(values)):
        return "its counts of each expert's rows do not add up to the rows that it is given"
    if len({tensor.device for tensor in (*tensors, *module.parameters())}) > 1:
        return "its loop's inputs and its experts' weights are not on one device"
    return "its loop's inputs are not plain tensors, or share memory, or have a layout that it asks about"
