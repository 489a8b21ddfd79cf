"""Builds layers on OpenAI's `matmul_ogs`, for MXFP4 weights with bf16 activations."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.peers import (
    Layer,
    ogs_functions,
    swiglu_pairs,
)
from benchmarks.quantized.weights import nibbles, quantize


def ogs_weights(w: Tensor, num_warps: int) -> tuple[Any, Any]:
    """Return MXFP4 values and scales, laid out as vLLM's `_swizzle_mxfp4` does on Hopper."""
    from triton_kernels.tensor import FP4, convert_layout, wrap_torch_tensor
    from triton_kernels.tensor_details.layout import HopperMXScaleLayout, HopperMXValueLayout

    values, scales = quantize(w, "mxfp4", nibbles)
    scales = F.pad(scales, (0, -scales.shape[2] % 4))  # the kernel loads four at a time, without a mask
    values = convert_layout(wrap_torch_tensor(values.mT, dtype=FP4), HopperMXValueLayout, mx_axis=1)
    return values, convert_layout(wrap_torch_tensor(scales.mT), HopperMXScaleLayout, mx_axis=1, num_warps=num_warps)


def ogs_mxfp4(w13: Tensor, w2: Tensor, num_warps: int = 8) -> Layer:
    """Build the layer with 8 warps, as vLLM does, for tiles of 256 columns, or with 4 for tiles of 128.

    `split_k=1` stays set for the whole process.
    """
    lib = ogs_functions()
    lib.update_opt_flags_constraints({"split_k": 1})
    activation = lib.FusedActivation(lib.FnSpecs("swiglu", swiglu_pairs, ()), (), 2)
    up, up_scales = ogs_weights(torch.stack(w13.detach().chunk(2, 1), 2).flatten(1, 2), num_warps)
    down, down_scales = ogs_weights(w2.detach(), num_warps)
    first = dict(precision_config=lib.PrecisionConfig(weight_scale=up_scales), fused_activation=activation)
    second = dict(precision_config=lib.PrecisionConfig(weight_scale=down_scales))

    def layer(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        plan, gather, scatter = lib.make_routing_data(ids, weights, len(w2))
        act = lib.matmul_ogs(x, up, None, plan, gather_indx=gather, **first)
        return lib.matmul_ogs(act, down, None, plan, scatter_indx=scatter, gammas=plan.gate_scal, **second)

    return layer
