"""Time a LoRA step on packed experts against bf16 and grouped-nf4-gemm, on the device: `python -m benchmarks.qlora`.

The block has Qwen3-30B's sizes, with adapters of rank 16 on both matmuls. The method is in docs/performance.md.
"""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType, SimpleNamespace
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import moe_compiler
from benchmarks import timing
from benchmarks.inputs import error
from benchmarks.peers import site
from benchmarks.table import markdown
from benchmarks.workloads import EXPERTS, HIDDEN, filled, first, stacked, with_lora

RANK = 16
FORMATS = ("nf4", "int4", "mxfp4")
PEER_ROUTES = ("grouped_mm", "fused")  # the first is its default on Hopper, and the second on other GPUs
NF4_ERROR = 0.2  # the largest relative error of a block's result that rounding its weights explains


def our_block(format: str | None) -> nn.Module:
    block = filled(stacked)
    moe_compiler.quantize(block, format) if format else moe_compiler.rewrite(block, strict=True)
    return with_lora(block, target_modules=[], target_parameters=["experts.gate_up_proj", "experts.down_proj"])


class PeerExperts(nn.Module):
    """Runs experts4bit-qlora's fused training step, with its backward kernel, on NF4 copies of stacked experts."""

    scaling, _e4b_dgrad = 1.0, True

    def __init__(self, experts: nn.Module) -> None:
        super().__init__()
        sys.path.append(str(folder := site() / "qlora"))
        package = sys.modules["experts4bit_qlora"] = ModuleType("experts4bit_qlora")
        package.__path__ = [str(folder / package.__name__)]  # its `__init__` needs bitsandbytes, and this step does not
        self._step = importlib.import_module("experts4bit_qlora.engines.fast").fused_experts_train_forward
        pack = importlib.import_module("nf4_pack_ref").quantize_pack_nf4
        self.base = SimpleNamespace(num_experts=EXPERTS, compute_dtype=None, act_fn=F.silu, has_gate=True)
        for name in ("gate_up", "down"):
            weight = getattr(experts, f"{name}_proj").detach()
            codes, scales = map(torch.stack, zip(*map(pack, weight), strict=True))
            vars(self.base).update(
                {f"{name}_proj": codes, f"{name}_absmax": scales, f"_{name}_shape": weight.shape[1:]}
            )
            for factor, shape in [("A", (RANK, weight.shape[2])), ("B", (weight.shape[1], RANK))]:
                setattr(self, f"{name}_lora_{factor}", nn.Parameter(weight.new_empty(EXPERTS, *shape).normal_(0, 1e-3)))

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return self._step(self, x, ids, weights)


def peer_block() -> nn.Module:
    """Return the block with the peer's experts, after checking its result against the original's."""
    block, x = filled(stacked).requires_grad_(False), torch.randn(1, 256, HIDDEN, device="cuda", dtype=torch.bfloat16)
    want = first(block(x))
    block.experts = PeerExperts(block.experts)
    if error(first(block(x)).detach(), want) > NF4_ERROR:
        raise RuntimeError("grouped-nf4-gemm's result is wrong")
    return block


def step_of(block: nn.Module, tokens: int) -> Callable[[], None]:
    x = torch.randn(1, tokens, HIDDEN, device="cuda", dtype=torch.bfloat16, requires_grad=True)

    def step() -> None:
        out = first(block(x))
        out.backward(torch.ones_like(out))
        block.zero_grad()

    step()
    return step


def busy_us(step: Callable[[], None], route: str) -> float:
    """Return the sum of the peer's kernel times in a step. It waits for the host, so its steps cannot be queued."""
    with mock.patch.dict(os.environ, GNF4_TRAIN_GEMM=route):
        step()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            step()
            torch.cuda.synchronize()
    return sum(event.device_time for event in profile.events())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", nargs="+", type=int, default=[512, 2048, 8192])
    args = parser.parse_args()
    if not (site() / "qlora").is_dir():
        parser.error(f"the peer is not in {site()}; run benchmarks/fetch_quantized_peers.sh")
    blocks, peer = {format or "bf16": our_block(format) for format in (None, *FORMATS)}, peer_block()
    table = [["Tokens", "bf16", *FORMATS, "grouped-nf4-gemm"]]
    for tokens in args.tokens:
        timers = {name: partial(timing.queued_us, step_of(each, tokens), [()] * 2) for name, each in blocks.items()}
        times = {name: min(timer(), timer()) for name, timer in timers.items()}
        theirs = min(busy_us(step_of(peer, tokens), route) for route in PEER_ROUTES)
        ours = [f"{times['bf16'] / times[name]:.2f}x ({times[name]:,.0f} us)" for name in FORMATS]
        rival = f"{theirs:,.0f} us, or {theirs / times['nf4']:.2f} of NF4's"
        table.append([f"{tokens:,}", f"{times['bf16']:,.0f} us", *ours, rival])
    print(f"{timing.environment()}\n\n{markdown(table)}")


if __name__ == "__main__":
    main()
