"""Prefers loop sites whose plans outlast a call, to those that read a setting which each call changes."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

from torch import nn
from torch.fx import Node

from moe_compiler.lowering.capture.trace import Trace, assignment, facts
from moe_compiler.lowering.decline import Impure
from moe_compiler.lowering.outline.sites import Site
from moe_compiler.lowering.paths import Path, dotted, resolve
from moe_compiler.lowering.plan.block import Plan


class LastingPlans:
    """Passes over the plans whose guards test a number that the block's forward updates, such as a temperature.

    A shorter span of statements may leave that number to the user's code. If none does, `passed_over` has the plans,
    which serve once the number has settled.
    """

    def __init__(self, module: nn.Module, trace: Trace, plan_for: Callable[[Site], Plan]) -> None:
        """Find the numbers that `trace`, which is of the whole forward, first reads and then gives another value."""
        self._plan_for = plan_for
        self.passed_over: list[tuple[Site, Plan]] = []
        self._updates: dict[Path, Node] = {}
        reads = {read.path for read in trace.seen.reads if not read.written_by}
        for node in trace.graph.nodes:
            if node.target is assignment and (path := facts(node).path) and path in reads:
                with suppress(AttributeError, LookupError):  # the trace may have made it
                    is_number = all(type(each) in (int, float) for each in (node.args[0], resolve(module, path)))
                    if is_number and node.args[0] != resolve(module, path):
                        self._updates[path] = node

    def plan_for(self, site: Site) -> Plan:
        """Return the plan for a loop site, or raise `Impure` if the next call would fail its guard."""
        plan = self._plan_for(site)
        for path in filter(self._updates.__contains__, plan.settings):
            self.passed_over.append((site, plan))
            raise Impure(f"each call changes `{dotted(path)}`", facts(self._updates[path]).source)
        return plan
