"""Measure what a training step keeps for its backward, before and after `rewrite`: `python -m benchmarks.saved_memory`.

The sizes are OLMoE's. Parameters are not counted, but copies of them are. It fails if a fused block keeps more than
1.25 times what its original does, or if its gradients differ. The kinds run in parallel processes, and
each row is printed when it is known. `--processes 1` also times the steps, which shows what recomputing costs.
"""

from __future__ import annotations

import argparse
import multiprocessing
import sys
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor, as_completed
from typing import NamedTuple

import torch
from torch import Tensor, nn

import moe_compiler
from benchmarks import timing
from benchmarks.inputs import error
from benchmarks.table import markdown, markdown_row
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
BLOCKS = (Autocast, Dropless, ExpertChoice, Threshold, TightCapacity, Padding, CheckpointedExperts, ChainOfSteps)
KINDS = {block.__name__: block for block in BLOCKS}
TOKENS, SMOKE_TOKENS = 8192, 256
GPU_BYTES = 64e9  # for the tensors of all processes together; each also takes some 0.7 GB for its CUDA context


class Step(NamedTuple):
    kept_bytes: int
    d_x: Tensor
    wall_us: float | None


def measure(block: nn.Module, x: Tensor, is_timed: bool) -> Step:
    """Run a training step, and return the bytes that it keeps, the tokens' gradient and its time."""

    def forward() -> Tensor:
        with torch.autocast(x.device.type, torch.bfloat16, enabled=x.dtype == torch.float32):
            return block(x)

    def gradients(out: Tensor) -> tuple[Tensor, ...]:
        return torch.autograd.grad(out, [x, *block.parameters()], x.detach(), allow_unused=True)

    gradients(forward())  # so that no analysis runs under the hooks
    kept, out = saved_bytes(block, forward)
    d_x = gradients(out)[0].float()
    return Step(kept, d_x, timing.wall_us(lambda: gradients(forward()), [()] * 2, 0.3) if is_timed else None)


def dtype_of(kind: str) -> torch.dtype:
    return torch.float32 if KINDS[kind] is Autocast else torch.bfloat16


def compare(kind: str, is_smoke: bool, is_timed: bool, gpu_bytes: float) -> tuple[list[str], bool]:
    """Measure one kind of block before and after `rewrite`. Return its row of the table, and whether it passes."""
    warnings.filterwarnings("error", "moe-compiler")
    device, sizes = ("cpu", (64, 32, 16, 2)) if is_smoke else ("cuda", (2048, 1024, 64, 8))
    if not is_smoke:
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(min(gpu_bytes / torch.cuda.mem_get_info()[1], 1.0))
    torch.manual_seed(0)
    with torch.device(device):
        block = KINDS[kind](*sizes).to(dtype_of(kind))
        x = torch.randn(SMOKE_TOKENS if is_smoke else TOKENS, sizes[0], dtype=dtype_of(kind), requires_grad=True)
    original = measure(block, x, is_timed)
    moe_compiler.rewrite(block, (x.detach(),), strict=True)
    fused = measure(block, x, is_timed)
    ratio, difference = fused.kept_bytes / original.kept_bytes, error(fused.d_x, original.d_x)
    row = [
        kind,
        *(f"{step.kept_bytes / 2**20:,.1f}" for step in (original, fused)),
        f"{ratio:.2f}",
        f"{difference:.0e}",
    ]
    if is_timed:
        row += [f"{step.wall_us:,.0f}" for step in (original, fused)]
    return row, ratio <= MOST and difference < TOLERANCE


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--processes", type=int, choices=range(1, len(KINDS) + 1), default=len(KINDS))
    parser.add_argument("--smoke", action="store_true", help="small blocks on the CPU, to see that it runs")
    args = parser.parse_args()
    is_timed = args.processes == 1 and not args.smoke  # processes that share a GPU slow each other
    header = ["Block", "Original, MiB", "Fused, MiB", "Fused over original", "Gradient's error"]
    header += ["Original's step, us", "Fused step, us"] if is_timed else []
    setting = f"{SMOKE_TOKENS:,} tokens, CPU" if args.smoke else f"{TOKENS:,} tokens, {timing.environment()}"
    print(f"{setting}\n\n{markdown([header])}", flush=True)

    # Each process may use a share of the GPU's memory that goes with the width of its dtype.
    widths = {kind: dtype_of(kind).itemsize for kind in args.only}
    share = GPU_BYTES / sum(sorted(widths.values())[-args.processes :])
    failures = []
    with ProcessPoolExecutor(args.processes, multiprocessing.get_context("spawn")) as pool:
        jobs = {pool.submit(compare, kind, args.smoke, is_timed, share * widths[kind]): kind for kind in widths}
        for job in as_completed(jobs):
            if job.exception():
                traceback.print_exception(job.exception())
            row, passes = ([jobs[job], "failed to run"], False) if job.exception() else job.result()
            print(markdown_row(row), flush=True)
            if not passes:
                failures.append(jobs[job])
    print(f"\nFailed: {', '.join(failures)}." if failures else f"\nEvery block keeps at most {MOST} times as much.")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
