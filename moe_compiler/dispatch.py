"""On each call of a rewritten module: pick the plan whose assumptions hold, make a new one, or run the original."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import nn

from .adapted import Adapted
from .lowering.decline import Decline
from .lowering.example import CONSTANTS, Example
from .lowering.guards import STORE
from .lowering.plan import Plan
from .planner import call_fingerprint, known_plan, new_plan
from .shortcuts import Shortcuts, can_take_shortcuts
from .stores import store_of
from .torch_state import constant_when_compiling, is_transformed

STATE = "_moe_compiler_state"
SHORTCUT = "_moe_compiler_shortcut"
PICKLE_VERSION = 1
MAX_LOWERINGS = 32  # a model that changes on every call must not be analysed on every call

Values = tuple[Any, ...]
Keywords = tuple[str, ...]
Choice = tuple[Plan, Any]  # with the weights that the plan reads: tensors, or an `ops.Source`


@dataclass(eq=False)
class State:
    """Shared by a model's blocks of one class, so that they share plans and graphs, and each warning comes once."""

    plans: list[Plan] = field(default_factory=list)  # only ever appended to: Dynamo may be part-way through reading it
    shortcuts: Shortcuts = field(default_factory=Shortcuts)
    warned: set[str] = field(default_factory=set)
    refusals: set[Hashable] = field(default_factory=set)
    lowerings: int = 0
    of_wrappers: dict[type, State] = field(default_factory=dict)
    members: WeakValueDictionary[int, nn.Module] = field(default_factory=WeakValueDictionary)

    def __post_init__(self) -> None:
        self.key = str(id(self))
        _states[self.key] = self

    def __deepcopy__(self, memo: dict[int, Any]) -> State:
        return State(list(self.plans))

    def __reduce__(self) -> tuple[Any, ...]:
        return load_state, (PICKLE_VERSION,)  # plans are made again, for the code that is loaded then

    def adopt(self, module: nn.Module) -> None:
        vars(module)[STATE] = self
        self.members[id(module)] = module


_states: WeakValueDictionary[str, State] = WeakValueDictionary()  # Dynamo can hand a function only constants


def load_state(version: int) -> State:
    """Pickles name this function, so it keeps its name and arguments."""
    check_pickle_version(version)
    return State()


def check_pickle_version(version: int) -> None:
    if version != PICKLE_VERSION:
        raise ValueError(f"this model was pickled in format {version}; this moe-compiler reads format {PICKLE_VERSION}")


def choose(module: nn.Module, values: Values, keywords: Keywords) -> Choice | None:
    """None means the original forward."""
    state: State | None = getattr(module, STATE, None)
    if state is None:
        return None
    holder = getattr(module, SHORTCUT, None)  # of a shortcut: the name of the child with the experts, or ""
    if holder is not None and (shortcut := _choose_shortcut(module, state, holder, values, keywords)):
        return shortcut
    if holder:
        return None
    chosen: Choice | None
    if is_transformed():
        chosen, reason = None, "the fused ops have no rules for torch.func's transforms"
    elif torch.compiler.is_dynamo_compiling():
        reason = _prepare_to_compile(state.key, _sketch(values), keywords)
        chosen = _first_match(state.plans, module, values, keywords)
    elif chosen := _first_match(state.plans, module, values, keywords):
        reason = ""
    else:
        reason = _adapt(module, state, values, keywords)
        chosen = _first_match(state.plans, module, values, keywords)
    if chosen:
        plan, tensors = chosen
        if not (plan.untrainable and _need_gradients(module, values, tensors)):
            return _with_source(module, "", plan, tensors)
        reason = f"this call needs gradients, and {plan.untrainable}"
    if (store := store_of(module)) is not None:
        cause = reason or "the analysis declined a call like this one before"
        raise RuntimeError(
            f"{type(module).__name__}'s experts are {store.description}, so it must run fused, but {cause}"
        )
    if reason:
        _warn(state.key, f"moe-compiler runs the original {type(module).__name__}.forward: {reason}")
    return None


def _choose_shortcut(module: nn.Module, state: State, holder: str, values: Values, keywords: Keywords) -> Choice | None:
    x = values[0] if values else None
    if not isinstance(x, torch.Tensor) or not can_take_shortcuts(x) or _need_gradients(module, values):
        return None
    if torch.compiler.is_dynamo_compiling():
        _prepare_to_compile(state.key, _sketch(values), keywords, holder)
    else:
        state.shortcuts.prepare(module, holder, values, keywords)
    chosen = _first_match(state.shortcuts.plans, module, values, keywords)
    return chosen and _with_source(module, holder, *chosen)


def _with_source(module: nn.Module, holder: str, plan: Plan, tensors: list[torch.Tensor]) -> Choice:
    if plan.adapters:
        return plan, Adapted(module, tensors, plan.adapters)
    return plan, tensors or (getattr(module, holder) if holder else module)._modules[STORE]


def _need_gradients(module: nn.Module, values: Values, tensors: Iterable[torch.Tensor] = ()) -> bool:
    """DataParallel's replicas have no `parameters()`, so their weights are asked too."""
    if not torch.is_grad_enabled():
        return False
    groups = (values, tensors, module.parameters())
    return any(isinstance(value, torch.Tensor) and value.requires_grad for group in groups for value in group)


def _first_match(plans: list[Plan], module: nn.Module, values: Values, keywords: Keywords) -> Choice | None:
    for plan in plans:
        tensors = plan.guard(module, values, keywords)
        if tensors is not None:
            return plan, tensors
    return None


def _adapt(module: nn.Module, state: State, values: Values, keywords: Keywords) -> str:
    """Add a plan for a call that no plan fits. Returns why there is none, unless that needs no saying."""
    if any(isinstance(value, torch.Tensor) and value.numel() == 0 for value in values):
        if store_of(module) is None:
            return ""  # nothing to learn from, and nothing to gain
        values = _blanks(_sketch(values))
    try:
        if plan := known_plan(module, values, keywords) or _lower(module, state, values, keywords):
            state.plans.append(plan)
    except Decline as decline:
        return decline.described
    return ""


def _lower(module: nn.Module, state: State, values: Values, keywords: Keywords) -> Plan | None:
    """None if a call like this one was declined before."""
    first = next((value for value in values if isinstance(value, torch.Tensor)), None)
    if state.lowerings >= MAX_LOWERINGS:
        raise Decline(f"it or its inputs have changed more than {MAX_LOWERINGS} times")
    if first is None or type(first) not in (torch.Tensor, nn.Parameter):
        raise Decline("it has no plan for these arguments, and can make one only from plain tensors")
    if first.is_cuda and torch.cuda.is_current_stream_capturing():
        raise Decline("it has no plan for these arguments, and cannot make one while a CUDA graph is captured")
    example = Example.of(values, keywords, first.device, torch.is_grad_enabled())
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


def _sketch(values: Values) -> tuple[tuple[Any, ...], ...]:
    """The arguments as constants, without fixing the sizes that count tokens."""
    sketches: list[tuple[Any, ...]] = []
    for value in values:
        if isinstance(value, torch.Tensor):
            counts_tokens = value.dim() < 2 or (not value.is_floating_point() and value.dim() < values[0].dim())
            tail = () if counts_tokens else (operator.index(value.shape[-1]),)
            sketches.append((value.dtype, value.device, value.dim() - len(tail), tail))
        else:
            sketches.append((value if isinstance(value, CONSTANTS) else Ellipsis,))
    return tuple(sketches)


def _blanks(sketches: tuple[tuple[Any, ...], ...]) -> Values:
    """One token's arguments."""

    def blank(dtype: torch.dtype, device: torch.device, token_axes: int, tail: tuple[int, ...]) -> torch.Tensor:
        row = torch.arange(tail[0], device=device).to(dtype) if tail else torch.zeros((), dtype=dtype, device=device)
        return row.repeat(*[1] * (token_axes + len(tail))) if token_axes else row

    return tuple(blank(*sketch) if len(sketch) > 1 else sketch[0] for sketch in sketches)


@constant_when_compiling
def _prepare_to_compile(
    key: str, sketches: tuple[tuple[Any, ...], ...], keywords: Keywords, holder: str | None = None
) -> str:
    """Runs for real while Dynamo traces, so that plans, or shortcuts, can be made even under `fullgraph=True`."""
    state, values = _states[key], _blanks(sketches)
    members = list(state.members.values())
    if members and holder is not None:
        state.shortcuts.prepare(members[0], holder, values, keywords)
    elif members and not any(_first_match(state.plans, member, values, keywords) for member in members):
        return _adapt(members[0], state, values, keywords)
    return "no plan fits this block and these inputs, and none can be made for it during compilation"


@constant_when_compiling
def _warn(key: str, message: str) -> None:
    if message not in _states[key].warned:
        _states[key].warned.add(message)
        warnings.warn(message, stacklevel=4)
