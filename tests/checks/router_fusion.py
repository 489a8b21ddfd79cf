"""Fused routers, shared experts and tuning need kernels, so the CPU path does not run these."""

import copy
import json
import logging
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import moe_compiler
from moe_compiler.offline import tune
from moe_compiler.offline.command import main
from moe_compiler.runtime import tuned
from moe_compiler.runtime.launch import Launcher
from tests.corpus.idioms import SwiGLU, WhereIndexAdd
from tests.support.helpers import assert_fused_and_same, assert_same, assert_trains_fused_and_same, rewritten


class Ops(TorchDispatchMode):
    """Notes each op's name, and what the experts were given."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.append(op.overloadpacket.__name__)
        if self.names[-1] == "experts":
            self.ids, self.weights = args[1:3]
        return op(*args, **(kwargs or {}))


@torch.no_grad()
def ops_of(module, x):
    with Ops() as ops:
        module(x)
    return ops


def softmax_first(logits, bias):
    weights, ids = F.softmax(logits, -1, dtype=torch.float32).topk(3)
    weights /= weights.sum(-1, keepdim=True)
    return weights.to(logits.dtype), ids


def softmax_last(logits, bias):
    values, ids = logits.sort(descending=True)
    return values[:, :2].softmax(1), ids[:, :2]


def grouped_with_bias(logits, bias):
    scores = logits.float().sigmoid()
    choice = scores + bias.unsqueeze(0)
    groups = choice.view(-1, 3, 4).topk(2)[0].sum(-1).topk(2, sorted=False)[1]
    mask = torch.zeros_like(choice[:, :3]).scatter_(1, groups, 1).unsqueeze(-1).expand(-1, 3, 4).reshape(-1, 12)
    ids = choice.masked_fill(~mask.bool(), float("-inf")).topk(3, sorted=False)[1]
    weights = scores.gather(1, ids)
    return 2.5 * weights / (weights.sum(-1, keepdim=True) + 1e-20), ids


def best_only(logits, bias):
    weights, ids = logits.max(-1, keepdim=True)
    return weights.sigmoid(), ids


class Router(nn.Module):
    def __init__(self, choose):
        super().__init__()
        self.choose, self.linear = choose, nn.Linear(32, 12)
        self.register_buffer("bias", torch.randn(12) / 10)

    def forward(self, x):
        return self.choose(self.linear(x), self.bias)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.w13, self.w2 = nn.Parameter(torch.randn(12, 32, 32) / 6), nn.Parameter(torch.randn(12, 32, 16) / 4)

    def forward(self, x, ids, weights):
        out = torch.zeros_like(x)
        for e in range(12):
            token, slot = torch.where(ids == e)
            gate, up = F.linear(x[token], self.w13[e]).chunk(2, -1)
            out.index_add_(0, token, (F.linear(F.silu(gate) * up, self.w2[e]) * weights[token, slot, None]).to(x.dtype))
        return out


class MoE(nn.Module):
    def __init__(self, choose, shared=False):
        super().__init__()
        self.router, self.experts, self.shared = Router(choose), Experts(), SwiGLU(32, 16) if shared else None

    def forward(self, x):
        weights, ids = self.router(rows := x.reshape(-1, 32))
        out = self.experts(rows, ids, weights).view(x.shape)
        return out + self.shared(x) if self.shared else out


@pytest.mark.parametrize("choose", [softmax_first, softmax_last, grouped_with_bias, best_only])
def test_a_router_becomes_one_kernel_that_chooses_the_same_experts(choose, device):
    module, _ = rewritten(MoE(choose).to(device, torch.float16).eval())
    x = torch.randn(1, 3 if device == "cpu" else 999, 32, device=device, dtype=torch.float16)
    ops, (weights, ids) = ops_of(module, x), module.router(x[0])
    assert [name for name in ops.names if name not in ("view", "t", "slice", "detach")] == ["addmm", "route", "experts"]
    is_same = (ops.ids.sort().values == ids.sort().values).all(1)
    ours, theirs = (each.sort().values for each in (ops.weights, weights))
    torch.testing.assert_close(ours, theirs, rtol=2e-3, atol=1e-4)  # on a tie, either expert has the same weight
    assert is_same.float().mean() > 0.98

    ids = ops_of(module, torch.full_like(x[:, :1], torch.nan)).ids
    assert ids.min() >= 0 and ids.max() < 12 and len(ids.unique()) == ids.numel()


def biased_gates(logits, bias):
    """The bias is on the way to the weights, so it has a gradient too."""
    values, ids = (logits + bias).clamp(max=9).topk(2)
    gates = torch.zeros_like(logits).scatter(1, ids, values.exp())
    return gates.gather(1, ids) / gates.norm(dim=-1, keepdim=True), ids


def chosen_without_gradients(logits, bias):
    scores = logits.sigmoid()
    with torch.no_grad():
        ids = (scores + bias).topk(2)[1]
        total = scores.sum(-1, keepdim=True)
    return scores.gather(1, ids) / total, ids


def detached_total(logits, bias):
    weights, ids = logits.softmax(-1).topk(2)
    return weights / weights.detach().sum(-1, keepdim=True), ids


def scaled_unseen(logits, bias):
    weights, ids = logits.topk(2)
    weights = weights + 1
    with torch.no_grad():
        weights *= 2
    return weights, ids


def trained_ops(module, x):
    with Ops() as ops:
        module(x).sum().backward()
    return ops.names


def normalised(logits, bias):
    weights, ids = logits.softmax(-1).topk(3)
    return weights / weights.sum(-1, keepdim=True), ids


_TRAINED = [normalised, softmax_last, grouped_with_bias, biased_gates, chosen_without_gradients]


@pytest.mark.parametrize("choose", [*_TRAINED, detached_total, scaled_unseen])
def test_a_router_trains_as_two_kernels_unless_it_hides_a_gradient(choose, device):
    module = MoE(choose).to(device)
    module.router.bias = nn.Parameter(module.router.bias)
    module, original = rewritten(module)
    x = torch.randn(1, 2 if device == "cpu" else 300, 32, device=device)
    assert_trains_fused_and_same(module, original, x)
    assert trained_ops(module, x[:, :1]).count("route") == 2 * (choose in _TRAINED)


def frames_of(call):
    """Return the names of our Python functions that a call passes, up to the generated files that launch kernels."""
    names, package = [], str(Path(moe_compiler.__file__).parent)

    def note(frame, event, _):
        file = frame.f_code.co_filename
        is_launching = file.endswith("quick_launch.py") or frame.f_code.co_name == "empty_on_current_gpu"
        if event == "call" and file.startswith((package, "<moe-compiler")) and not is_launching:
            names.append(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        call()
    finally:
        sys.setprofile(None)
    return names


@torch.no_grad()
def test_a_repeated_call_of_one_token_passes_at_most_15_frames_and_reads_its_own_tensors(device):
    module, original = rewritten(MoE(normalised).to(device).half().eval())
    x = torch.randn(1, 1, 32, device=device).half()
    module(x)
    assert "run_routed" in (names := frames_of(lambda: module(x))) and len(names) <= 15, names
    for each in (module, original):
        for parameter in each.parameters():
            parameter.data = -parameter.data
    unaligned = x.new_empty(33)[1:].view(x.shape).copy_(x)
    for tokens in (x, unaligned, x.expand(1, 2, 32), x):
        torch.testing.assert_close(module(tokens), original(tokens), rtol=1e-2, atol=1e-2)


class ReturnsItsWeights(MoE):
    def forward(self, x):
        weights, ids = self.router(rows := x.reshape(-1, 32))
        return self.experts(rows, ids, weights).view(x.shape), weights


@pytest.mark.parametrize("block", [MoE, ReturnsItsWeights])
def test_a_fused_routers_weights_are_copied_only_if_the_model_can_change_them(block, device):
    x, results = torch.randn(1, 2, 32, device=device, requires_grad=True), []
    for module in reversed(rewritten(block(normalised).to(device))):
        module(x)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            out = module(x)
        if block is ReturnsItsWeights:
            out, _ = out[0], out[1].mul_(3)
        results.append(torch.autograd.grad(out.square().sum(), x))
    (fused,) = (event for event in profile.events() if event.name.startswith("moe_compiler::"))
    names = [event.name for event in fused.cpu_children]
    assert "_Differentiable" in names and names.count("aten::clone") == (block is ReturnsItsWeights)
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


class ChangesItsLogits(MoE):
    """The router's kernel must not wait for the experts, since its input changes in between."""

    def forward(self, x):
        weights, ids = normalised(logits := self.router.linear(rows := x.reshape(-1, 32)), None)
        logits.neg_()
        return self.experts(rows, ids, weights).view(x.shape), logits


class ChangesItsTokens(MoE):
    def forward(self, x):
        weights, ids = self.router(x.reshape(-1, 32))
        return self.experts(x.reshape(-1, 32).clone().neg_(), ids, weights).view(x.shape)


@pytest.mark.parametrize("block", [MoE, ReturnsItsWeights, ChangesItsLogits, ChangesItsTokens])
def test_the_experts_launch_before_the_router_is_recorded_if_nothing_runs_in_between(block, device, monkeypatch):
    module, original = rewritten(block(normalised).to(device))
    assert_trains_fused_and_same(module, original, x := torch.randn(1, 2, 32, device=device))
    forward, was_recorded = Launcher.forward, []

    def noting(self, x, ids, weights, tensors):
        was_recorded.append(weights.requires_grad)
        return forward(self, x, ids, weights, tensors)

    monkeypatch.setattr(Launcher, "forward", noting)
    module(x)
    assert was_recorded == [block in (ChangesItsLogits, ChangesItsTokens)]


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_fused_router_trains_under_checkpointing(is_reentrant, device):
    x, results = torch.randn(1, 2, 32, device=device), []
    for module in rewritten(MoE(normalised).to(device)):
        checkpoint(module, own := x.clone().requires_grad_(), use_reentrant=is_reentrant).square().sum().backward()
        results.append([own.grad, *(each.grad for each in module.parameters())])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


@pytest.mark.filterwarnings("ignore:moe-compiler takes second")
def test_a_fused_router_has_second_derivatives_and_lets_its_bias_change_before_the_backward(device):
    results = []
    x = torch.randn(1, 2, 32, device=device, requires_grad=True)
    for block in rewritten(MoE(grouped_with_bias).to(device)):
        loss = block(x).square().sum()
        block.router.bias.neg_()
        (first,) = torch.autograd.grad(loss, x, create_graph=True)
        results.append([first, *torch.autograd.grad(first.square().sum(), [x, block.router.linear.weight])])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


def test_a_shared_expert_joins_for_few_tokens_and_observers_get_the_original(device):
    module, original = rewritten(MoE(softmax_first, shared=True).to(device).eval())
    few, many = (torch.randn(1, count, 32, device=device) for count in (2, 17))
    assert_fused_and_same(module, original, few)
    assert (
        "silu" not in ops_of(module, few).names and "silu" in (names := ops_of(module, many).names) and "route" in names
    )
    assert_trains_fused_and_same(module, original, few)

    for name, op in [("shared", "silu"), ("router", "topk")]:
        for block in (module, original):
            getattr(block, name).register_forward_hook(
                lambda _, args, out: (2 * out[0], out[1]) if type(out) is tuple else -out
            )
        assert op in ops_of(module, few).names
        assert_fused_and_same(module, original, few)
    moe_compiler.restore(module)
    assert type(module) is MoE and vars(module).keys() == vars(original).keys()


class ReturnsProbabilities(WhereIndexAdd):
    def forward(self, x):
        probabilities = self.router(x).softmax(-1)
        weights, ids = probabilities.topk(2)
        return self.mix(x.flatten(0, 1), ids.flatten(0, 1), weights.flatten(0, 1)), probabilities


class AcrossTokens(WhereIndexAdd):
    def forward(self, x):
        weights, ids = self.router(x := x.flatten(0, 1)).softmax(0).topk(2)
        return self.mix(x, ids, weights)


@pytest.mark.parametrize(("block", "is_fused"), [(ReturnsProbabilities, True), (AcrossTokens, False)])
def test_a_router_in_the_block_itself(block, is_fused, device, caplog):
    with caplog.at_level(logging.INFO, "moe_compiler"):
        module, original = rewritten(block(inner=16, experts=4).to(device).eval())
    assert_fused_and_same(module, original, x := torch.randn(2, 2, 32, device=device))
    assert ("route" in ops_of(module, x).names) is is_fused
    assert ("a value from the middle of its router" if is_fused else "an axis other than the last") in caplog.text


def test_quantised_experts_keep_their_router_kernel(device):
    module = MoE(softmax_first).to(device).eval()
    moe_compiler.quantize(module, "int8")
    x, observed = torch.randn(1, 2, 32, device=device), copy.deepcopy(module)
    observed.router.register_forward_hook(lambda *_: None)
    assert "route" in ops_of(module, x).names
    assert_same(module, observed, x)


def tiny_block():
    return WhereIndexAdd(inner=16, experts=2, top_k=1).half().eval()


def test_tune_stores_checked_winners_and_a_damaged_entry_is_ignored(device, tmp_path, monkeypatch, capsys):
    """The clock is a stand-in that runs quicker each time, so that the first candidates win."""
    monkeypatch.setenv("MOE_COMPILER_CACHE", str(tmp_path))
    times, neighbours, forward_program = iter([1, 2, 1, 2] + [5] * 99), tune.neighbours, tune.forward_program
    monkeypatch.setattr(tune, "_microseconds", lambda *_: next(times))
    monkeypatch.setattr(tune, "neighbours", lambda *given: list(neighbours(*given))[:2] * (not made[2:]))
    made = []

    def with_the_first_candidate_wrong(spec, schedule):
        made.append(schedule)
        return forward_program(replace(spec, scale=2.0) if len(made) == 2 else spec, schedule)

    monkeypatch.setattr(tune, "forward_program", with_the_first_candidate_wrong)
    assert main(["tune", f"{__name__}:tiny_block", "--tokens", "9", "--json"]) == 0
    (row,), (file,) = json.loads(capsys.readouterr().out)["tuning"], (tmp_path / "tuned").iterdir()
    assert (row["tried"], row["rejected"]) == (2, 1)

    spec, place = (
        next(iter(moe_compiler.api.find_blocks(tiny_block(), None))).outcome.spec,
        torch.empty(0, device=device).device,
    )
    arguments, text = (spec, place, tune.target_of(place), made[0]), file.read_text()
    assert tuned.lookup(*arguments) == made[2]
    for damaged in (
        text[:50],
        "[]",
        text.replace('"format_version": 2', '"format_version": 0'),
        text.replace('"warps": 4', '"warps": "4); x("'),
    ):
        file.write_text(damaged)
        with pytest.warns(UserWarning, match="ignores the tuning result"):
            assert tuned.lookup(*arguments) == made[0]
