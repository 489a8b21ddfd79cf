"""Makes shallow copies of a module's tree, which an analysis may adjust while other threads call the module itself."""

from __future__ import annotations

import types
from contextlib import suppress
from typing import Any

from torch import nn

from ..lowering.capture.forwards import STANDS_FOR
from ..lowering.paths import REGISTRIES
from ..stores import STORE, owner_of, registry_of, store_of


def replica(module: nn.Module, made: dict[int, nn.Module] | None = None) -> nn.Module:
    """Return a copy of the module's tree, with new module objects that share all tensors and other attributes."""
    made = {} if made is None else made
    if id(module) not in made and isinstance(module._modules, dict):  # a scripted module's are not
        copy = made[id(module)] = object.__new__(type(module))
        attributes = vars(copy)
        attributes.update(vars(module), **{STANDS_FOR: real(module)})
        attributes.update({registry: dict(attributes[registry]) for registry in REGISTRIES})
        copy._modules.update({name: replica(child, made) for name, child in copy._modules.items() if child is not None})
        for name, value in attributes.items():
            if isinstance(value, types.MethodType) and value.__self__ is module:
                attributes[name] = types.MethodType(value.__func__, copy)
    return made.get(id(module), module)


def real(module: nn.Module) -> nn.Module:
    """Return the module that a replica was copied from, or the module itself if it is no replica."""
    return vars(module).get(STANDS_FOR, module)


def in_eval_mode(module: nn.Module) -> nn.Module:
    """Return a replica of the module with `training` set to False throughout.

    Only the flag is set, since a model's own `train()` may do more, such as merging adapters.
    """
    made: dict[int, nn.Module] = {}
    copy = replica(module, made)
    for each in made.values():
        each.training = False
    return copy


def as_before(model: nn.Module) -> nn.Module:
    """Return the model as it was before any expert weights moved into weight containers, for analysis.

    That is the model itself if it has no container. Otherwise it is a shallow copy with no containers, and with meta
    tensors in place of the original weights.
    """
    if all(store_of(module) is None for module in model.modules()):
        return model
    model = replica(model)
    for block in [module for module in model.modules() if store_of(module) is not None]:
        store: Any = block._modules.pop(STORE)
        for name, tensor in store.originals().items():
            with suppress(AttributeError):  # the user has removed this expert
                owner, key = owner_of(block, name)
                vars(owner).pop(key, None)  # the tensor that dequantises it
                registry = registry_of(owner, key)
                registry[key] = nn.Parameter(tensor) if registry.get(key) is None else registry[key]
    return model
