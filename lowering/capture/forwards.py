"""Which function is a module's own forward."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

FUSED_MARK = "_moe_compiler_fused"  # on the forward that `rewrite` installs

# transformers' ways to run one set of experts that compute what its loop does, and use no outside kernel.
TRANSFORMERS_IMPLEMENTATIONS = (None, "eager", "grouped_mm", "batched_mm", "auto")  # "auto" picks one of the last two


def original_forward(cls: type) -> Callable[..., Any]:
    forwards = (vars(base).get("forward") for base in cls.__mro__)
    return next(forward for forward in forwards if forward and not hasattr(forward, FUSED_MARK))


def picks_implementation(cls: type) -> bool:
    """Is the forward transformers' switch on `config._experts_implementation`, wrapped around the loop?"""
    forward = original_forward(cls)
    if not hasattr(forward, "__wrapped__") or not hasattr(forward, "__code__"):
        return False
    in_transformers = forward.__globals__.get("__name__", "").startswith("transformers.")
    return in_transformers and "_experts_implementation" in forward.__code__.co_names


def is_adapter(cls: type) -> bool:
    """Is it PEFT's LoRA layer for a `Linear`, or for a parameter?"""
    forward = original_forward(cls)
    name = (getattr(forward, "__module__", ""), getattr(forward, "__qualname__", ""))
    return name in (("peft.tuners.lora.layer", "Linear.forward"), ("peft.tuners.lora.layer", "ParamWrapper.forward"))


def _past_adapter(self: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    return self.base_layer(x, *args, **kwargs)


def traced_forward(cls: type) -> Callable[..., Any]:
    if is_adapter(cls):
        return _past_adapter
    forward: Any = original_forward(cls)
    return forward.__wrapped__ if picks_implementation(cls) else forward
