"""Defines a plain MoE block that tests vary in one way each, and makes its inputs and a rewritten copy."""

import torch
from torch import nn

import moe_compiler

HIDDEN, INNER, EXPERTS = 16, 24, 4


def make_expert(activation=None, inner=INNER):
    first, second = nn.Linear(HIDDEN, inner, bias=False), nn.Linear(inner, HIDDEN, bias=False)
    return nn.Sequential(first, activation or nn.SiLU(), second)


class Block(nn.Module):
    """A top-2 router and a loop over experts."""

    count = EXPERTS

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(HIDDEN, self.count, bias=False)
        self.experts = nn.ModuleList(make_expert() for _ in range(self.count))
        self.setup()

    def setup(self):
        pass

    def logits(self, rows):
        return self.router(rows)

    def route(self, rows):
        return self.logits(rows).softmax(-1).topk(2)

    def mix(self, rows, weights, ids):
        out = torch.zeros_like(rows)
        for index, expert in enumerate(self.experts.children()):
            token, slot = torch.where(ids == index)
            out.index_add_(0, token, expert(rows[token]) * weights[token, slot, None])
        return out

    def forward(self, x):
        rows = x.reshape(-1, HIDDEN)
        weights, ids = self.route(rows)
        return self.mix(rows, weights, ids).view(x.shape)


def tokens(*shape, seed=1, skew=0.0):
    """With a `skew`, they tend to choose the same experts."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(*(shape or (2, 9)), HIDDEN, generator=generator)
    return x + skew * torch.randn(HIDDEN, generator=generator)


def twins(make, example_inputs=None):
    """Two equal models, the second of them rewritten."""
    models = []
    for _ in range(2):
        torch.manual_seed(0)
        models.append(make())
    moe_compiler.rewrite(models[1], example_inputs)
    return models
