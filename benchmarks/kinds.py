"""What a capacity limit and expert choice cost beside a dropless block: `python -m benchmarks.kinds`.

The sizes are OLMoE's, and each block runs about `tokens * top_k` pairs.
"""

from __future__ import annotations

import argparse
import copy
import sys
import time
import warnings

import torch
from torch import Tensor, nn

import moe_compiler
from benchmarks import timing
from benchmarks.table import markdown
from tests.corpus.sized import Capacity, Dropless, ExpertChoice

TOLERANCE = 2e-2  # relative L2, in bfloat16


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
