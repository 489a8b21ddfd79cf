"""Experts made of tensor-parallel layers, which skip their collectives in a group of one."""

import types

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

import moe_compiler
from tests.corpus.plain import HIDDEN, Block
from tests.support.helpers import assert_fused_and_same, assert_same, assert_trains_fused_and_same, rewritten

parallel = types.SimpleNamespace(group=None)


@pytest.fixture(autouse=True)
def group_of_one():
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    parallel.group = dist.new_group([0])
    yield
    dist.destroy_process_group()


def sum_over_ranks(rows):
    if dist.get_world_size(group=parallel.group) > 1:
        dist.all_reduce(rows, group=parallel.group)
    return rows


class Enters(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows):
        return rows

    @staticmethod
    def backward(ctx, gradient):
        return sum_over_ranks(gradient)


class Leaves(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows):
        ctx.mark_dirty(rows)
        return sum_over_ranks(rows)

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def block_with(before=lambda rows: rows, after=lambda rows: rows):
    class Expert(torch.nn.Sequential):
        def forward(self, rows):
            return after(super().forward(before(rows)))

    block = Block()
    block.experts = torch.nn.ModuleList(Expert(*expert) for expert in block.experts)
    return block


def test_a_group_of_one_runs_and_trains_fused_until_the_group_changes():
    module, original = rewritten(block_with(Enters.apply, Leaves.apply))
    assert_fused_and_same(module, original, x := torch.randn(2, 30, HIDDEN))
    assert_trains_fused_and_same(module, original, x)
    parallel.group = dist.group.WORLD
    with pytest.warns(UserWarning, match="all_reduce"):
        assert_same(module, original, x)


def test_a_backward_that_starts_to_sum_over_ranks_is_not_replaced():
    module, original = rewritten(block_with(before=Enters.apply))
    assert_trains_fused_and_same(module, original, x := torch.randn(2, 30, HIDDEN))
    parallel.group = dist.group.WORLD
    with pytest.warns(UserWarning, match="`Enters` has a backward of its own"):
        module(x)


def test_a_group_gives_its_size_and_rank():
    block = block_with(after=lambda rows: rows * (2 * parallel.group.size() + parallel.group.rank()))
    assert_fused_and_same(*rewritten(block), torch.randn(2, 30, HIDDEN))


def test_a_collective_through_the_group_itself_is_declined():
    block = block_with(after=lambda rows: (parallel.group.allreduce([rows]), rows)[1])
    assert moe_compiler.explain(block).declined[0].reason == "it uses a process group's `allreduce`"
