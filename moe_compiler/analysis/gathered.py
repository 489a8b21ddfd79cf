"""Adapts a model that is sharded by FSDP, or by transformers' expert parallelism, so that it can be analysed."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from ..lowering.capture.forwards import is_expert_parallel
from ..lowering.example import Example
from .replicas import drop_fsdp_class, is_fsdp, replica


def as_in_a_call(model: nn.Module) -> nn.Module:
    """Return the model as its forward sees it under FSDP, with parameters that have been all-gathered.

    That is a shallow copy with full-size meta tensors in place of FSDP's DTensors, or the model itself without FSDP.
    """
    holders = [path for path, module in model.named_modules() if is_fsdp(type(module))]
    if not holders:
        return model
    model = replica(model)
    for owner in {module for path in holders for module in model.get_submodule(path).modules()}:
        drop_fsdp_class(owner)
        for name, parameter in owner._parameters.items():
            if parameter is not None and type(parameter).__name__ == "DTensor":
                blank = torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")
                owner._parameters[name] = nn.Parameter(blank, parameter.requires_grad)
    return model


def with_local_ids(module: Any, example: Example) -> Example:
    """Return the example with its expert ids wrapped into the local range, if the module is expert-parallel.

    transformers gives a slot that belongs to another rank an out-of-range id, which adds zero but which not every loop
    accepts.
    """
    if not is_expert_parallel(module):
        return example
    return example.map_tensors(lambda tensor: tensor if tensor.is_floating_point() else tensor % module.num_experts)
