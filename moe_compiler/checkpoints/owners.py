"""Finds the models that could save a block's quantised experts, and stops those that would save them wrongly.

The `save_pretrained` of transformers, diffusers and huggingface_hub writes whatever keys a state dict has. Their
`from_pretrained` then finds no experts under the original keys, and leaves them random with at most a line in the log.
"""

from __future__ import annotations

import inspect
import sys
from typing import Any, NoReturn

from torch import nn

from ..registration import enclosing

_LIBRARIES = ("transformers", "diffusers", "huggingface_hub")
_SAVERS = ("save_pretrained", "_save_pretrained")


def _is_from_library(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] in _LIBRARIES


def _has_saver(kind: type) -> bool:
    """Tell whether a class of modules gets a `save_pretrained` from one of these libraries."""
    bases = kind.__mro__ if issubclass(kind, nn.Module) else ()
    return any("save_pretrained" in vars(base) and _is_from_library(base.__module__) for base in bases)


def has_other_saver(model: nn.Module) -> bool:
    """Tell whether a model saves its weights with a library's own methods, none of which its class overrides."""
    methods = [getattr(type(model), name) for name in _SAVERS if hasattr(type(model), name)]
    return all(_is_from_library(method.__module__) for method in methods)


def owners_of(model: nn.Module) -> list[nn.Module]:
    """Return the models with a library's `save_pretrained` that lie within `model`, or of which it is a part."""
    if not any(name in sys.modules for name in _LIBRARIES):
        return []
    modules = [*model.modules(), *enclosing(model)]
    kinds = set(filter(_has_saver, set(map(type, modules))))
    return [module for module in modules if type(module) in kinds]


def refuse_to_save(model: Any, *args: Any, **kwargs: Any) -> NoReturn:
    """Raise `RuntimeError`, in place of a library's `save_pretrained`. Pickles name this function."""
    raise RuntimeError(
        f"{type(model).__name__}.save_pretrained would write quantised experts that its from_pretrained leaves random. "
        "Call moe_compiler.restore(model) first, or save model.state_dict() and load it into a model quantised alike"
    )


def refuse_in_other_savers(store: nn.Module, *args: Any) -> None:
    """Raise `RuntimeError` if a library's `save_pretrained` asks for the state dict of quantised experts.

    This is a weight container's pre-hook for `state_dict`. It covers a model that was put together after its blocks
    were quantised, and a call of the class's method. Pickles name this function.
    """
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name not in _SAVERS:
        frame = frame.f_back
    if frame and _is_from_library(frame.f_globals.get("__name__")):
        model = frame.f_locals.get("self")
        saves_adapters = getattr(model, "_hf_peft_config_loaded", False)
        if isinstance(model, nn.Module) and not saves_adapters:
            refuse_to_save(model)
