"""Eager training of experts that the whole batch runs through, in each layout of their weights."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.helpers import assert_close_gradients, no_fallback, rewritten
from tests.support.idle import ByTask, CheckpointsItsExperts, assert_same_gradients, parameters_in_graph


class Plain(nn.Module):
    def __init__(self, hidden, inner):
        super().__init__()
        self.up, self.down = nn.Linear(hidden, inner), nn.Linear(inner, hidden)

    def activations(self, x):
        return F.gelu(self.up(x))


class OneBias(Plain):
    def __init__(self, hidden, inner):
        super().__init__(hidden, inner)
        self.gate, self.down = nn.Linear(hidden, inner, bias=False), nn.Linear(inner, hidden, bias=False)

    def activations(self, x):
        return F.silu(self.gate(x)) * self.up(x)


class UpFirst(Plain):
    def __init__(self, hidden, inner):
        super().__init__(hidden, inner)
        self.up = nn.Linear(hidden, 2 * inner)

    def activations(self, x):
        up, gate = self.up(x).chunk(2, -1)
        return gate.sigmoid() * up


class Interleaved(UpFirst):
    def activations(self, x):
        both = self.up(x)
        return F.silu(both[:, ::2]) * (both[:, 1::2] + 1)


class InputsFirst(nn.Module):
    """A linear layer that stores its matrix as `[inputs, outputs]`, and its bias as a row."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(inputs, outputs) * inputs**-0.5)
        self.bias = nn.Parameter(torch.randn(1, outputs))

    def forward(self, x):
        return x @ self.weight + self.bias


class Transposed(Plain):
    def __init__(self, hidden, inner):
        super().__init__(hidden, inner)
        self.up, self.down = InputsFirst(hidden, inner), InputsFirst(inner, hidden)


class Block(ByTask):
    def __init__(self, expert, hidden=48, inner=24, weighs_inner=False, scale=1):
        self.expert, self.hidden, self.inner, self.weighs_inner, self.scale = expert, hidden, inner, weighs_inner, scale
        super().__init__()

    def make_expert(self):
        return self.expert(self.hidden, self.inner)

    def forward(self, x, ids):
        weights, total = self.router(x)[:, ids].sigmoid(), torch.zeros_like(x)
        for slot, index in enumerate(ids.tolist()):
            expert, weight = self.experts[index], weights[:, slot, None]
            h = expert.activations(x)
            total = total + (expert.down(h * weight) if self.weighs_inner else expert.down(h) * weight) * self.scale
        return total


def check_step(blocks, x, ids, tolerance=1e-4, trains_tokens=True):
    """Compare one training step of both blocks. The first must have only the chosen experts in its graph."""
    found, counts, probe = [], [], torch.randn_like(x)
    for block in blocks:
        block.zero_grad()
        with no_fallback():
            out = block(leaf := x.clone().requires_grad_(trains_tokens), ids)
            counts.append(parameters_in_graph(out))
            out.mul_(probe).sum().backward()
        found.append({"out": out.detach()} | ({"x": leaf.grad} if trains_tokens else {}))
    assert counts[0] == counts[1]
    assert_close_gradients(*found, tolerance)
    assert_same_gradients(*blocks, tolerance)


def train_only(blocks, pattern):
    for name, parameter in (each for block in blocks for each in block.named_parameters()):
        parameter.requires_grad_(bool(re.search(pattern, name)))


def saved_elements(block, *inputs):
    """Run a training step, and return how many elements it saved for the backward, other than parameters'."""
    sizes = {}

    def pack(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.numel()
        return tensor.detach()

    with no_fallback(), torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        out = block(*inputs)
    out.square().sum().backward()
    own = {each.data_ptr() for each in block.parameters()}
    return sum(size for address, size in sizes.items() if address not in own)


@pytest.mark.parametrize(
    ("expert", "options", "ids"),
    [
        (Plain, {"hidden": 264, "inner": 300, "scale": 2.5}, (3, 0)),
        (Plain, {"weighs_inner": True, "scale": 0.5, "inner": 256}, (1, -1, 1)),
        (OneBias, {}, (2, 1)),
        (UpFirst, {"inner": 25}, (2,)),
        (Interleaved, {}, (0, 2)),
        (Transposed, {}, (3, 1)),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_one_choice_trains_in_each_layout(device, expert, options, ids):
    module, ids = Block(expert, **options).to(device), torch.tensor(ids, device=device)
    blocks = rewritten(module, (torch.randn(7, module.hidden, device=device), torch.arange(len(ids), device=device)))
    for tokens in (1, 37):
        check_step(blocks, torch.randn(tokens, module.hidden, device=device), ids)


@pytest.mark.parametrize(
    ("expert", "options", "ids"),
    [
        (Plain, {"hidden": 192, "inner": 320, "scale": 2.5}, (3, 0)),
        (Plain, {"hidden": 128, "inner": 256, "weighs_inner": True, "scale": 0.5}, (1, -1, 1)),
        (OneBias, {"hidden": 64, "inner": 128}, (2, 1)),
        (UpFirst, {"hidden": 64, "inner": 192}, (2,)),
        (Transposed, {"hidden": 64, "inner": 192}, (3, 1)),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_one_choice_trains_in_16_bits(device, expert, options, ids):
    """A short step then has generated matmuls, whose tiles overhang most of these sizes."""
    module, ids = Block(expert, **options).to(device, torch.float16), torch.tensor(ids, device=device)
    x = torch.randn(261, module.hidden, device=device).half()
    blocks = rewritten(module, (x[:7], torch.arange(len(ids), device=device)))
    for tokens in (1, 261):
        check_step(blocks, x[:tokens], ids, tolerance=5e-3)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 5e-3)], ids=str)
def test_one_choice_trains_any_of_its_parameters(device, dtype, tolerance):
    x, ids = torch.randn(5, 64, device=device, dtype=dtype), torch.tensor([3, 1], device=device)
    blocks = rewritten(Block(Plain, 64, 64).to(x), (x, ids))
    for trained in ("up.weight", "up.|router", "up.weight|down.bias", "experts.1.", "weight"):
        train_only(blocks, trained)
        check_step(blocks, x, ids, tolerance, trains_tokens=trained == "up.weight")


@pytest.mark.parametrize("trained", ["router", "down", "down.bias"])
def test_one_choice_with_frozen_first_layers_saves_no_more_than_its_loop(device, trained):
    x, ids = torch.randn(200, ByTask.hidden, device=device), torch.tensor([3, 1], device=device)
    blocks = rewritten(Block(OneBias, inner=96).to(device), (x, ids))
    train_only(blocks, f"{trained}|router")
    ours, theirs = (saved_elements(block, x, ids) for block in blocks)
    assert ours <= 1.25 * theirs
    assert_same_gradients(*blocks)


def test_one_choice_recomputes_what_its_loop_does(device):
    x, ids = torch.randn(40, ByTask.hidden, device=device), torch.tensor([3, 1], device=device)
    blocks = module, _ = rewritten(CheckpointsItsExperts().to(device), (x, ids))
    check_step(blocks, x, ids)
    assert saved_elements(module, x, ids) < 1.5 * x.numel()  # the pre-activations alone would be as many as `x`


@pytest.mark.filterwarnings("ignore:moe-compiler takes second")
def test_one_choice_has_second_derivatives(device):
    x, ids = torch.randn(5, ByTask.hidden, device=device, requires_grad=True), torch.tensor([3, 1], device=device)
    blocks = rewritten(Block(Interleaved).to(device), (x, ids))
    for block in blocks:
        torch.autograd.grad(block(x, ids).square().sum(), x, create_graph=True)[0].square().sum().backward()
    assert assert_same_gradients(*blocks) == 8


@pytest.mark.parametrize(("hidden", "inner"), [(48, 24), (64, 128)])
def test_one_choice_under_autocast(device, hidden, inner):
    x, ids = torch.randn(5, hidden, device=device), torch.tensor([3, 1], device=device)
    blocks = rewritten(Block(Plain, hidden, inner).to(device), (x, ids))
    for block in blocks:
        with no_fallback(), torch.autocast(device, torch.float16):
            block(x, ids).square().sum().backward()
    assert assert_same_gradients(*blocks, tolerance=5e-3) == 8


@pytest.mark.filterwarnings("ignore:Dynamo does not know")
def test_one_choice_under_compiled_autograd(device):
    torch.compiler.reset()
    x, ids = torch.randn(5, ByTask.hidden, device=device), torch.tensor([3, 1], device=device)
    blocks = module, original = rewritten(Block(Plain).to(device), (x, ids))
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda loss: loss.backward(), backend="eager")(module(x, ids).square().sum())
    original(x, ids).square().sum().backward()
    assert assert_same_gradients(*blocks) == 8
