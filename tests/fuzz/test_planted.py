"""The fuzzer finds a difference of each kind when one is planted, and finds none between equal blocks."""

import random
from types import SimpleNamespace

import pytest
import torch

from tests.fuzz.mutants import Mutant, make_mutant
from tests.fuzz.trial import judge

SOURCE = """
import torch
from torch import nn

LOG = []

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.unused, self.log = nn.Linear(8, 4), nn.Parameter(torch.ones(1)), []
        self.register_buffer("usage", torch.zeros(1))

    def forward(self, x):
        assert x.shape[1] != 40
        self.log.append(x.sum())
        return self.router(x)

def make(device):
    return Block().to(device)
"""


def after(change):
    """Plant a function of the block, its tokens and its result, which may give another result."""

    def hook(block, inputs, result):
        changed = change(block, inputs[0], result)
        return changed if torch.is_tensor(changed) and changed.dim() == result.dim() else None

    return lambda block: block.register_forward_hook(hook)


def without_the_assertion(block):
    def forward(x):
        block.log.append(x.sum())
        return block.router(x)

    block.forward = forward


PLANTED = {
    "values": ("result", after(lambda block, x, y: y * 1.001)),
    "one size of one axis": ("result", after(lambda block, x, y: y + (len(x) == 41))),
    "eval without grad": ("result", after(lambda block, x, y: y + (not block.training and not y.requires_grad))),
    "dtype": ("result", after(lambda block, x, y: y.double())),
    "shape": ("result", after(lambda block, x, y: y[..., :3])),
    "strides": ("strides", after(lambda block, x, y: y.mT.contiguous().mT)),
    "no graph": ("requires_grad", after(lambda block, x, y: y.detach())),
    "gradient": ("gradient", after(lambda block, x, y: y / 2 + y.detach() / 2)),
    "stored graph": ("gradient", after(lambda block, x, y: block.log.append(block.log.pop().detach()))),
    "zeros": ("None or zeros", after(lambda block, x, y: y + 0 * block.unused)),
    "list": ("effect", after(lambda block, x, y: block.log.clear())),
    "buffer": ("effect", after(lambda block, x, y: block.usage.add_(1))),
    "attribute": ("effect", after(lambda block, x, y: setattr(block, "last", 1))),
    "argument": ("effect", after(lambda block, x, y: x.data.add_(1).sum())),
    "generator": ("effect", after(lambda block, x, y: torch.rand(1))),
    "lost error": ("lost error", without_the_assertion),
    "new error": ("new error", after(lambda block, x, y: 1 / (len(x) - 39))),
    "no tokens": ("new error at 0 tokens", after(lambda block, x, y: 1 / x.numel())),
    "trace": ("trace of the analysis", lambda block: block.router.weight.data.mul_(0.99)),
}


def kinds_found(plant, folder):
    def rewrite(block, example):
        plant(block)
        return SimpleNamespace(fused=True)

    return set(judge(Mutant(0, SOURCE, SOURCE, sizes=(40,)), folder, rewrite=rewrite).differences)


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_difference_is_found(name, tmp_path):
    kind, plant = PLANTED[name]
    assert kind in kinds_found(plant, tmp_path)


def test_equal_blocks_do_not_differ(tmp_path):
    assert not kinds_found(lambda block: None, tmp_path)


@pytest.mark.filterwarnings("ignore")
def test_a_mutant_depends_on_its_seed_alone(tmp_path):
    first = [make_mutant(seed, tmp_path) for seed in range(3)]
    random.seed(1), torch.manual_seed(1)
    assert [make_mutant(seed, tmp_path) for seed in (2, 1, 0)] == first[::-1]
    assert all(mutant.diff for mutant in first)
