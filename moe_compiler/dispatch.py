"""Dispatches each call of a rewritten block: runs the block's own code and, at its expert loop, a fused plan.

`fused_forward` makes the rewritten forward. `follow` routes calls to the patched copies of the user's functions, and
those call `enter` at the loop site (the statements that hold the loop) to run a plan whose guard passes.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import is_grad_enabled, nn
from torch.compiler import is_dynamo_compiling

from .analysis.outlines import LoopSite, Outline, PatchedFunction
from .calls import checkpointing, compiling
from .calls.keys import STATE, Keywords, Values, key_of, sketch, static_shapes, why_not_now
from .calls.plans import ROUTER_FUSION, Choice, PlanCache, can_fuse_router, hooked_layers
from .calls.state import State, Tally
from .lowering.capture.forwards import original_class, unfused
from .lowering.diffusers import weights_ready
from .lowering.example import bind, parameter_names
from .lowering.marks import is_ours, mark_as_ours, original_forward
from .lowering.plan.block import Plan
from .lowering.privates import active_checkpoint, count_function_modes, has_function_mode, is_observed, is_transformed
from .migrations import MODEL_PICKLE
from .ops.empty_calls import keep_in_graph
from .ops.lora import Adapted
from .quantization.adapters import is_adapting
from .runtime.torch_state import is_exporting, is_exporting_to_onnx, is_profiling, outside_graph
from .stores import store_of, unsharded_store_of

_ONNX = "ONNX has no fused ops"
_HOOKED = "its weights are ready only once diffusers' hooks have run"  # `enter` runs them, so this is no fallback
_UNCOUNTED = Tally()  # takes the counts of modules that have no tally, such as DataParallel's replicas


def new_state() -> State:
    """Return an empty `State`: the cache of fused code and call counts that rewritten blocks of one class share."""
    return State(PlanCache(Outline(enter, follow), _override), (load_state, (MODEL_PICKLE.version,)))


def load_state(version: int) -> State:
    """Return an empty `State` for a model that is being unpickled, after checking the pickle's format version.

    Pickles name this function, so it must keep its name and arguments.
    """
    MODEL_PICKLE.check(version)
    return new_state()


def fused_forward(original: type[nn.Module]) -> Callable[..., Any]:
    """Return the forward of a rewritten class, which runs the original's with its expert loop replaced by a plan.

    A call with new modes or argument ranks is first analysed to find its loop. If the call then runs its experts
    outside any known loop, that is reported as a fallback.
    """
    names = parameter_names(original_forward(original))

    @functools.wraps(original.forward)
    def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        values, keywords = bind(names, args, kwargs) if kwargs else (args, ())
        if is_dynamo_compiling():
            _prepare_while_compiling(module, values, keywords)
            if is_grad_enabled() and hasattr(module, STATE) and compiling.trains_eagerly(getattr(module, STATE).key):
                return outside_graph(forward, module, *args, **kwargs)
            return follow(module, original.forward, module, *args, **kwargs)
        attributes = vars(module)
        state: State | None = attributes.get(STATE)
        if state is None:
            return original.forward(module, *args, **kwargs)
        holder = attributes.get(ROUTER_FUSION)
        if key_of("loop" if holder is None else "router", module, values, keywords) not in state.plans.refusals:
            state.plans.prepare(module, values, keywords, fuse_router=holder is not None)
        if holder:  # the experts are in a child, which is a rewritten block itself
            return follow(module, original.forward, module, *args, **kwargs)
        tally = state.tallies.get(id(module), _UNCOUNTED)
        calls = tally.calls
        try:
            result = follow(module, original.forward, module, *args, **kwargs)
        except (TypeError, AttributeError) as error:  # as when the loop reads weights that sharding has set to None
            has_missed = tally.calls == calls and _is_sharded(module)
            if has_missed and (reason := state.plans.why_missed(module, values, keywords)):
                raise _must_run_fused(module, reason) from error
            raise
        if tally.calls == calls and (reason := state.plans.why_missed(module, values, keywords)):
            tally.calls += 1
            _fall_back(module, state, reason)
        if is_grad_enabled() and _has_no_tokens(values) and not _is_sharded(module):
            return keep_in_graph(module, values, result)
        return result

    return _with_code_of_its_own(forward)


def _with_code_of_its_own(function: Callable[..., Any]) -> Callable[..., Any]:
    """Give a closure a copy of its code, and return it. Dynamo's limit on recompilations counts by code object."""
    function.__code__ = function.__code__.replace()
    return function


def _prepare_while_compiling(module: nn.Module, values: Values, keywords: Keywords) -> None:
    """Have a call that Dynamo is tracing analysed. Its router is fused only if it needs no gradients."""
    if (state := getattr(module, STATE, None)) is not None:
        has_tokens = len(values) > 0 and isinstance(values[0], torch.Tensor)
        fuse_router = getattr(module, ROUTER_FUSION, None) is not None and has_tokens and can_fuse_router(values[0])
        fuse_router = fuse_router and not _need_gradients(module, values)
        compiling.prepare(state.key, sketch(values), static_shapes(values), keywords, fuse_router)


def follow(module: nn.Module, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a function from a block's forward, with any expert loop that it reaches fused, and return its result.

    That runs a patched copy of the function, or fused code alone if its whole body is the loop. A function that is new,
    or whose code has changed, is analysed first.
    """
    if not isinstance(callee, types.FunctionType):
        if isinstance(callee, types.MethodType):
            return follow(module, callee.__func__, callee.__self__, *args, **kwargs)
        if isinstance(callee, functools.partial):
            return follow(module, callee.func, *callee.args, *args, **{**callee.keywords, **kwargs})
        return callee(*args, **kwargs)
    state: State | None = getattr(module, STATE, None)
    if state is None:
        return callee(*args, **kwargs)
    patched: PatchedFunction | None
    if is_dynamo_compiling():
        patched = getattr(state.shelf, compiling.shelve_patched(state.key, callee))
    else:
        outline = state.plans.outline
        patched = outline.patched_functions.get(callee)
        if patched is None or patched.code is not callee.__code__ or patched.defaults is not callee.__defaults__:
            if not is_ours(callee) and not why_not_now(args):
                state.plans.learn_function(module, callee)
            patched = outline.patched_functions[callee] if outline.knows(callee) else None
    if patched is not None and patched.whole is not None:
        values, keywords = bind(patched.names, args[1:], kwargs) if kwargs else (args[1:], ())
        if (result := enter(module, patched.whole, (*args[:1], *values), keywords)) is not None:
            return result[0]
    if patched is None or patched.spliced is None:
        return callee(*args, **kwargs)
    return patched.spliced(*args, _moe_block=module, **kwargs)


def enter(
    module: nn.Module, loop: LoopSite, values: Values, keywords: Keywords = (), choice: Choice | None = None
) -> tuple[Any] | None:
    """Run a plan in place of a block's expert loop, and return its result in a one-element tuple.

    Return None if the original loop must run instead. `values` are the loop's inputs. The plan is chosen here, unless
    `choice` is given. The call is counted for `status`.
    """
    state: State = getattr(module, STATE)
    is_compiling = is_dynamo_compiling()
    if is_compiling and is_grad_enabled() and compiling.trains_between_graphs(state.key, loop.number):
        return outside_graph(enter, module, loop, values, keywords)
    if choice is None and not is_compiling and is_grad_enabled() and (checkpoint := active_checkpoint()):
        return _enter_in_checkpoint(module, loop, values, keywords, *checkpoint)
    plan, weights = choice or plan_for(module, state, loop, values, keywords)
    if plan is None:
        if weights == _HOOKED and is_compiling:  # the hooks break the graph, as they do in the loop
            return outside_graph(_enter_with_hooks, module, loop, values, keywords)
        if weights == _HOOKED:
            return _enter_with_hooks(module, loop, values, keywords)
        _leave_to_the_loop(module, state, loop, reason=weights)
        return None
    block: Any = module._modules[plan.holder] if plan.holder else module
    if (owner := getattr(block, STATE, None)) is not None:
        if is_compiling:
            compiling.note_graph(owner.key, "", "")
        else:
            owner.tallies.get(id(block), _UNCOUNTED).calls += 1
    weights = Adapted(module, weights, plan.adapters) if plan.adapters else weights
    if not is_compiling and is_profiling():
        with torch.profiler.record_function(f"moe_compiler::{type(module).__name__}"):
            return (plan.forward(module, weights, values),)
    return (plan.forward(module, weights, values),)


def _enter_with_hooks(module: nn.Module, loop: LoopSite, values: Values, keywords: Keywords) -> tuple[Any] | None:
    """Do as `enter` does, between the hooks with which diffusers offloads or casts the weights of the loop's layers."""
    with weights_ready(hooked_layers(module, loop)):
        return enter(module, loop, values, keywords)


def _enter_in_checkpoint(
    module: nn.Module, loop: LoopSite, values: Values, keywords: Keywords, checkpoint: Any, recomputation: Any
) -> tuple[Any] | None:
    """Do as `enter` does under an activation checkpoint, whose recomputation must make its forward's choice."""
    state, key = getattr(module, STATE), (id(module), loop)
    if recomputation is None:
        choice = plan_for(module, state, loop, values, keywords)
        checkpointing.record(checkpoint, key, choice)
        return enter(module, loop, values, keywords, choice)
    record = checkpointing.recall(checkpoint, recomputation, key)
    plan, earlier = record.choice
    if plan is None:
        # If the weights have been sharded since, the loop cannot run.
        choice = plan_for(module, state, loop, values, keywords) if _is_sharded(module) else record.choice
        return enter(module, loop, values, keywords, choice)
    weights = plan.guard(module, values, keywords)
    with record.modes():
        return enter(module, loop, values, keywords, (plan, earlier if weights is None else weights))


def plan_for(module: nn.Module, state: State, loop: LoopSite, values: Values, keywords: Keywords) -> Choice:
    """Return the first plan whose guard passes for a call of an expert loop, and its weights. Make one if none does.

    If none can run, return None and the reason. That is empty when running the original loop is no fallback.
    """
    is_compiling = is_dynamo_compiling()
    plans = getattr(state.shelf, compiling.shelve_plans(state.key, loop.number)) if is_compiling else loop.plans
    is_plain = not (is_observed() or count_function_modes())
    if not is_plain and (reason := _why_no_plan_can_run()):
        is_silent = plans[-1].fuses_router or (reason == _ONNX and not _is_sharded(module))
        return None, "" if is_silent else reason
    needs_no_check = is_plain and not is_grad_enabled()
    for plan in plans:
        if needs_no_check or not plan.fuses_router or _may_take(plan, module, values):
            weights = plan.guard(module, values, keywords)
            if weights is not None:
                return _unless_untrainable(module, values, plan, weights) if plan.untrainable else (plan, weights)
    if plans[-1].fuses_router:
        return None, ""  # the statements lead on to the experts' own loop site
    if compiling.has_hooked_layers(state.key, loop.number) if is_compiling else hooked_layers(module, loop):
        return None, _HOOKED
    if is_compiling:
        name, reason = compiling.replan(state.key, loop.number)
        plans = getattr(state.shelf, name)
    elif store_of(module) is None and _has_no_tokens(values):
        return None, ""  # an empty call cannot be analysed, and fusing it would gain nothing
    else:
        reason, plans = state.plans.add_plan_for(module, loop, values, keywords), loop.plans
    for plan in plans:
        if not plan.fuses_router and (weights := plan.guard(module, values, keywords)) is not None:
            return _unless_untrainable(module, values, plan, weights)
    return None, reason or "no plan fits this call"


def _unless_untrainable(module: nn.Module, values: Values, plan: Plan, weights: Any) -> Choice:
    if plan.untrainable and _need_gradients(module, values, weights):
        return None, f"this call needs gradients, and {plan.untrainable}"
    return plan, weights


def _why_no_plan_can_run() -> str:
    if is_exporting_to_onnx():
        return _ONNX
    if is_adapting():
        return "an adapter around it runs unfused"
    if is_transformed():
        return "the fused ops have no rules for torch.func's transforms"
    return "a TorchFunctionMode is active, which would not see the experts' torch calls" if has_function_mode() else ""


def _leave_to_the_loop(module: nn.Module, state: State, loop: LoopSite, reason: str) -> None:
    """Count a call that runs the user's own statements, and report it as a fallback if there is a reason."""
    if loop.holds_another or state.plans.calls_a_block:  # the call is counted and reported there
        return
    if not is_dynamo_compiling() and not loop.plans[-1].fuses_router:
        state.tallies.get(id(module), _UNCOUNTED).calls += 1
    if reason:
        _fall_back(module, state, reason)


def _fall_back(module: nn.Module, state: State, reason: str) -> None:
    """Record and announce that a call runs unfused. Raise if the weights are sharded, since it then cannot."""
    if is_dynamo_compiling():
        compiling.note_graph(state.key, "" if _is_sharded(module) else type(module).__name__, reason)
    else:
        state.tallies.get(id(module), _UNCOUNTED).fallbacks[reason] += 1
    if _is_sharded(module):
        raise _must_run_fused(module, reason)
    if not is_dynamo_compiling():
        state.announce(type(module).__name__, reason)


def _is_sharded(module: nn.Module) -> bool:
    """Tell whether a block's weights are in a container from which its own loop cannot read them."""
    return store_of(module) is not None and unsharded_store_of(module) is None


def _must_run_fused(module: nn.Module, reason: str) -> RuntimeError:
    description = store_of(module).description  # type: ignore[union-attr]
    return RuntimeError(f"{type(module).__name__}'s experts are {description}, so it must run fused, but {reason}")


def _may_take(plan: Plan, module: nn.Module, values: Values) -> bool:
    """Tell whether this call may use a router-fused plan.

    An export may not, since an exported program must run anywhere. Nor may a compiled graph that needs gradients, where
    Inductor fuses the router. An eager call may, unless it needs gradients that the plan cannot give.
    """
    if torch.compiler.is_compiling():
        return not (is_exporting() or _need_gradients(module, values))
    return not (plan.untrainable and _need_gradients(module, values))


def _has_no_tokens(values: Values) -> bool:
    return any(isinstance(value, torch.Tensor) and value.numel() == 0 for value in values)


def _need_gradients(module: nn.Module, values: Values, weights: Any = None) -> bool:
    """Tell whether grad mode is on and any input, expert weight or parameter of the module requires a gradient.

    `weights` is checked separately because DataParallel's replicas have no `parameters()`.
    """
    if not is_grad_enabled():
        return False
    groups = (values, weights if isinstance(weights, list) else (), module.parameters())
    return any(isinstance(value, torch.Tensor) and value.requires_grad for group in groups for value in group)


def _override(module: nn.Module, name: str) -> None:
    """Override a method in a block's rewritten class, so that any expert loop that the method reaches can run fused.

    This affects all rewritten blocks of that class.
    """
    original = original_class(type(module))
    fused = next(base for base in type(module).__mro__ if unfused(base) is not base)
    if name not in vars(fused):

        @functools.wraps(getattr(original, name))
        def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
            return follow(self, getattr(original, name), self, *args, **kwargs)

        setattr(fused, name, mark_as_ours(_with_code_of_its_own(method)))
