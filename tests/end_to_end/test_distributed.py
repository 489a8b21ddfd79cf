"""Each test starts its ranks once and runs several of the checks in ranks.py."""

import copy
import sys

import pytest
import torch

from moe_compiler import balance, parallelize
from tests.corpus.idioms import WhereIndexAdd
from tests.support.forks import run_together

pytestmark = pytest.mark.usefixtures("shared_analyses")

LIMIT_SECONDS = 240
ANY_WORLD = [
    "expert_parallel",
    "all_tokens_to_one_rank_and_a_rank_with_no_experts",
    "replicated_tokens_and_tensor_parallel",
    "a_whole_model",
]


def run_ranks(world, folder, checks, script="tests.support.ranks"):
    """The first rank that fails ends the others, and so does the time limit."""
    commands = [["-m", script, rank, world, folder, *checks] for rank in range(world)]
    environment = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    codes, outputs = run_together(commands, environment, LIMIT_SECONDS)
    assert codes == [0] * world, "\n".join(
        output[-2500:] for output, code in zip(outputs, codes, strict=True) if code != 0
    )
    assert all(output.count("passed") == len(checks) for output in outputs)


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_four_ranks_and_then_two_that_load_their_checkpoint(tmp_path):
    misfits = "what_does_not_fit_raises_on_every_rank_and_changes_nothing"
    run_ranks(4, tmp_path, [*ANY_WORLD, "both_on_a_2d_mesh", misfits, "saving"])
    on_two = [
        "recorded_load_and_replicas",
        "quantised_experts",
        "ddp_leaves_shards_alone",
        "an_interrupted_call_can_be_finished",
    ]
    run_ranks(2, tmp_path, ["loading_at_another_world_size", *on_two, *ANY_WORLD])


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_four_ranks_train_as_one_process_does_on_all_their_data(tmp_path):
    checks = [
        "uneven_placement_without_a_wrapper_and_under_ddp",
        "decode_with_tensor_parallelism_under_ddp",
        "replicated_tokens_in_two_meshes_under_ddp",
        "two_meshes_under_fully_shard",
        "mixed_precision_and_summed_gradients_under_hybrid_sharding",
        "copies_of_sharded_experts",
        "hybrid_sharding",
    ]
    run_ranks(4, tmp_path, checks, "tests.support.training_ranks")


def test_training_raises_if_only_some_experts_are_frozen(as_rank):
    model, x = WhereIndexAdd(experts=2), torch.randn(1, 3, 32)
    model.experts[1].requires_grad_(False)
    parallelize(model, as_rank(0, 2), mode="replicated")  # this rank has only the other expert
    with pytest.raises(RuntimeError, match=r"`experts\.1\.\w\.weight` is frozen"):
        model(x)
    assert model.requires_grad_(False)(x).shape == x.shape


def test_only_lists_of_experts_that_train_keep_a_parameter_for_each_expert(as_rank):
    for trains, shapes in [
        (True, [(48, 32)] * 4 + [(32, 48)] * 2 + [(0,)]),
        (False, [(2, 48, 32)] * 2 + [(2, 32, 48)]),
    ]:
        model = WhereIndexAdd(32, 48, 4).requires_grad_(trains)
        parallelize(model, as_rank(0, 2), mode="replicated")
        assert [each.shape for each in model.fused_weights.parameters()] == shapes


@pytest.mark.parametrize("own", [[], [2], [3, 0, 1]])
def test_optimiser_state_of_stacked_shards_is_split_among_the_experts(own, as_rank):
    def sharded(trains):
        model, others = WhereIndexAdd(experts=4).requires_grad_(trains), [n for n in range(4) if n not in own]
        parallelize(model, as_rank(0, 2), mode="replicated", placement=[own, others])
        return model.requires_grad_(), torch.optim.AdamW(model.parameters(), lr=0.1 if trains else 0.5)

    stacked, earlier = sharded(trains=False)  # release 0.2 stacked shards that train too
    for parameter in stacked.parameters():
        parameter.grad = torch.randn_like(parameter)
    earlier.step()
    model, optimizer = sharded(trains=True)
    optimizer.load_state_dict(copy.deepcopy(earlier.state_dict()))
    model.load_state_dict(stacked.state_dict())
    for each, its_optimizer in [(stacked, earlier), (model, optimizer)]:
        for parameter in each.parameters():
            parameter.grad = torch.ones_like(parameter)
        its_optimizer.step()
    got, want = ({key: getattr(t, "boxes", t) for key, t in each.state_dict().items()} for each in (model, stacked))
    torch.testing.assert_close(got, want)


def test_training_raises_if_ddp_came_before_parallelize(as_rank):
    mesh, model = as_rank(0, 1), WhereIndexAdd(experts=2)
    wrapped = torch.nn.parallel.DistributedDataParallel(model, init_sync=False)
    parallelize(model, mesh)
    with pytest.raises(RuntimeError, match="wrapped in DistributedDataParallel before"):
        wrapped(torch.randn(1, 3, 32))


@pytest.mark.parametrize("seed", range(5))
def test_balance_places_every_expert_and_evens_out_the_work(seed):
    torch.manual_seed(seed)
    load = (1000 / (1 + torch.randperm(30))).long()
    for replicas, most in [(0, 1.5), (6, 1.15)]:
        placement = balance(load, 4, replicas=replicas)
        copies = torch.tensor([expert for experts in placement for expert in set(experts)]).bincount()
        assert copies.min() == 1 and copies.sum() == 30 + replicas
        assert max(map(len, placement)) - min(map(len, placement)) <= 1
        assert max((load / copies)[experts].sum() for experts in placement) <= most * load.sum() / 4


@pytest.mark.parametrize(
    ("load", "options", "message"),
    [([1, -1], {}, "load: expected a count"), ([], {}, "load: expected 1 to"), ([1, 2], {"replicas": 3}, "0 to 2")],
)
def test_balance_refuses_bad_input(load, options, message):
    with pytest.raises(ValueError, match=message):
        balance(load, 2, **options)
