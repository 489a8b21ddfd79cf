"""Each implementation of a bf16 SwiGLU expert layer, as a function from weights to a callable layer."""

from __future__ import annotations

import ast
import json
import os
import random
import sys
import typing
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

import moe_compiler
from benchmarks.timing import graph_us

Layer = Callable[[Tensor, Tensor, Tensor], Tensor]  # x[T,H], topk_ids[T,K], topk_weights[T,K]


class Peer(NamedTuple):
    build: Callable[[Tensor, Tensor], Layer]  # w13[E,2I,H] (gate rows first), w2[E,H,I]
    dtypes: tuple[torch.dtype, torch.dtype] = (torch.int64, torch.bfloat16)  # its native topk ids and weights
    graphs: bool = True  # False if it waits for the device
    exact: bool = True  # False for a bound that does not compute the layer


def site() -> Path:
    return Path(os.environ["PEERS_SITE"])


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


def ours(w13: Tensor, w2: Tensor) -> Layer:
    """What a user gets: transformers' expert loop after `rewrite`."""
    experts = hf("eager", w13, w2)
    reports = []

    def layer(*inputs: Tensor) -> Tensor:
        if not reports:
            reports.append(moe_compiler.rewrite(experts, tuple(t[:64].detach() for t in inputs)))
            assert reports[0].fused, reports[0]
        return experts(*inputs)

    return layer


@triton.jit
def swiglu_kernel(src, dst, size, INTER: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    gate_at = src + (at // INTER).to(tl.int64) * INTER + at
    gate = tl.load(gate_at, mask=at < size).to(tl.float32)
    up = tl.load(gate_at + INTER, mask=at < size).to(tl.float32)
    tl.store(dst + at, gate * tl.sigmoid(gate) * up, mask=at < size)


@cache
def vllm_functions() -> SimpleNamespace:
    root = site() / "vllm-moe"
    torch.ops.load_library(str(root / "ops.so"))
    scope: dict[str, Any] = dict(
        ops=torch.ops._moe_C,
        envs=SimpleNamespace(VLLM_BATCH_INVARIANT=False),
        current_platform=SimpleNamespace(is_rocm=lambda: False, is_integrated_gpu=lambda _: False),
        resolve_moe_use_td=lambda: False,
        warn_if_moe_use_td_ineffective=lambda *_, **__: None,
    )
    load_functions(root / "moe_align_block_size.py", ["moe_align_block_size"], scope)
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


def vllm(w13: Tensor, w2: Tensor, tune: bool = False) -> Layer:
    """vLLM's own sort, GEMMs and sum. Only silu_and_mul is a stand-in: its library is too large to pack."""
    lib = vllm_functions()
    experts, hidden, inter = w2.shape

    def run(config: dict[str, int], x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        tokens, top_k = ids.shape
        h, y = x.new_empty(tokens, top_k, 2 * inter), x.new_empty(tokens, top_k, hidden)
        act, out = x.new_empty(tokens * top_k, inter), torch.empty_like(x)
        plan = lib._prepare_expert_assignment(ids, config, tokens, top_k, experts, None)
        rest = (config, tl.bfloat16, *[False] * 5)
        lib.invoke_fused_moe_triton_kernel(x, w13, h, None, None, weights, *plan, False, top_k, *rest)
        swiglu_kernel[(triton.cdiv(act.numel(), 1024),)](h, act, act.numel(), inter, 1024)
        lib.invoke_fused_moe_triton_kernel(act, w2, y, None, None, weights, *plan, True, 1, *rest)
        lib.ops.moe_sum(y, out)
        return out

    def choose(x: Tensor, ids: Tensor, weights: Tensor) -> dict[str, int]:
        tokens, top_k = ids.shape
        card = torch.cuda.get_device_name().replace(" ", "_")
        shipped = site() / f"vllm-moe/configs/E={experts},N={inter},device_name={card}.json"
        config = lib.get_default_config(tokens, experts, inter, hidden, top_k, None)
        if shipped.exists():
            table = {int(m): c for m, c in json.loads(shipped.read_text()).items() if m.isdigit()}
            config = table[min(table, key=lambda m: abs(m - tokens))]
        if tune:
            options = [config, *vllm_tiles(tokens * top_k / experts)]
            config = min(options, key=lambda c: graph_us(partial(run, c), [(x, ids, weights)] * 2, 0.02)[0])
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


PEERS = {
    "ours": Peer(ours),
    "vllm-tuned": Peer(partial(vllm, tune=True), (torch.int32, torch.float32)),
    "ogs-3.5.1": Peer(ogs, (torch.int16, torch.bfloat16)),
    "vllm": Peer(vllm, (torch.int32, torch.float32)),
    "hf-grouped": Peer(partial(hf, "grouped_mm")),
    "hf-eager": Peer(partial(hf, "eager"), graphs=False),
    "bmm": Peer(bmm, exact=False),
}
