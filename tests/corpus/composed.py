"""MoE blocks composed from a router, a dispatch idiom, a layout and an activation, and their mutations."""

import random

import torch
import torch.nn.functional as F
from torch import nn

# ---- Routers: (block, logits) -> ids, weights ----


def softmax_top_k(block, logits):
    weights, ids = logits.softmax(-1).topk(block.k)
    return ids, weights


def top_k_softmax(block, logits):
    top = torch.topk(logits, block.k, dim=-1, sorted=False)
    return top.indices, F.softmax(top.values, dim=1)


def biased_sigmoid(block, logits):
    scores = logits.sigmoid()
    ids = (scores + block.correction).topk(block.k).indices
    weights = scores.gather(1, ids)
    weights /= weights.sum(-1, keepdim=True) + 1e-20
    return ids, weights * 1.5


def grouped(block, logits):
    groups = logits.softmax(-1).view(len(logits), 2, -1)
    best = F.one_hot(groups.amax(-1).argmax(-1), 2).bool()
    weights, ids = groups.masked_fill(~best[..., None], -1.0).flatten(1).topk(block.k)
    return ids.int().long(), weights


def by_sorting(block, logits):
    ids = logits.argsort(-1, descending=True)[:, : block.k]
    return ids, logits.tanh().gather(-1, ids)


def hashed(block, logits):
    first = (logits[:, :1] * 100).long() % block.n
    return (first + torch.arange(block.k, device=logits.device)) % block.n, logits[:, : block.k].sigmoid()


ROUTERS = [softmax_top_k, top_k_softmax, biased_sigmoid, grouped, by_sorting, hashed]

# ---- Dispatch: (block, x, ids, weights) -> out. `block.run(e, rows, weight)` is the weighted expert. ----


def where_index_add(block, x, ids, weights):
    out = x.new_zeros(x.shape)
    for e in range(block.n):
        token, slot = block.limit(*torch.where(ids == e))
        if len(token):
            out = out.index_add(0, token, block.run(e, x[token], weights[token, slot, None]))
    return out


def one_hot_index_put(block, x, ids, weights):
    out, table = torch.zeros(len(x), block.hidden, device=x.device), F.one_hot(ids, block.n)
    for e in torch.unique(ids):
        token, slot = block.limit(*table[..., e].nonzero().T)
        rows = block.run(int(e), x.index_select(0, token), weights[token, slot].unsqueeze(-1))
        out.index_put_((token,), rows, accumulate=True)
    return out


def sort_scatter(block, x, ids, weights):
    order, out, start = ids.reshape(-1).argsort(), torch.zeros_like(x), 0
    for e, end in enumerate(ids.reshape(-1).bincount().cumsum(0).tolist()):
        if start == end:
            continue
        (pairs,) = block.limit(order[start:end])
        rows = block.run(e, x[pairs // block.k], weights.reshape(-1, 1)[pairs])
        out.scatter_reduce_(0, (pairs // block.k)[:, None].expand_as(rows), rows, "sum")
        start = end
    return out


def fill_slots(block, x, ids, weights):
    slots = x.new_zeros(*ids.shape, block.hidden)
    for e in range(block.n):
        token, slot = block.limit(*(ids == e).nonzero(as_tuple=True))
        slots[token, slot] = block.run(e, x[token], weights[token, slot][:, None])
    return slots.sum(dim=1)


def slot_by_slot(block, x, ids, weights):
    parts = []
    for chosen, weight in zip(ids.unbind(1), weights.unbind(1), strict=True):
        part = torch.zeros_like(x)
        for e in range(block.n):
            (token,) = block.limit(torch.arange(x.size(0), device=x.device)[chosen == e])
            part[token] = block.run(e, x[token], weight[token, None])
        parts.append(part)
    return sum(parts)


def onto_the_input(block, x, ids, weights):
    out = x.clone()
    for e in range(block.n):
        token, slot = block.limit(*torch.where(ids == e))
        out.index_add_(0, token, block.run(e, x[token], weights[token, slot, None]))
    return out


DISPATCHES = [where_index_add, one_hot_index_put, sort_scatter, fill_slots, slot_by_slot, onto_the_input]

ACTIVATIONS = [
    lambda g, u: F.silu(g) * u,
    lambda g, u: F.gelu(g, approximate="tanh") * u,
    lambda g, u: F.relu(g).square(),
    lambda g, u: 0.5 * g * (1 + torch.erf(g / 2**0.5)),
    lambda g, u: torch.where(g > 0, g, 0.1 * g) * u.tanh(),
    lambda g, u: F.mish(g) + F.elu(u),
    lambda g, u: F.hardswish(g.float()).type_as(u) * u.clamp(-0.5, 0.5),
    lambda g, u: u * g / (1 + g.abs()) - F.softplus(u).sqrt(),
    lambda g, u: F.leaky_relu(g.clone(), 0.2, inplace=True).mul_(u.sin()),
]
LAYOUTS = ["stacked", "transposed", "interleaved", "flat", "modules", "parameter_list"]
MUTATIONS = [
    "capacity", "distant_capacity", "relative_capacity", "skips_one_count", "weight_threshold", "branch_on_size",
    "branch_on_values", "extra_op", "rounding", "odd_expert", "odd_scale", "divides_by_load",
]  # fmt: skip
UNDERSTOOD = {"capacity", "distant_capacity", "relative_capacity", "weight_threshold", "extra_op", "rounding"}
UNDERSTOOD |= {"odd_expert", "odd_scale"}  # the odd expert is a group of its own


class Composed(nn.Module):
    def __init__(self, seed, mutation=None):
        super().__init__()
        choose = random.Random(seed).choice
        self.route, self.dispatch = ROUTERS[seed % len(ROUTERS)], DISPATCHES[(seed + seed // 6) % len(DISPATCHES)]
        self.activation, self.layout = ACTIVATIONS[seed % len(ACTIVATIONS)], choose(LAYOUTS)
        self.hidden, self.inner, self.n, self.k = choose([16, 24]), choose([8, 20]), choose([6, 8]), choose([1, 2, 3])
        self.weight_at, self.mutation = choose(["input", "inner", "output"]), mutation
        self.router = nn.Linear(self.hidden, self.n)
        self.register_buffer("correction", torch.randn(self.n) / 10)
        self.bias = nn.Parameter(torch.randn(self.n, self.hidden)) if choose([True, False]) else None
        self.shared = nn.Linear(self.hidden, self.hidden) if choose([True, False]) else None
        up, down = (
            torch.randn(self.n, 2 * self.inner, self.hidden) / 4,
            torch.randn(self.n, self.hidden, self.inner) / 4,
        )
        if self.layout == "modules":
            self.up = nn.ModuleList(nn.Linear(self.hidden, 2 * self.inner) for _ in range(self.n))
            self.down = nn.ModuleDict(
                {"abcdefgh"[e]: nn.Linear(self.inner, self.hidden, bias=False) for e in range(self.n)}
            )
        elif self.layout == "parameter_list":
            self.up, self.down = (nn.ParameterList(matrix.clone() for matrix in stack) for stack in (up, down))
        else:
            arrange = {"transposed": lambda w: w.mT.contiguous(), "flat": lambda w: w.flatten(0, 1)}
            self.up, self.down = (nn.Parameter(arrange.get(self.layout, torch.clone)(w)) for w in (up, down))

    def __str__(self):
        return (
            f"{self.route.__name__} {self.dispatch.__name__} {self.layout} k={self.k} {self.weight_at} {self.mutation}"
        )

    def project(self, weights, e, rows):
        if self.layout == "modules":
            return weights["abcdefgh"[e] if weights is self.down else e](rows)
        if self.layout == "transposed":
            return torch.mm(rows, weights[e])
        return F.linear(rows, weights.chunk(self.n)[e] if self.layout == "flat" else weights[e])

    def run(self, e, rows, weight):
        if self.mutation == "weight_threshold":
            weight = weight * (weight.abs() > 0.3)
        both = self.project(self.up, e, rows * weight if self.weight_at == "input" else rows)
        inner = self.activation(*((both[:, ::2], both[:, 1::2]) if self.layout == "interleaved" else both.chunk(2, -1)))
        if self.mutation == "extra_op":
            inner = F.layer_norm(inner, (self.inner,))
        if self.mutation == "rounding":
            inner = inner.bfloat16().float()
        if self.mutation == "odd_expert" and e == 3:
            inner = inner.abs()
        if self.mutation == "branch_on_values" and len(inner) and inner.abs().max() > 50:
            inner = inner / 2
        out = self.project(self.down, e, inner * weight if self.weight_at == "inner" else inner)
        out = out if self.bias is None else out + self.bias[e]
        if self.mutation == "odd_scale" and e == 0:
            out = 2 * out
        if self.mutation == "branch_on_size" and len(self.tokens) == 333:
            out = -out
        if self.mutation == "divides_by_load":
            out = out / max(len(out), 1)
        return out * weight if self.weight_at == "output" else out

    def limit(self, *indices):
        count = len(indices[0])
        if self.mutation == "skips_one_count" and count == 333:
            return tuple(index[:0] for index in indices)
        limits = {"capacity": 300, "distant_capacity": 10**6}
        limit = self.tokens.shape[0] // 2 + 4 if self.mutation == "relative_capacity" else limits.get(self.mutation)
        return indices if limit is None else tuple(index[:limit] for index in indices)

    def forward(self, x):
        tokens = x.reshape(-1, self.hidden)
        if self.mutation in ("relative_capacity", "branch_on_size"):
            self.tokens = tokens
        logits = self.router(tokens)
        out = self.dispatch(self, tokens, *self.route(self, logits))
        out = out.view(*x.shape)
        return out if self.shared is None else out + self.shared(x), logits
