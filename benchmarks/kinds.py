"""Times the kinds of block that are not plain top-k blocks: `python -m benchmarks.kinds`.

The first table has what a capacity limit and expert choice cost beside a dropless block. Its sizes are OLMoE's, and
each block runs about `tokens * top_k` pairs. The second compares other kinds with their originals, at a ViT-B's sizes.
The third has one of those, a single choice of experts for the whole batch, at more sizes.
"""

from __future__ import annotations

import argparse
import copy
import functools
import statistics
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
ONE_CHOICE = [  # hidden, inner, top-k, tokens, and the mode
    (768, 3072, 2, 32, "eager"),
    (768, 3072, 2, 1024, "eager"),
    (768, 3072, 1, 12544, "eager"),
    (768, 3072, 2, 12544, "eager"),
    (768, 3072, 4, 12544, "eager"),
    (1024, 4096, 1, 32768, "eager"),
    (1024, 4096, 2, 32768, "eager"),
    (2048, 8192, 2, 16384, "eager"),
    (768, 3072, 2, 12544, "compiled"),
    (768, 3072, 2, 12544, "fullgraph"),  # the original cannot be one graph, and is compiled with its break
]
TURNS = 15


def host_us(call: Callable[..., Any], *inputs: Any) -> float:
    start = time.perf_counter()
    call(*inputs)
    return (time.perf_counter() - start) * 1e6


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--smoke", action="store_true", help="small blocks on the CPU, to see that it runs")
    is_smoke = parser.parse_args().smoke
    warnings.filterwarnings("error", "moe-compiler")
    return int(not all([dropped_pairs(is_smoke), other_forms(is_smoke), one_choice(is_smoke)]))


def other_forms(is_smoke: bool) -> bool:
    """Print the wall times of each kind in `sized_forms` and of its original. Tell whether all results agree."""
    device, sizes, tokens = ("cpu", (32, 16, 8, 2), 400) if is_smoke else ("cuda", (768, 3072, 16, 2), 12544)
    table = [["Block", "Forward, us", "Original's", "Forward and backward, us", "Original's", "Error"]]
    errors = []
    for kind in sized_forms.KINDS:
        torch.manual_seed(0)
        original = kind(*sizes).to(device, torch.bfloat16)
        moe_compiler.rewrite(block := copy.deepcopy(original), inputs := original.example(tokens), strict=True)
        errors.append(_error(block, original, *inputs))
        steps = [functools.partial(step, each) for step in (_infer, _train) for each in (block, original)]
        times = [host_us(step, *inputs) if is_smoke else timing.wall_us(step, [inputs] * 4, 1.0) for step in steps]
        table.append([kind.__name__, *(f"{us:,.0f}" for us in times), f"{errors[-1]:.0e}"])
    print(f"\nAbout {tokens:,} tokens, wall time\n\n{markdown(table)}")
    return all(error < TOLERANCE for error in errors)


def one_choice(is_smoke: bool) -> bool:
    """Print our speed over the original's with one choice of experts for the batch. Tell whether all results agree."""
    device, cases = ("cpu", [(32, 16, 2, 400, "eager")]) if is_smoke else ("cuda", ONE_CHOICE)
    table, errors = [["Experts' size", "Top-k", "Tokens", "Mode", "Forward", "Forward and backward", "Error"]], []
    for hidden, inner, top_k, tokens, mode in cases:
        torch.manual_seed(0)
        with torch.device(device):
            original = sized_forms.OneChoiceForTheBatch(hidden, inner, 16, top_k).bfloat16()
            (x,) = original.example(tokens)
        moe_compiler.rewrite(block := copy.deepcopy(original), (x,), strict=True)
        if mode != "eager":
            torch.compiler.reset()
            block.compile(fullgraph=mode == "fullgraph")
            original.compile()
        errors.append(_error(block, original, x))
        speeds = [_speed(step, block, original, x) for step in (_infer, _train)]
        case = f"{hidden:,} x {inner:,}", f"{top_k}", f"{tokens:,}", mode
        table.append([*case, *(f"{speed:.2f}x" for speed in speeds), f"{errors[-1]:.0e}"])
    print(f"\nOne choice for the batch, speed by wall time\n\n{markdown(table)}")
    return all(error < TOLERANCE for error in errors)


def _speed(step: Callable[..., None], block: nn.Module, original: nn.Module, x: Tensor) -> float:
    """Return the median ratio of the original's wall time to the block's, as the two take turns."""

    def wall_us(module: nn.Module) -> float:
        return timing.wall_us(step, [(module, x)] * 4, 0.03) if x.is_cuda else host_us(step, module, x)

    return statistics.median(wall_us(original) / wall_us(block) for _ in range(TURNS))


@torch.no_grad()
def _error(block: nn.Module, original: nn.Module, *inputs: Tensor) -> float:
    got, want = block(*inputs).float(), original(*inputs).float()
    return float((got - want).norm() / want.norm())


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
        checks.append((seconds, _error(block, original, x)))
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
