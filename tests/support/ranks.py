"""Checks of sharded experts, for each rank of a gloo group."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.overrides import TorchFunctionMode

import moe_compiler
from tests.corpus.idioms import InterleavedClamped, PlainMlpWithBias, WhereIndexAdd
from tests.support.gloo import FOLDER, RANK, WORLD, mesh, parts_of, run_checks
from tests.support.helpers import assert_same, no_fallback


def made(block, *sizes):
    torch.manual_seed(0)
    return block(*sizes).eval()


def expert_gradients(model):
    """By original key: this rank's pieces."""
    twin = copy.deepcopy(model)
    for ours, theirs in zip(twin.parameters(), model.parameters(), strict=True):
        ours.data = torch.zeros_like(ours) if theirs.grad is None else theirs.grad
    return {key: value for key, value in twin.state_dict().items() if hasattr(value, "boxes")}


def compare(model, original, batches, own, ep_group=None, run=lambda model, x: model(x)):
    """`batches` has the tokens of each group of ranks that share theirs, and `own` is this rank's."""
    model.zero_grad(), original.zero_grad()
    leaves = [[x.clone().requires_grad_(x.is_floating_point()) for x in batches] for _ in range(2)]
    wants = [run(original, x) if x.numel() else x for x in leaves[0]]
    sum(want.square().sum() for want in wants).backward()
    with no_fallback():
        (got := run(model, leaves[1][own])).square().sum().backward()
    torch.testing.assert_close(got, wants[own], rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(leaves[1][own].grad, leaves[0][own].grad, rtol=1e-3, atol=1e-4)

    want = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in original.named_parameters()}
    for key, pieces in expert_gradients(model).items():
        for box, place in parts_of(pieces):
            torch.testing.assert_close(box, want[key][place], rtol=1e-3, atol=1e-4)
    for name, parameter in model.named_parameters():
        if name in want:
            if ep_group:
                dist.all_reduce(parameter.grad, group=ep_group)
            torch.testing.assert_close(parameter.grad, want[name], rtol=1e-3, atol=1e-4)


def uneven(ranks):
    torch.manual_seed(1)
    return [torch.randn(1, count, 32) for count in (5, 0, 1, 9)[:ranks]]


def check_expert_parallel():
    for block, mode in [
        (WhereIndexAdd, {}),
        (InterleavedClamped, {}),
        (PlainMlpWithBias, {"mode": "decode", "max_tokens": 9}),
    ]:
        model, original, grid = made(block, 32, 48, 7, 3), made(block, 32, 48, 7, 3), mesh(ep=WORLD)
        moe_compiler.parallelize(model, grid, **mode)
        compare(model, original, uneven(WORLD), RANK, grid.get_group())
        whole = sum(p.nbytes for name, p in original.named_parameters() if "router" not in name)
        assert sum(p.nbytes for p in model.fused_weights.parameters()) == whole // 7 * (7 // WORLD + (RANK < 7 % WORLD))
    with pytest.raises(ValueError, match="has 10 tokens, and parallelize was given max_tokens=9"):
        model(torch.randn(1, 10, 32))


def check_all_tokens_to_one_rank_and_a_rank_with_no_experts():
    model, original, grid = made(WhereIndexAdd), made(WhereIndexAdd), mesh(ep=WORLD)
    x = torch.randn(1, 1, 32)
    chosen = sorted(original.router(x).topk(2).indices.flatten().tolist())
    others = [expert for expert in range(8) if expert not in chosen]
    placement = [others, *[[]] * (WORLD - 2), chosen] if WORLD > 2 else [[], others + chosen]
    moe_compiler.parallelize(model, grid, placement=placement)
    compare(model, original, [x.repeat(1, rank + 1, 1) for rank in range(WORLD)], RANK, grid.get_group())


def check_replicated_tokens_and_tensor_parallel():
    for block, sizes, mode in [
        (WhereIndexAdd, {"ep": WORLD}, "replicated"),
        (InterleavedClamped, {"tp": WORLD}, "all_to_all"),
    ]:
        model, original = made(block, 32, 45), made(block, 32, 45)
        moe_compiler.parallelize(model, mesh(**sizes), mode=mode)
        compare(model, original, uneven(1), 0)


def check_both_on_a_2d_mesh():
    for block in (PlainMlpWithBias, InterleavedClamped):
        model, original, grid = made(block, 32, 45, 5), made(block, 32, 45, 5), mesh(ep=2, tp=2)
        moe_compiler.parallelize(model, grid)
        compare(model, original, uneven(2), grid.get_local_rank("ep"), grid.get_group("ep"))


def check_a_whole_model():
    from tests.corpus import hf_zoo

    model, (input_ids,) = dict(hf_zoo.models())["qwen2_moe"]()
    original, grid = copy.deepcopy(model), mesh(ep=WORLD)
    assert not moe_compiler.parallelize(model, grid).declined
    batches = [input_ids[:1, rank:] for rank in range(WORLD)]
    compare(model, original, batches, RANK, grid.get_group(), lambda model, ids: model(ids).logits)


def check_recorded_load_and_replicas():
    model, original, x = made(WhereIndexAdd), made(WhereIndexAdd), torch.randn(WORLD, 20, 32)
    moe_compiler.parallelize(model, mesh(ep=WORLD), record_load=True)
    model(x[RANK, None])
    (load,) = moe_compiler.expert_load(model, reset=True).values()
    assert torch.equal(load, original.router(x).topk(2).indices.flatten().bincount(minlength=8))
    assert not moe_compiler.expert_load(model)[""].any()

    for mode in ("all_to_all", "replicated"):
        model = made(WhereIndexAdd)
        moe_compiler.parallelize(
            model, mesh(ep=WORLD), mode=mode, placement={"": moe_compiler.balance(load, WORLD, replicas=3)}
        )
        assert_same(model, original, x[RANK * (mode != "replicated"), None])
    with pytest.raises(RuntimeError, match="replicas of an expert would drift"):
        model(x)


def check_an_interrupted_call_can_be_finished():
    model, original, x = made(stack), made(stack), torch.randn(1, 9, 32)

    class Interrupt(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if hasattr(model[0], "fused_weights"):
                raise KeyboardInterrupt
            return function(*args, **(kwargs or {}))

    ranks = mesh(ep=WORLD)
    with pytest.raises(KeyboardInterrupt), Interrupt():
        moe_compiler.parallelize(model, ranks)
    assert [hasattr(block, "fused_weights") for block in model] == [True, False]
    assert_same(model, original, x)
    moe_compiler.parallelize(model, ranks)
    assert all(hasattr(block, "fused_weights") for block in model)
    assert_same(model, original, x)


def check_quantised_experts():
    for form, options, sizes in [
        ("fp8_block", {}, {"tp": WORLD}),
        ("int4", {"group_size": 64}, {"tp": WORLD}),
        ("int8", {}, {"tp": WORLD}),
        ("fp8_block", {}, {"ep": WORLD}),
        ("int4", {}, {"ep": WORLD}),
    ]:
        inner = 128 * (WORLD + 1) - 48 * (form != "fp8_block" or "ep" in sizes)
        model = made(InterleavedClamped, 32, inner, 5)
        moe_compiler.quantize(model, form, **options)
        original = copy.deepcopy(model)
        moe_compiler.parallelize(model, mesh(**sizes))
        assert_same(model, original, torch.randn(1, 9, 32), tolerance=1e-4)


def stack():
    model = nn.Sequential(InterleavedClamped(32, 45, 7), WhereIndexAdd(32, 48, 5)).eval()
    if not next(model.parameters()).is_meta:
        for parameter in model.parameters():
            parameter.data += torch.rand(1)
    return model


def check_saving():
    for name, sizes in [("float", {"ep": 2, "tp": 2}), ("int4", {"ep": WORLD})]:
        model = made(stack)
        if name == "int4":
            moe_compiler.quantize(model, "int4")
        moe_compiler.parallelize(model, mesh(**sizes))
        dcp.save(model.state_dict(), checkpoint_id=f"{FOLDER}/{name}")


def check_loading_at_another_world_size():
    for name in ("float", "int4"):
        original = made(stack)
        with torch.device("meta"):
            model = stack()
        for each in (model, original) if name == "int4" else ():
            moe_compiler.quantize(each, "int4")
        moe_compiler.parallelize(model, mesh(ep=WORLD), placement={"0": [[6, 0, 3], [5, 4, 2, 1]]})
        dcp.load(state := model.to_empty(device="cpu").state_dict(), checkpoint_id=f"{FOLDER}/{name}")
        model.load_state_dict(state)
        assert_same(model, original, x := torch.randn(1, 9, 32), tolerance=1e-4)

        whole = {key: torch.empty_like(value) for key, value in original.state_dict().items()}
        dcp.load(whole, checkpoint_id=f"{FOLDER}/{name}")
        torch.testing.assert_close(whole, dict(original.state_dict()), rtol=0, atol=0)
        model.to_empty(device="cpu").load_state_dict(whole)
        assert_same(model, original, x, tolerance=1e-4)


def check_what_does_not_fit_raises_on_every_rank_and_changes_nothing():
    model, grid = made(WhereIndexAdd, 32, 1, 3), mesh(ep=WORLD)
    for arguments, message in [
        ({"device_mesh": grid, "placement": [[0, 1, 2]]}, "a list for each of 4 ranks"),
        ({"device_mesh": grid, "placement": [[0], [1], [], []]}, "no rank has expert 2"),
        ({"device_mesh": grid, "placement": [[0, 0], [1], [2], []]}, "rank 0 has expert 0 twice"),
        ({"device_mesh": grid, "placement": [[0], [1], [2], [3]]}, "rank 3 has 3"),
        ({"device_mesh": grid, "placement": {"mlp": None}}, "'mlp' is not the path"),
        ({"device_mesh": grid}, "3 experts, too few for 4 ranks"),
        ({"device_mesh": grid, "mode": "decode"}, "max_tokens: expected"),
        ({"device_mesh": mesh(dp=2, ep=2)}, "expected a dimension for the experts"),
        ({"device_mesh": mesh(tp=4)}, "inner width of 3, which 4 ranks cannot split"),
    ]:
        model = made(WhereIndexAdd, 32, 3, 3)
        with pytest.raises(ValueError, match=message):
            moe_compiler.parallelize(model, **arguments)
        assert model.experts[0].a.weight is not None


def check_ddp_leaves_shards_alone():
    model, original = made(WhereIndexAdd), made(WhereIndexAdd)
    moe_compiler.parallelize(model, mesh(ep=WORLD))
    assert_same(nn.parallel.DistributedDataParallel(model), original, torch.randn(1, 5, 32))


if __name__ == "__main__":
    run_checks(globals())
