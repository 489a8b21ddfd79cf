"""Builds layers on DeepGEMM's grouped GEMMs and its Mega MoE. Both quantise activations to fp8, which is timed too."""

from __future__ import annotations

import math
import sys
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import torch
import triton
from torch import Tensor

from benchmarks.peers import (
    Layer,
    in_fp8,
    load_functions,
    site,
)
from benchmarks.quantized.weights import FP8, nibbles, padded, quantize


def aligned_rows(M: int, num_topk: int, local_num_experts: int, alignment: int, **_: Any) -> tuple[int, int]:
    """Stand in for the function by which vLLM sizes the sorted rows. vLLM passes the arguments by name."""
    most = M * num_topk + min(M * num_topk, local_num_experts) * (alignment - 1)
    return triton.cdiv(most, alignment) * alignment, alignment


@cache
def deepgemm_functions() -> SimpleNamespace:
    """Load DeepGEMM, and the Triton kernels that vLLM runs around it. DeepGEMM compiles with nvcc at first use."""
    sys.path.append(str(site()))
    import deep_gemm

    deep_gemm.set_pdl(True)
    root = site() / "vllm-moe"
    scope: dict[str, Any] = dict(
        dg=deep_gemm,
        math=math,
        mk=SimpleNamespace(ExpertTokensMetadata=object),
        current_platform=SimpleNamespace(fp8_dtype=lambda: FP8, is_fp8_fnuz=lambda: False),
        get_mk_alignment_for_contiguous_layout=lambda: [deep_gemm.get_mk_alignment_for_contiguous_layout()] * 2,
        compute_aligned_M_and_alignment=aligned_rows,
        QuantKey=object,
        EplbLayerState=object,
        kMxfp8Dynamic="one fp32 scale for 128 features",
        _resolve_hidden_quant=lambda *_: (128, False),
    )
    load_functions(root / "utils.py", ["_count_expert_num_tokens", "count_expert_num_tokens"], scope)
    names = ["apply_expert_map", "_fwd_kernel_ep_scatter_1", "_fwd_kernel_ep_scatter_2", "ep_scatter"]
    load_functions(
        root / "deep_gemm_utils.py", [*names, "deepgemm_moe_permute", "_fwd_kernel_ep_gather", "ep_gather"], scope
    )
    name = "silu_mul_per_token_group_quant_fp8_colmajor"
    load_functions(site() / "vllm-quant/fp8_utils.py", [name, "_" + name], scope)
    load_functions(root / "eplb_triton.py", ["eplb_map_and_record"], scope)
    names = ["_quantize_fp8_groups", "_pack_bytes", "_shared_sf_row", "_store_topk", "_prepare_megamoe_inputs_kernel"]
    load_functions(root / "prepare_megamoe.py", [*names, "_eplb_kernel_args", "prepare_megamoe_inputs"], scope)
    return SimpleNamespace(**scope)


def fp8_weights(w: Tensor) -> tuple[Tensor, Tensor]:
    values, scales = quantize(w, "fp8")
    return values.view(FP8), scales


def deepgemm_fp8(w13: Tensor, w2: Tensor) -> Layer:
    """Build vLLM's `DeepGemmExperts`. Only the kernel that quantises the tokens is a stand-in."""
    lib = deepgemm_functions()
    gemm = partial(lib.dg.m_grouped_fp8_gemm_nt_contiguous, disable_ue8m0_cast=True, use_psum_layout=True)

    def build(w13: Tensor, w2: Tensor) -> Layer:
        (experts, hidden, inner), up, down = w2.shape, fp8_weights(w13), fp8_weights(w2)

        def layer(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
            values, scales = in_fp8(x)
            rows, scales, ends, places, align = lib.deepgemm_moe_permute(
                values, scales, ids, experts, None, None, use_psum_layout=True
            )
            h, y, out = x.new_empty(len(rows), 2 * inner), x.new_empty(len(rows), hidden), torch.empty_like(x)
            gemm((rows, scales), up, h, ends)
            act = lib.silu_mul_per_token_group_quant_fp8_colmajor(
                h, use_ue8m0=False, expert_ends=ends, expert_alignment=align
            )
            gemm(act, down, y, ends)
            lib.ep_gather(y, ids, weights, places, None, out)
            return out

        return layer

    return padded(build, w13, w2, 128, 128)


def mega_weights(dg: Any, w13: Tensor, w2: Tensor, form: str) -> list[tuple[Tensor, Tensor]]:
    if form == "fp8":
        return list(dg.transform_weights_for_mega_moe(fp8_weights(w13), fp8_weights(w2), arch_major=9))
    pairs = [(v.view(torch.int8), s.view(torch.int32)) for v, s in (quantize(w, form, nibbles) for w in (w13, w2))]
    return [(v, s.mT.contiguous().mT) for v, s in dg.transform_weights_for_mega_moe(*pairs, arch_major=9)]


def mega(form: str, w13: Tensor, w2: Tensor) -> Layer:
    """Build DeepGEMM's Mega MoE for sm_90 on one rank: vLLM's staging kernel, then one kernel for all the rest."""
    lib = deepgemm_functions()
    alone = SimpleNamespace(size=lambda: 1, rank=lambda: 0, barrier=lambda: None)  # all it asks of a group of one

    def build(w13: Tensor, w2: Tensor) -> Layer:
        (experts, hidden, inner), (up, down) = w2.shape, mega_weights(lib.dg, w13, w2, form)

        @cache
        def buffer(tokens: int, top_k: int) -> Any:
            return lib.dg.SymmBuffer(alone, experts, tokens, top_k, hidden, inner, mma_type="fp8x" + form[-3:])

        def layer(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
            tokens, out = len(x), torch.empty_like(x)
            staged = buffer(max(tokens, 16384), ids.shape[1])
            views = (t[:tokens] for t in (staged.x, staged.x_sf, staged.topk_idx, staged.topk_weights))
            lib.prepare_megamoe_inputs(x, weights, ids, *views)
            lib.dg.fp8_fp4_mega_moe(out, up, down, staged, num_tokens_for_block_m=tokens)
            return out

        return layer

    return padded(build, w13, w2, 512, 128)
