"""Tells whether a block's expert weights can leave their modules for a weight container, and under which names."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..lowering import diffusers, zero3
from ..lowering.outline import Located
from ..lowering.paths import dotted
from ..lowering.peft import name_past_adapters
from ..lowering.plan.block import Plan
from ..stores import slot_of


def names_of(block: nn.Module, plan: Plan) -> list[str]:
    """Return the dotted names, within a block, of the expert weights that its fused code reads.

    PEFT's `base_layer` is left out of the names.
    """
    return [name_past_adapters(block, dotted(path)) for path in plan.tensors]


def why_irreplaceable(model: nn.Module, block: nn.Module, located: Located) -> str:
    """Return why the experts' weights cannot move from the block into a weight container, or "" if they can."""
    plan, names = located.plan, names_of(block, located.plan)
    if name := next((name for name in names if not _is_registered(block, name)), None):
        return f"`{name}` is neither a parameter nor a buffer"
    if zero3.is_wrapped(block):
        return "DeepSpeed's engine holds its weights: call `deepspeed.initialize` afterwards"
    for name in names:
        registry, key = slot_of(block, name)
        if type(registry[key]).__name__ == "DTensor":
            return f"`{name}` is sharded already"
    if plan.shares_weights or located.site.leaves_weights_in_use:
        return "code outside its experts uses their weights too"
    if any(_offloads(module) for module in [*block.modules(), *_around(model, block)]):
        return "its experts are offloaded"
    if any(map(diffusers.moves_weights, block.modules())):
        return "diffusers' hooks offload or cast its weights"
    slots = {(id(registry), key): name for name in names for registry, key in [slot_of(block, name)]}
    owners = {
        _identity(tensor): name
        for name in names
        for registry, key in [slot_of(block, name)]
        if (tensor := registry[key]) is not None
    }
    for path, registry, is_inside in _registries(model, block):
        for key, tensor in registry.items():
            is_own = is_inside and (id(registry), key) in slots
            if tensor is not None and not is_own and (name := owners.get(_identity(tensor))):
                return f"`{name}` is shared with `{path}{key}`"
    return ""


def _identity(tensor: Tensor) -> Hashable:
    """Return a key that is equal for tensors that start at the same address. A tensor with no address gets its `id`."""
    has_address = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_meta
    return (tensor.device, tensor.data_ptr()) if has_address and tensor.numel() else id(tensor)


def _registries(module: nn.Module, block: nn.Module, path: str = "", is_inside: bool = False) -> Iterator[Any]:
    """Yield (path, dict, is_inside) for the parameter dict and the buffer dict of each module in the tree.

    A shared module comes once for each path to it. `is_inside` tells whether that path leads through the block.
    """
    is_inside |= module is block
    yield from ((path, registry, is_inside) for registry in (module._parameters, module._buffers))
    for name, child in module._modules.items():
        if child is not None:
            yield from _registries(child, block, f"{path}{name}.", is_inside)


def _around(model: nn.Module, block: nn.Module) -> list[nn.Module]:
    """Return the modules that contain the block and whose accelerate hooks place all their submodules on devices."""
    placing = (
        each for each in model.modules() if any(getattr(h, "place_submodules", False) for h in _accelerate_hooks(each))
    )
    return [module for module in placing if any(each is block for each in module.modules())]


def _offloads(module: nn.Module) -> bool:
    return any(getattr(hook, "offload", False) for hook in _accelerate_hooks(module))


def _accelerate_hooks(module: nn.Module) -> list[Any]:
    """Return the accelerate hooks that are attached to a module, or `[None]` if there are none."""
    hook = vars(module).get("_hf_hook")
    return list(getattr(hook, "hooks", [hook]))


def _is_registered(block: nn.Module, name: str) -> bool:
    """Tell whether a dotted name leads to a parameter or a buffer of the block.

    The plan's path to the tensor does not show this: a plan made for plain attributes also fits a similar block that
    has parameters.
    """
    try:
        registry, key = slot_of(block, name)
    except AttributeError:
        return False
    return key in registry
