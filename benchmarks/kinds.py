"""Times the kinds of block that are not plain top-k blocks: `python -m benchmarks.kinds`.

The first table has what a capacity limit and expert choice cost beside a dropless block. Its sizes are OLMoE's, and
each block runs about `tokens * top_k` pairs. The second compares other kinds with their originals, at a ViT-B's sizes.
"""

from __future__ import annotations

import argparse
import copy
import functools
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import moe_compiler
from benchmarks import timing
from benchmarks.table import markdown
from tests.corpus import sized_forms
from tests.corpus.sized import Capacity, Dropless, ExpertChoice

TOLERANCE = 2e-2  # relative L2, in bfloat16


def host_us(call: Callable[..., Any], *inputs: Any) -> float:
    start = time.perf_counter()
    call(*inputs)
    return (time.perf_counter() - start) * 1e6


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--smoke", action="store_true", help="small blocks on the CPU, to see that it runs")
    is_smoke = parser.parse_args().smoke
    warnings.filterwarnings("error", "moe-compiler")
    return int(not all([dropped_pairs(is_smoke), other_forms(is_smoke)]))


def other_forms(is_smoke: bool) -> bool:
    """Print the wall times of each kind in `sized_forms` and of its original. Tell whether all results agree."""
    device, sizes, tokens = ("cpu", (32, 16, 8, 2), 400) if is_smoke else ("cuda", (768, 3072, 16, 2), 12544)
    table = [["Block", "Forward, us", "Original's", "Forward and backward, us", "Original's", "Error"]]
    errors = []
    for kind in sized_forms.KINDS:
        torch.manual_seed(0)
        original = kind(*sizes).to(device, torch.bfloat16)
        moe_compiler.rewrite(block := copy.deepcopy(original), inputs := original.example(tokens), strict=True)
        with torch.no_grad():
            got, want = block(*inputs).float(), original(*inputs).float()
        errors.append(float((got - want).norm() / want.norm()))
        steps = [functools.partial(step, each) for step in (_infer, _train) for each in (block, original)]
        times = [host_us(step, *inputs) if is_smoke else timing.wall_us(step, [inputs] * 4, 1.0) for step in steps]
        table.append([kind.__name__, *(f"{us:,.0f}" for us in times), f"{errors[-1]:.0e}"])
    print(f"\nAbout {tokens:,} tokens, wall time\n\n{markdown(table)}")
    return all(error < TOLERANCE for error in errors)


@torch.no_grad()
def _infer(block: nn.Module, *inputs: Tensor) -> None:
    block(*inputs)


def _train(block: nn.Module, x: Tensor, *others: Tensor) -> None:
    block.zero_grad()
    result = block(x.detach().requires_grad_(), *others)
    result.backward(result.detach())


@torch.no_grad()
def dropped_pairs(is_smoke: bool) -> bool:
    """Print the times of a dropless block, a capacity limit and expert choice. Tell whether all results agree."""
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
    return all(error < TOLERANCE for _, error, *_ in rows)


if __name__ == "__main__":
    sys.exit(main())
