"""Idle experts on gloo ranks, against one process that has the data of all ranks."""

import copy
import functools
import math
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms import Join
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import moe_compiler
from tests.support.gloo import RANK, WORLD, assert_same_weights, mesh, plain, run_checks, without_fsdp_sync
from tests.support.helpers import assert_close_gradients, no_fallback, rewritten
from tests.support.idle import Stacked, Steered, kept_and_dropped, tokens_for

# For each step, each micro-batch's experts on even ranks and on odd ones. None is a batch with no tokens.
STEPS = [
    [[(0, 1), (1, 2)]],
    [[(0, 3), (0, 1)]],  # this one overflows
    [[(0, 1), (0, 1)]],  # in a mesh, some rank has only idle experts
    [[(0, 1), (1, 3)], [(0, 1), (0, 2)]],  # expert 3 is busy only before the micro-batch that synchronises
    [[(2, 3), None]],
    [[(0, 1), (0, 1)]],  # the gradients were zeroed, so experts 2 and 3 keep theirs
    [[(1, 2), (1, 2)]],
]


class Model(nn.Module):
    def __init__(self, block, run=lambda block, x: block(x)):
        super().__init__()
        self.gain, self.block, self.run = nn.Parameter(torch.ones(Steered.hidden)), block, run

    def forward(self, x):
        return self.run(self.block, x * self.gain)


@functools.cache
def blocks(has_lora=False):
    torch.manual_seed(0)
    block = Steered()
    if has_lora:
        import peft

        block = peft.inject_adapter_in_model(peft.LoraConfig(r=1, target_modules=r"experts\.\d\.[02]"), block)
    return rewritten(block)


def models(*run, has_lora=False):
    return [Model(block, *run) for block in copy.deepcopy(blocks(has_lora))]


def loss_of(model, experts):
    return model(tokens_for(*experts) if experts else torch.zeros(0, Steered.hidden)).float().square().sum()


def train(model, loss_for, no_sync=nullcontext, sync_every_time=False):
    """Take the steps with AdamW, clipping and a GradScaler. Return the norms, and who had no gradient in each step."""
    parameters, norms, missing = list(model.parameters()), [], []
    optimizer = torch.optim.AdamW(parameters, lr=1e-2, eps=1e-3, weight_decay=0.5)
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
    for step, micro_batches in enumerate(STEPS):
        optimizer.zero_grad(set_to_none=step != 5)
        for micro in micro_batches:
            with nullcontext() if sync_every_time or micro is micro_batches[-1] else no_sync():
                scaler.scale(loss_for(micro) * (math.inf if step == 1 else 1)).backward()
        missing.append({name for name, each in model.named_parameters() if each.grad is None})
        scaler.unscale_(optimizer)
        if step != 1:
            norms.append(plain(nn.utils.clip_grad_norm_(parameters, 1.0)).item())
        scaler.step(optimizer)
        scaler.update()
    return norms, missing


def assert_trains_as_one_process(wrapped, whole, own=RANK % 2, **options):
    """This rank takes batch number `own` of each micro-batch's two."""
    model = getattr(wrapped, "module", wrapped)
    no_sync = functools.partial(without_fsdp_sync, model) if wrapped is model else wrapped.no_sync
    with no_fallback():
        got = train(model, lambda micro: loss_of(wrapped, micro[own]), no_sync, **options)
    want = train(whole, lambda micro: sum(loss_of(whole, each) for each in micro if each) / 2)
    torch.testing.assert_close(got[0], want[0], rtol=1e-4, atol=0)
    assert hasattr(model.block, "fused_weights") or got[1] == want[1], (got[1], want[1])
    assert_same_weights(model, whole)


def checkpointed(use_reentrant):
    return functools.partial(checkpoint, use_reentrant=use_reentrant)


def check_ddp():
    for run, options in [
        ((), {}),
        ((), {"find_unused_parameters": True}),
        ((checkpointed(False),), {"gradient_as_bucket_view": True}),
        ((checkpointed(True),), {}),
        ((), {"static_graph": True}),
        ((checkpointed(True),), {"static_graph": True}),
    ]:
        model, whole = models(*run)
        assert_trains_as_one_process(DistributedDataParallel(model, **options), whole)
    model, whole = models()
    assert_trains_as_one_process(DistributedDataParallel(model), whole, sync_every_time=True)


def check_fsdp():
    for run, sync_every_time in [((), False), ((checkpointed(False),), True), ((checkpointed(True),), False)]:
        model, whole = models(*run)
        for module in (model.block, model):
            fully_shard(module, mesh=mesh(dp=WORLD))
        assert_trains_as_one_process(model, whole, sync_every_time=sync_every_time)


def check_fsdp_accumulates_in_a_wider_dtype():
    model, _ = models()
    fully_shard(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    with no_fallback():
        with without_fsdp_sync(model):
            loss_of(model, (0, 1)).backward()
        loss_of(model, (1, 2 * RANK)).backward()
    assert [each[0].weight.grad is None for each in model.block.experts] == [False, False, False, True]


def reducing_in_hooks(model):
    def average(parameter):
        dist.all_reduce(parameter.grad.div_(2))

    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(average)
    return model


def compiled_under_ddp(model):
    torch.compiler.reset()
    return torch.compile(DistributedDataParallel(model), backend="aot_eager")


def check_a_rank_whose_pairs_are_all_dropped():
    """Its stacked weights get no gradient of their own, and it must still take part in each reduction."""
    torch.manual_seed(0)
    calls = kept_and_dropped()
    fused, whole = rewritten(Stacked("mask"), calls[0])
    (whole(*calls[0]).square().sum() / 2).backward()
    want = {name: each.grad for name, each in whole.named_parameters()}
    options = [{}, {"find_unused_parameters": True}, {"static_graph": True}]
    wraps = [functools.partial(DistributedDataParallel, **each) for each in options]
    for wrap in [*wraps, fully_shard, reducing_in_hooks, compiled_under_ddp]:
        wrapped = wrap(block := copy.deepcopy(fused))
        for step in range(3):
            block.zero_grad()
            with no_fallback():
                wrapped(*calls[(RANK + step) % 2]).square().sum().backward()
            assert_close_gradients({name: plain(each.grad) for name, each in block.named_parameters()}, want)


def check_lora():
    """At first lora_A's gradient is all zeros, which is not None. Under FSDP, one rank has none of its rows."""
    for wrap in (DistributedDataParallel, fully_shard):
        model, whole = models(has_lora=True)
        assert_trains_as_one_process(wrap(model), whole)


def check_compiled_steps():
    for wrap in (DistributedDataParallel, fully_shard, functools.partial(sharded, grid=mesh(ep=WORLD))):
        torch.compiler.reset()
        model, _ = models()
        wrapped = wrap(model)
        loss_of(torch.compile(wrapped, backend="aot_eager"), [(0, 1), (1, 2)][RANK]).backward()
        holds_expert_3 = "block.experts.3.0.weight" in model.state_dict()
        assert sum(each.grad is None for each in model.parameters()) == 4 * holds_expert_3


def check_a_rank_that_skips_the_block():
    """It adds `0 * weight.sum()` for DDP's sake, so in one process no gradient would be None."""

    def run(block, x):
        return block(x) if RANK else x - 0 * sum(each.sum() for each in block.parameters())

    for wrap in (DistributedDataParallel, fully_shard):
        model, _ = models(run)
        wrapped = wrap(model)
        loss_of(wrapped, (0, 1)).backward()
        assert all(each.grad is not None for each in model.parameters())
    model, _ = models(lambda block, x: block(x) if RANK else x)
    wrapped = DistributedDataParallel(model, static_graph=True)
    for experts in [(0, 1), (2, 3)]:
        model.zero_grad()
        loss_of(wrapped, experts).backward()
        assert tuple(n for n, each in enumerate(model.block.experts) if each[0].weight.grad is not None) == experts


def check_ranks_that_train_different_models():
    own = [dist.new_group([rank]) for rank in range(WORLD)][RANK]
    model = models()[0] if RANK else nn.Linear(Steered.hidden, 1)
    wrapped = DistributedDataParallel(model, process_group=own)
    loss_of(wrapped, (0, 1)).backward()
    assert sum(each.grad is None for each in model.parameters()) == 8 * RANK


def check_a_rank_that_has_not_rewritten_its_model():
    for wrap in (DistributedDataParallel, fully_shard):
        wrapped = wrap(model := models()[RANK])
        with nullcontext() if RANK else pytest.warns(UserWarning, match="only 1 of 2 data-parallel ranks"):
            for _ in range(2):
                wrapped(torch.cat([tokens_for(0, 1), tokens_for(2 * RANK, 1 + 2 * RANK)])).sum().backward()
        assert all(each.grad is not None for each in model.parameters())


def check_uneven_inputs_do_not_hang():
    model, _ = models()
    with Join([wrapped := DistributedDataParallel(model)]):
        for _ in range(1 + RANK):
            loss_of(wrapped, (0, 1)).backward()
    assert model.block.experts[0][0].weight.grad.any()


def check_reducer_in_hooks():
    """The hooks' group is unknown, so an expert that is idle on all ranks gets zeros."""
    model, whole = models()
    with no_fallback():
        loss_of(reducing_in_hooks(model), STEPS[0][0][RANK]).backward()
    loss = sum(loss_of(whole, each) for each in STEPS[0][0]) / 2
    want = torch.autograd.grad(loss, list(whole.parameters()), materialize_grads=True)
    assert_close_gradients(dict(enumerate(each.grad for each in model.parameters())), dict(enumerate(want)))


def sharded(model, grid, wrap=DistributedDataParallel, **options):
    moe_compiler.parallelize(model.block, grid, **options)
    return wrap(model)


def check_sharded_experts():
    for run, options in [
        ((), {}),
        ((checkpointed(False),), {"wrap": fully_shard, "placement": [[3], [2, 0, 1]]}),
        ((checkpointed(True),), {"mode": "decode", "max_tokens": 5, "placement": [[], [0, 1, 2, 3]]}),
    ]:
        model, whole = models(*run)
        assert_trains_as_one_process(sharded(model, mesh(ep=2), **options), whole)


def check_copies_of_sharded_experts():
    """Each of two meshes has its own batch, so an expert may be busy in one of them only."""
    for sizes, wrap in [({"ep": 2}, DistributedDataParallel), ({"tp": 2}, fully_shard)]:
        model, whole = models()
        wrapped = sharded(model, mesh(dp=2, **sizes)[next(iter(sizes))], wrap, mode="replicated")
        assert_trains_as_one_process(wrapped, whole, RANK // 2)


def check_hybrid_sharding():
    model, whole = models()
    assert_trains_as_one_process(fully_shard(model, mesh=mesh(replicate=2, shard=2)), whole, RANK // 2)


if __name__ == "__main__":
    run_checks(globals())
