"""Idle experts on two data-parallel gloo ranks: `python -m tests.support.idle_ranks RANK WORLD FOLDER CHECK...`."""

import copy
import datetime
import functools
import gc
import sys

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from tests.support.helpers import assert_close_gradients, no_fallback, rewritten
from tests.support.idle import Steered, assert_same_gradients, tokens_for

# Each rank's experts in each step. Expert 3 is idle on both at first, and later busy on one.
STEPS = [[(0, 1), (1, 2)], [(0, 1), (0, 1)], [(0, 3), (1, 2)]]


@functools.cache
def blocks():
    torch.manual_seed(0)
    return rewritten(Steered())


def train(wrapped, experts):
    wrapped.zero_grad()
    with no_fallback():
        wrapped(tokens_for(*experts[dist.get_rank()]).requires_grad_()).square().sum().backward()


def compare_with_one_process(wrap):
    """An expert that is idle on all ranks gets zeros."""
    module, original = copy.deepcopy(blocks())
    wrapped = wrap(module)
    for experts in STEPS:
        train(wrapped, experts)
        loss = sum(original(tokens_for(*each)).square().sum() for each in experts) / 2
        want = torch.autograd.grad(loss, list(original.parameters()), materialize_grads=True)
        got = (getattr(each.grad, "full_tensor", each.grad.clone)() for each in module.parameters())
        assert_close_gradients(dict(enumerate(got)), dict(enumerate(want)))


def check_ddp():
    compare_with_one_process(DistributedDataParallel)


def check_ddp_that_finds_unused_parameters():
    pair = copy.deepcopy(blocks())
    wrapped = [DistributedDataParallel(each, find_unused_parameters=True) for each in pair]
    for experts, missing in zip(STEPS, (4, 8, 0), strict=True):
        for each in wrapped:
            train(each, experts)
        assert assert_same_gradients(*pair) == missing


class Checkpointed(torch.nn.Sequential):
    def forward(self, x):
        return checkpoint(self[0], x, use_reentrant=True)


def check_static_ddp():
    compare_with_one_process(lambda module: DistributedDataParallel(Checkpointed(module), static_graph=True))


def check_reducer_in_hooks():
    def average(parameter):
        dist.all_reduce(parameter.grad.div_(2))

    def with_hooks(module):
        for parameter in module.parameters():
            parameter.register_post_accumulate_grad_hook(average)
        return module

    compare_with_one_process(with_hooks)


def check_fsdp():
    compare_with_one_process(fully_shard)


if __name__ == "__main__":
    rank, world, folder, *checks = sys.argv[1:]
    torch.set_num_threads(1)
    limit = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", limit, int(world), int(rank))
    for check in checks:
        gc.freeze()  # as in conftest.py, so that the collections of analyses are quick
        globals()[f"check_{check}"]()
        print("passed", check, flush=True)
    dist.barrier()
    dist.destroy_process_group()
