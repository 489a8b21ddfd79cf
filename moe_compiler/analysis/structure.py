"""Tells from a module's names and shapes alone whether it holds experts.

That decides only what becomes of a module in which no expert loop is found: whether it is reported, and left to be
analysed at its first call. No block is fused or declined by its names.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from ..lowering.example import parameter_names
from ..lowering.marks import original_forward
from ..lowering.paths import listed_modules

MAX_MATRICES = 3  # in an expert that no name marks as one
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
_MOE = re.compile("[Ee]xpert|MoE|Moe|MOE|(?<![a-z])moe")
_COUNTS = re.compile("per_expert|expert_(size|count|freq)|^counts$|group_sizes")
_ROUTER = re.compile("rout|switch|select|^wg$|gat(e|ing)(?!_(up|proj|bias))", re.IGNORECASE)


def looks_like_experts(module: nn.Module, name: str = "", parent: nn.Module | None = None) -> bool:
    """Tell whether a module holds a set of like weights or layers that a name, or a router beside it, marks as experts.

    `name` is what `parent` calls the module.
    """
    class_name = type(module).__name__
    is_named = _names_experts(class_name) or _names_experts(name)
    if class_name.endswith("Experts") and _names_experts(class_name):
        return True
    if takes_counts(module) and holds_only_experts(module) and _matrices(module):
        return True
    for attribute, stack in _stacks(module):
        has_router = len(stack) < max(stack.shape) and len(stack) in _router_widths(module) | _router_widths(parent)
        if is_named or _names_experts(attribute) or has_router:
            return True
    held = Counter(attribute for attribute, *_ in listed_modules(module))
    held.update({attribute: len(each) for attribute, each in module.named_children() if isinstance(each, _CONTAINERS)})
    if any(
        count > 1 and "expert" in attribute.lower() and _names_experts(attribute) for attribute, count in held.items()
    ):
        return True
    names_several = "expert" in class_name.lower() and not class_name.endswith("Expert")  # one may list its layers
    for layers in _lists_of_like_layers(module):
        has_router, is_small = len(layers) in _router_widths(module), _is_small(next(layers.children()))
        if (has_router and (is_small or _names_experts(class_name))) or (is_small and names_several):
            return True
    return False


def takes_counts(module: nn.Module) -> bool:
    """Tell whether the second argument of a module's forward is named as the counts of rows sorted by expert are."""
    return any(map(_COUNTS.search, parameter_names(original_forward(type(module)))[1:2]))


def numbers_of_experts(module: nn.Module) -> set[int]:
    """Return the lengths of a module's stacks of matrices, and of its lists of like layers."""
    return {len(stack) for _, stack in _stacks(module)} | set(map(len, _lists_of_like_layers(module)))


def holds_only_experts(module: nn.Module) -> bool:
    """Tell whether a module has no layer with a matrix outside its lists, so that its caller must hold the router.

    Its own parameters may be stacks, or their biases, but no matrix that is named as a router is.
    """
    layers = (child for child in module.children() if not isinstance(child, _CONTAINERS))
    own = (name for name, each in module.named_parameters(recurse=False) if not is_lazy(each) and each.dim() == 2)
    return not any(map(_matrices, layers)) and not any(map(_ROUTER.search, own))


def _names_experts(name: str) -> bool:
    return bool(_MOE.search(name)) and "shared" not in name.lower()


def _matrices(module: nn.Module) -> list[torch.Tensor]:
    return [each for each in module.parameters() if not is_lazy(each) and each.dim() >= 2]


def _is_small(module: nn.Module) -> bool:
    return len(_matrices(module)) <= MAX_MATRICES


def _stacks(module: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the module's own parameters that may be a matrix for each expert, with their names."""
    for name, each in () if isinstance(module, nn.modules.conv._ConvNd) else module._parameters.items():
        if each is not None and not is_lazy(each) and each.dim() == 3 and min(each.shape) > 1 and "embed" not in name:
            yield name, each


def _lists_of_like_layers(module: nn.Module) -> Iterator[nn.ModuleList | nn.ModuleDict]:
    for child in module.children():
        is_list = isinstance(child, (nn.ModuleList, nn.ModuleDict)) and len(child) > 1
        if is_list and len(set(map(type, child.children()))) == 1 and _matrices(next(child.children())):
            yield child  # type: ignore[misc]


def _router_widths(module: nn.Module | None) -> set[int]:
    """Return the numbers of logits that the module's linear layers, and whatever it names as a router, could give."""
    if module is None:
        return set()
    widths = {child.out_features for child in module.children() if isinstance(child, nn.Linear)}
    own = [each for name, each in module.named_parameters(recurse=False) if _ROUTER.search(name) and not is_lazy(each)]
    routers = [child for name, child in module.named_children() if _ROUTER.search(name)]
    matrices = [*own, *(matrix for router in routers for matrix in _matrices(router))]
    return widths | {size for matrix in matrices if matrix.dim() == 2 for size in matrix.shape}
