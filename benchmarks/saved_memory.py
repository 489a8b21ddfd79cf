"""Measure what a training step keeps for its backward, before and after `rewrite`: `python -m benchmarks.saved_memory`.

The sizes are OLMoE's. Parameters are not counted, but copies of them are. It fails if a fused block keeps more than
1.25 times what its original does, or if its gradients differ. The times show what recomputing costs.
"""

from __future__ import annotations

import argparse
import copy
import functools
import sys
import warnings

import torch
from torch import Tensor, nn

import moe_compiler
from benchmarks import timing
from benchmarks.table import markdown
from tests.corpus.sized import (
    Autocast,
    ChainOfSteps,
    CheckpointedExperts,
    Dropless,
    ExpertChoice,
    Padding,
    Threshold,
    TightCapacity,
)
from tests.support.memory import MOST, saved_bytes

TOLERANCE = 3e-2  # relative L2 of the tokens' gradient, in bfloat16
KINDS = (Dropless, Autocast, ExpertChoice, Threshold, TightCapacity, Padding, CheckpointedExperts, ChainOfSteps)


def measure(block: nn.Module, x: Tensor) -> tuple[int, Tensor, float]:
    """Return the bytes that a step keeps, the tokens' gradient, and on a GPU the step's time in microseconds."""

    def forward() -> Tensor:
        with torch.autocast(x.device.type, torch.bfloat16, enabled=x.dtype == torch.float32):
            return block(x)

    def gradients(out: Tensor) -> tuple[Tensor, ...]:
        return torch.autograd.grad(out, [x, *block.parameters()], x.detach(), allow_unused=True)

    gradients(forward())  # so that no analysis runs under the hooks
    kept, out = saved_bytes(block, forward)
    d_x = gradients(out)[0].float()
    return kept, d_x, timing.wall_us(lambda: gradients(forward()), [()] * 2, 0.3) if x.is_cuda else 0.0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--smoke", action="store_true", help="small blocks on the CPU, to see that it runs")
    is_smoke = parser.parse_args().smoke
    warnings.filterwarnings("error", "moe-compiler")
    device, sizes, tokens = ("cpu", (64, 32, 16, 2), 256) if is_smoke else ("cuda", (2048, 1024, 64, 8), 8192)
    table = [["Block", "Original, MiB", "Fused, MiB", "Fused over original", "Original's step, us", "Fused step, us"]]
    failures = []
    for kind in KINDS:
        torch.manual_seed(0)
        dtype = torch.float32 if kind is Autocast else torch.bfloat16
        with torch.device(device):
            original, x = kind(*sizes).to(dtype), torch.randn(tokens, sizes[0], dtype=dtype, requires_grad=True)
        moe_compiler.rewrite(block := copy.deepcopy(original), (x.detach(),), strict=True)
        (before, want, slow), (after, got, quick) = map(functools.partial(measure, x=x), (original, block))
        figures = (f"{before / 2**20:,.1f}", f"{after / 2**20:,.1f}", f"{after / before:.2f}", f"{slow:,.0f}")
        table.append([kind.__name__, *figures, f"{quick:,.0f}"])
        error = float((got - want).norm() / want.norm())
        if after > MOST * before or not error < TOLERANCE:
            failures.append(f"{kind.__name__} keeps {after / before:.2f} times as much, with an error of {error:.0e}")
    print(f"{tokens:,} tokens, {'CPU' if is_smoke else timing.environment()}\n\n{markdown(table)}", *failures, sep="\n")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
