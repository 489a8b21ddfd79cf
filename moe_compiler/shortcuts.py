"""Plans that fuse the router too, and for a few tokens a shared expert. They are for inference on kernels.

A shortcut is a plan like any other, for the module that calls both the router and the experts. Where none applies, that
module's own forward runs and reaches the experts' plan, so nothing falls back: the reasons are logged, not warned of.
"""

from __future__ import annotations

import logging
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from .examples import invent, largest_weight
from .kernels import interpreting, why_no_kernels
from .lowering.decline import Decline, Unexamined, declining
from .lowering.detect import Extent
from .lowering.example import Example, autocast_of
from .lowering.paths import Item
from .lowering.plan import Plan
from .planner import known_plan, new_plan
from .torch_state import constant_when_compiling, is_transformed

_log = logging.getLogger("moe_compiler")


def can_take_shortcuts(x: torch.Tensor) -> bool:
    """An exported program is to run anywhere, so it keeps the model's own router."""
    return (x.is_cuda or _interpreting()) and not torch.compiler.is_exporting() and not is_transformed()


@constant_when_compiling
def _interpreting() -> bool:
    return interpreting()


@dataclass
class Shortcuts:
    plans: list[Plan] = field(default_factory=list)  # those with a shared expert first
    _tried: set[Hashable] = field(default_factory=set)

    def prepare(self, module: nn.Module, holder: str, values: tuple[Any, ...], keywords: tuple[str, ...]) -> None:
        """Make the plans for this kind of call, unless that has been tried. `holder` is the child with the experts."""
        x = values[0]
        kind = (x.dtype, x.device.type, x.dim(), len(values), module.training, autocast_of(x.device))
        if kind in self._tried or not x.numel() or type(x) is not torch.Tensor:
            return
        if x.is_cuda and torch.cuda.is_current_stream_capturing():
            return
        self._tried.add(kind)
        if why_no_kernels(x.dtype, x.device):
            return
        example = Example.of(values, keywords, x.device, torch.is_grad_enabled())
        has_router = self._add(module, holder, example, Extent.ROUTER)
        self._add(module, holder, example, Extent.SHARED_EXPERT | (Extent.ROUTER if has_router else Extent.EXPERTS))
        self.plans.sort(key=lambda plan: not plan.spec.shared)

    def prepare_ahead(self, module: nn.Module, holder: str) -> None:
        weight = largest_weight(module)
        if not self._tried and not module.training and can_take_shortcuts(weight):
            with suppress(Decline), declining(Unexamined), torch.no_grad():
                blank = invent(module, None).blank(weight.device)
                self.prepare(module, holder, blank.values, blank.keywords)

    def _add(self, module: nn.Module, holder: str, example: Example, extent: Extent) -> bool:
        try:
            blank = example.blank(example.device)
            block = ("_modules", Item(holder)) if holder else ()
            plan = known_plan(module, blank.values, blank.keywords, extent) or new_plan(module, example, extent, block)
            if plan.adapters:
                raise Decline("its experts have adapters")
        except Decline as decline:
            _log.info("%s is not fused with its %s: %s", type(module).__name__, _describe(extent), decline.described)
            return False
        _log.info("%s is fused with its %s", type(module).__name__, _describe(extent))
        self.plans.append(plan)
        return True


def _describe(extent: Extent) -> str:
    names = {Extent.ROUTER: "router", Extent.SHARED_EXPERT: "shared expert"}
    return " and ".join(name for part, name in names.items() if part in extent)
