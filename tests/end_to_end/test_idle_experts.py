"""An idle expert's gradients are None where the loop leaves them so, and zeros where the loop gives zeros."""

import copy
import functools
import gc
import importlib.util
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import moe_compiler
from tests.end_to_end.test_distributed import run_ranks
from tests.support.helpers import FusedCalls, no_fallback, rewritten
from tests.support.idle import Stacked, Steered, assert_same_gradients, kept_and_dropped, tokens_for

pytestmark = pytest.mark.usefixtures("shared_analyses")


class CallsOnNoRows(Steered):
    def add_expert(self, out, expert, x, token, weight):
        return out.index_add(0, token, expert(x[token]) * weight)


class TouchesMatrices(Steered):
    """The matrices get zeros, and the biases None."""

    def add_expert(self, out, expert, x, token, weight):
        if len(token):
            return out.index_add(0, token, expert(x[token]) * weight)
        return out + 0 * (expert[0].weight.sum() + expert[2].weight.sum())


class ThreeLayers(Steered):
    def make_expert(self):
        return nn.Sequential(*super().make_expert(), nn.Tanh(), nn.Linear(self.hidden, self.hidden))


class Tied(Steered):
    def __init__(self):
        super().__init__()
        self.experts[3][0].weight = self.experts[0][0].weight


class Shy(nn.Sequential):
    def forward(self, rows):
        return super().forward(rows) if len(rows) else rows


class ManyThatReturnEarly(CallsOnNoRows):
    """With so many experts, the analysis records each one's empty call only once."""

    count = 32

    def make_expert(self):
        return Shy(*super().make_expert())


class ManyOnNoRows(CallsOnNoRows):
    count = 32


@pytest.fixture(scope="module")
def skipping():
    torch.manual_seed(0)
    return rewritten(Steered())


@pytest.fixture
def pair(skipping):
    for block in skipping:
        block.zero_grad()
    return skipping


def step(blocks, *args, run=lambda block, *args: block(*args)):
    for block in blocks:
        with no_fallback():
            run(block, args[0].clone().requires_grad_(), *args[1:]).float().square().sum().backward()


@pytest.mark.parametrize(
    ("block", "missing"),
    [
        (CallsOnNoRows, 0),
        (TouchesMatrices, 4),
        (ThreeLayers, 12),
        (Tied, 7),
        (ManyThatReturnEarly, 120),
        (ManyOnNoRows, 0),
    ],
)
def test_each_tensor_gets_what_the_loop_gives_it(block, missing):
    blocks = rewritten(block())
    step(blocks, tokens_for(0, 1))
    assert assert_same_gradients(*blocks) == missing


def test_a_step_leaves_no_cycle_that_holds_its_graph():
    (module, _), x = rewritten(ThreeLayers()), tokens_for(0, 1).requires_grad_()
    module(x)
    gc.disable()
    try:
        module(x).sum().backward()
        leaf = weakref.ref(x)
        del x
        assert leaf() is None
    finally:
        gc.enable()


class Masked(Steered):
    tests_before_mask = False

    def forward(self, x, is_real):
        weights, ids = self.route(x)
        out = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            token, slot = torch.where((ids == index) & is_real[:, None])
            if (ids == index).any() if self.tests_before_mask else len(token):
                out = out.index_add(0, token, expert(x[token]) * weights[token, slot, None])
        return x + out


@pytest.mark.parametrize(("tests_before_mask", "missing"), [(False, [8, 17]), (True, [4, 4])])
def test_an_expert_whose_tokens_are_all_masked(tests_before_mask, missing):
    """Where the loop skips all experts, the router gets no gradient either."""
    x, module = torch.cat([tokens_for(0, 1), tokens_for(1, 2)]), Masked()
    module.tests_before_mask = tests_before_mask
    blocks = rewritten(module, (x, torch.arange(10) < 5))
    module.router.weight.register_hook(lambda gradient: gradient * 1)
    for real, count in zip((5, 0), missing, strict=True):
        for block in blocks:
            block.zero_grad()
        step(blocks, x, torch.arange(10) < real)
        assert assert_same_gradients(*blocks) == count


@pytest.mark.parametrize("block", [Steered, TouchesMatrices, CallsOnNoRows])
def test_a_router_that_chooses_only_pruned_experts(block):
    module = block()
    module.router = nn.Linear(module.hidden, len(module.experts) + 2)
    with torch.no_grad():
        module.router.bias[-2:] = 50
    blocks, x = rewritten(module), torch.randn(5, module.hidden, requires_grad=True)
    for each in blocks:
        (x + each(x)).sum().backward()
    assert_same_gradients(*blocks)
    assert (module.router.weight.grad is None) == (block is not CallsOnNoRows)


@pytest.mark.parametrize(
    ("drops", "tests_first", "missing"),
    [("threshold", False, 3), ("mask", False, 3), ("padding id", False, 3), ("threshold", True, 0), ("mask", True, 0)],
)
def test_stacked_weights_where_every_pair_is_dropped(drops, tests_first, missing):
    calls = kept_and_dropped()
    blocks = rewritten(Stacked(drops, tests_first), calls[0])
    for arguments, count in zip(calls, (0, missing), strict=True):
        for block in blocks:
            block.zero_grad()
        step(blocks, *arguments)
        assert assert_same_gradients(*blocks) == count


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("format", [None, "int8"])
def test_stacked_lora_factors_where_every_pair_is_dropped(format, is_compiled):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=[], target_parameters=["0.up", "0.down"], init_lora_weights=False)
    model, calls = peft.inject_adapter_in_model(config, nn.ModuleList([Stacked("mask")])), kept_and_dropped()
    blocks = rewritten(model[0], calls[0])
    if format:
        moe_compiler.quantize(blocks[0], format, example_inputs=calls[0])
    run = blocks[0]
    if is_compiled:
        torch.compiler.reset()
        run = torch.compile(run, backend="aot_eager", fullgraph=True)
    for arguments, count in zip(calls, (4, 0), strict=True):
        for block in blocks:
            block.zero_grad()
        step([run, blocks[1]], *arguments)
        assert [sum(each.grad is not None for each in block.parameters()) for block in blocks] == [count, count]


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("drops", ["mask", "threshold"])
def test_a_compiled_step_that_drops_every_pair(drops, backend):
    torch.compiler.reset()
    calls = kept_and_dropped()
    blocks = module, original = rewritten(Stacked(drops), calls[0])
    compiled = torch.compile(module, backend=backend, fullgraph=True)
    for arguments, count in zip(calls, (0, 3), strict=True):
        for block in blocks:
            block.zero_grad()
        step([compiled, original], *arguments)
        assert assert_same_gradients(*blocks) == count


class GivesPaddingIds(Steered):
    def __init__(self):
        super().__init__()
        qwen = pytest.importorskip("transformers.models.qwen3_moe.modeling_qwen3_moe")
        config = qwen.Qwen3MoeConfig(num_experts=self.count, hidden_size=self.hidden, moe_intermediate_size=16)
        self.experts = qwen.Qwen3MoeExperts(config)
        self.router.requires_grad_(False)
        self.experts._is_expert_parallel = True  # so that `grouped_mm` takes padding ids
        for stack in self.experts.parameters():
            nn.init.normal_(stack, std=0.1)

    def forward(self, x, is_real):
        weights, ids = self.route(x)
        return x + self.experts(x, ids.masked_fill(~is_real[:, None], self.count), weights)


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize(("implementation", "missing"), [("eager", 3), ("grouped_mm", 1)])
def test_transformers_experts_that_are_given_only_padding_ids(implementation, missing, is_compiled):
    """Its loop skips the stacks, and its default multiplies by them. The choice may change after `rewrite`."""
    torch.compiler.reset()
    blocks = module, original = rewritten(GivesPaddingIds(), kept_and_dropped()[0])
    for block in blocks:
        block.experts.config._experts_implementation = implementation
    run = torch.compile(module, backend="aot_eager", fullgraph=True) if is_compiled else module
    for arguments, count in zip(kept_and_dropped(), (1, missing), strict=True):
        for block in blocks:
            block.zero_grad()
        step([run, original], *arguments)
        assert assert_same_gradients(*blocks) == count


def test_a_compiled_router_outside_the_block_gets_what_it_does_in_the_compiled_original():
    class Normed(GivesPaddingIds):
        def forward(self, x, is_real):
            x = F.layer_norm(x, x.shape[1:])
            weights, ids = self.route(x)
            return x + self.experts(x, ids.masked_fill(~is_real[:, None], self.count), weights)

    torch.compiler.reset()
    kept, dropped = kept_and_dropped()
    blocks = rewritten(Normed().requires_grad_(), kept)
    step([torch.compile(block, backend="aot_eager") for block in blocks], *dropped)
    assert assert_same_gradients(*blocks) == 2


def test_ids_that_repeat_in_as_many_slots_as_there_are_experts():
    class TakesIds(Steered):
        def forward(self, x, ids, weights):
            return self.mix(x, weights, ids)

    inputs = tokens_for(0, 1), torch.tensor([[0, 1, 1, 0]] * 5), torch.rand(5, 4)
    blocks = rewritten(TakesIds(), inputs)
    step(blocks, *inputs)
    assert assert_same_gradients(*blocks) == 9


class SkipsOnlyOne(Steered):
    def add_expert(self, out, expert, x, token, weight):
        if len(token) or expert is not self.experts[2]:
            return out.index_add(0, token, expert(x[token]) * weight)
        return out


def test_a_loop_that_skips_only_some_experts_trains_as_it_was():
    module, original = rewritten(SkipsOnlyOne())
    reason = r"gets a gradient while its expert is idle, but `experts.2.0.weight` does not \(.*test_idle_experts.py:\d+"
    with pytest.warns(UserWarning, match=reason):
        module(tokens_for(0, 1)).sum().backward()
    original(tokens_for(0, 1)).sum().backward()
    assert assert_same_gradients(module, original) == 4


def test_adamw_leaves_idle_experts_alone(skipping):
    results = []
    for block in copy.deepcopy(skipping):
        optimiser = torch.optim.AdamW(block.parameters(), lr=1e-2)
        for experts in [(0, 1), (1, 2), (0, 2), (0, 1)]:
            optimiser.zero_grad()
            step([block], tokens_for(*experts))
            optimiser.step()
        results.append(block.state_dict())
    torch.testing.assert_close(*results)
    assert torch.equal(results[0]["experts.3.0.weight"], skipping[1].experts[3][0].weight)


def test_accumulation_and_a_retained_graph(pair):
    for block in pair:
        for experts in [(0, 1), (1, 2)]:
            loss = block(tokens_for(*experts)).square().sum()
            loss.backward(retain_graph=True)
            loss.backward()
    assert assert_same_gradients(*pair) == 4


@pytest.mark.parametrize("create_graph", [False, True])
def test_autograd_grad_reports_idle_experts_as_unused(pair, create_graph):
    results = []
    for block in pair:
        loss = block(tokens_for(0, 3)).square().sum()
        results.append(torch.autograd.grad(loss, [*block.parameters()], allow_unused=True, create_graph=create_graph))
    torch.testing.assert_close(*results)
    assert sum(each is None for each in results[0]) == 8


def test_hooks_run_only_for_busy_experts(skipping):
    logs = [], []
    for block, log in zip(copy.deepcopy(skipping), logs, strict=True):
        for name, parameter in block.named_parameters():
            parameter.register_hook(lambda gradient, n=name, log=log: log.append((n, "before")) or 2 * gradient)
            parameter.register_post_accumulate_grad_hook(lambda _, n=name, log=log: log.append((n, "after")))
        for experts in [(0, 1), (1, 2), (0, 1)]:
            step([block], tokens_for(*experts))
    assert sorted(logs[0]) == sorted(logs[1]) and len(logs[0]) == 3 * 2 * 9


def under_autocast(block, x):
    with torch.autocast("cpu", torch.bfloat16):
        return block(x)


def watched(block, x):
    with FusedCalls():
        return block(x)


@pytest.mark.parametrize(
    ("run", "tolerance"),
    [
        (functools.partial(checkpoint, use_reentrant=False), 1e-4),
        (functools.partial(checkpoint, use_reentrant=True), 1e-4),
        (under_autocast, 3e-2),
        (watched, 1e-4),
    ],
)
def test_other_ways_to_run_a_step(pair, run, tolerance):
    step(pair, tokens_for(1, 3), run=run)
    assert assert_same_gradients(*pair, tolerance) == 8


def twice_and_a_penalty(block, x, y):
    """Expert 1 is busy in one call only. One idle matrix has a use outside the block."""
    return block(x) + checkpoint(block, y, use_reentrant=False) + block.experts[3][0].weight.square().sum()


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_compiled_step(pair, backend):
    torch.compiler.reset()
    module, original = pair
    compiled = torch.compile(twice_and_a_penalty, backend=backend, fullgraph=True)
    for first, second, missing in [((0, 1), (0, 2), 3), ((0, 3), (0, 3), 8)]:
        for block, run in [(module, compiled), (original, twice_and_a_penalty)]:
            block.zero_grad()
            step([block], tokens_for(*first), tokens_for(*second), run=run)
        assert assert_same_gradients(*pair) == missing


@pytest.mark.parametrize("block", [Steered, TouchesMatrices])
def test_lora_factors_follow_the_calls_of_their_layers(block):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=r"experts\.\d\.[02]", init_lora_weights=False)
    blocks = module, original = rewritten(peft.inject_adapter_in_model(config, block()))
    frozen = sum(not each.requires_grad for each in module.parameters())
    step(blocks, tokens_for(0, 2))
    assert assert_same_gradients(*blocks) == frozen + 8
    if block is Steered:
        torch.compiler.reset()
        module.zero_grad()
        step([torch.compile(module, backend="aot_eager", fullgraph=True)], tokens_for(0, 2))
        assert assert_same_gradients(*blocks) == frozen + 8
        moe_compiler.quantize(module, "int8")
        module.zero_grad()
        step([module], tokens_for(0, 2))
        idle = [
            {n for n, p in each.named_parameters() if "lora" in n and p.grad is None} for each in (module, original)
        ]
        assert idle[0] == idle[1]


def test_a_shard_compiles_as_one_graph_and_leaves_idle_experts_out(as_rank):
    torch.compiler.reset()
    moe_compiler.parallelize(module := Steered(), as_rank(0, 1), mode="replicated")
    step([torch.compile(module, backend="aot_eager", fullgraph=True)], tokens_for(0, 2))
    idle = {name.rpartition("_")[2] for name, each in module.named_parameters() if each.grad is None}
    assert idle == {"1", "3"}


def test_parameter_lists():
    class Lists(Steered):
        def __init__(self):
            super().__init__()
            self.up, self.down = (nn.ParameterList(each[n].weight for each in self.experts) for n in (0, 2))
            del self.experts

        def mix(self, x, weights, ids):
            out = torch.zeros_like(x)
            for index in ids.unique().tolist():
                token, slot = torch.where(ids == index)
                y = F.linear(F.linear(x[token], self.up[index]).relu(), self.down[index])
                out.index_add_(0, token, y * weights[token, slot, None])
            return out

    blocks = rewritten(Lists())
    step(blocks, tokens_for(2, 3))
    assert assert_same_gradients(*blocks) == 4


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_ranks_leave_idle_experts_alone_as_one_process_does(tmp_path):
    checks = [
        "ddp",
        "fsdp",
        "sharded_experts",
        "fsdp_accumulates_in_a_wider_dtype",
        "a_rank_that_skips_the_block",
        "ranks_that_train_different_models",
        "uneven_inputs_do_not_hang",
        "reducer_in_hooks",
        "a_rank_whose_pairs_are_all_dropped",
        "compiled_steps",
        *(["lora"] if importlib.util.find_spec("peft") else []),
        "a_rank_that_has_not_rewritten_its_model",  # last, since the ranks then number their roll calls differently
    ]
    run_ranks(2, tmp_path, checks, "tests.support.idle_ranks")
