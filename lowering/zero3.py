"""Holds all that the package knows of DeepSpeed's ZeRO-3, which it never imports unless the user has.

ZeRO-3 hooks every module, to gather the module's own parameters for its forward and its backward. At other times they
are empty. A fused block calls none of its experts, so `gather_as_one` has the block's hooks gather for them all.
"""

from __future__ import annotations

import inspect
import sys
import types
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

IN_A_CALL = "ds_grads_remaining"  # an attribute that ZeRO-3's hook sets on a module before each of its calls
PARTITIONED = "ZeRO-3 has partitioned the experts' weights, and has not gathered them for this call"
_HOOKS = ("_forward_pre_hooks", "_forward_hooks")


def is_managed(tensor: Any) -> bool:
    """Tell whether ZeRO-3 partitions a parameter among the ranks."""
    return hasattr(tensor, "ds_id")


def is_released(tensor: Any) -> bool:
    """Tell whether ZeRO-3 has left a parameter without its values, as it does outside its module's forward."""
    return is_managed(tensor) and tensor.ds_status.name != "AVAILABLE"


def is_wrapped(module: nn.Module) -> bool:
    """Tell whether a module is part of a ZeRO-3 engine, and was not just built under `deepspeed.zero.Init`."""
    return type(module._parameters).__name__ == "ZeROOrderedDict"


def is_bookkeeping(name: str) -> bool:
    """Tell whether a module's attribute is one of the numbers and counters that ZeRO-3 keeps on it."""
    return name in ("ds_id", IN_A_CALL, "applied_pre_backward_ref_cnt", "ds_model_granularity")


def is_linear(value: Any) -> bool:
    """Tell whether a value is the function that ZeRO-3 puts in place of `F.linear`, which computes the same."""
    return isinstance(value, types.FunctionType) and value is getattr(
        sys.modules.get("deepspeed.runtime.zero.linear"), "zero3_linear_wrap", None
    )


def has_changed(model: nn.Module) -> bool:
    """Tell whether ZeRO-3 has partitioned any of a model's parameters."""
    return "deepspeed" in sys.modules and any(map(is_managed, model.parameters()))


def undo_on_replica(module: nn.Module) -> None:
    """Give a shallow copy of one module none of ZeRO-3's hooks, and meta tensors for its released parameters."""
    for table in _HOOKS:
        vars(module)[table] = {key: hook for key, hook in vars(module)[table].items() if not _hook_of_zero3(hook)}
    parameters: dict[str, Any] = module._parameters
    for name, parameter in parameters.items():
        if is_released(parameter):
            blank = torch.empty(parameter.ds_shape, dtype=parameter.dtype, device="meta")
            parameters[name] = nn.Parameter(blank, parameter.requires_grad)


def gather_as_one(block: nn.Module) -> bool:
    """Have ZeRO-3 gather all of a block's parameters in the block's own hooks, and drop its hooks on those within.

    Return whether that changed anything. The block becomes one of DeepSpeed's leaf modules, but only after the engine
    has hooked each parameter's gradient. Those of a leaf from the start are reduced too early if no input needs one.
    """
    if vars(block).get("_z3_leaf") or not is_wrapped(block):
        return False
    own = filter(None, map(_hook_of_zero3, block._forward_pre_hooks.values()))
    owner = next(filter(None, (inspect.getclosurevars(hook).nonlocals.get("self") for hook in own)), None)
    if owner is None:  # the block lies inside a leaf
        return False
    vars(block)["_z3_leaf"] = True
    for hooks in (vars(module)[table] for module in block.modules() if module is not block for table in _HOOKS):
        for key in [key for key, hook in hooks.items() if _hook_of_zero3(hook)]:
            del hooks[key]
    if not (coordinator := owner.get_param_coordinator()).is_invalid_trace():
        coordinator._invalidate_trace()  # it prefetches in the order in which the modules ran before
    return True


def gather_in_call(block: Any) -> None:
    """Do as `gather_as_one` does in a call that has passed the block's hooks, and gather what they have left out."""
    if gather_as_one(block):
        for parameter in filter(is_released, block.parameters()):
            parameter.all_gather()


def gathered(tensors: Iterable[Any]) -> AbstractContextManager[Any]:
    """Return a context in which any of these parameters that ZeRO-3 has released are whole. All ranks must enter it."""
    released = list(filter(is_released, tensors))
    return sys.modules["deepspeed"].zero.GatheredParameters(released) if released else nullcontext()


def check_gathered(tensors: Sequence[Any]) -> None:
    """Raise `RuntimeError` if ZeRO-3 has released any of the tensors that a kernel is about to read."""
    if "deepspeed" in sys.modules and any(map(is_released, tensors)):
        raise RuntimeError(PARTITIONED)


def _hook_of_zero3(hook: Any) -> types.FunctionType | None:
    """Return the function of ZeRO-3's that a module's hook is or wraps, or None if the hook is another's."""
    hook = inspect.unwrap(hook) if isinstance(hook, types.FunctionType) else None
    home = getattr(hook, "__globals__", {}).get("__name__")
    if home == "deepspeed.utils.nvtx":
        return _hook_of_zero3(inspect.getclosurevars(hook).nonlocals.get("func"))
    return hook if home == "deepspeed.runtime.zero.parameter_offload" else None
