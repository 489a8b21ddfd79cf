"""Records the loop sites of one class of blocks, their plans, and the patched functions that lead to them."""

from __future__ import annotations

import inspect
import types
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from typing import Any

from ..lowering.decline import Decline
from ..lowering.example import parameter_names
from ..lowering.outline import Site
from ..lowering.outline.sites import encloses
from ..lowering.outline.source import source_of
from ..lowering.outline.splice import Switch, patch_function
from ..lowering.outline.statements import Position
from ..lowering.plan.block import Plan


@dataclass(eq=False)
class LoopSite:
    """The statements, or the whole function, that hold an expert loop, with the plans that may replace them."""

    site: Site
    number: int
    forms: list[Site] = field(default_factory=list)  # the site with each form of inputs seen, the latest first
    plans: tuple[Plan, ...] = ()  # in the order in which a call tries them: those that fuse most come first
    holds_another: bool = False  # some of its statements are a loop site too, which serves the calls that it cannot

    @property
    def plain_plans(self) -> list[Plan]:
        """Return this expert loop's fused replacements that cover only the experts, and no router or shared expert."""
        return [plan for plan in self.plans if not plan.fuses_router]

    def add(self, plan: Plan) -> None:
        plans = dict.fromkeys([*self.plans, plan])
        self.plans = tuple(sorted(plans, key=lambda each: (not each.spec.shared, not each.fuses_router)))

    def drop(self, stale: Collection[Plan]) -> None:
        """Remove plans that calls are unlikely to need again, so that their guards are no longer tried."""
        self.plans = tuple(plan for plan in self.plans if plan not in stale)


@dataclass(frozen=True)
class PatchedFunction:
    """The replacement for one of the user's functions. It is valid while that keeps its code and defaults."""

    code: types.CodeType
    defaults: Any
    spliced: types.FunctionType | None = None  # a copy that calls `enter` and `follow`, if the function needs one
    whole: LoopSite | None = None  # set if the whole function is a loop site
    names: tuple[str, ...] = ()  # the function's parameter names, if `whole` is set


class Outline:
    """The loop sites of one class of blocks, and the patched copies of the functions that lead to them."""

    def __init__(self, enter: Callable[..., Any], follow: Callable[..., Any]) -> None:
        """Create an empty record of a block class's expert loops, and of the patched functions that reach them.

        Patched functions call `enter` in place of a loop, and `follow` for each call that leads to one.
        """
        self._enter, self._follow = enter, follow
        self.loops: dict[Hashable, LoopSite] = {}
        self.patched_functions: dict[Any, PatchedFunction] = {}
        self._calls: dict[Any, set[Position]] = defaultdict(set)  # the calls that lead to a site, by (function, code)

    def add(self, site: Site, plan: Plan) -> None:
        """Register `plan` as a fused replacement for an expert loop, and patch copies of the functions that reach it.

        Raises `Decline` if the loop's statements, `site`, overlap others that are fused already.
        """
        is_new = site.key not in self.loops
        loop = self.loops.setdefault(site.key, LoopSite(site, len(self.loops)))
        for function, end in site.calls:
            is_new |= end not in self._calls[function, function.__code__]
            self._calls[function, function.__code__].add(end)
        functions = [site.function, *(function for function, _ in site.calls)]
        try:
            patched_functions = {
                function: self._patch(function) for function in functions if is_new or not self.knows(function)
            }
        except LookupError:
            del self.loops[site.key]
            raise Decline("its statements overlap others that are fused") from None
        if not plan.fuses_router:
            loop.forms[:] = [site, *(each for each in loop.forms if each.example.growth != site.example.growth)]
        loop.add(plan)
        self.patched_functions.update(patched_functions)
        plain = self.plain_loops
        for outer in plain:
            outer.holds_another = any(encloses(outer.site, inner.site) for inner in plain)

    @property
    def plain_loops(self) -> list[LoopSite]:
        """Return the loop sites that have been fused for their experts alone, and not only with a router."""
        return [loop for loop in self.loops.values() if loop.forms]

    def loop(self, number: int) -> LoopSite:
        """Return the record of the expert loop with this number: its statements, and their fused replacements."""
        return next(loop for loop in self.loops.values() if loop.number == number)

    def knows(self, function: types.FunctionType) -> bool:
        """Tell whether a function has been examined for expert loops since its code or defaults last changed."""
        patched = self.patched_functions.get(function)
        return patched is not None and patched.code is function.__code__ and patched.defaults is function.__defaults__

    def leave_as_it_is(self, function: Any) -> None:
        """Mark a function as examined for expert loops, if it is not yet, so that its calls start no new analysis."""
        if not self.knows(function):
            self.patched_functions[function] = self._patch(function)

    def _patch(self, function: types.FunctionType) -> PatchedFunction:
        """Return a record with a copy of a function that intercepts its expert loops, and calls that lead to any.

        No copy is made if there is nothing to intercept, or if the loop is the whole function, which is just noted.
        """
        code = function.__code__
        loops = [loop for loop in self.loops.values() if loop.site.function is function and loop.site.code is code]
        switches = [
            Switch(site.statements, site.inputs, site.outputs, loop) for loop in loops if (site := loop.site).statements
        ]
        calls, whole = self._calls.get((function, code), ()), [loop for loop in loops if not loop.site.statements]
        source = source_of(function) if switches or calls else None
        spliced = patch_function(function, source, switches, calls, self._enter, self._follow) if source else None
        names = parameter_names(function) if whole and inspect.signature(function).parameters else ()
        return PatchedFunction(code, function.__defaults__, spliced, whole[0] if whole else None, names)
