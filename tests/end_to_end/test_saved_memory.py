"""A fused step keeps about as little for its backward as the loop, and recomputing changes no gradient."""

import functools
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import moe_compiler
from moe_compiler.lowering.schedule import choose
from moe_compiler.runtime.compiled import compiled_experts
from tests.corpus.sized import (
    ChainOfSteps,
    CheckpointedExperts,
    Dropless,
    ExpertChoice,
    Padding,
    Threshold,
    TightCapacity,
)
from tests.support.cases import Case, Layer
from tests.support.helpers import (
    assert_close_gradients,
    assert_trains_fused_and_same,
    gradients,
    no_fallback,
    rewritten,
)
from tests.support.memory import MOST, saved_bytes

pytestmark = pytest.mark.usefixtures("shared_analyses")

HIDDEN = 16


class CheckpointedLoop(Dropless):
    def forward(self, x):
        def loop(rows):
            total = torch.zeros_like(rows)
            for index in range(self.experts):
                token, slot = torch.where(ids == index)
                total.index_add_(0, token, self.expert(index, rows[token]) * weights[token, slot, None])
            return total

        weights, ids = self.router(x).softmax(-1).topk(self.top_k)
        return checkpoint(loop, x, use_reentrant=False)


class WithUnusedRows(Dropless):
    """Its weights leave gaps, so a step copies them."""

    def expert(self, index, rows):
        return F.linear(F.linear(rows, self.gate_up[index]).chunk(2, -1)[0].relu(), self.down[index])


class TakesIds(Dropless):
    """Its loop passes over an id that names no expert."""

    def forward(self, x, ids, weights):
        total = torch.zeros_like(x)
        for index in range(self.experts):
            token, slot = torch.where(ids == index)
            total.index_add_(0, token, self.expert(index, x[token]) * weights[token, slot, None])
        return total


class ListedWithCapacity(ChainOfSteps, TightCapacity):
    def expert(self, index, rows):
        return self.second[index](F.gelu(self.first[index](rows)))


@functools.cache
def pair(kind):
    torch.manual_seed(0)
    return rewritten(kind(HIDDEN, 96, 6, 2), (tokens(),))


def tokens(count=120):
    return torch.randn(count, HIDDEN, generator=torch.Generator().manual_seed(0))


def kept(block, x):
    return saved_bytes(block, lambda: block(x))[0]


@pytest.mark.parametrize(
    ("kind", "count"),
    [
        *((kind, 120) for kind in (ExpertChoice, Threshold, TightCapacity, Padding, CheckpointedExperts)),
        (CheckpointedLoop, 120),
        (ChainOfSteps, 6),  # the weights outweigh the rows
        pytest.param(WithUnusedRows, 6, marks=pytest.mark.filterwarnings("ignore:moe-compiler copies")),
    ],
)
def test_a_step_keeps_no_more_than_the_loop(kind, count):
    (module, original), x = pair(kind), tokens(count).requires_grad_()
    assert_close_gradients(gradients(module, x), gradients(original, x))
    assert_trains_fused_and_same(module, original, x)
    with no_fallback():
        assert kept(module, x) <= MOST * kept(original, x)


def test_dense_top_k_keeps_its_pre_activations_only_if_a_gradient_passes_through_them():
    module, original = rewritten(Dropless(HIDDEN, 96, 6, 2), (x := tokens(),))
    assert kept(module, x) > 120 * 2 * 192 * 4
    for block in (module, original):
        block.gate_up.requires_grad_(False)
        block.down.requires_grad_(False)
        block(x).square().sum().backward()
    torch.testing.assert_close(module.router.weight.grad, original.router.weight.grad, rtol=1e-4, atol=1e-4)
    assert kept(module, x) <= MOST * kept(original, x)


@pytest.mark.parametrize("kind", [ExpertChoice, ChainOfSteps])
def test_a_compiled_step_keeps_as_little(kind):
    (module, original), x = pair(kind), tokens(24).requires_grad_()
    step = compiled(module)
    got, want = (torch.autograd.grad(each(x).square().sum(), [x, *each.parameters()]) for each in (step, original))
    assert_close_gradients(dict(enumerate(got)), dict(enumerate(want)))
    assert kept(step, x) <= 1.5 * kept(module, x)


@pytest.mark.parametrize("kind", [TightCapacity, ChainOfSteps])
def test_a_residual_in_place_and_a_gradient_penalty_through_a_recomputation(kind):
    x, results = tokens(24).requires_grad_(), []
    for block in pair(kind):
        block.router.requires_grad_(False)
        h = x.clone()
        h += block(h)
        (slope,) = torch.autograd.grad(h.square().sum(), x, create_graph=True)
        leaves = [x, *(each for each in block.parameters() if each.requires_grad)]
        results.append(dict(enumerate(torch.autograd.grad(slope.square().sum(), leaves, materialize_grads=True))))
        block.router.requires_grad_()
    assert_close_gradients(*results)


@pytest.mark.parametrize("weight_at", ["input", "inner", "output"])
def test_gradcheck_of_a_recomputing_spec(weight_at):
    layer = Layer(Case("modules", 3, 2, 4, 3, torch.float64, bias=True, weight_at=weight_at))
    (x, ids, weights), spec = layer.inputs(5), replace(layer.spec, recomputes=True).text
    ids[0, 0] = -1

    def run(x, weights, *tensors):
        return torch.ops.moe_compiler.experts(x, ids, weights, list(tensors), spec)

    leaves = [each.requires_grad_() for each in (x, weights.double(), *layer.tensors)]
    assert torch.autograd.gradcheck(run, leaves, check_batched_grad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(run, leaves, fast_mode=True)
    runner = compiled_experts(layer.spec.text, x.device).runner
    assert compiled_experts(spec, x.device).runner is runner  # and so are its tuning results


@pytest.mark.parametrize("dropout", [0.0, 1e-9])
def test_lora_under_a_tight_capacity(dropout):
    """On a CPU, dropout makes the factors run beside the kernels."""
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=r"(first|second)\.\d", init_lora_weights=False, lora_dropout=dropout)
    x = tokens().requires_grad_()
    module, original = rewritten(
        peft.inject_adapter_in_model(config, ListedWithCapacity(HIDDEN, 96, 4, 2)), (x.detach(),)
    )
    with no_fallback():
        got, want = (
            torch.autograd.grad(block(x).square().sum(), [x, *(p for p in block.parameters() if p.requires_grad)])
            for block in (module, original)
        )
        assert_close_gradients(dict(enumerate(got)), dict(enumerate(want)))
        assert kept(module, x) <= MOST * kept(original, x)


def compiled(module):
    torch.compiler.reset()
    return torch.compile(module, backend="aot_eager_decomp_partition", fullgraph=True)


def assert_keeps_as_little(step, module, original, *args, tolerance=1e-4):
    """`step` is the module, or a compiled form of it."""
    (ours, got), (theirs, want) = (
        saved_bytes(block, functools.partial(run, *args)) for run, block in [(step, module), (original, original)]
    )
    assert ours <= MOST * theirs
    got, want = (
        torch.autograd.grad(out.float().square().sum(), [args[0], *(p for p in block.parameters() if p.requires_grad)])
        for out, block in [(got, module), (want, original)]
    )
    assert_close_gradients(dict(enumerate(got)), dict(enumerate(want)), tolerance)


def sparse_ids():
    return tokens()[:, :6].topk(2).indices.masked_fill(torch.arange(120)[:, None] % 8 > 0, 6)


def test_ids_that_are_an_argument_and_mostly_name_no_expert():
    x, ids, weights = tokens().requires_grad_(), tokens()[:, :6].topk(2).indices, tokens()[:, :2].abs()
    del (block := TakesIds(HIDDEN, 96, 6, 2)).router
    module, original = rewritten(block, (x.detach(), ids, weights))
    assert saved_bytes(module, lambda: module(x, ids, weights))[0] > 120 * 2 * 192 * 4  # full slots recompute nothing
    for step in (module, compiled(module)):
        assert_keeps_as_little(step, module, original, x, sparse_ids(), weights)


@pytest.mark.parametrize("kind", [Padding, TakesIds])
def test_a_lowered_graph_keeps_as_little(kind):
    original, args = kind(HIDDEN, 96, 6, 2), (tokens(),)
    if kind is TakesIds:
        del original.router
        args += sparse_ids(), tokens()[:, :2].abs()
    with no_fallback():
        lowered = moe_compiler.lower(torch.export.export(original, args).module(), args)
    assert torch.ops.moe_compiler.experts.default in [node.target for node in lowered.graph.nodes]
    assert_keeps_as_little(lowered, original, original, args[0].requires_grad_(), *args[1:])


@pytest.mark.filterwarnings("ignore:moe-compiler copies")
def test_a_compiled_step_keeps_no_copies_of_weights():
    module, original = pair(WithUnusedRows)
    assert_keeps_as_little(compiled(module), module, original, tokens(6).requires_grad_())


def test_a_compiled_step_with_fp32_lora_over_fp16():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=r"(first|second)\.\d", init_lora_weights=False)
    block = peft.inject_adapter_in_model(config, ListedWithCapacity(HIDDEN, 96, 4, 2).half())
    for parameter in block.parameters():
        parameter.data = parameter.data.float() if parameter.requires_grad else parameter.data
    x = tokens().half().requires_grad_()
    module, original = rewritten(block, (x.detach(),))
    assert_keeps_as_little(compiled(module), module, original, x, tolerance=1e-2)


def test_a_shard_that_gets_slots_for_other_ranks_keeps_as_little(as_rank):
    module, x = Dropless(HIDDEN, 96, 8, 2), tokens().requires_grad_()
    most = MOST * kept(module, x)
    moe_compiler.parallelize(module, as_rank(0, 4), mode="decode", max_tokens=len(x), example_inputs=(x.detach(),))
    assert kept(module, x) <= most


def test_quantised_experts_recompute_too():
    module, original = TightCapacity(HIDDEN, 96, 6, 2), TightCapacity(HIDDEN, 96, 6, 2).requires_grad_(False)
    moe_compiler.quantize(module, "int8", example_inputs=(tokens(),))
    x = tokens().requires_grad_()
    assert kept(module, x) <= MOST * kept(original, x)


@pytest.mark.parametrize("kind", [TightCapacity, ChainOfSteps])
def test_a_call_with_more_pairs_than_one_sort_takes(kind, monkeypatch):
    module, original = pair(kind)
    monkeypatch.setattr(choose, "MAX_UNCHUNKED_PAIRS", 100)
    assert_trains_fused_and_same(module, original, tokens())
