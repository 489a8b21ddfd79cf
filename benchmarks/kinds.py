"""What a capacity limit and expert choice cost beside a dropless block: `python -m benchmarks.kinds`.

The sizes are OLMoE's, and each block runs about `tokens * top_k` pairs.
"""

from __future__ import annotations

import argparse
import copy
import math
import sys
import time
import warnings

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import moe_compiler
from benchmarks import timing
from benchmarks.table import markdown

TOLERANCE = 2e-2  # relative L2, in bfloat16


class Dropless(nn.Module):
    def __init__(self, hidden: int, inner: int, experts: int, top_k: int) -> None:
        super().__init__()
        self.experts, self.top_k = experts, top_k
        self.router = nn.Linear(hidden, experts, bias=False)
        self.gate_up = nn.Parameter(torch.randn(experts, 2 * inner, hidden) / hidden**0.5)
        self.down = nn.Parameter(torch.randn(experts, hidden, inner) / inner**0.5)

    def expert(self, index: int, rows: Tensor) -> Tensor:
        gate, up = F.linear(rows, self.gate_up[index]).chunk(2, -1)
        return F.linear(F.silu(gate) * up, self.down[index])

    def served(self, pairs: Tensor, tokens: int) -> Tensor:
        return pairs

    def forward(self, x: Tensor) -> Tensor:
        weights, ids = self.router(x).float().softmax(-1).topk(self.top_k)
        total = torch.zeros_like(x)
        for index in range(self.experts):
            token, slot = self.served((ids == index).nonzero(), len(x)).unbind(1)
            total.index_add_(0, token, (self.expert(index, x[token]) * weights[token, slot, None]).to(x.dtype))
        return total


class Capacity(Dropless):
    def served(self, pairs: Tensor, tokens: int) -> Tensor:
        return pairs[: math.ceil(1.05 * tokens * self.top_k / self.experts)]


class ExpertChoice(Dropless):
    def forward(self, x: Tensor) -> Tensor:
        scores = self.router(x).float().softmax(-1)
        weights, tokens = scores.t().topk(max(len(x) * self.top_k // self.experts, 1))
        total = torch.zeros_like(x)
        for index, token in enumerate(tokens):
            total.index_add_(0, token, (self.expert(index, x[token]) * weights[index, :, None]).to(x.dtype))
        return total


def host_us(block: nn.Module, x: Tensor) -> float:
    start = time.perf_counter()
    block(x)
    return (time.perf_counter() - start) * 1e6


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--smoke", action="store_true", help="small blocks on the CPU, to see that it runs")
    is_smoke = parser.parse_args().smoke
    warnings.filterwarnings("error", "moe-compiler")
    device, sizes, tokens = ("cpu", (32, 16, 64, 8), 256) if is_smoke else ("cuda", (2048, 1024, 64, 8), 8192)
    torch.manual_seed(0)
    x, kinds = torch.randn(tokens, sizes[0], device=device).bfloat16(), (Dropless, Capacity, ExpertChoice)
    originals, blocks, checks = [], [], []
    for kind in kinds:
        with torch.device(device):
            originals.append(original := kind(*sizes).bfloat16().eval())
        blocks.append(block := copy.deepcopy(original))
        start = time.perf_counter()
        moe_compiler.rewrite(block, (x,), strict=True)
        seconds = time.perf_counter() - start
        got, want = block(x).float(), original(x).float()
        checks.append((seconds, float((got - want).norm() / want.norm())))
    rows = []
    for original, block, check in zip(originals, blocks, checks, strict=True):
        before = host_us(original, x) if is_smoke else timing.wall_us(original, [(x,)])
        after = host_us(block, x) if is_smoke else timing.wall_us(block, [(x,)] * 4)
        rows.append((*check, before, after))
    if is_smoke:
        times = [after for *_, after in rows]
    else:
        times = timing.sustained_us([timing.capture(block, [(x,)])[0] for block in blocks])
    table = [["Block", "Device, us", "Of dropless", "Wall, us", "Original's wall, us", "Error", "Rewrite, s"]]
    for kind, us, (seconds, error, before, after) in zip(kinds, times, rows, strict=True):
        figures = (f"{us:,.0f}", f"{us / times[0]:.2f}", f"{after:,.0f}", f"{before:,.0f}", f"{error:.0e}")
        table.append([kind.__name__, *figures, f"{seconds:.1f}"])
    print(f"{tokens:,} tokens, {'CPU' if is_smoke else timing.environment()}\n\n{markdown(table)}")
    return int(any(not error < TOLERANCE for _, error, *_ in rows))


if __name__ == "__main__":
    sys.exit(main())
