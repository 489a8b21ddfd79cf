"""Get a plan for a call of a module: one that a like module has already, or a new one."""

from __future__ import annotations

import functools
import re
from collections.abc import Hashable
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from .crosscheck import crosscheck
from .lowering.adapters import state_of
from .lowering.capture.forwards import is_adapter, original_forward, picks_implementation
from .lowering.decline import Decline, declining
from .lowering.detect import Extent
from .lowering.example import CONSTANTS, Example
from .lowering.paths import Path
from .lowering.plan import Ops, Plan, lower_block
from .ops import run_experts
from .routing import run_router
from .stores import as_before

MAX_PLANS_PER_CLASS = 64


def known_plan(
    module: nn.Module, values: tuple[Any, ...], keywords: tuple[str, ...], extent: Extent = Extent.EXPERTS
) -> Plan | None:
    return next((plan for plan in _plans_of(module, extent) if plan.guard(module, values, keywords) is not None), None)


def new_plan(module: nn.Module, example: Example, extent: Extent = Extent.EXPERTS, block: Path = ()) -> Plan:
    """Raises `Decline`, whatever went wrong."""
    with as_before(module):
        plan = lower_block(module, example, Ops(run_experts, run_router), extent, block)
        with declining(Decline):
            crosscheck(module, example, plan)
    plans = _plans_of(module, extent)
    plans[:] = [plan, *plans[: MAX_PLANS_PER_CLASS - 1]]
    return plan


def _plans_of(module: nn.Module, extent: Extent) -> list[Plan]:
    cls: Any = getattr(type(module), "_moe_compiler_original", type(module))
    return _plans_for(cls, original_forward(cls), extent)


@functools.lru_cache(maxsize=256)
def _plans_for(cls: type, forward: Any, extent: Extent) -> list[Plan]:
    return []


class Fingerprints(dict[int, Hashable]):
    """Modules with equal fingerprints are taken to decline alike. Never used to decide that one fuses."""

    def of(self, module: nn.Module) -> Hashable:
        if id(module) not in self:
            cls: Any = type(module)
            tensors = [(name, t) for name, t in (module._parameters | module._buffers).items() if t is not None]
            settings = {name: value for name, value in vars(module).items() if isinstance(value, CONSTANTS)}
            parts = (
                (cls.__module__, cls.__qualname__, id(cls.forward)),
                tuple((name, type(t), t.shape, t.dtype, t.device) for name, t in tensors if not is_lazy(t)),
                tuple((name, self.of(child)) for name, child in module._modules.items() if child is not None),
                tuple(setting for setting in settings.items() if not _LAYER_NUMBER.search(setting[0])),
                (
                    bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks),
                    "forward" in vars(module),
                ),
                is_adapter(cls) and state_of(module),
                picks_implementation(cls) and vars(module)["config"]._experts_implementation,
            )
            self[id(module)] = hash(parts)
        return self[id(module)]


_LAYER_NUMBER = re.compile("layer_?(id|num|ind)")


def call_fingerprint(module: nn.Module, example: Example) -> Hashable:
    def describe(value: Any) -> object:
        if isinstance(value, torch.Tensor):
            return value.dtype, value.dim(), value.shape[example.token_axes(value) :]
        return value if isinstance(value, CONSTANTS) else type(value)

    hooks = bool(nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks)
    modes = (example.keywords, example.device, example.grad, example.autocast, hooks)
    return Fingerprints().of(module), tuple(map(describe, example.values)), modes
