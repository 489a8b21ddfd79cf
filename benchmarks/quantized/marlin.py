"""Builds layers on vLLM's Marlin kernels, for int4 and MXFP4 weights with bf16 activations."""

from __future__ import annotations

import runpy
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from benchmarks.peers import (
    Layer,
    load_functions,
    site,
    swiglu_kernel,
    vllm_functions,
)
from benchmarks.quantized.weights import nibbles, padded, quantize


@cache
def marlin_functions() -> SimpleNamespace:
    """Load the functions by which vLLM lays out Marlin's weights."""
    root = site() / "vllm-quant"
    scope: dict[str, Any] = dict(np=np, GPTQ_MARLIN_TILE=16)
    load_functions(root / "marlin_utils_test.py", ["marlin_permute_weights", "get_weight_perm"], scope)
    load_functions(root / "marlin_utils.py", ["get_scale_perms", "marlin_permute_scales"], scope)
    load_functions(root / "marlin_utils_fp4.py", ["mxfp4_marlin_process_scales"], scope)
    types = runpy.run_path(str(root / "scalar_type.py"))["scalar_types"]
    return SimpleNamespace(**scope, int4_id=types.uint4b8.id, fp4_id=types.float4_e2m1f.id)


def marlin_weights(w: Tensor, form: str) -> tuple[Tensor, Tensor]:
    """Return Marlin's int32 words [E, K / 16, 2N] and scales [E, groups, N], as vLLM's repack op lays them out."""
    lib, (experts, n, k) = marlin_functions(), w.shape
    order = lib.get_weight_perm(4).to(w.device)
    words, scales = quantize(w, form, lambda codes: nibbles(lib.marlin_permute_weights(codes.T, k, n, order)))
    if form == "mxfp4":
        scales = (scales.int() << 23).view(torch.float32).bfloat16()
    scales = lib.marlin_permute_scales(scales.mT, k, n, k // scales.shape[2])
    if form == "mxfp4":
        scales = lib.mxfp4_marlin_process_scales(scales)
    return words.view(torch.int32), scales.view(experts, -1, n)


def marlin(form: str, w13: Tensor, w2: Tensor) -> Layer:
    """Build vLLM's `fused_marlin_moe`, with its own choice of block size. Only silu_and_mul is a stand-in."""
    lib = vllm_functions()
    type_id = marlin_functions().fp4_id if form == "mxfp4" else marlin_functions().int4_id

    def build(w13: Tensor, w2: Tensor) -> Layer:
        experts, hidden, inner = w2.shape
        up, down = marlin_weights(w13, form), marlin_weights(w2, form)
        locks = torch.zeros(
            4 * torch.cuda.get_device_properties().multi_processor_count, dtype=torch.int32, device=w2.device
        )

        def layer(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
            tokens, top_k = ids.shape
            block = next((b for b in (8, 16, 32, 48) if tokens * top_k / experts / b < 0.9), 64)
            plan = lib.moe_align_block_size(ids, block, experts, None, ignore_invalid_experts=True)

            def gemm(a: Tensor, w: tuple[Tensor, Tensor], fan_out: int, weighted: bool) -> Tensor:
                c = a.new_empty(tokens * top_k, w[1].shape[2])
                tensors = (a, c, w[0], None, w[1], None, None, locks, *plan, weights)  # no bias, global scale or zeros
                sizes = (len(a), c.shape[1], a.shape[1])
                rest = (False, True, False, -1, -1, -1)  # no atomics, fp32 reduction, no float zeros, its own tile
                return lib.ops.moe_wna16_marlin_gemm(*tensors, block, fan_out, weighted, type_id, *sizes, *rest)

            h, act, out = gemm(x, up, top_k, False), x.new_empty(tokens * top_k, inner), torch.empty_like(x)
            swiglu_kernel[(triton.cdiv(act.numel(), 1024),)](h, act, act.numel(), inner, 1024)
            lib.ops.moe_sum(gemm(act, down, 1, True).view(tokens, top_k, hidden), out)
            return out

        return layer

    return padded(build, w13, w2, 256 if form == "mxfp4" else 128, 128)
