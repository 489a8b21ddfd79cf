"""Defines `State`, which a model's rewritten blocks of one class share: their plans, call counts and warnings."""

from __future__ import annotations

import types
import warnings
from collections import Counter
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

from torch import nn

from ..analysis.planner import Fingerprints
from ..strict import refuse_if_strict
from .keys import STATE
from .plans import PlanCache

states: WeakValueDictionary[str, State] = WeakValueDictionary()  # by key, since Dynamo can pass only constants


@dataclass(eq=False)
class Tally:
    """Counts one block's eager calls and their fallbacks. Calls under torch.compile are not counted."""

    calls: int = 0
    fallbacks: Counter[str] = field(default_factory=Counter)  # by reason


class State:
    """The plans and call counts of a model's rewritten blocks of one class.

    The blocks share one state so that they share plans and compiled graphs, and so that each warning comes once.
    """

    def __init__(self, plans: PlanCache, reduced: tuple[Any, ...]) -> None:
        """Create a state with no blocks. `reduced` is the result of `__reduce__`: what a pickle holds in its place."""
        self.plans, self._reduced = plans, reduced
        self.members: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()
        self.tallies: dict[int, Tally] = {}
        self.of_wrappers: dict[type, State] = {}  # for the PEFT wrappers that are put around these blocks later
        self.compiled: set[str] = set()  # why compiled graphs were not fused, or "" for one that was
        self.shelf = types.SimpleNamespace()  # holds objects for Dynamo to read by name; see `shelve`
        self._warned: set[str] = set()
        self.key = str(id(self))
        states[self.key] = self

    def __deepcopy__(self, memo: dict[int, Any]) -> State:
        return State(self.plans.for_a_copy(), self._reduced)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced  # plans are not pickled, but made again from the code that is present at load time

    def adopt(self, module: nn.Module) -> None:
        """Attach a block to this state, to share its class's plans. A new block's call counts start at 0."""
        if vars(module).get(STATE) is not self or self.members.get(id(module)) is not module:
            self.tallies[id(module)] = Tally()
        vars(module)[STATE] = self
        self.members[id(module)] = module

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
