"""Where the whole batch chooses the same experts of a list, an eager step has only those in autograd's graph."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import moe_compiler
from tests.support.helpers import (
    assert_close_gradients,
    assert_fused_and_same,
    assert_same,
    assert_trains_fused_and_same,
    no_fallback,
    rewritten,
)
from tests.support.idle import ByTask, CheckpointsItsExperts, assert_same_gradients, parameters_in_graph

pytestmark = pytest.mark.usefixtures("shared_analyses")


class Gated(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.both, self.down = nn.Linear(hidden, 48, bias=False), nn.Linear(24, hidden, bias=False)

    def forward(self, x):
        gate, up = self.both(x).chunk(2, -1)
        return self.down(F.silu(gate) * up)


class GatedByTask(ByTask):
    def make_expert(self):
        return Gated(self.hidden)


class WeightsForAllExperts(ByTask):
    def forward(self, x, ids):
        weights, total = self.router(x).softmax(-1), torch.zeros_like(x)
        for index in ids.tolist():
            total = total + self.experts[index](x) * weights[:, index, None]
        return total


def inputs(*ids, tokens=7):
    return torch.randn(tokens, ByTask.hidden), torch.tensor(ids)


def step(blocks, x, ids):
    """Run a training step of each block, and compare their results and the tokens' gradients."""
    found = []
    for block in blocks:
        with no_fallback():
            out = block(leaf := x.clone().requires_grad_(), ids)
            out.square().sum().backward()
        found.append({"out": out.detach(), "x": leaf.grad})
    assert_close_gradients(found[0], found[-1])


@pytest.mark.parametrize("kind", [ByTask, GatedByTask, WeightsForAllExperts, CheckpointsItsExperts])
def test_only_the_chosen_experts_are_in_the_graph(kind):
    blocks = module, original = rewritten(kind(), inputs(0, 1))
    for ids, tokens in [((3, 1), 7), ((1, 3), 1), ((0, -1), 300), ((2, 2), 7)]:
        call = inputs(*ids, tokens=tokens)
        module.zero_grad(), original.zero_grad()
        step(blocks, *call)
        assert assert_same_gradients(*blocks) > 0
        assert parameters_in_graph(module(*call)) == parameters_in_graph(original(*call))


@pytest.mark.parametrize("ids", [(2,), (3, 1), (3, 0, 1)])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_block_that_is_given_its_choice_fuses_at_its_first_call(ids, is_compiled):
    original = copy.deepcopy(module := ByTask())
    report = moe_compiler.rewrite(module)
    assert len(report.waiting) == 1 and not report.declined
    torch.compiler.reset()
    run = torch.compile(module, backend="aot_eager", fullgraph=True) if is_compiled else module
    for tokens in (7, 12):
        step([run, original], *inputs(*ids, tokens=tokens))
    assert_same_gradients(module, original)


@pytest.mark.parametrize(("ids", "tokens"), [((3, 1), 4), ((0, 1, 3), 3)], ids=["counts", "offsets"])
def test_the_examples_ids_may_add_up_to_its_tokens(ids, tokens):
    blocks = rewritten(ByTask(), inputs(*ids, tokens=tokens))
    step(blocks, *inputs(*ids[::-1]))
    assert_same_gradients(*blocks)


def test_one_expert_for_the_batch_and_gradients_that_accumulate():
    blocks = rewritten(ByTask(), inputs(0))
    for expert in (2, 0, 2):
        step(blocks, *inputs(expert))
    assert assert_same_gradients(*blocks) == 8


@pytest.mark.parametrize("kind", [ByTask, CheckpointsItsExperts])
def test_one_expert_for_the_batch_is_fused_as_far_as_two_are(kind):
    """The loop's zeros, its sum and its view of the routing weights are fused in both cases."""

    def ops(*ids):
        module, _ = rewritten(kind(), inputs(*ids))
        with no_fallback(), torch.profiler.profile() as profile:
            module(*inputs(*ids))
        return {each.name for each in profile.events()} & {"aten::zeros_like", "aten::index_select"}

    assert ops(2) == ops(2, 1) == {"aten::index_select"}


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_under_a_checkpoint(is_reentrant):
    module, original = rewritten(ByTask(), inputs(0, 1))
    step([lambda *call: checkpoint(module, *call, use_reentrant=is_reentrant), original], *inputs(3, 1))
    assert assert_same_gradients(module, original) == 8


def test_a_step_in_a_full_graph_does_not_read_the_ids():
    module, original = rewritten(ByTask(), inputs(0, 1))
    torch.compiler.reset()
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    for ids in [(3, 1), (0, -2)]:
        module.zero_grad(), original.zero_grad()
        step([compiled, original], *inputs(*ids))
        assert assert_same_gradients(module, original) == 8


@pytest.mark.parametrize("kind", [ByTask, WeightsForAllExperts, CheckpointsItsExperts])
def test_a_compiled_step_breaks_the_graph_as_its_loop_does(kind):
    module, original = rewritten(kind(), inputs(0, 1))
    torch.compiler.reset()
    compiled = torch.compile(module, backend="aot_eager")
    for ids, tokens in [((3, 1), 7), ((0, -2), 12), ((1, 2), 30)]:
        call = inputs(*ids, tokens=tokens)
        module.zero_grad(), original.zero_grad()
        step([compiled, original], *call)
        assert assert_same_gradients(module, original) == 8
        assert parameters_in_graph(compiled(*call)) == parameters_in_graph(original(*call))


class AfterALargeLayer(ByTask):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(self.hidden, 96), nn.Tanh(), nn.Linear(96, self.hidden))

    def forward(self, x, ids):
        return super().forward(self.first(x), ids)


@pytest.mark.parametrize(("kind", "compiles_its_own_layers"), [(ByTask, False), (AfterALargeLayer, True)])
def test_a_compiled_step_leaves_a_lone_router_with_its_experts(kind, compiles_its_own_layers):
    (module, original), graphs = rewritten(kind(), inputs(0, 1)), []
    torch.compiler.reset()
    compiled = torch.compile(
        lambda x, ids: module(x.sin(), ids=ids).cos(), backend=lambda graph, _: graphs.append(graph) or graph
    )
    step([compiled, lambda x, ids: original(x.sin(), ids).cos()], *inputs(3, 1))
    assert_same_gradients(module, original)
    code = "".join(graph.code for graph in graphs)
    assert "sin" in code and "cos" in code
    assert ("linear" in code) == compiles_its_own_layers


class PicksItsScores(ByTask):
    def __init__(self, pick):
        super().__init__()
        self.pick = pick

    def forward(self, x, ids):
        weights, total = self.pick(self.router(x), ids).sigmoid(), torch.zeros_like(x)
        for slot, index in enumerate(ids.tolist()):
            total = total + self.experts[index](x) * weights[..., slot, None]
        return total


@pytest.mark.parametrize(
    "pick",
    [
        lambda scores, ids: scores[:, ids],
        lambda scores, ids: scores[..., ids],
        lambda scores, ids: scores.mean(0)[ids],
        lambda scores, ids: scores.T[ids].T,
        lambda scores, ids: torch.cat([scores, -scores], 1)[:, 1:][:, ids],
        lambda scores, ids: torch.cat([scores, -scores], 1)[:, ids],
    ],
    ids=["columns", "last axis", "for the batch", "rows", "with gaps", "more scores than experts"],
)
@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
def test_the_chosen_scores_get_their_gradients(pick, dtype):
    x, ids = inputs(0, 1)
    blocks = rewritten(PicksItsScores(pick), (x, ids.to(dtype)))
    for ids in [(3, 1), (-1, 0), (2, -2)]:
        step(blocks, x, torch.tensor(ids, dtype=dtype))
        assert_same_gradients(*blocks)


@pytest.mark.parametrize("stray", [4, -5])
def test_an_id_with_no_score_raises_as_in_the_loop(stray):
    for block in rewritten(ByTask(), inputs(0, 1)):
        with pytest.raises(IndexError, match="out of bounds"):
            block(*inputs(1, stray))


@pytest.mark.parametrize("case", ["inference", "frozen", "quantised", "lora", "checkpoint", "error on a break"])
def test_other_compiled_calls_are_one_graph(case):
    module, call = ByTask(), inputs(3, 1)
    if case == "lora":
        peft = pytest.importorskip("peft")
        module = peft.inject_adapter_in_model(peft.LoraConfig(r=4, target_modules=r"experts\.\d\.[02]"), module)
    module, original = rewritten(module, call)
    if case == "frozen":
        module.experts.requires_grad_(False)
    if case == "quantised":
        moe_compiler.quantize(module, "int8", example_inputs=call)

    def run(x, ids):
        if case == "error on a break":
            with torch._dynamo.error_on_graph_break(True):
                return module(x, ids).sin()
        return (checkpoint(module, x, ids, use_reentrant=False) if case == "checkpoint" else module(x, ids)).sin()

    graphs = []
    torch.compiler.reset()
    with no_fallback(), torch.set_grad_enabled(case != "inference"):
        got = torch.compile(run, backend=lambda graph, _: graphs.append(graph) or graph)(*call)
    assert len(graphs) == 1
    assert_close_gradients({"out": got.detach()}, {"out": original(*call).sin().detach()}, 5e-2)


def test_with_lora_and_then_quantised():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=r"experts\.\d\.[02]", init_lora_weights=False)
    blocks = module, original = rewritten(peft.inject_adapter_in_model(config, ByTask()), inputs(0, 1))
    step(blocks, *(call := inputs(3, -4)))
    assert_same_gradients(*blocks)
    moe_compiler.quantize(module, "int8", example_inputs=inputs(0, 1))
    with no_fallback():
        assert_close_gradients({"out": module(*call)}, {"out": original(*call)}, 5e-2)


@pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")
def test_ddp_still_hears_of_every_parameter(tmp_path):
    module, original = rewritten(ByTask(), inputs(0, 1))
    dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(module)
        for ids in [(3, 1), (0, 1)]:
            module.zero_grad(), original.zero_grad()
            step([wrapped, original], *inputs(*ids))
            assert assert_same_gradients(module, original) == 8
    finally:
        dist.destroy_process_group()


class WeightsForEachSequence(ByTask):
    """`spread` turns an expert's weights, one for each sequence, into factors for its `[batch, length]` rows."""

    def __init__(self, spread, flattens=False):
        super().__init__()
        self.spread, self.flattens = spread, flattens

    def forward(self, x):
        scores, total = self.router(x.mean(1)).softmax(-1), torch.zeros_like(x)
        rows = x.flatten(0, 1) if self.flattens else x
        for index in scores.mean(0).topk(2).indices.tolist():
            y = self.experts[index](rows).view_as(x)
            total = total + y * self.spread(scores[:, index], *x.shape[:2])[..., None]
        return total


@pytest.mark.parametrize(("flattens", "is_compiled"), [(False, False), (True, False), (False, True)])
def test_each_sequence_may_weigh_the_batchs_experts_for_itself(flattens, is_compiled):
    torch.compiler.reset()
    blocks = module, original = rewritten(WeightsForEachSequence(as_a_column, flattens))
    run = torch.compile(module, backend="aot_eager", fullgraph=True) if is_compiled else module
    for shape in ((3, 5), (2, 2), (1, 9), (6, 1)):
        for block in blocks:
            block.zero_grad()
        x = torch.randn(*shape, ByTask.hidden)
        with no_fallback():
            results = [call(x) for call in (run, original)]
            sum(results).square().sum().backward()
        torch.testing.assert_close(*results)
        assert assert_same_gradients(*blocks) > 0


def as_a_column(weights, *_):
    return weights[:, None]


def test_weights_for_each_sequence_with_lora_saved_exported_and_quantised():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=r"experts\.\d\.[02]", init_lora_weights=False)
    module, original = rewritten(peft.inject_adapter_in_model(config, WeightsForEachSequence(as_a_column)))
    x, other = torch.randn(3, 5, ByTask.hidden), torch.randn(6, 4, ByTask.hidden)
    assert_trains_fused_and_same(module, original, x)
    assert_fused_and_same(pickle.loads(pickle.dumps(module)), original, other)
    with no_fallback(), torch.no_grad():
        exported = torch.export.export(module, (x,), dynamic_shapes=[dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)])
    assert_same(exported.module(), original, other)
    moe_compiler.quantize(module, "int8")
    assert_fused_and_same(module, original, other, tolerance=5e-2)


@pytest.mark.parametrize(
    "spread",
    [
        lambda weights, *_: weights.flip(0)[:, None],
        lambda weights, *_: weights[:1, None],
        lambda weights, batch, length: weights.repeat(length).view(batch, length),
        lambda weights, batch, _: (weights.roll(1) if batch > 4 else weights)[:, None],
    ],
    ids=["reversed", "first", "interleaved", "rolled in large batches"],
)
@pytest.mark.filterwarnings("ignore:moe-compiler runs the original")
def test_a_sequence_that_takes_anothers_weights_keeps_its_result(spread):
    original = copy.deepcopy(module := WeightsForEachSequence(spread))
    moe_compiler.rewrite(module)
    for shape in ((3, 5), (1, 9), (6, 4)):
        assert_same(module, original, torch.randn(*shape, ByTask.hidden))


class FollowsTheFirstSequence(ByTask):
    def forward(self, x):
        (weights, ids), total = self.router(x.mean(1)).softmax(-1).topk(2), torch.zeros_like(x)
        for slot in range(2):
            total = total + self.experts[ids[0, slot]](x) * weights[:, slot, None, None]
        return total


def test_sequences_that_choose_and_then_follow_the_first_get_a_true_reason():
    (declined,) = moe_compiler.explain(FollowsTheFirstSequence()).declined
    assert "other experts than the ones that were chosen for it" in declined.reason


class GivenWithWeightsForEachSample(ByTask):
    def __init__(self, takes_images):
        self.takes_images = takes_images
        super().__init__()

    def make_expert(self):
        if not self.takes_images:
            return super().make_expert()
        return nn.Sequential(nn.Conv2d(self.hidden, 24, 1), nn.Tanh(), nn.Conv2d(24, self.hidden, 1))

    def forward(self, x, ids):
        scores = self.router(x.mean((2, 3) if self.takes_images else 1)).softmax(-1)
        return sum(self.experts[each](x) * scores[:, each].view(-1, *[1] * (x.dim() - 1)) for each in ids.tolist())


@pytest.mark.parametrize("sample", [(5, ByTask.hidden), (ByTask.hidden, 3, 5)], ids=["sequences", "images"])
def test_the_examples_batch_may_be_as_long_as_its_list_of_experts(sample):
    ids = torch.tensor([3, 1])
    blocks = rewritten(GivenWithWeightsForEachSample(len(sample) == 3), (torch.randn(2, *sample), ids))
    for batch in (1, 2, 5):
        assert_fused_and_same(*blocks, torch.randn(batch, *sample), ids)
        assert_trains_fused_and_same(*blocks, torch.randn(batch, *sample), ids)
