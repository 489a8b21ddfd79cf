"""Recognises what DeepSpeed's ZeRO-3 does to a model, and fits fused blocks to it. It never imports DeepSpeed.

ZeRO-3 hooks every module, to gather the module's own parameters for its forward and its backward. At other times they
are empty. A fused block calls none of its experts, so `gather_as_one` has the block's hooks gather for them all.
"""

from __future__ import annotations

import inspect
import sys
import types
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

LAST_ATTRIBUTE = "post_bwd_fn"  # ZeRO-3 sets it on a module once it has hooked the module and its children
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
    return name in ("ds_id", "ds_grads_remaining", "applied_pre_backward_ref_cnt", "ds_model_granularity")


def is_linear(value: Any) -> bool:
    """Tell whether a value is the function that ZeRO-3 puts in place of `F.linear`, which computes the same."""
    return isinstance(value, types.FunctionType) and value is getattr(
        sys.modules.get("deepspeed.runtime.zero.linear"), "zero3_linear_wrap", None
    )


def has_changed(model: nn.Module) -> bool:
    """Tell whether ZeRO-3 has partitioned any of a model's parameters."""
    return "deepspeed" in sys.modules and any(map(is_managed, model.parameters()))


def undo_on_replica(module: nn.Module) -> None:
    """Remove ZeRO-3's hooks from a shallow copy of one module, and give it meta tensors for released parameters."""
    for table in _HOOKS:
        vars(module)[table] = {key: hook for key, hook in vars(module)[table].items() if not _hook_of_zero3(hook)}
    parameters: dict[str, Any] = module._parameters
    for name, parameter in parameters.items():
        if is_released(parameter):
            blank = torch.empty(parameter.ds_shape, dtype=parameter.dtype, device="meta")
            parameters[name] = nn.Parameter(blank, parameter.requires_grad)


class WhenHooked:
    """Calls `gather_as_one` when ZeRO-3 hooks a block. Each rewritten class has one, named `LAST_ATTRIBUTE`."""

    def __set__(self, block: nn.Module, value: Any) -> None:
        vars(block)[LAST_ATTRIBUTE] = value
        gather_as_one(block)


def gather_as_one(block: nn.Module) -> None:
    """Have ZeRO-3 gather all of a block's parameters in the block's own hooks, and drop its hooks on those within.

    The block becomes one of DeepSpeed's leaf modules, but too late for DeepSpeed to treat its gradients as a leaf's.
    Nothing is done to a block that ZeRO-3 has not hooked, such as one that lies inside a leaf.
    """
    own = list(filter(None, map(_hook_of_zero3, block._forward_pre_hooks.values())))
    if not own or _with_input_gradient in block._forward_pre_hooks.values():
        return
    if vars(block).get("_z3_leaf"):
        if any(getattr(each, "ds_z3_leaf_module", None) is block for each in block.parameters()):
            block.register_forward_pre_hook(_with_input_gradient, prepend=True)
        return
    vars(block)["_z3_leaf"] = True
    for hooks in (vars(module)[table] for module in block.modules() if module is not block for table in _HOOKS):
        for key in [key for key, hook in hooks.items() if _hook_of_zero3(hook)]:
            del hooks[key]
    coordinator = inspect.getclosurevars(own[0]).nonlocals["self"].get_param_coordinator()
    if not coordinator.is_invalid_trace():
        coordinator._invalidate_trace()  # it prefetches in the order in which the modules ran before


def _with_input_gradient(block: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """Make the tokens of a leaf module that trains require a gradient. In the first block with adapters, they do not.

    DeepSpeed reduces a leaf's gradients when its inputs get theirs, and so otherwise before they have been computed.
    """
    x = args[0] if args else None
    if not (isinstance(x, torch.Tensor) and x.is_floating_point() and torch.is_grad_enabled()) or x.requires_grad:
        return None
    trains = any(each.requires_grad for each in block.parameters())
    return (x.detach().requires_grad_(), *args[1:]) if trains else None


def gathered(tensors: Iterable[Any]) -> AbstractContextManager[Any]:
    """Return a context in which any of these parameters that ZeRO-3 has released are whole. All ranks must enter it."""
    released = list(filter(is_released, tensors))
    return sys.modules["deepspeed"].zero.GatheredParameters(released) if released else nullcontext()


@contextmanager
def unknown_to_transformers() -> Iterator[None]:
    """Keep transformers from building models under ZeRO-3 for a `with` block, as it does for its own quantised ones.

    `deepspeed.initialize` partitions such a model later.
    """
    integration: Any = sys.modules.get("transformers.integrations.deepspeed")
    if integration is None or not integration.is_deepspeed_zero3_enabled():
        yield
        return
    config = integration._hf_deepspeed_config_weak_ref()
    integration.unset_hf_deepspeed_config()
    try:
        yield
    finally:
        integration.set_hf_deepspeed_config(config)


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
