"""Probes an expert loop with ids that repeat within a token, or that name no expert, as padding does."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace

import torch

from moe_compiler.lowering.decline import CannotRun, Decline, Undefined
from moe_compiler.lowering.detect.propose import Provenance
from moe_compiler.lowering.detect.region import tensor
from moe_compiler.lowering.ir.block import MAX_EXPERTS
from moe_compiler.lowering.verify.account import Account
from moe_compiler.lowering.verify.checker import Checker
from moe_compiler.lowering.verify.probes import Probe, joined

MAX_ID_GUESSES = 8


class UnusualIds:
    """Checks a fused block on the repeated and out-of-range ids that its router does not rule out."""

    def __init__(self, checker: Checker, account: Account, usual: Provenance) -> None:
        """Prepare the probes. `usual` is what was seen of the ids before the loop, and excuses undefined results."""
        self._checker, self._account, self._usual = checker, account, usual
        self._candidate, self._routings, self._count = checker.candidate, checker.routings, checker.count
        self._may_repeat = not self._candidate.ids.distinct and checker.top_k > 1
        self._choices = self._candidate.ids.choices or usual.choices or 0  # the ids that the router offers, if known

    def probe(self) -> None:
        """Check the fused block against the loop on all such ids: together first, and one by one if that fails.

        If the loop wraps negative ids, or counts a repeated expert once, the fused block is changed to do the same.
        """
        checker, routings = self._checker, self._routings
        repeats, strays = [routings.repeated()] if self._may_repeat else [], self._strays()
        if (strays or repeats) and not checker.passes(joined([*repeats, *map(routings.stray, strays)])):
            if -1 in strays and self._wraps():
                checker.adjust(ids_wrap=True)
            for probe in repeats:
                self._probe_repeat(probe)
            for value in strays:
                self._probe_stray(value)
        if repeats:
            self._account.most_repeats = checker.top_k
        if repeats and self._account.has_bounds(checker.finder.runs):  # repeats give an expert more pairs than tokens
            with suppress(CannotRun):
                checker.probe(self._excusing(routings.one_expert(6), None))

    def probe_again(self, make: Callable[[int | None], Probe]) -> None:
        """Check the likeliest of those ids on another branch of the loop's code.

        `make` returns a probe for that branch with the given out-of-range id, or with a repeated id if given None.
        """
        for value in [*self._strays()[:MAX_ID_GUESSES], *([None] if self._may_repeat else [])]:
            with suppress(CannotRun):
                self._checker.probe(self._excusing(make(value), value), explains=False)

    def _excusing(self, probe: Probe, stray: int | None) -> Probe:
        """Let a probe of an out-of-range id, or else of a repeat, have undefined results if the router gives none."""
        never_comes = self._usual.distinct if stray is None else self._usual.choices and not self._is_offered(stray)
        return replace(probe, excuses_undefined=bool(never_comes))

    def _is_offered(self, value: int) -> bool:
        return 0 <= value < self._choices

    def _strays(self) -> list[int]:
        """List the ids outside the experts' range that may occur, or that the code or the module's names mention."""
        count, choices, modules = self._count, self._candidate.ids.choices, self._checker.module.modules()
        strays = set(range(count, min(self._choices, 2 * MAX_EXPERTS)))
        names = {name for module in modules for name in [*module._modules.keys(), *module._parameters.keys()]}
        mentioned = self._account.ids_in_code(self._checker.finder.runs) | {count}
        mentioned |= {int(digits) for name in names for digits in re.findall("[0-9]{1,9}", name)}
        strays |= {-2, -1, *(each + step for each in mentioned for step in (-1, 0, 1))}
        limits = torch.iinfo(tensor(self._candidate.region.ids).dtype)
        low, high = (limits.min, limits.max) if choices is None else (0, choices - 1)
        return sorted((each for each in strays if low <= each <= high and not 0 <= each < count), key=abs)

    def _probe_repeat(self, probe: Probe) -> None:
        checker, lenient = self._checker, self._excusing(probe, None)
        if (self._usual.distinct or len(checker.boundary.edges.ids) > 1) and not checker.passes(probe, CannotRun):
            # A loop that relies on a top-k may count a repeated id once. In `out[tokens] += ...` it is the last.
            checker.adjust(kept_repeat="last")
            if not checker.passes(lenient, CannotRun):  # an argmax of flags finds the first
                checker.adjust(kept_repeat="first")
        with suppress(CannotRun):  # if the original fails on a repeated id, it has no result to preserve
            checker.probe(lenient, explains=False)

    def _probe_stray(self, value: int) -> None:
        is_offered = self._is_offered(value)
        try:
            with nullcontext() if is_offered else suppress(CannotRun):
                self._checker.probe(self._excusing(self._routings.stray(value), value), explains=False)
        except Decline as decline:
            # More ids may name experts without matrices, or the same experts again.
            if self._count <= value and (type(decline) is Decline or (is_offered and type(decline) is Undefined)):
                self._checker.offered = self._choices or self._first_unused_id()
            raise

    def _first_unused_id(self) -> int:
        """Guess how many ids the router has, as the first likely id that adds nothing or raises when forced, or else 0.

        The number is likely to be a constant in the code, or one more than a loop's last index.
        """
        constants = [each for each in self._checker.finder.runs[0].constants() if self._count <= each < MAX_EXPERTS]
        constants = [each for each in constants if each + 1 not in constants]
        for value in sorted({*constants, *(each + 1 for each in [self._count, *constants])})[:MAX_ID_GUESSES]:
            if self._checker.passes(self._routings.stray(value), CannotRun):
                return value
        return 0

    def _wraps(self) -> bool:
        """Tell whether the id -1 runs an expert, as it does when it is used as an index and so means the last one."""
        try:
            results = [run.lifted for run in self._checker.trace(self._routings.stray(-1))]
        except Decline:
            return False
        mixtures = (each.mixtures[n] for each in results for n in each.mixture_of[(each.ids == -1).all(1)].tolist())
        return any(mixtures)
