"""Tells quantised blocks whether their model has adapters, so that all its calls round their activations alike.

Calls with gradients or LoRA never round their tokens to 8 bits. DPO and GRPO compare such a call with one that has
neither, so a model that has adapters anywhere, or is in training mode, never rounds them. A block cannot see the rest
of its model, so its weight container has a flag, which is set here as adapters come and go.
"""

from __future__ import annotations

import sys
from weakref import WeakValueDictionary

from torch import nn

from ..lowering.paths import child_of
from ..lowering.peft import holds_adapters, is_tuner
from ..registration import enclosing
from ..stores import Store

_adapted: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()  # the models whose containers have the flag


def note_adapters(model: nn.Module) -> None:
    """Flag a module's weight containers if it has adapters already, or if a model that it is a part of does."""
    if "peft" in sys.modules and any(
        isinstance(each, Store) and not each.model_has_adapters for each in model.modules()
    ):
        for whole in [model, *enclosing(model)]:
            if _has_adapters(whole):
                _flag(whole, True)


def follow_adapters(parent: nn.Module, name: str, child: nn.Module) -> None:
    """Update the flags when a PEFT tuner takes a model, or takes out its last adapter. This is for `on_new_child`."""
    if name == "model" and is_tuner(parent):
        _flag(child, True)
    elif _adapted and holds_adapters(leaving := child_of(parent, name)) and not holds_adapters(child):
        for model in list(_adapted.values()):
            # A tuner adds its adapters only after it has taken the model, so another model's may be yet to come.
            if not _has_adapters(model, leaving, child) and _has_adapters(model):
                _flag(model, False)


def _flag(model: nn.Module, has_adapters: bool) -> None:
    stores = [module for module in model.modules() if isinstance(module, Store)]
    for store in stores:
        store.model_has_adapters = has_adapters
    if stores and has_adapters:
        _adapted[id(model)] = model
    else:
        _adapted.pop(id(model), None)


def _has_adapters(model: nn.Module, leaving: nn.Module | None = None, coming: nn.Module | None = None) -> bool:
    """Tell whether a model has any of PEFT's layers, once the module `coming` has taken the place of `leaving`.

    The search starts from the model's end, since PEFT takes adapters out from its start, and this is asked for each.
    """
    pending: list[nn.Module | None] = [model]
    seen = set()
    while pending:
        module = pending.pop()
        module = coming if module is leaving else module
        if module is not None and id(module) not in seen:
            if holds_adapters(module):
                return True
            seen.add(id(module))
            pending += module._modules.values()
    return False
