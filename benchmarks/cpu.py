"""Time the CPU path against the loop, and the analysis of a large model: `python -m benchmarks.cpu`."""

import copy
import resource
import statistics
import time

import torch
import torch.nn.functional as F
from torch import nn

import moe_compiler
from benchmarks.table import markdown
from tests.corpus.idioms import LoopOverHit, Stacked, WhereIndexAdd


class StackedLoop(Stacked):
    """The layout and the loop of transformers 5."""

    def make_experts(self, hidden: int, inner: int) -> None:
        self.up = nn.Parameter(torch.randn(self.n, 2 * inner, hidden) / hidden**0.5)
        self.down = nn.Parameter(torch.randn(self.n, hidden, inner) / inner**0.5)

    def mix(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        out = torch.zeros_like(x)
        for expert in ids.unique():
            token, slot = torch.where(ids == expert)
            gate, up = F.linear(x[token], self.up[expert]).chunk(2, -1)
            out.index_add_(0, token, F.linear(F.silu(gate) * up, self.down[expert]) * weights[token, slot, None])
        return out


BLOCKS = {"`ModuleList`": LoopOverHit, "stacked": StackedLoop}


def speedup(original: nn.Module, fused: nn.Module, x: torch.Tensor) -> str:
    """The two take turns, so that both see the same machine."""
    times: dict[nn.Module, list[float]] = {original: [], fused: []}
    deadline = time.perf_counter() + 2
    while len(times[fused]) < 5 or time.perf_counter() < deadline:
        for module, samples in times.items():
            start = time.perf_counter()
            module(x)
            samples.append(time.perf_counter() - start)
    before, after = map(statistics.median, times.values())
    return f"{before / after:.2f}x ({1e3 * after:.1f} ms)"


@torch.no_grad()
def main() -> None:
    for name, block in BLOCKS.items():
        with torch.device("meta"):
            model = nn.Sequential(*(block(7168, 2048, 256, 8) for _ in range(58)))
        start = time.perf_counter()
        count = len(moe_compiler.explain(model).fused)
        seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(f"explain, {name}: {count} blocks in {seconds:.0f} s; the process has peaked at {peak:.1f} GiB")
    model, start = WhereIndexAdd(experts=1024), time.perf_counter()
    count = len(moe_compiler.explain(model).fused)
    print(f"explain, a `ModuleList` of 1,024 experts: {count} block in {time.perf_counter() - start:.0f} s")

    counts = (1, 16, 512)
    rows = [["Experts", "dtype", *(f"{tokens} token{'s' * (tokens > 1)}" for tokens in counts)]]
    for name, block in BLOCKS.items():
        for dtype in (torch.float32, torch.bfloat16):
            original = block(1024, 512, 32, 8).to(dtype).eval()
            moe_compiler.rewrite(fused := copy.deepcopy(original), strict=True)
            cells = [speedup(original, fused, torch.randn(1, tokens, 1024, dtype=dtype)) for tokens in counts]
            rows.append([name, str(dtype).removeprefix("torch."), *cells])
    print(f"\n{markdown(rows)}")


if __name__ == "__main__":
    main()
