"""Holds the state that a model's rewritten blocks of one class share, and makes plans for new kinds of call."""

from __future__ import annotations

import types
import warnings
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import nn

from ..analysis.outlines import LoopSite, Outline
from ..analysis.planner import Fingerprints, call_fingerprint, discover, new_plan
from ..analysis.stores import as_before
from ..lowering.capture import collecting_afterwards, one_at_a_time
from ..lowering.capture.forwards import original_forward
from ..lowering.decline import Decline, Unexamined
from ..lowering.example import CONSTANTS, Example
from ..lowering.guards import STORE
from ..lowering.outline import Located, runs_experts_elsewhere
from ..lowering.privates import is_transformed
from ..lowering.thread_state import interruptible
from ..runtime.torch_state import is_capturing
from ..strict import refuse_if_strict

STATE = "_moe_compiler_state"
# Set on a module that may have router-fused plans: the name of the child with the experts, or "" for the module itself.
ROUTER_FUSION = "_moe_compiler_shortcut"
MAX_ANALYSES = 32  # a model that changes on every call must not be analysed on every call
_CHANGES_TOO_OFTEN = f"it or its inputs have changed more than {MAX_ANALYSES} times"

Values = tuple[Any, ...]
Keywords = tuple[str, ...]

states: WeakValueDictionary[str, State] = WeakValueDictionary()  # by key, since Dynamo can pass only constants


@dataclass(eq=False)
class Tally:
    """Counts one block's eager calls and their fallbacks. Calls under torch.compile are not counted."""

    calls: int = 0
    fallbacks: Counter[str] = field(default_factory=Counter)  # by reason


class State:
    """The plans, analysis results and call counts of a model's rewritten blocks of one class.

    The blocks share one state so that they share plans and compiled graphs, and so that each warning comes once.
    """

    def __init__(self, outline: Outline, install: Callable[[nn.Module, str], None], reduced: tuple[Any, ...]) -> None:
        """Create the empty record of fused code and call counts that a model's rewritten blocks of one class share.

        `install` overrides a named method of a block, so that its calls can reach fused code. `reduced` is the result
        of `__reduce__`: what a pickle holds in place of this object.
        """
        self.outline, self._install, self._reduced = outline, install, reduced
        self.members: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()
        self.tallies: dict[int, Tally] = {}
        self.of_wrappers: dict[type, State] = {}  # for the PEFT wrappers that are put around these blocks later
        self.router_fusion_kinds: dict[Hashable, bool] = {}  # for each kind of call tried, whether the router fused
        self.compiled: set[str] = set()  # why compiled graphs were not fused, or "" for one that was
        self.last_example: Example | None = None
        self.shelf = types.SimpleNamespace()  # holds objects for Dynamo to read by name; see `shelve`
        self._warned: set[str] = set()
        self._reasons: dict[Hashable, str] = {}
        self._analyses = 0
        self.key = str(id(self))
        states[self.key] = self

    def __deepcopy__(self, memo: dict[int, Any]) -> State:
        copy = State(self.outline, self._install, self._reduced)
        copy.last_example = self.last_example
        return copy

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced  # plans are not pickled, but made again from the code that is present at load time

    def adopt(self, module: nn.Module) -> None:
        """Attach a block to this object, to share its class's fused code. A new block's call counts start at 0."""
        if vars(module).get(STATE) is not self or self.members.get(id(module)) is not module:
            self.tallies[id(module)] = Tally()
        vars(module)[STATE] = self
        self.members[id(module)] = module

    def add(self, module: nn.Module, located: Located) -> None:
        """Register an expert loop's fused replacement, and override the block's method on the way, to use it."""
        self.outline.add(located.site, located.plan)
        self.outline.leave_as_it_is(original_forward(type(module)))
        self._install(module, located.site.method)

    def remember(self, module: nn.Module, example: Example, located: Located | None, reason: str = "") -> None:
        """Record that calls with the example's modes and argument ranks need no new analysis, and any decline.

        If the forward never asks about training mode or grad mode, this is recorded for all four combinations.
        """
        _, _, *rest = kind = kind_of(module, example.values, example.keywords, example.grad)
        modes = [kind[:2]] if not located or located.depends_on_modes else [(t, g) for t in (0, 1) for g in (0, 1)]
        self.outline.kinds.update({(*mode, *rest): reason for mode in modes})
        values = tuple(each if isinstance(each, (torch.Tensor, *CONSTANTS)) else None for each in example.values)
        self.last_example = replace(example, values=values)

    @interruptible
    def discover(self, module: nn.Module, example: Example) -> Decline | None:
        """Find the expert loop that an example call reaches, and register a fused replacement for it.

        Return the `Decline` if that fails, or else None.
        """
        with one_at_a_time, collecting_afterwards():
            try:
                self._count_analysis()
                self.add(module, located := discover(module, example, self.outline))
            except Decline as decline:
                self.remember(module, example, None, decline.described)
                return type(decline)(decline.reason, decline.source)  # without its traceback
            self.remember(module, example, located)
            return None

    def learn_function(self, module: nn.Module, function: types.FunctionType) -> None:
        """Mark a new or changed function that a block calls as examined, after searching the block for its loop again.

        Nothing is done once the limit on the number of analyses has been reached.
        """
        with one_at_a_time:
            if not self.outline.knows(function) and self._analyses < MAX_ANALYSES:
                if self.last_example and not vars(module).get(ROUTER_FUSION):
                    self.discover(module, self.last_example.now(self.last_example.device, torch.is_grad_enabled()))
                self.router_fusion_kinds.clear()
                self.outline.leave_as_it_is(function)

    def adapt(self, module: nn.Module, run: LoopSite, values: Values, keywords: Keywords) -> str:
        """Build and register a fused replacement for an expert loop, for inputs that none of its present ones accepts.

        Return why that failed, or "" on success.
        """
        if problem := why_not_now(values):
            return problem
        fitted = ((site, site.example.refitted(values, keywords)) for site in run.forms)
        site, example = next(((site, example) for site, example in fitted if example), (run.site, None))
        if example is None:
            return "its loop is given other kinds of value than those that were analysed"
        example = example.now(values[example.main].device, torch.is_grad_enabled())
        key = run.number, call_fingerprint(module, example)
        with one_at_a_time:
            fits = (plan.guard(module, values, keywords) is not None for plan in run.plain_plans)
            if key in self._reasons or any(fits):
                return self._reasons.get(key, "")  # or another thread has just made one
            if self._analyses >= MAX_ANALYSES:
                return _CHANGES_TOO_OFTEN
            with collecting_afterwards():
                try:
                    self._count_analysis()
                    plan = interruptible(new_plan)(module, site, example)
                    if plan.guard(module, values, keywords) is None:
                        raise Decline(_why_unfit(module, values))
                except Decline as decline:
                    return self._reasons.setdefault(key, decline.described)
            run.add(plan)
            return ""

    def why_missed(self, module: nn.Module, values: Values, keywords: Keywords) -> str:
        """Return why a block's call that reached no known expert loop ran its experts unfused.

        Return "" if it ran none, as in LayerDrop, or cannot be analysed. A loop that is newly found here is fused for
        later calls.
        """
        if why_not_now(values) or (example := example_of(values, keywords)) is None:
            return ""
        kind = kind_of(module, values, keywords, example.grad)
        settings = tuple(each for each in vars(module).values() if isinstance(each, (bool, str)))
        key = kind, settings, example.tokens.bit_length()
        with one_at_a_time:
            if key not in self._reasons and self._analyses < MAX_ANALYSES:
                sites = [run.site for run in self.outline.runs.values() if run.forms]
                with collecting_afterwards():
                    runs_elsewhere = interruptible(runs_experts_elsewhere)(as_before(module), example, sites)
                if not runs_elsewhere:
                    self._reasons[key] = self.outline.kinds.get(kind, "") if not sites else ""
                elif decline := self.outline.kinds.get(kind) or self.discover(module, example):
                    self._reasons[key] = decline if isinstance(decline, str) else decline.described
                elif len(sites) < sum(bool(run.forms) for run in self.outline.runs.values()):
                    return "it has come to run its experts in other code, which is fused from the next call on"
                else:
                    self._reasons[key] = "for these inputs, it runs its experts in other code than the fused loop"
            return self._reasons.get(key, "")

    def distinct_members(self) -> list[nn.Module]:
        """Return the rewritten blocks of one class, keeping one for each distinct structure and settings."""
        fingerprints = Fingerprints()
        return list({fingerprints.of(member): member for member in self.members.values()}.values())

    def shelve(self, value: Any) -> str:
        """Store a value in a new attribute of the namespace `shelf`, for Dynamo to read, and return that name.

        Each value gets an attribute of its own that is never changed, so Dynamo's guards on it keep passing.
        """
        name = f"item{id(value)}"
        setattr(self.shelf, name, value)
        return name

    def announce(self, class_name: str, reason: str) -> None:
        """Warn, once for each reason, that a block runs its original forward. In strict mode, raise instead."""
        refuse_if_strict(class_name, reason)
        if (message := f"moe-compiler runs the original {class_name}.forward: {reason}") not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=5)

    def _count_analysis(self) -> None:
        self._analyses += 1
        if self._analyses > MAX_ANALYSES:
            raise Unexamined(_CHANGES_TOO_OFTEN)


def kind_of(module: nn.Module, values: Values, keywords: Keywords, grad: bool) -> tuple[Any, ...]:
    """Return a call's kind: its training and grad modes, whether a container has the weights, and its arguments' ranks.

    Calls of one kind are expected to reach the same expert loop, with values of the same ranks.
    """
    ranks = [value.dim() if isinstance(value, torch.Tensor) else type(value) for value in values]
    return module.training, grad, STORE in module._modules, keywords, *ranks


def example_of(values: Values, keywords: Keywords) -> Example | None:
    """Return a record of a forward's arguments, device and grad mode for tracing, or None if the call has no tokens."""
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    example = Example.of(values, keywords, tensors[0].device, torch.is_grad_enabled())
    return example if example.main_index is not None and example.tokens else None


def why_not_now(values: Values) -> str:
    """Return why a call with these arguments cannot be analysed right now, or "" if it can."""
    first = next((value for value in values if isinstance(value, torch.Tensor)), None)
    is_plain = type(first) in (torch.Tensor, nn.Parameter) and not is_transformed() and not torch.jit.is_tracing()
    if first is None or not is_plain:
        return "it has no plan for these arguments, and can make one only from plain tensors"
    if is_capturing(first):
        return "it has no plan for these arguments, and cannot make one while a CUDA graph is captured"
    return ""


def _why_unfit(module: nn.Module, values: Values) -> str:
    """Return the likely reason why a new plan's guard rejects the very call that the plan was made for."""
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    if STORE in module._modules:
        return "its experts are no longer those whose weights were stored"
    if len({tensor.device for tensor in (*tensors, *module.parameters())}) > 1:
        return "its loop's inputs and its experts' weights are not on one device"
    return "its loop's inputs are not plain tensors, or share memory, or have a layout that it asks about"
