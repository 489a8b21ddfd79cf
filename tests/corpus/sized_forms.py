"""The kinds of block in `forms.py`, with their sizes as arguments, so that tests run them small and benchmarks large.

`example(tokens)` returns the arguments of a call with about that many tokens, on the block's device and in its dtype.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _mlp(hidden: int, inner: int) -> nn.Module:
    return nn.Sequential(nn.Linear(hidden, inner), nn.GELU(), nn.Linear(inner, hidden))


class _Sized(nn.Module):
    def __init__(self, hidden: int, inner: int, experts: int, top_k: int) -> None:
        super().__init__()
        self.hidden, self.inner, self.top_k = hidden, inner, top_k
        self.router = nn.Linear(hidden, experts, bias=False)
        self.experts = nn.ModuleList(self.make_expert(index) for index in range(experts))

    def make_expert(self, index: int) -> nn.Module:
        return _mlp(self.hidden, self.inner)

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape).to(self.router.weight)

    def example(self, tokens: int) -> tuple[Any, ...]:
        return (self.random(tokens, self.hidden),)

    def route(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        return self.router(rows).softmax(-1).topk(self.top_k)

    def forward(self, x: Tensor) -> Tensor:
        weights, ids = self.route(x)
        total = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            token, slot = torch.where(ids == index)
            total.index_add_(0, token, expert(x[token]) * weights[token, slot, None])
        return total


class Images(_Sized):
    def make_expert(self, index: int) -> nn.Module:
        return nn.Sequential(nn.Conv2d(self.hidden, self.inner, 1), nn.GELU(), nn.Conv2d(self.inner, self.hidden, 1))

    def example(self, tokens: int) -> tuple[Any, ...]:
        return (self.random(max(tokens // 196, 1), self.hidden, 14, 14),)

    def forward(self, x: Tensor) -> Tensor:
        weights, ids = self.route(x.mean((2, 3)))
        total = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            image, slot = torch.where(ids == index)
            if len(image):
                total.index_add_(0, image, expert(x[image]) * weights[image, slot].view(-1, 1, 1, 1))
        return total


class ImagesWithGroupNorm(Images):
    def make_expert(self, index: int) -> nn.Module:
        up, activation, down = super().make_expert(index).children()
        return nn.Sequential(up, nn.GroupNorm(4, self.inner), activation, down)


class Series(_Sized):
    """Each series of `hidden` steps and 7 channels goes to linear forecasts."""

    def make_expert(self, index: int) -> nn.Module:
        return nn.Linear(self.hidden, 96)

    def example(self, tokens: int) -> tuple[Any, ...]:
        return (self.random(max(tokens // 7, 1), self.hidden, 7),)

    def forward(self, x: Tensor) -> Tensor:
        weights, ids = self.route(x.mean(2))
        total = x.new_zeros(len(x), 96, x.shape[2])
        for index, expert in enumerate(self.experts):
            row, slot = torch.where(ids == index)
            total.index_add_(0, row, expert(x[row].mT).mT * weights[row, slot, None, None])
        return total


class FlatSequences(_Sized):
    def example(self, tokens: int) -> tuple[Any, ...]:
        return (self.random(max(tokens // 128, 1), 128, self.hidden),)

    def forward(self, x: Tensor) -> Tensor:
        weights, ids = self.route(x[:, 0])
        total = torch.zeros_like(flat := x.flatten(1))
        for index, expert in enumerate(self.experts):
            row, slot = torch.where(ids == index)
            result = expert(flat[row].unflatten(1, (-1, self.hidden))).flatten(1)
            total.index_add_(0, row, result * weights[row, slot, None])
        return total.view_as(x)


class OneChoiceForTheBatch(_Sized):
    def forward(self, x: Tensor) -> Tensor:
        logits = self.router(x)
        ids = logits.sum(0).topk(self.top_k).indices
        weights, total = logits[:, ids].softmax(-1), torch.zeros_like(x)
        for slot, index in enumerate(ids.tolist()):
            total = total + self.experts[index](x) * weights[:, slot, None]
        return total


class UnequalInnerSizes(_Sized):
    def make_expert(self, index: int) -> nn.Module:
        return _mlp(self.hidden, self.inner * (1 + index % 4) // 2)


class SortedRows(_Sized):
    def example(self, tokens: int) -> tuple[Any, ...]:
        counts = torch.randint(len(self.experts), (tokens,)).bincount(minlength=len(self.experts))
        return self.random(tokens, self.hidden), counts.to(self.router.weight.device)

    def forward(self, x: Tensor, counts: Tensor) -> Tensor:
        return torch.cat([expert(rows) for expert, rows in zip(self.experts, x.split(counts.tolist()), strict=True)])


class Conditioned(_Sized):
    """Each expert takes two more tensors with a row for each token."""

    def example(self, tokens: int) -> tuple[Any, ...]:
        return self.random(tokens, self.hidden), self.random(tokens, self.hidden), self.random(tokens, self.inner)

    def forward(self, x: Tensor, shifts: Tensor, scales: Tensor) -> Tensor:
        weights, ids = self.route(x)
        total = torch.zeros_like(x)
        for index, (up, _, down) in enumerate(self.experts):
            token, slot = torch.where(ids == index)
            result = down(F.gelu(up(x[token] + shifts[token])) * scales[token])
            total.index_add_(0, token, result * weights[token, slot, None])
        return total


KINDS = [*_Sized.__subclasses__(), ImagesWithGroupNorm]
