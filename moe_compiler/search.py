"""Find a model's MoE blocks: from the leaves up, the smallest modules that hold a whole expert loop."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from .examples import could_hold_experts, has_forward, invent, largest_weight
from .install import check_installable
from .lowering.capture.forwards import is_adapter, original_forward
from .lowering.decline import Decline, NoExperts, Unexamined, declining
from .lowering.example import Example, parameter_names
from .lowering.plan import Lowered, Plan
from .planner import Fingerprints, known_plan, new_plan

MAX_CLIMB = 2  # a module that cannot be fused alone may be part of a block so many levels up


@dataclass(frozen=True)
class Finding:
    path: str
    module: nn.Module
    outcome: Lowered | Decline
    example: Example | None = None
    eval_only: bool = False
    climbed: int = 0

    @property
    def is_understood(self) -> bool:
        """Was an expert loop found, whether it fused or not?"""
        return not isinstance(self.outcome, Unexamined)

    @property
    def is_final(self) -> bool:
        """A module that is handed its routing may yet fuse together with its router."""
        if isinstance(self.outcome, Plan) or self.climbed >= MAX_CLIMB:
            return True
        return self.is_understood and len(parameter_names(original_forward(type(self.module)))) == 1


class Search:
    def __init__(self, examples: dict[int, Example]) -> None:
        """`examples`: how modules, by `id`, are known to be called."""
        self._given = examples
        self._fingerprints = Fingerprints()
        self._invented: dict[Hashable, Example] = {}
        self._declined: dict[Hashable, Decline] = {}
        self._visited: set[int] = set()

    def find(self, module: nn.Module, path: str = "", parent: nn.Module | None = None) -> list[Finding]:
        if id(module) in self._visited:
            return []
        self._visited.add(id(module))
        is_candidate = could_hold_experts(module) or (
            has_forward(module) and not is_adapter(type(module)) and _looks_like_experts(module)
        )
        below = [
            finding
            for name, child in module.named_children()
            for finding in self.find(child, f"{path}.{name}" if path else name, module if is_candidate else parent)
        ]
        if any(isinstance(finding.outcome, Plan) and finding.module in module._modules.values() for finding in below):
            # What ran beside the experts and chose none is shared experts.
            below = [
                f for f in below if not (isinstance(f.outcome, NoExperts) and f.module in module._modules.values())
            ]
        if not is_candidate or any(finding.is_final for finding in below):
            return below
        own = self._examine(module, path, parent)
        if own.is_understood:
            return [own]
        if below:
            return [replace(finding, climbed=finding.climbed + 1) for finding in below]
        return [own] if _looks_like_experts(module) else []

    def _examine(self, module: nn.Module, path: str, parent: nn.Module | None) -> Finding:
        try:
            return Finding(path, module, *self._plan(module, parent))
        except Decline as decline:
            finding = Finding(path, module, decline)
        if finding.is_understood and any(child.training for child in module.modules()):
            with suppress(Decline), _in_eval_mode(module):
                return Finding(path, module, *self._plan(module, parent, "eval"), eval_only=True)
        return finding

    def _plan(self, module: nn.Module, parent: nn.Module | None, mode: str = "") -> tuple[Plan, Example]:
        kind = (self._fingerprints.of(module), mode, id(module) in self._given)
        if kind in self._declined:
            raise self._declined[kind]
        try:
            with declining(Unexamined):
                if id(module) not in self._given and kind not in self._invented:
                    self._invented[kind] = invent(module, parent)
                example = self._given.get(id(module)) or self._invented[kind]
                plan = _known_plan(module, example)
            plan = plan or new_plan(module, example)
            check_installable(module)
        except Decline as decline:
            self._declined[kind] = decline
            raise
        return plan, example


def _known_plan(module: nn.Module, example: Example) -> Plan | None:
    device = largest_weight(module).device
    with suppress(Decline), torch.no_grad():
        blank = example.blank(device)
        return known_plan(module, blank.values, blank.keywords)
    return None


@contextmanager
def _in_eval_mode(module: nn.Module) -> Iterator[None]:
    """By the flag alone: a model's own `train()` may do more, such as merging adapters."""
    training = [child for child in module.modules() if child.training]
    for child in training:
        child.training = False
    try:
        yield
    finally:
        for child in training:
            child.training = True


def _looks_like_experts(module: nn.Module) -> bool:
    """Is it worth a line in the report, even if no expert loop is seen in it? Packed weights hide one, for example."""
    own = [parameter for parameter in module._parameters.values() if parameter is not None and not is_lazy(parameter)]
    if any(p.dim() == 3 and min(p.shape) > 1 for p in own) and not isinstance(module, nn.modules.conv._ConvNd):
        return True
    for child in module._modules.values():
        if (
            isinstance(child, (nn.ModuleList, nn.ModuleDict))
            and len(child) > 1
            and len(set(map(type, child.children()))) == 1
        ):
            others = [layer for other in module.children() if other is not child for layer in other.modules()]
            widths = {getattr(layer, "out_features", None) for layer in others}
            widths |= {
                size
                for layer in [module, *others]
                for p in layer.parameters(recurse=False)
                if not is_lazy(p) and p.dim() == 2
                for size in p.shape
            }
            is_small = (
                sum(parameter.dim() >= 2 for parameter in next(child.children()).parameters() if not is_lazy(parameter))
                <= 3
            )
            if is_small and (len(child) in widths or "expert" in type(module).__name__.lower()):
                return True
    return False
