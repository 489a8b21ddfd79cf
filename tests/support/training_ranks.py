"""One of four gloo ranks that train sharded experts, against one process that has the data of all ranks."""

import copy
import io
import math
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_, clip_grads_with_norm_, get_total_norm
from torch.optim import SGD, AdamW
from torch.testing import assert_close

import moe_compiler
from tests.corpus.idioms import WhereIndexAdd
from tests.support.gloo import FOLDER, RANK, assert_same_weights, mesh, plain, run_checks, without_fsdp_sync
from tests.support.helpers import no_fallback
from tests.support.idle_ranks import check_copies_of_sharded_experts, check_hybrid_sharding  # noqa: F401

HIDDEN, EXPERTS = 16, 4


class Block(WhereIndexAdd):
    """Has biases, since only one of the ranks that split the inner width holds the last."""

    def make_experts(self, hidden, inner):
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(hidden, inner), nn.GELU(), nn.Linear(inner, hidden)) for _ in range(self.n)
        )


def new_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(HIDDEN, HIDDEN), Block(HIDDEN, 11, EXPERTS), nn.Linear(HIDDEN, 7))


def sharded_model(device_mesh, **options):
    moe_compiler.parallelize((model := new_model())[1], device_mesh, **options)  # wrappers get a module further out
    return model


def loss_of(model, batch, step=0):
    x = torch.randn(1, 3 + batch, HIDDEN, generator=torch.Generator().manual_seed(10 * step + batch))
    return model(x).float().square().mean()


def clip(norm_type=2.0, foreach=None):
    return lambda parameters: clip_grad_norm_(parameters, 1e-2, norm_type, foreach=foreach)


def clip_in_two_calls(parameters):
    norm = get_total_norm([each.grad for each in parameters], error_if_nonfinite=True)
    clip_grads_with_norm_(parameters, 1e-2, norm)
    return norm


class Recipe(NamedTuple):
    optimizer: partial = partial(SGD, lr=1.0, momentum=0.9)
    clip: object = None
    micro_batches: int = 1
    overflows: bool = False  # the first step's gradient, in expert 2 alone, under a GradScaler


ADAM = {"lr": 1e-2, "eps": 1e-3}  # with a tiny eps, a wrong factor in the gradients would not show
FUSED_SGD = Recipe(partial(SGD, lr=1.0, momentum=0.9, fused=True), clip(math.inf))  # torch has none for DTensors
RECIPES = [
    Recipe(),
    Recipe(clip=clip()),
    Recipe(partial(SGD, lr=1.0, momentum=0.9, foreach=True), clip(1.0, foreach=True), micro_batches=2),
    FUSED_SGD,
    Recipe(partial(AdamW, **ADAM, foreach=True), clip_in_two_calls),
    Recipe(partial(AdamW, **ADAM, fused=True), clip(3.0), overflows=True),
    Recipe(partial(AdamW, **ADAM), clip(math.inf, foreach=False), micro_batches=2, overflows=True),
]


def train(model, recipe, batches, overflow, no_sync=nullcontext):
    """Take three steps on the mean loss of these batches. Return the gradient norms and the loss scales."""
    parameters, logged = list(model.parameters()), []
    optimizer, scaler = recipe.optimizer(parameters), torch.amp.GradScaler("cpu", enabled=recipe.overflows)
    for step in range(3):
        optimizer.zero_grad(set_to_none=step != 1)
        for micro in range(recipe.micro_batches):
            with no_sync() if micro + 1 < recipe.micro_batches else nullcontext():
                loss = sum(loss_of(model, batch, 2 * step + micro) for batch in batches) / len(batches)
                scaler.scale(loss).backward()
        if recipe.overflows and not step and overflow is not None:
            overflow.grad.view(-1)[0] = math.inf
        scaler.unscale_(optimizer)
        if recipe.clip and (step or not recipe.overflows):
            logged.append(plain(recipe.clip(parameters)).item())
        scaler.step(optimizer)
        scaler.update()
        logged.append(scaler.get_scale())
    return logged


@torch.no_grad()
def reset(model, state):
    """Load whole tensors into a model whose other parameters may be DTensors."""
    own = model.state_dict()
    for key, tensor in own.items():
        if isinstance(tensor, DTensor):
            whole = DTensor.from_local(state[key], tensor.device_mesh)
            own[key] = whole.redistribute(placements=tensor.placements)
        else:
            own[key] = state[key]
    model.load_state_dict(own)


def assert_trains_as_one_process(model, wrapped, batch, batches, recipes=RECIPES):
    """Train on this rank's `batch` of so many `batches`, with each recipe."""
    no_sync = partial(without_fsdp_sync, model) if wrapped is model else wrapped.no_sync
    holds_expert_2 = "1.experts.2.0.weight" in model.state_dict()
    for recipe in recipes:
        reset(model, (whole := new_model()).state_dict())
        overflow = next(model[1].fused_weights.parameters()) if holds_expert_2 else None
        with no_fallback():
            got = train(wrapped, recipe, [batch], overflow, no_sync)
        want = train(whole, recipe, range(batches), whole[1].experts[2][0].weight)
        assert_close(got, want, rtol=1e-4, atol=0)
        assert_same_weights(model, whole)


def check_uneven_placement_without_a_wrapper_and_under_ddp():
    model, whole = sharded_model(mesh(ep=4), placement=[[], [3, 0, 1], [], [2]]), new_model()

    # With no wrapper, the shards get the gradient of the summed losses, and the user must sum the others.
    loss_of(model, RANK).backward()
    sum(loss_of(whole, batch) for batch in range(4)).backward()
    with pytest.raises(RuntimeError, match="would make those drift apart"):
        SGD(model.parameters(), 1.0).step()
    assert_same_weights(model, whole)
    for name, parameter in model.named_parameters():
        if "fused_weights" not in name:
            dist.all_reduce(parameter.grad)
    for norm_type in (2, -1, -math.inf):
        assert_close(*(get_total_norm([p.grad for p in each.parameters()], norm_type) for each in (model, whole)))
    with pytest.raises(ValueError, match="norm_type=0"):
        clip_grad_norm_(model.parameters(), 1.0, 0)
    for each in (model, whole):
        SGD(each.parameters(), 1.0).step()
    assert_same_weights(model, whole)

    if RANK == 1:  # one rank may log and save its gradients by itself
        gradient = next(model[1].fused_weights.parameters()).grad
        assert_close(gradient.norm().item(), gradient.square().sum().sqrt().item())
        torch.save(gradient, file := io.BytesIO())
        assert torch.equal(torch.load(io.BytesIO(file.getvalue())), gradient)

    with pytest.raises(ValueError, match=r"ranks \[0, 1, 2, 3\] share experts and have different tokens"):
        DistributedDataParallel(model, process_group=mesh(outer=2, inner=2).get_group("inner"))
    wrapped = DistributedDataParallel(model)
    assert_trains_as_one_process(model, wrapped, RANK, 4)

    with pytest.raises(ValueError, match="call parallelize first"):
        moe_compiler.parallelize(wrapped, mesh(ep=4))
    with pytest.raises(RuntimeError, match="use `fully_shard`"):
        FullyShardedDataParallel(copy.deepcopy(model[1]), device_id=torch.device("cpu"))
    for optimizer in (torch.optim.Adafactor, partial(ZeroRedundancyOptimizer, optimizer_class=AdamW)):
        with pytest.raises(RuntimeError, match="cannot train experts that `parallelize` has sharded"):
            optimizer(model.parameters()).step()
    model.requires_grad_(False)[1].fused_weights.requires_grad_(True)
    with pytest.raises(RuntimeError, match="only the experts that `parallelize` has sharded train"):
        DistributedDataParallel(model)


def check_decode_with_tensor_parallelism_under_ddp():
    model = copy.deepcopy(sharded_model(grid := mesh(ep=2, tp=2), mode="decode", max_tokens=6))
    with pytest.raises(ValueError, match="must have the same tokens"):
        loss_of(model, RANK)
    for group, recipes in [(None, RECIPES), (grid.get_group("ep"), RECIPES[:2])]:
        wrapped = DistributedDataParallel(model, process_group=group, gradient_as_bucket_view=True)
        assert_trains_as_one_process(model, wrapped, grid.get_local_rank("ep"), 2, recipes)


def check_replicated_tokens_in_two_meshes_under_ddp():
    model = sharded_model((grid := mesh(dp=2, ep=2))["ep"], mode="replicated")
    for group, recipes in [(None, RECIPES), (grid.get_group("dp"), RECIPES[:2])]:
        reset(model, {key: each + grid.get_local_rank("dp") for key, each in new_model().state_dict().items()})
        wrapped = DistributedDataParallel(model, process_group=group)
        assert_same_weights(model, new_model())  # the first mesh's, in the experts too
        assert_trains_as_one_process(model, wrapped, grid.get_local_rank("dp"), 2, recipes)


def check_two_meshes_under_fully_shard():
    model, everyone = sharded_model((grid := mesh(dp=2, ep=2))["ep"]), mesh(dp=4)
    for module in (*model, model):
        fully_shard(module, mesh=everyone)
    assert_trains_as_one_process(model, model, RANK, 4, [each for each in RECIPES if each is not FUSED_SGD])

    dcp.save(model.state_dict(), checkpoint_id=f"{FOLDER}/trained")
    dcp.load(state := (whole := new_model()).state_dict(), checkpoint_id=f"{FOLDER}/trained")
    assert not torch.equal(state["1.experts.0.0.bias"], new_model()[1].experts[0][0].bias)
    assert_same_weights(model, whole)

    model[1].fused_weights.averaging = None  # as before the first step
    reset(model, {key: each + grid.get_local_rank("dp") for key, each in state.items()})
    with pytest.raises(RuntimeError, match="hold different values for the same experts"):
        loss_of(model, RANK).backward()


def check_mixed_precision_and_summed_gradients_under_hybrid_sharding():
    model, whole = sharded_model(grid := mesh(ep=2, tp=2)), new_model().bfloat16()
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    fully_shard(model, mesh=mesh(replicate=2, shard=2), mp_policy=policy)
    model.set_gradient_divide_factor(2.0)  # each of the two batches is on two ranks, so this sums their losses
    model.set_force_sum_reduction_for_comms(True)  # gloo has no other
    with no_fallback():
        loss_of(model, grid.get_local_rank("ep")).backward()
    sum(loss_of(lambda x: whole(x.bfloat16()), batch) for batch in range(2)).backward()
    for ours, theirs in [(model[1].fused_weights, whole[1].experts), (model, whole)]:
        got = plain(get_total_norm([each.grad for each in ours.parameters()]))
        assert_close(got, get_total_norm([each.grad.float() for each in theirs.parameters()]), rtol=2e-2, atol=0)


if __name__ == "__main__":
    run_checks(globals())
