"""Implements transformers' `experts_implementation="moe_compiler"`, which rewrites a model at its first call.

The experts get their fused forward earlier, as they are constructed, since transformers' expert parallelism keeps the
forward that it finds.
"""

from __future__ import annotations

import warnings
import weakref
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from ..api import rewrite
from ..calls.keys import STATE
from ..install import States, install, install_on_adapters
from ..lowering.capture.forwards import (
    FUSED_FIRST,
    OUR_IMPLEMENTATION,
    is_expert_parallel,
    picks_implementation,
    traced_forward,
)
from ..registration import on_new_child
from ..strict import refuse_if_strict

_states: dict[int, States] = {}  # by the config, which all blocks of a model share


def register() -> None:
    """Register our experts implementation with transformers, and a global hook that fuses new models that select it."""
    ALL_EXPERTS_FUNCTIONS.register(OUR_IMPLEMENTATION, experts_forward)
    on_new_child(_prepare_new_modules)


def experts_forward(experts: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Run a transformers experts module that has no fused forward yet, or whose fused call has fallen back.

    transformers calls this function. It installs the fused forward where it still can, and otherwise runs unfused.
    """
    if STATE not in vars(experts):
        if "forward" not in vars(experts) or "_old_forward" in vars(experts):
            _install(experts)
            return type(experts).forward(experts, *args, **kwargs)
        reason = "it was wrapped before it was fused: pass experts_implementation when the model is loaded"
        refuse_if_strict(type(experts).__name__, reason)
        warnings.warn(f"moe-compiler runs the original {type(experts).__name__}.forward: {reason}", stacklevel=2)
    if getattr(experts, "_is_expert_parallel", False) or is_expert_parallel(experts):
        return ALL_EXPERTS_FUNCTIONS["grouped_mm"](experts, *args, **kwargs)  # a loop may not take other ranks' ids
    return traced_forward(type(experts))(experts, *args, **kwargs)


def _is_asked_for(module: nn.Module) -> bool:
    """Tell whether a module's config selects our experts implementation."""
    config = vars(module).get("config")
    return getattr(config, "_experts_implementation", None) == OUR_IMPLEMENTATION


def _prepare_new_modules(module: nn.Module, name: str, child: nn.Module) -> None:
    """Give newly constructed experts their fused forward, and a new model the hook that rewrites it when called."""
    if _is_asked_for(child) and STATE not in vars(child) and picks_implementation(type(child)):
        _install(child)
    is_new_model = isinstance(module, PreTrainedModel) and not module._modules
    if is_new_model and _is_asked_for(module):
        module.register_forward_pre_hook(rewrite_once)


def _install(experts: nn.Module) -> None:
    if (key := id(experts.config)) not in _states:
        _states[key] = {}
        weakref.finalize(experts.config, _states.pop, key)
    vars(experts)[FUSED_FIRST] = "forward" not in vars(experts)
    install(experts, _states[key])
    install_on_adapters(experts, _states[key])


def rewrite_once(model: nn.Module, _: Any) -> None:
    """Rewrite a model before its first call. This is a forward pre-hook, which then removes itself.

    Pickles name this function, so it keeps its name and arguments.
    """
    if not (torch.compiler.is_compiling() and any(hasattr(module, STATE) for module in model.modules())):
        _rewrite(model)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _rewrite(model: nn.Module) -> None:
    for hooks in (module._forward_pre_hooks for module in model.modules()):
        for key in [key for key, hook in hooks.items() if hook is rewrite_once]:
            del hooks[key]
    if any(map(is_expert_parallel, model.modules())):
        return  # only a real call shows what a rank's experts are given, so they are analysed then
    if _is_asked_for(model) and (report := rewrite(model)).declined:
        refuse_if_strict(type(model).__name__, str(report))
        warnings.warn(f"moe-compiler: {report}", stacklevel=2)
