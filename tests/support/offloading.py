"""Small blocks whose routing a test chooses, with a resident and an offloaded copy of each."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import moe_compiler

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HIDDEN, INNER, EXPERTS, TOP_K = 64, 32, 8, 2


class Stacked(nn.Module):
    """Experts in stacks of `[experts, outputs, inputs]`, which take their routing as arguments."""

    def __init__(self, hidden=HIDDEN, inner=INNER, experts=EXPERTS):
        super().__init__()
        self.gate_up = nn.Parameter(torch.randn(experts, 2 * inner, hidden) / hidden**0.5)
        self.down = nn.Parameter(torch.randn(experts, hidden, inner) / inner**0.5)

    def expert(self, index, rows):
        gate, up = F.linear(rows, self.gate_up[index]).chunk(2, -1)
        return F.linear(F.silu(gate) * up, self.down[index])

    def forward(self, x, ids, weights):
        out = torch.zeros_like(x)
        for index in range(len(self)):
            token, slot = torch.where(ids == index)
            out.index_add_(0, token, self.expert(index, x[token]) * weights[token, slot, None])
        return out

    def __len__(self):
        return self.down.shape[0]


class Transposed(Stacked):
    """GPT-OSS's layout: `[experts, inputs, outputs]` with gate and up in turn, and biases."""

    def __init__(self, hidden=HIDDEN, inner=INNER, experts=EXPERTS):
        super().__init__(hidden, inner, experts)
        self.gate_up, self.down = (nn.Parameter(each.detach().mT.contiguous()) for each in (self.gate_up, self.down))
        self.gate_up_bias = nn.Parameter(torch.randn(experts, 2 * inner) / 4)
        self.down_bias = nn.Parameter(torch.randn(experts, hidden) / 4)

    def expert(self, index, rows):
        both = rows @ self.gate_up[index] + self.gate_up_bias[index]
        return (F.silu(both[:, ::2]) * both[:, 1::2]) @ self.down[index] + self.down_bias[index]


class Mlp(nn.Module):
    def __init__(self, hidden, inner):
        super().__init__()
        self.gate, self.up = nn.Linear(hidden, inner, bias=False), nn.Linear(hidden, inner, bias=False)
        self.down = nn.Linear(inner, hidden)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Listed(Stacked):
    """A module for each expert."""

    def __init__(self, hidden=HIDDEN, inner=INNER, experts=EXPERTS):
        nn.Module.__init__(self)
        self.experts = nn.ModuleList(Mlp(hidden, inner) for _ in range(experts))

    def expert(self, index, rows):
        return self.experts[index](rows)

    def __len__(self):
        return len(self.experts)


class WithSharedExpert(nn.Module):
    """A router, a block of experts, and an expert that takes every token."""

    def __init__(self, kind):
        super().__init__()
        self.router, self.experts = nn.Linear(HIDDEN, 4), kind(experts=4)
        self.shared = Mlp(HIDDEN, INNER)
        for mlp in filter(lambda each: isinstance(each, Mlp), self.modules()):
            mlp.down.bias = None

    def forward(self, x):
        weights, ids = self.router(x).softmax(-1).topk(TOP_K)
        return self.experts(x, ids, weights) + self.shared(x)


class Layers(nn.Module):
    """Several blocks in a row. `ids` has the routing of each."""

    def __init__(self, kind=Stacked, count=2, **sizes):
        super().__init__()
        self.blocks = nn.ModuleList(kind(**sizes) for _ in range(count))
        self.hidden, self.experts = sizes.get("hidden", HIDDEN), len(self.blocks[0])

    def forward(self, x, ids, weights):
        for index, block in enumerate(self.blocks):
            x = x + block(x, ids[index], weights)
        return x


def call(model, tokens, dtype, ids=None, device=DEVICE):
    """Return random arguments for `Layers`."""
    if ids is None:
        ids = torch.rand(len(model.blocks), tokens, model.experts).topk(TOP_K).indices
    floats = torch.randn(tokens, model.hidden), torch.rand(tokens, TOP_K)
    return floats[0].to(device, dtype), torch.as_tensor(ids).to(device), floats[1].to(device, dtype)


def resident(kind=Stacked, dtype=torch.float16, format=None, count=2, **sizes):
    """Return frozen, rewritten `Layers` on the device."""
    model = Layers(kind, count, **sizes).to(DEVICE, dtype).eval().requires_grad_(False)
    example = call(model, 5, dtype)
    if format:
        assert len(moe_compiler.quantize(model, format, example_inputs=example).fused) == count
    else:
        moe_compiler.rewrite(model, example, strict=True)
    return model


def expert_bytes(model):
    """Return the bytes of one expert of `Layers`."""
    tensors = (each for key, each in model.blocks[0].state_dict().items() if not key.endswith("format"))
    return sum(each.nbytes for each in tensors) // model.experts


def offloaded(model, slots, dtype=torch.float16):
    """Return an offloaded copy of `Layers`, with room in its cache for this many experts."""
    other, room = copy.deepcopy(model), slots * expert_bytes(model) + 64 * slots
    assert not moe_compiler.offload(other, DEVICE, room, example_inputs=call(model, 5, dtype)).declined
    return other


def counts(model):
    """Return the hits and the misses of all blocks."""
    blocks = moe_compiler.status(model).values()
    return sum(each.cache_hits for each in blocks), sum(each.cache_misses for each in blocks)


@torch.no_grad()
def assert_same_bits(model, other, *arguments):
    assert torch.equal(other(*arguments), model(*arguments))
