"""Dispatches each call of a rewritten block: runs the block's own code and, at its expert loop, a fused plan.

`call_block` is the rewritten forward. `follow` routes calls to the patched copies of the user's functions, and those
call `enter` at the loop site (the statements that hold the loop) to run a plan whose guard passes.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from .analysis.outlines import LoopSite, Outline, PatchedFunction
from .analysis.stores import store_of
from .calls import checkpointing, compiling
from .calls.router_fusion import can_fuse_router, prepare_router_fusion
from .calls.state import ROUTER_FUSION, STATE, Keywords, State, Tally, Values, example_of, kind_of, why_not_now
from .lowering.capture.forwards import is_ours, mark_as_ours, original_class, unfused
from .lowering.example import bind
from .lowering.guards import STORE
from .lowering.plan.block import Plan
from .lowering.privates import active_checkpoint, has_function_mode, is_observed, is_transformed
from .ops.lora import Adapted
from .runtime.torch_state import is_exporting, is_exporting_to_onnx, is_profiling

PICKLE_VERSION = 1

Choice = tuple[Plan, Any]  # a plan, and the experts' weights or the weight container that holds them
_ONNX = "ONNX has no fused ops"
_UNCOUNTED = Tally()  # takes the counts of modules that have no tally, such as DataParallel's replicas


def new_state() -> State:
    """Return an empty `State`: the cache of fused code and call counts that rewritten blocks of one class share."""
    return State(Outline(enter, follow), _override, (load_state, (PICKLE_VERSION,)))


def load_state(version: int) -> State:
    """Return an empty `State` for a model that is being unpickled, after checking the pickle's format version.

    Pickles name this function, so it must keep its name and arguments.
    """
    check_pickle_version(version)
    return new_state()


def check_pickle_version(version: int) -> None:
    if version != PICKLE_VERSION:
        raise ValueError(f"this model was pickled in format {version}; this moe-compiler reads format {PICKLE_VERSION}")


def call_block(module: nn.Module, forward: Any, names: tuple[str, ...], args: Any, kwargs: Any) -> Any:
    """Call a rewritten block's forward with its expert loop replaced by fused code if possible, and return the result.

    A call with new modes or argument ranks is first analysed to find its loop. If the call then runs its experts
    outside any known loop, that is reported as a fallback. `names` are the forward's parameter names.
    """
    state: State | None = getattr(module, STATE, None)
    if state is None:
        return forward(module, *args, **kwargs)
    values, keywords = bind(names, args, kwargs)
    holder = getattr(module, ROUTER_FUSION, None)
    if torch.compiler.is_dynamo_compiling():
        has_tokens = len(values) > 0 and isinstance(values[0], torch.Tensor)
        wants_router_fusion = holder is not None and has_tokens and can_fuse_router(values[0])
        wants_router_fusion = wants_router_fusion and not _need_gradients(module, values)
        compiling.prepare(state.key, compiling.sketch(values), keywords, holder, wants_router_fusion)
        return follow(module, forward, module, *args, **kwargs)
    if holder is not None:
        prepare_router_fusion(state, module, values, keywords)
    if holder:  # the experts are in a child, which is a rewritten block itself
        return follow(module, forward, module, *args, **kwargs)
    kind = kind_of(module, values, keywords, torch.is_grad_enabled())
    if kind not in state.outline.kinds and not why_not_now(values):
        example = example_of(values, keywords)
        if example is None and STORE in module._modules:  # its loop cannot run, so an empty call needs a plan too
            example = compiling.one_token(values, keywords)
        if example:
            state.discover(module, example)
    tally = state.tallies.get(id(module), _UNCOUNTED)
    calls = tally.calls
    try:
        result = follow(module, forward, module, *args, **kwargs)
    except (TypeError, AttributeError) as error:  # as when the loop reads weights that a container has set to None
        if tally.calls == calls and STORE in module._modules and (reason := state.why_missed(module, values, keywords)):
            raise _must_run_fused(module, reason) from error
        raise
    if tally.calls == calls and (reason := state.why_missed(module, values, keywords)):
        tally.calls += 1
        _fall_back(module, state, reason)
    return result


def follow(module: nn.Module, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a function from a block's forward, with any expert loop that it reaches fused, and return its result.

    That runs a patched copy of the function, or fused code alone if its whole body is the loop. A function that is new,
    or whose code has changed, is analysed first.
    """
    if isinstance(callee, types.MethodType):
        callee, args = callee.__func__, (callee.__self__, *args)
    if isinstance(callee, functools.partial):
        return follow(module, callee.func, *callee.args, *args, **{**callee.keywords, **kwargs})
    state: State | None = getattr(module, STATE, None)
    if state is None or not isinstance(callee, types.FunctionType):
        return callee(*args, **kwargs)
    patched: PatchedFunction | None
    if torch.compiler.is_dynamo_compiling():
        patched = getattr(state.shelf, compiling.shelve_patched(state.key, callee))
    else:
        patched = state.outline.patched_functions.get(callee)
        if patched is None or patched.code is not callee.__code__ or patched.defaults is not callee.__defaults__:
            if not is_ours(callee) and not why_not_now(args):
                state.learn_function(module, callee)
            patched = state.outline.patched_functions[callee] if state.outline.knows(callee) else None
    if patched is not None and patched.whole is not None:
        values, keywords = bind(patched.names, args[1:], kwargs)
        if (result := enter(module, patched.whole, (*args[:1], *values), keywords)) is not None:
            return result[0]
    if patched is None or patched.spliced is None:
        return callee(*args, **kwargs)
    return patched.spliced(*args, _moe_block=module, **kwargs)


def enter(module: nn.Module, run: LoopSite, values: Values, keywords: Keywords = ()) -> tuple[Any] | None:
    """Run fused code in place of a block's expert loop, and return its result in a one-element tuple.

    Return None if the original loop must run instead. `values` are the loop's inputs. The recomputation of an
    activation checkpoint makes the same choice as its forward did.
    """
    state: State = getattr(module, STATE)
    is_compiling = torch.compiler.is_dynamo_compiling()
    checkpoint = None if is_compiling or not torch.is_grad_enabled() else active_checkpoint()
    if checkpoint and checkpoint[1]:
        path = checkpointing.recall(*checkpoint, (id(module), run))
        if path.plan:
            weights = path.plan.guard(module, values, keywords)
            with path.modes():
                return _run_plan(module, (path.plan, path.weights if weights is None else weights), values, False)
        if store_of(module) is None:
            _leave_to_the_loop(module, state, run, path.reason)
            return None
        checkpoint = None  # the weights have since moved into a weight container, so the loop cannot run
    chosen, reason = _choose(module, state, run, values, keywords, is_compiling)
    if checkpoint:
        plan, weights = chosen or (None, None)
        checkpointing.record(checkpoint[0], (id(module), run), plan, weights, reason)
    if chosen:
        return _run_plan(module, chosen, values, is_compiling)
    _leave_to_the_loop(module, state, run, reason)
    return None


def _choose(
    module: nn.Module, state: State, run: LoopSite, values: Values, keywords: Keywords, is_compiling: bool
) -> tuple[Choice | None, str]:
    """Return ((fused code, its weights), "") for a call of an expert loop, building new code if none fits.

    If none can run, return (None, the reason). That reason is empty when running the original loop does not count as a
    fallback.
    """
    plans = getattr(state.shelf, compiling.shelve_plans(state.key, run.number)) if is_compiling else run.plans
    reason = _why_no_plan_can_run() if is_observed() or has_function_mode() else ""
    chosen = None if reason else _first_match(plans, module, values, keywords)
    if not chosen and (plans[-1].fuses_router or (reason == _ONNX and store_of(module) is None)):
        return None, ""  # the statements lead on to the experts' own loop site, or are to be exported to ONNX
    if not chosen and not reason:
        if is_compiling:
            name, reason = compiling.replan(state.key, run.number)
            plans = getattr(state.shelf, name)
        elif store_of(module) is None and _has_no_tokens(values):
            return None, ""  # an empty call cannot be analysed, and fusing it would gain nothing
        else:
            reason, plans = state.adapt(module, run, values, keywords), run.plans
        chosen = _first_match(plans, module, values, keywords)
    if not chosen:
        return None, reason or "no plan fits this call"
    if chosen[0].untrainable and _need_gradients(module, values, chosen[1]):
        return None, f"this call needs gradients, and {chosen[0].untrainable}"
    return chosen, ""


def _leave_to_the_loop(module: nn.Module, state: State, run: LoopSite, reason: str) -> None:
    """Count a call that runs the user's own statements, and report it as a fallback if there is a reason."""
    if not torch.compiler.is_dynamo_compiling() and not run.plans[-1].fuses_router:
        state.tallies.get(id(module), _UNCOUNTED).calls += 1
    if reason:
        _fall_back(module, state, reason)


def _why_no_plan_can_run() -> str:
    if is_exporting_to_onnx():
        return _ONNX
    if is_transformed():
        return "the fused ops have no rules for torch.func's transforms"
    return "a TorchFunctionMode is active, which would not see the experts' torch calls" if has_function_mode() else ""


def _run_plan(module: nn.Module, chosen: Choice, values: Values, is_compiling: bool) -> tuple[Any]:
    """Run the fused code chosen for an expert loop, with any LoRA adapters, and return its result in a 1-tuple.

    The call is counted for `status`.
    """
    plan, weights = chosen
    block: Any = module._modules[plan.holder] if plan.holder else module
    if (state := getattr(block, STATE, None)) is not None:
        if is_compiling:
            compiling.note_graph(state.key, "", "")
        else:
            state.tallies.get(id(block), _UNCOUNTED).calls += 1
    weights = Adapted(module, weights, plan.adapters) if plan.adapters else weights
    if not is_compiling and is_profiling():
        with torch.profiler.record_function(f"moe_compiler::{type(module).__name__}"):
            return (plan.run(module, weights, values),)
    return (plan.run(module, weights, values),)


def _fall_back(module: nn.Module, state: State, reason: str) -> None:
    """Record and announce that a call runs unfused. Raise if the weights are in a container, since it then cannot."""
    if torch.compiler.is_dynamo_compiling():
        compiling.note_graph(state.key, type(module).__name__ if store_of(module) is None else "", reason)
    else:
        state.tallies.get(id(module), _UNCOUNTED).fallbacks[reason] += 1
    if store_of(module) is not None:
        raise _must_run_fused(module, reason)
    if not torch.compiler.is_dynamo_compiling():
        state.announce(type(module).__name__, reason)


def _must_run_fused(module: nn.Module, reason: str) -> RuntimeError:
    description = module._modules[STORE].description  # type: ignore[union-attr]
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
    if not torch.is_grad_enabled():
        return False
    groups = (values, weights if isinstance(weights, list) else (), module.parameters())
    return any(isinstance(value, torch.Tensor) and value.requires_grad for group in groups for value in group)


def _first_match(plans: Iterable[Plan], module: nn.Module, values: Values, keywords: Keywords) -> Choice | None:
    """Return the first usable plan whose guard passes, with the weights that the guard fetched, or None."""
    for plan in plans:
        if not plan.fuses_router or _may_take(plan, module, values):
            weights = plan.guard(module, values, keywords)
            if weights is not None:
                return plan, weights
    return None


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

        setattr(fused, name, mark_as_ours(method))
