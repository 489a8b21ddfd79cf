"""Builds layers on Humming's kernels, for int4, MXFP4 and fp8 weights, with bf16 or fp8 activations."""

from __future__ import annotations

import ast
import functools
import json
import sys
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from benchmarks.peers import (
    Layer,
    load_functions,
    site,
    vllm_functions,
)
from benchmarks.quantized.weights import nibbles, padded, quantize

HUMMING_WEIGHTS = {
    "int4-g128": dict(dtype="uint4", group_size=128),
    "int4-g32": dict(dtype="uint4", group_size=32),
    "mxfp4": dict(quant_method="mxfp4"),
    "fp8": dict(dtype="float8e4m3", group_size=128, group_size_n=128),
}


@cache
def humming_functions() -> SimpleNamespace:
    """Load vLLM's weighted sum, and the source of the activation that it hands to Humming."""
    from torch._subclasses.fake_tensor import FakeTensor

    sys.path.append(str(site()))
    platform = SimpleNamespace(is_cuda=lambda: True, get_device_capability=lambda _: (9, 0))
    scope: dict[str, Any] = dict(functools=functools, FakeTensor=FakeTensor, current_platform=platform)
    names = ["moe_fused_mul_sum_kernel", "_heuristic_config", "moe_fused_mul_sum"]
    load_functions(site() / "vllm-moe/moe_fused_mul_sum.py", names, scope)
    tree = ast.parse((site() / "vllm-quant/activation.py").read_text())
    tree.body = [n for n in tree.body if isinstance(n, ast.Assign) and n.targets[0].id in ("_EXP_FTZ", "_SILU_IMPL")]
    exec(compile(tree, "activation.py", "exec"), scope)
    return SimpleNamespace(
        **scope, swiglu=dict(activation_type="binary_split", activation_impl=f"({scope['_SILU_IMPL']}) * b")
    )


def humming_matrix(w: Tensor, form: str, fp8_tokens: bool) -> Any:
    from humming.layer import HummingLayer

    values, scales = quantize(w, form) if form == "fp8" else quantize(w, form, nibbles)
    inputs = dict(dtype="float8e4m3", group_size=128) if fp8_tokens else None
    sizes = dict(
        shape_n=w.shape[1], shape_k=w.shape[2], num_experts=len(w), pad_n_to_multiple=256, pad_k_to_multiple=128
    )
    matrix = HummingLayer(weight_config=dict(HUMMING_WEIGHTS[form]), input_config=inputs, torch_dtype=w.dtype, **sizes)
    matrix.to(w.device).load_from_tensors({"weight": values.view(matrix.weight.dtype), "weight_scale": scales})
    matrix.transform()
    return matrix


def humming(form: str, w13: Tensor, w2: Tensor, fp8_tokens: bool = False, grouped: bool = False) -> Layer:
    """Build vLLM's `HummingIndexedExperts` (its default on one GPU) or `HummingGroupedExperts`, with their tiles."""
    lib, extra = vllm_functions(), humming_functions()
    from humming.forward import may_process_input
    from humming.tune import get_heuristics_config

    kind = "grouped_contiguous" if grouped else "indexed"
    compute = json.dumps(dict(use_batch_invariant=False, use_f16_accum=False, gemm_type=kind))

    @cache
    def tile(matrix: Any, pairs: int) -> tuple[int, dict[str, Any]]:
        """Choose the tile for this size alone. vLLM passes a table for all sizes, which compiles every entry."""
        config = get_heuristics_config(matrix.humming_config, shape_m=pairs, gemm_type=kind)
        return config["block_shape"][0], dict(
            valid_shape_m=pairs, compute_config=compute, tuning_config=json.dumps(config)
        )

    def gemm(matrix: Any, rows: Tensor, pairs: int, before: dict[str, Any], **plan: Any) -> Tensor:
        out = rows.new_empty(pairs, matrix.shape_n)
        rows, group_scales, token_scales = may_process_input(matrix.humming_config, rows, **before)
        scales = token_scales if group_scales is None else group_scales
        matrix(rows, outputs=out, input_scale=scales, **tile(matrix, pairs)[1], **plan)
        return out

    def build(w13: Tensor, w2: Tensor) -> Layer:
        experts, up, down = len(w2), humming_matrix(w13, form, fp8_tokens), humming_matrix(w2, form, fp8_tokens)

        def by_index(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
            pairs, plans = ids.numel(), {}
            for block in {tile(up, pairs)[0], tile(down, pairs)[0]}:
                plan = lib.moe_align_block_size(ids, block, experts, None, ignore_invalid_experts=True)
                plans[block] = dict(zip(("sorted_ids", "expert_ids", "num_tokens_padded"), plan, strict=True))
            h = gemm(up, x, pairs, {}, top_k=ids.shape[1], **plans[tile(up, pairs)[0]])
            y = gemm(down, h, pairs, extra.swiglu, top_k=1, **plans[tile(down, pairs)[0]])
            return extra.moe_fused_mul_sum(y.view(*ids.shape, -1), weights, topk_ids=ids)

        @cache
        def scratch(pairs: int) -> tuple[Tensor, Tensor]:
            sorter = torch.empty(
                lib.ops.moe_permute_sort_workspace_size(pairs, experts), dtype=torch.int8, device=w2.device
            )
            return torch.arange(pairs, dtype=torch.int32, device=w2.device), sorter

        def by_group(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
            pairs, starts, out = ids.numel(), ids.new_empty(experts + 1, dtype=torch.int64), torch.empty_like(x)
            (numbers, sorter), (places, *spare) = scratch(pairs), [torch.empty_like(ids) for _ in range(4)]
            lib.ops.moe_prepare_scatter(
                ids, numbers.view_as(ids), None, experts, experts, starts, places, sorter, *spare
            )
            valid = dict(num_valid_tokens=starts[-1:])
            h = gemm(up, x, pairs, dict(layout="scatter", scatter_idx=places, **valid), expert_layout=starts)
            y = gemm(down, h, pairs, extra.swiglu | valid, expert_layout=starts)
            lib.ops.moe_unpermute(y.view(*ids.shape, -1), weights, places.flatten(), starts, ids.shape[1], out)
            return out

        return by_group if grouped else by_index

    return padded(build, w13, w2, *((256, 128) if fp8_tokens or form == "int4-g128" else (32, 32)))
