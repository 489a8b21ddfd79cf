"""Time the analysis of large models, on the CPU: `python -m benchmarks.analysis`."""

import resource
import time

import torch
from torch import nn

import moe_compiler
from benchmarks.cpu import BLOCKS
from tests.corpus.idioms import WhereIndexAdd


@torch.no_grad()
def main() -> None:
    for name in ("`ModuleList`", "stacked"):
        with torch.device("meta"):
            model = nn.Sequential(*(BLOCKS[name](7168, 2048, 256, 8) for _ in range(58)))
        start = time.perf_counter()
        count = len(moe_compiler.explain(model).fused)
        seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(f"explain, {name}: {count} blocks in {seconds:.0f} s; the process has peaked at {peak:.1f} GiB")
    model, start = WhereIndexAdd(experts=1024), time.perf_counter()
    count = len(moe_compiler.explain(model).fused)
    print(f"explain, a `ModuleList` of 1,024 experts: {count} block in {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    main()
