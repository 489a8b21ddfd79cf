"""Give a module its fused forward, and take it away. Parameters, children and hooks are never touched.

The module's class is swapped for a subclass of the same name. Unlike a replaced `forward` attribute, that survives
copying, pickling and DataParallel, and lets torch.compile share one graph among layers.
"""

from __future__ import annotations

import functools
import types
import warnings
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from .lowering.capture.forwards import FUSED_MARK, original_forward
from .lowering.decline import Decline
from .lowering.example import Example, bind, parameter_names
from .lowering.plan import Plan
from .planner import call_fingerprint, known_plan, new_plan
from .torch_state import constant_when_compiling, is_transformed

PICKLE_VERSION = 1
MAX_LOWERINGS = 16  # for each block; a model that changes on every call must not be analysed on every call
_STATE = "_moe_compiler_state"
_WRAPPED_FORWARDS = ("forward", "_old_forward")  # where accelerate keeps the bound method


@dataclass
class State:
    plans: tuple[Plan, ...] = ()
    warned: set[str] = field(default_factory=set)  # shared by the blocks of a model, so that each warning comes once
    refusals: set[Hashable] = field(default_factory=set)
    lowerings: int = 0

    def __deepcopy__(self, memo: dict[int, Any]) -> State:
        return replace(self, refusals=set())

    def __reduce__(self) -> tuple[Any, ...]:
        return load_state, (PICKLE_VERSION, self.warned)  # plans are made again, for the code that is loaded then


def install(module: nn.Module, plan: Plan, warned: set[str]) -> None:
    if not hasattr(type(module), "_moe_compiler_original"):
        _swap_class(module, _fused_class(type(module)))
    state = vars(module).setdefault(_STATE, State(warned=warned))
    state.plans = (plan, *(other for other in state.plans if other is not plan))


def uninstall(module: nn.Module) -> None:
    vars(module).pop(_STATE, None)
    # If another library has subclassed ours since, it stays; without the state, its forward is the original.
    if original := vars(type(module)).get("_moe_compiler_original"):
        _swap_class(module, original)


def check_installable(module: nn.Module) -> None:
    names = [name for name in _WRAPPED_FORWARDS if name in vars(module)]
    if names and not any(_is_own_forward(module, vars(module)[name]) for name in names):
        raise Decline("its forward was replaced on the instance")


def _is_own_forward(module: nn.Module, method: Any) -> bool:
    return isinstance(method, types.MethodType) and method.__self__ is module and method.__func__ is type(module).forward


def _swap_class(module: nn.Module, cls: type[nn.Module]) -> None:
    names = [name for name in _WRAPPED_FORWARDS if _is_own_forward(module, vars(module).get(name))]
    module.__class__ = cls
    vars(module).update({name: types.MethodType(cls.forward, module) for name in names})


@functools.cache
def _fused_class(original: type[nn.Module]) -> type[nn.Module]:
    names = parameter_names(original_forward(original))

    @functools.wraps(original.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        values, keywords = bind(names, args, kwargs)
        if chosen := _choose(self, values, keywords):
            return chosen[0].run(self, chosen[1], values)
        return original.forward(self, *args, **kwargs)

    def reduce(self: nn.Module, protocol: Any) -> Any:
        reduced = original.__reduce_ex__(self, max(protocol, 2))
        return (load_module, (PICKLE_VERSION, original), *reduced[2:]) if type(self) is fused else reduced

    setattr(forward, FUSED_MARK, True)
    identity = {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    members = {"forward": forward, "__reduce_ex__": reduce, "_moe_compiler_original": original}
    fused: type[nn.Module] = type(original)(original.__name__, (original,), identity | members)  # type: ignore[misc]
    return fused


def _choose(module: nn.Module, values: tuple[Any, ...], keywords: tuple[str, ...]) -> tuple[Plan, list[torch.Tensor]] | None:
    """The plan for this call and the weights that it reads, or None to run the original."""
    state: State | None = getattr(module, _STATE, None)
    if state is None:
        return None
    if is_transformed() or _need_gradients(values) or (torch.is_grad_enabled() and _need_gradients(module.parameters())):
        _warn(module, "there is no fused backward, and this call needs gradients; for inference, use torch.no_grad()")
        return None
    chosen = _first_match(state.plans, module, values, keywords)
    if chosen is None and torch.compiler.is_compiling():
        _warn(module, "it cannot be analysed for new inputs while it is being compiled; call it once in eager mode first")
    elif chosen is None:
        chosen = _first_match(_adapt(module, state, values, keywords), module, values, keywords)
    return None if chosen and _need_gradients(chosen[1]) else chosen


def _need_gradients(values: Any) -> bool:
    return torch.is_grad_enabled() and any(isinstance(value, torch.Tensor) and value.requires_grad for value in values)


def _first_match(
    plans: tuple[Plan, ...], module: nn.Module, values: tuple[Any, ...], keywords: tuple[str, ...]
) -> tuple[Plan, list[torch.Tensor]] | None:
    for plan in plans:
        tensors = plan.guard(module, values, keywords)
        if tensors is not None:
            return plan, tensors
    return None


def _adapt(module: nn.Module, state: State, values: tuple[Any, ...], keywords: tuple[str, ...]) -> tuple[Plan, ...]:
    """Something that the plans assumed has changed: find or make one for this call."""
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    if not tensors or any(tensor.numel() == 0 for tensor in tensors):
        return ()  # nothing to learn from, and nothing to gain
    try:
        plan = known_plan(module, values, keywords) or _lower(module, state, values, keywords, tensors[0].device)
    except Decline as decline:
        _warn(module, decline.reason + (f" ({decline.source})" if decline.source else ""))
        return ()
    if plan:
        state.plans = (plan, *state.plans[: MAX_LOWERINGS - 1])
    return state.plans[:1]


def _lower(
    module: nn.Module, state: State, values: tuple[Any, ...], keywords: tuple[str, ...], device: torch.device
) -> Plan | None:
    if state.lowerings >= MAX_LOWERINGS:
        raise Decline(f"it or its inputs have changed more than {MAX_LOWERINGS} times")
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise Decline("it cannot be analysed for new inputs while a CUDA graph is captured; call it once before")
    example = Example.of(values, keywords, device, torch.is_grad_enabled())
    fingerprint = call_fingerprint(module, example)
    if fingerprint in state.refusals:
        return None
    state.lowerings += 1
    try:
        plan = new_plan(module, example)
        if plan.guard(module, values, keywords) is None:
            raise Decline("its arguments and its experts' weights are not plain tensors on one device")
    except Decline:
        state.refusals.add(fingerprint)
        raise
    return plan


def _warn(module: nn.Module, reason: str) -> None:
    _warn_once(getattr(module, _STATE), f"moe-compiler runs the original {type(module).__name__}.forward: {reason}")


@constant_when_compiling
def _warn_once(state: State, message: str) -> None:
    if message not in state.warned:
        state.warned.add(message)
        warnings.warn(message, stacklevel=2)


# Pickles name these two functions, so they keep their names and arguments.


def load_module(version: int, original: type[nn.Module]) -> nn.Module:
    _check_version(version)
    return object.__new__(_fused_class(original))


def load_state(version: int, warned: set[str]) -> State:
    _check_version(version)
    return State(warned=warned)


def _check_version(version: int) -> None:
    if version != PICKLE_VERSION:
        raise ValueError(f"this model was pickled in format {version} by a later moe-compiler; this one reads {PICKLE_VERSION}")
