"""Blocks that take their sizes as arguments, so that tests run them small and benchmarks at real sizes."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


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
