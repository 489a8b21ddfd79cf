"""Each implementation of a bf16 SwiGLU expert layer, as a function from weights to a callable layer."""

from __future__ import annotations

import ast
import functools
import json
import os
import random
import sys
import typing
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

import moe_compiler
from benchmarks.inputs import RANKS, Inputs
from benchmarks.timing import graph_us
from examples.blocks import Expert
from moe_compiler import functional
from moe_compiler.lowering.ir.block import BlockSpec
from moe_compiler.ops.experts import run_experts

Layer = Callable[[Tensor, Tensor, Tensor], Tensor]  # x[T,H], topk_ids[T,K], topk_weights[T,K]


class Peer(NamedTuple):
    build: Callable[[Tensor, Tensor], Layer]  # w13[E,2I,H] (gate rows first), w2[E,H,I]
    dtypes: tuple[torch.dtype, torch.dtype] = (torch.int64, torch.bfloat16)  # its native topk ids and weights
    max_error: float | None = 1e-2  # relative L2 against fp32; None for a bound that does not compute the layer

    def native(self, calls: list[Inputs]) -> list[Inputs]:
        """Convert the ids and weights of some calls to the dtypes that this peer takes."""
        return [(x, ids.to(self.dtypes[0]), weights.to(self.dtypes[1])) for x, ids, weights in calls]


def site() -> Path:
    return Path(os.environ.get("PEERS_SITE", ".peers/site")).resolve()


def load_functions(path: Path, names: Sequence[str], scope: dict[str, Any]) -> None:
    """Define some of a file's top-level functions in `scope`, without running its imports."""
    tree = ast.parse(path.read_text())
    tree.body = [node for node in tree.body if isinstance(node, ast.FunctionDef) and node.name in names]
    scope.update(__name__=path.stem, torch=torch, triton=triton, tl=tl)
    scope.update(Any=Any, Literal=typing.Literal, overload=typing.overload)
    exec(compile(tree, str(path), "exec", dont_inherit=True), scope)


def hf(implementation: str, w13: Tensor, w2: Tensor) -> Layer:
    from transformers.models.mixtral.modeling_mixtral import MixtralConfig, MixtralExperts

    config = MixtralConfig(hidden_size=w2.shape[1], intermediate_size=w2.shape[2], num_local_experts=len(w2))
    config._experts_implementation = implementation
    with torch.device("meta"):
        experts = MixtralExperts(config)
    experts.gate_up_proj, experts.down_proj = w13, w2
    return experts


class ExpertList(torch.nn.Module):
    """The same loop, over a `ModuleList` that has copies of the weights."""

    def __init__(self, w13: Tensor, w2: Tensor) -> None:
        super().__init__()
        with torch.device("meta"):
            self.experts = torch.nn.ModuleList(Expert(*w2.shape[1:]) for _ in w2)
        for expert, first, second in zip(self.experts, w13.detach(), w2.detach(), strict=True):
            for linear, weight in zip((expert.gate, expert.up, expert.down), (*first.chunk(2), second), strict=True):
                linear.weight = torch.nn.Parameter(weight.clone())

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        out = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            token, slot = torch.where(ids == index)
            out.index_add_(0, token, expert(x[token]) * weights[token, slot, None])
        return out


def ours(w13: Tensor, w2: Tensor, form: str = "", as_list: bool = False, **options: Any) -> Layer:
    """What a user gets: transformers' expert loop after `rewrite`, or after `quantize`."""
    experts, reports = ExpertList(w13, w2) if as_list else hf("eager", w13, w2), []
    experts.train(not form)  # only eval mode rounds the activations to 8 bits

    def layer(*inputs: Tensor) -> Tensor:
        if not reports:
            example = tuple(t[:64].detach() for t in inputs)
            convert = partial(moe_compiler.quantize, format=form, **options) if form else moe_compiler.rewrite
            reports.append(convert(experts, example_inputs=example))
            assert reports[0].fused, reports[0]
        return experts(*inputs)

    return layer


def our_share(w13: Tensor, w2: Tensor) -> Layer:
    """What `parallelize` runs on the first of `RANKS` ranks that all see every token."""

    @cache
    def spec(top_k: int) -> str:
        options = ("silu", False, 1.0, None, None, None, False)
        text = functional._spec_text({"w13": w13, "w2": w2}, top_k, w2.dtype, *options)
        return replace(BlockSpec.parse(text), sparsity=RANKS).text

    return lambda x, ids, weights: run_experts(x, ids, weights, [w13, w2], spec(ids.shape[1]))


@triton.jit
def swiglu_kernel(src, dst, size, INTER: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(size.dtype) * BLOCK + tl.arange(0, BLOCK)
    gate_at = src + (at // INTER).to(tl.int64) * INTER + at
    gate = tl.load(gate_at, mask=at < size).to(tl.float32)
    up = tl.load(gate_at + INTER, mask=at < size).to(tl.float32)
    tl.store(dst + at, gate * tl.sigmoid(gate) * up, mask=at < size)


@triton.jit
def quantize_kernel(src, dst, scales, groups, WIDTH: tl.constexpr):
    group = tl.program_id(0).to(tl.int64) * 32 + tl.arange(0, 32)[:, None]
    column = group % tl.cdiv(WIDTH, 128) * 128 + tl.arange(0, 128)[None, :]
    at, inside = group // tl.cdiv(WIDTH, 128) * WIDTH + column, (group < groups) & (column < WIDTH)
    values = tl.load(src + at, mask=inside, other=0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-10)[:, None] / 448
    tl.store(dst + at, (values * (1 / scale)).to(tl.float8e4nv), mask=inside)
    tl.store(scales + group, scale, mask=group < groups)


def in_fp8(rows: Tensor) -> tuple[Tensor, Tensor]:
    values = torch.empty_like(rows, dtype=torch.float8_e4m3fn)
    scales = rows.new_empty(len(rows), triton.cdiv(rows.shape[1], 128), dtype=torch.float32)
    quantize_kernel[(triton.cdiv(scales.numel(), 32),)](rows, values, scales, scales.numel(), rows.shape[1])
    return values, scales


@cache
def vllm_functions() -> SimpleNamespace:
    root = site() / "vllm-moe"
    torch.ops.load_library(str(root / "ops.so"))
    scope: dict[str, Any] = dict(
        ops=torch.ops._moe_C,
        envs=SimpleNamespace(VLLM_BATCH_INVARIANT=False),
        current_platform=SimpleNamespace(
            is_rocm=lambda: False,
            is_integrated_gpu=lambda _: False,
            is_cuda=lambda: True,
            is_device_capability_family=lambda n: n // 10 == torch.cuda.get_device_capability()[0],
            is_device_capability=lambda n: divmod(n, 10) == torch.cuda.get_device_capability(),
        ),
        resolve_moe_use_td=lambda: False,
        warn_if_moe_use_td_ineffective=lambda *_, **__: None,
        functools=functools,
        set_triton_allocator=lambda _: None,
        round_up=lambda n, unit: -(-n // unit) * unit,
    )
    load_functions(root / "moe_align_block_size.py", ["moe_align_block_size"], scope)
    load_functions(root / "utils.py", ["enable_swap_ab"], scope)
    kernels = ["write_zeros_to_output", "fused_moe_kernel", "invoke_fused_moe_triton_kernel"]
    load_functions(root / "fused_moe.py", [*kernels, "get_default_config", "_prepare_expert_assignment"], scope)
    return SimpleNamespace(**scope)


def vllm_tiles(rows_per_expert: float) -> list[dict[str, int]]:
    """A short version of the sweep that vLLM's users run to tune a shape."""
    if rows_per_expert <= 8:
        tiles = [(16, n, k, 1, 4, s) for n, k, s in [(32, 128, 5), (32, 256, 3), (64, 64, 5), (64, 128, 5)]]
        tiles += [(16, 64, 256, 1, 4, 3), (16, 128, 128, 1, 4, 3), (16, 128, 128, 1, 4, 5)]
    elif rows_per_expert <= 64:
        tiles = [(32, 128, 128, 1, 4, 3), (32, 64, 128, 1, 4, 3), (64, 64, 64, 1, 4, 4), (64, 128, 64, 1, 4, 4)]
        tiles += [(64, 128, 128, 1, 4, 3), (128, 128, 64, 1, 8, 4), (128, 256, 64, 1, 8, 4)]
    else:
        tiles = [(128, n, 64, g, 8, s) for n, s in [(256, 4), (128, 3)] for g in (1, 16)] + [(64, 256, 64, 1, 4, 3)]
    keys = ["BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M", "num_warps", "num_stages"]
    return [dict(zip(keys, tile, strict=True)) for tile in tiles]


def vllm_fp8_tiles(rows_per_expert: float) -> list[dict[str, int]]:
    tiles = (
        [(16, 64, 4, 4), (16, 128, 4, 3), (64, 128, 4, 3)]
        if rows_per_expert <= 64
        else [(64, 128, 4, 4), (128, 128, 8, 4)]
    )
    keys = ["BLOCK_SIZE_M", "BLOCK_SIZE_N", "num_warps", "num_stages"]
    return [dict(zip(keys, tile, strict=True)) | {"BLOCK_SIZE_K": 128, "GROUP_SIZE_M": 16} for tile in tiles]


def vllm(w13: Tensor, w2: Tensor, tune: bool = False, fp8: bool = False, share: bool = False) -> Layer:
    """vLLM's own sort, GEMMs and sum. Its activation and quantisation are stand-ins: their library is too large."""
    lib = vllm_functions()
    experts, hidden, inter = w2.shape
    (w13, s13), (w2, s2) = (moe_compiler.quantize(w, "fp8_block") if fp8 else (w, None) for w in (w13, w2))
    prepare, blocks = in_fp8 if fp8 else lambda rows: (rows, None), [128, 128] if fp8 else None
    everyone = torch.arange(experts * (RANKS if share else 1), dtype=torch.int32, device=w2.device)
    expert_map = everyone.masked_fill(everyone >= experts, -1) if share else None

    def run(config: dict[str, int], x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        tokens, top_k = ids.shape
        scratch = x.new_empty(tokens * top_k * max(2 * inter, hidden))  # one buffer serves both results, as in vLLM
        h, y = (scratch[: tokens * top_k * width].view(tokens, top_k, width) for width in (2 * inter, hidden))
        act, out = x.new_empty(tokens * top_k, inter), torch.empty_like(x)
        plan = lib._prepare_expert_assignment(
            ids, config, tokens, top_k, len(everyone), expert_map, ignore_invalid_experts=True
        )
        rest, (rows, scales) = (config, tl.bfloat16, fp8, *[False] * 4, blocks), prepare(x)
        lib.invoke_fused_moe_triton_kernel(rows, w13, h, scales, s13, weights, *plan, False, top_k, *rest)
        swiglu_kernel[(triton.cdiv(act.numel(), 1024),)](h, act, act.numel(), inter, 1024)
        rows, scales = prepare(act)
        lib.invoke_fused_moe_triton_kernel(
            rows, w2, y.zero_() if share else y, scales, s2, weights, *plan, True, 1, *rest
        )
        lib.ops.moe_sum(y, out)
        return out

    def choose(x: Tensor, ids: Tensor, weights: Tensor) -> dict[str, int]:
        tokens, top_k = ids.shape
        card = torch.cuda.get_device_name().replace(" ", "_") + ",dtype=fp8_w8a8,block_shape=[128,128]" * fp8
        shipped = site() / f"vllm-moe/configs/E={experts},N={inter},device_name={card}.json"
        config = lib.get_default_config(tokens, experts, inter, hidden, top_k, "fp8_w8a8" if fp8 else None, blocks)
        if shipped.exists():
            table = {int(m): c for m, c in json.loads(shipped.read_text()).items() if m.isdigit()}
            config = table[min(table, key=lambda m: abs(m - tokens))]
        if tune:
            options = [config, *(vllm_fp8_tiles if fp8 else vllm_tiles)(tokens * top_k / len(everyone))]
            calls = [(x, ids, weights)] * (2 if tokens <= 4096 else 1)
            config = min(options, key=lambda c: graph_us(partial(run, c), calls, 0.01))
        return config

    def layer(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        if len(x) not in chosen:
            chosen[len(x)] = choose(x, ids, weights)
        return run(chosen[len(x)], x, ids, weights)

    chosen: dict[int, dict[str, int]] = {}
    return layer


@triton.jit
def swiglu_pairs(tile):
    gate, up = tl.split(tl.reshape(tile, (tile.shape[0], tile.shape[1] // 2, 2)))
    return gate * tl.sigmoid(gate) * up


@cache
def ogs_functions() -> SimpleNamespace:
    """triton_kernels, with the functions by which vLLM builds its routing data from topk ids."""
    sys.path.insert(0, str(site() / "ogs-3.5.1"))
    from triton_kernels import matmul_ogs, tensor

    scope = {**vars(tensor), **vars(matmul_ogs), "triton_kernels_version": "3.5.1"}
    any_top_k = "_patch_legacy_routing_for_nonpow2_topk"
    names = [any_top_k, "pack_bitmatrix", "make_routing_data", "routing_data_from_sparse_topk"]
    load_functions(site() / "vllm-moe/experts/gpt_oss_triton_kernels_moe.py", names, scope)
    scope[any_top_k]()
    pack = scope["pack_bitmatrix"]

    class NarrowPack:
        """vLLM packs 512 tokens a block, which adds up to 130 us that is no fault of triton_kernels."""

        def __getitem__(self, _grid: object) -> Callable[..., Any]:
            return lambda *a, **kw: pack[(triton.cdiv(a[2], 16),)](*a, **kw | {"BLOCK_SIZE_M": 16})

    scope["pack_bitmatrix"] = NarrowPack()
    return SimpleNamespace(**scope)


def ogs(w13: Tensor, w2: Tensor) -> Layer:
    """OpenAI's `matmul_ogs`, on a copy of the weights in the layout that it wants."""
    lib = ogs_functions()
    activation = lib.FusedActivation(lib.FnSpecs("swiglu", swiglu_pairs, ()), (), 2)
    paired = torch.stack(w13.detach().chunk(2, 1), 2).flatten(1, 2).mT
    down = w2.detach().mT

    def layer(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        plan, gather, scatter = lib.make_routing_data(ids, weights, len(w2))
        act = lib.matmul_ogs(x, paired, None, plan, gather_indx=gather, fused_activation=activation)
        return lib.matmul_ogs(act, down, None, plan, scatter_indx=scatter, gammas=plan.gate_scal)

    return layer


def bmm(w13: Tensor, w2: Tensor) -> Layer:
    """Two cuBLAS batched GEMMs over evenly loaded experts, as many as random routing hits, and nothing else."""
    experts, hidden, inter = w2.shape
    operands = cache(lambda *size: torch.randn(size, device=w2.device, dtype=w2.dtype))

    def layer(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        hit = round(experts * (1 - (1 - ids.shape[1] / experts) ** len(x)))
        rows, first = triton.cdiv(ids.numel(), hit), random.randint(0, experts - hit)
        torch.bmm(operands(hit, rows, hidden), w13[first : first + hit].mT)
        return torch.bmm(operands(hit, rows, inter), w2[first : first + hit].mT)

    return layer


def sonic(w13: Tensor, w2: Tensor) -> Layer:
    """SonicMoE's fixed top-k path, entered just after its router."""
    sys.path += [str(site()), str(site() / "nvidia_cutlass_dsl/python_packages")]
    os.environ["QUACK_COMPILE_WORKERS"] = "1"  # the pass that compiles has filled its cache
    from sonicmoe import functional as lib

    def layer(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        tokens, top_k = ids.shape
        counts, offsets = ids.new_empty(len(w2)), ids.new_empty(len(w2) + 1)
        maps = [ids.new_empty(ids.numel()) for _ in range(3)]
        lib.TC_topk_router_metadata_triton(ids, len(w2), counts, offsets, *maps)
        plan = (top_k, *maps, None, False, lib.ActivationType.SWIGLU)
        inference = not torch.is_grad_enabled()
        act, h = lib._UpProjection.apply(x, w13.permute(1, 2, 0), None, offsets, ids.numel(), *plan, inference, True)
        return lib._DownProjection.apply(act, h, w2.permute(1, 2, 0), None, weights, offsets, tokens, *plan)

    return layer


VLLM_DTYPES = (torch.int32, torch.float32)
PEERS = {
    "ours": Peer(ours),
    "ours-list": Peer(partial(ours, as_list=True)),
    "ours-fp8": Peer(partial(ours, form="fp8_block"), max_error=0.08),
    "ours-int8": Peer(partial(ours, form="int8"), max_error=0.03),
    "ours-int4": Peer(partial(ours, form="int4"), max_error=0.2),
    "ours-mxfp4": Peer(partial(ours, form="mxfp4"), max_error=0.25),
    "ours-mxfp4-a8": Peer(partial(ours, form="mxfp4", activations="fp8"), max_error=0.25),
    "ours-share": Peer(our_share),
    "vllm-tuned": Peer(partial(vllm, tune=True), VLLM_DTYPES),
    "vllm-fp8": Peer(partial(vllm, tune=True, fp8=True), VLLM_DTYPES, max_error=0.08),
    "vllm-share": Peer(partial(vllm, tune=True, share=True), VLLM_DTYPES),
    "ogs-3.5.1": Peer(ogs, (torch.int16, torch.bfloat16)),
    "sonic": Peer(sonic, VLLM_DTYPES),
    "hf-grouped": Peer(partial(hf, "grouped_mm")),
    "hf-compiled": Peer(lambda *weights: torch.compile(hf("grouped_mm", *weights), dynamic=False, fullgraph=True)),
    "bmm": Peer(bmm, max_error=None),
}
