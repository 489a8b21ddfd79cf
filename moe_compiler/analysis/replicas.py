"""Makes shallow copies of a module's tree, which an analysis may adjust while other threads call the module itself."""

from __future__ import annotations

import types
from contextlib import suppress
from typing import Any

from torch import nn

from ..lowering import diffusers, zero3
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
        # Under ZeRO-3, looking a parameter up by its name would gather it.
        attributes.update({registry: dict(attributes[registry].items()) for registry in REGISTRIES})
        copy._modules.update({name: replica(child, made) for name, child in copy._modules.items() if child is not None})
        for name, value in attributes.items():
            if isinstance(value, types.MethodType) and value.__self__ is module:
                attributes[name] = types.MethodType(value.__func__, copy)
    return made.get(id(module), module)


def real(module: nn.Module) -> nn.Module:
    """Return the module that a replica was copied from, or the module itself if it is no replica."""
    return vars(module).get(STANDS_FOR, module)


def in_mode(module: nn.Module, training: bool) -> nn.Module:
    """Return a replica of the module with `training` set throughout.

    Only the flag is set, since a model's own `train()` may do more, such as merging adapters.
    """
    made: dict[int, nn.Module] = {}
    copy = replica(module, made)
    for each in made.values():
        each.training = training
    return copy


def is_fsdp(cls: type) -> bool:
    """Tell whether a class is, or derives from, the one that `fully_shard` gives a module."""
    return any(base.__name__ == "FSDPModule" for base in cls.__mro__)


def drop_fsdp_class(copy: nn.Module) -> None:
    """Give a replica the class that its module had before `fully_shard`, which makes a new class for each module."""
    copy.__class__ = next(cls for cls in type(copy).__mro__ if issubclass(cls, nn.Module) and not is_fsdp(cls))


def as_before(model: nn.Module) -> nn.Module:
    """Return the model as it was before any expert weights moved into weight containers, for analysis.

    That is the model itself if it has no container. Otherwise it is a shallow copy with no containers, and with meta
    tensors in place of the original weights. That copy also lacks ZeRO-3's changes, and FSDP's class at its root.
    A model with no container is copied too if diffusers' hooks offload or cast its weights, and loses those hooks.
    """
    is_partitioned = zero3.has_changed(model)
    has_stores = any(store_of(module) is not None for module in model.modules())
    is_hooked = not has_stores and any(map(diffusers.is_wrapped, model.modules()))
    if not (is_partitioned or is_fsdp(type(model)) or has_stores or is_hooked):
        return model
    model = replica(model)
    for layer in filter(diffusers.is_wrapped, model.modules() if is_hooked else ()):
        diffusers.undo_on_replica(layer)
    drop_fsdp_class(model)
    for module in model.modules() if is_partitioned else ():
        zero3.undo_on_replica(module)
    for block in [module for module in model.modules() if store_of(module) is not None]:
        store: Any = block._modules.pop(STORE)
        for name, tensor in store.originals().items():
            with suppress(AttributeError):  # the user has removed this expert
                owner, key = owner_of(block, name)
                vars(owner).pop(key, None)  # the tensor that dequantises it
                registry = registry_of(owner, key)
                registry[key] = nn.Parameter(tensor) if registry.get(key) is None else registry[key]
    return model
