"""Provides `status`, which reports how a rewritten model's calls have run."""

from __future__ import annotations

from dataclasses import dataclass

from torch import nn

from .api import check_model, unwrapped
from .calls.keys import STATE
from .calls.plans import ROUTER_FUSION
from .calls.state import Tally
from .install import replaced_forward
from .lowering.paths import child_of
from .lowering.peft import base_layer, wrapped_layer
from .offloading.store import OffloadedWeights
from .stores import store_of


@dataclass(frozen=True)
class BlockStatus:
    """How many calls of one rewritten block ran fused, how many did not, and why."""

    fused: int  # eager calls only, since compiled graphs cannot count their calls
    unfused: int
    reasons: dict[str, int]  # for the calls that were not fused
    compiled: tuple[str, ...]  # "fused", or why not, for the graphs that were compiled for blocks of this class
    replaced_by: str | None  # the function that has taken the place of our forward, if any
    # For offloaded experts, in calls of a few tokens, compiled or not: the experts that the cache held or lacked.
    cache_hits: int = 0
    cache_misses: int = 0

    def __str__(self) -> str:
        lines = [f"{self.fused} fused, {self.unfused} not"]
        lines += [f"{count}: {reason}" for reason, count in self.reasons.items()]
        lines += [f"compiled: {each}" for each in self.compiled]
        if lookups := self.cache_hits + self.cache_misses:
            lines.append(f"cache: {self.cache_hits} hits, {self.cache_misses} misses ({self.cache_hits / lookups:.0%})")
        if self.replaced_by:
            lines.append(f"its forward was replaced by {self.replaced_by}, which may go around the fused one")
        return "\n    ".join(lines)


class Status(dict[str, BlockStatus]):
    """Maps the path of each rewritten block to its `BlockStatus`."""

    def __repr__(self) -> str:
        return "\n".join(f"{path or '(model)'}: {block}" for path, block in self.items()) or "No block is rewritten."


def status(model: nn.Module) -> Status:
    """Return, by the path of each rewritten block, how many calls ran fused, how many did not, and why."""
    check_model(model)
    model = unwrapped(model)
    modules = {path: module for path, module in model.named_modules() if STATE in vars(module)}
    parents = {
        id(child_of(each, vars(each)[ROUTER_FUSION])): each
        for each in modules.values()
        if vars(each).get(ROUTER_FUSION)
    }
    wrapped = {id(wrapped_layer(each)) for each in modules.values()}
    result, silent = Status(), _not_in_charge(list(modules.values()))
    for path, module in modules.items():
        state = vars(module)[STATE]
        tally = state.tallies.get(id(module), Tally())
        if vars(module).get(ROUTER_FUSION) or (id(module) in wrapped | silent and not tally.calls):
            continue  # its calls are counted for its child, its parent or its adapter
        unfused = sum(tally.fallbacks.values())
        compiled = tuple(sorted(reason or "fused" for reason in state.compiled))
        replaced = replaced_forward(module) or replaced_forward(parents.get(id(module), module))
        store = None if id(module) in wrapped else store_of(base_layer(module))  # each cache is counted once
        counts = store.counts() if isinstance(store, OffloadedWeights) else ()
        result[path] = BlockStatus(tally.calls - unfused, unfused, dict(tally.fallbacks), compiled, replaced, *counts)
    return result


def _not_in_charge(modules: list[nn.Module]) -> set[int]:
    """Return the `id` of one of each rewritten block and the rewritten module with its experts, as a waiting block has.

    That is the block if the inner module has been analysed, which happens only if the block cannot fuse.
    """
    silent = set()
    for block in (each for each in modules if not vars(each).get(ROUTER_FUSION) and wrapped_layer(each) is None):
        parts = [each for each in block.modules() if each is not block and STATE in vars(each)]
        if any(vars(part)[STATE].plans.refusals for part in parts):
            silent.add(id(block))
        else:
            silent.update(map(id, parts))
    return silent
