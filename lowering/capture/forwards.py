"""Find a module's own forward, behind the wrappers that `rewrite`, transformers, PEFT and accelerate add."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from moe_compiler.lowering.marks import original_forward
from moe_compiler.lowering.peft import call_wrapped_layer, is_adapter

ORIGINAL_CLASS = "_moe_compiler_original"
STANDS_FOR = "_moe_compiler_stands_for"  # on a module's shallow copy that is analysed in its place
FUSED_FIRST = "_moe_compiler_fused_first"  # on a module that had our forward before anything could wrap it
OUR_IMPLEMENTATION = "moe_compiler"

# The experts implementations in transformers that compute the same as its loop, and use no outside kernel.
TRANSFORMERS_IMPLEMENTATIONS = (None, "eager", "grouped_mm", "batched_mm", "auto", OUR_IMPLEMENTATION)


def unfused(cls: type) -> type:
    """Return the class that `rewrite` directly derived `cls` from, or `cls` itself if `rewrite` did not make it."""
    return vars(cls).get(ORIGINAL_CLASS, cls)


def original_class(cls: type) -> type:
    """Return the class that a block had before `rewrite`, even if another library has subclassed ours since.

    A class that was never rewritten is returned as it is.
    """
    return getattr(cls, ORIGINAL_CLASS, cls)


def picks_implementation(cls: type) -> bool:
    """Tell whether a class's forward is transformers' wrapper that switches on `config._experts_implementation`."""
    return _is_switch(original_forward(cls))


def _is_switch(forward: Any) -> bool:
    if not hasattr(forward, "__wrapped__") or not hasattr(forward, "__code__"):
        return False
    in_transformers = forward.__globals__.get("__name__", "").startswith("transformers.")
    return in_transformers and "_experts_implementation" in forward.__code__.co_names


def is_expert_parallel(module: Any) -> bool:
    """Tell whether transformers has wrapped the module's fused forward for expert parallelism.

    That wrapper sends each rank its tokens, and hands it its own experts' weights.
    """
    wrapper = vars(module).get("forward")
    return bool(vars(module).get(FUSED_FIRST)) and getattr(wrapper, "__module__", "").startswith("transformers.")


def traced_forward(cls: type) -> Callable[..., Any]:
    """Return the function to trace as a class's forward.

    That is its forward from before `rewrite`, without transformers' switch between experts implementations. For a PEFT
    LoRA layer, it is a function that only calls the base layer.
    """
    if is_adapter(cls):
        return call_wrapped_layer
    forward: Any = original_forward(cls)
    while _is_switch(forward):  # transformers wraps its FP8 experts' class again for each layer that it loads
        forward = forward.__wrapped__
    return forward


def only_moves_inputs(module: Any) -> bool:
    """Tell whether a module's `forward` is accelerate's wrapper, with a hook that only moves inputs to its device."""
    hook, inner = getattr(module, "_hf_hook", None), getattr(module, "_old_forward", None)
    return (
        (type(hook).__module__, type(hook).__name__) == ("accelerate.hooks", "AlignDevicesHook")
        and not (hook.offload or hook.no_grad)  # type: ignore[union-attr]
        and isinstance(module.forward, functools.partial)
        and module.forward.func.__code__.co_name == "new_forward"
        and getattr(inner, "__func__", None) is type(module).forward
    )
