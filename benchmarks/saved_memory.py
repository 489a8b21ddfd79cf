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
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import moe_compiler
from benchmarks import timing
from benchmarks.kinds import Dropless, ExpertChoice
from benchmarks.table import markdown

MOST = 1.25
TOLERANCE = 3e-2  # relative L2 of the tokens' gradient, in bfloat16


class Autocast(Dropless):
    """Keeps fp32 weights, and runs under autocast."""


class TightCapacity(Dropless):
    def served(self, pairs: Tensor, tokens: int) -> Tensor:
        return pairs[: max(tokens * self.top_k // (4 * self.experts), 1)]


class CheckpointedExperts(Dropless):
    def expert(self, index: int, rows: Tensor) -> Tensor:
        return checkpoint(super().expert, index, rows, use_reentrant=False)


class Threshold(Dropless):
    def forward(self, x: Tensor) -> Tensor:
        gates, total = self.router(x).sigmoid(), torch.zeros_like(x)
        for index in range(self.experts):
            is_open = gates[:, index] > 0.6875
            total[is_open] += self.expert(index, x[is_open]) * gates[is_open][:, index, None]
        return total


class Padding(Dropless):
    """Three tokens in four are padding, and get an id that names no expert."""

    def forward(self, x: Tensor) -> Tensor:
        weights, ids = self.router(x).float().softmax(-1).topk(self.top_k)
        ids = ids.masked_fill(x[:, :1] < 0.67, -1)
        total = torch.zeros_like(x)
        for index in range(self.experts):
            token, slot = torch.where(ids == index)
            total.index_add_(0, token, (self.expert(index, x[token]) * weights[token, slot, None]).to(x.dtype))
        return total


class ChainOfSteps(Dropless):
    """Each expert has Linears of its own, with a norm between them."""

    def __init__(self, hidden: int, inner: int, experts: int, top_k: int) -> None:
        super().__init__(hidden, inner, experts, top_k)
        del self.gate_up, self.down
        self.first = nn.ModuleList(nn.Linear(hidden, inner) for _ in range(experts))
        self.second = nn.ModuleList(nn.Linear(inner, hidden) for _ in range(experts))

    def expert(self, index: int, rows: Tensor) -> Tensor:
        rows = F.gelu(self.first[index](rows))
        return self.second[index](F.layer_norm(rows, (self.first[index].out_features,)))


KINDS = (Dropless, Autocast, ExpertChoice, Threshold, TightCapacity, Padding, CheckpointedExperts, ChainOfSteps)


def saved_bytes(block: nn.Module, forward: Callable[[], Tensor]) -> tuple[int, Tensor]:
    """Run `forward`. Return the bytes that autograd keeps beyond the block's parameters, and the result."""
    storages = {}

    def pack(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        result = forward()
    for parameter in block.parameters():
        storages.pop(parameter.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in storages.values()), result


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
