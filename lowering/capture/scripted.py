"""The stand-in for a TorchScript module, such as a scripted router, whose code the sandbox cannot follow."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch

from moe_compiler.lowering.capture.fake import leaves
from moe_compiler.lowering.capture.skipped import Skipped, original_of
from moe_compiler.lowering.privates import outside

MAX_ELEMENTS = 2**26  # of a module's weights, which are copied for each call


class Scripted(Skipped):
    """A stand-in that runs a copy of a scripted module on fake tensors, so that its results have the right shapes.

    As for anything that is skipped, code that uses it is never replaced.
    """

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tensors = tuple(leaves((args, kwargs), torch.Tensor))
        with outside():
            is_small = sum(each.numel() for each in original_of(self).state_dict().values()) <= MAX_ELEMENTS
            module = copy.deepcopy(original_of(self)) if tensors and is_small else None  # it may change its attributes
        if module is None or not torch.overrides.has_torch_function(tensors):
            return super().__call__(*args, **kwargs)
        return torch.overrides.handle_torch_function(_running(module), tensors, *args, **kwargs)


def _running(module: Any) -> Callable[..., Any]:
    def scripted_module(*args: Any, **kwargs: Any) -> Any:
        with torch.jit.optimized_execution(False):  # a fused kernel would bypass the fake tensors
            return module.forward(*args, **kwargs)

    return scripted_module
