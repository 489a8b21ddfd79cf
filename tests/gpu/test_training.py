"""Idle experts' gradients and recomputed pre-activations, on a real card."""

import itertools

import pytest
import torch

from tests.checks import one_choice
from tests.corpus import kinds
from tests.corpus.sized import ChainOfSteps, ExpertChoice, TightCapacity
from tests.support.helpers import assert_close_gradients, gradients, never_waiting, no_fallback, rewritten
from tests.support.idle import ByTask, Stacked, Steered, assert_same_gradients, kept_and_dropped, tokens_for
from tests.support.memory import MOST, saved_bytes

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("ignore:Synchronization debug mode"),
]
ROUTINGS = [(0, 1), (1, 2), (0, 3), (2, 3)]


def step(block, x):
    block.zero_grad()
    with no_fallback():
        block(x).square().sum().backward()


def test_idle_experts_get_none_and_no_stream_is_synchronised():
    module, original = rewritten(Steered().cuda())
    step(module, tokens_for(0, 1, "cuda"))
    for experts in ROUTINGS:
        x = tokens_for(*experts, "cuda")
        torch.cuda._sleep(20_000_000)  # so that the host reaches the backward before the flags reach it
        with never_waiting():
            step(module, x)
        step(original, x)
        assert assert_same_gradients(module, original) == 8


@pytest.mark.parametrize("top_k", [1, 2])
def test_one_choice_for_the_batch_trains_on_any_stream(top_k):
    x, choices = torch.randn(900, ByTask.hidden, device="cuda"), [(0, 1), (3, 1), (-1, 0), (2, 2)]
    blocks = rewritten(ByTask().cuda(), (x, torch.arange(top_k, device="cuda")))
    torch.cuda.synchronize()
    for stream, choice in itertools.product([torch.cuda.default_stream(), torch.cuda.Stream()], choices):
        with no_fallback(), torch.cuda.stream(stream):
            for block in blocks:
                block.zero_grad()
                block(x, torch.tensor(choice[:top_k], device="cuda")).square().sum().backward()
            assert assert_same_gradients(*blocks, tolerance=1e-3) >= 8


@pytest.mark.parametrize("expert", [one_choice.Plain, one_choice.OneBias, one_choice.UpFirst, one_choice.Transposed])
def test_one_choice_for_the_batch_trains_at_real_sizes(expert):
    """The longest step's matmuls are cuBLAS's, and most of the others' are generated."""
    x, ids = torch.randn(17001, 768, device="cuda").bfloat16(), torch.tensor([3, 1], device="cuda")
    blocks = rewritten(one_choice.Block(expert, 768, 3008).to(x), (x, ids))
    for tokens in (17001, 4099, 130):
        one_choice.check_step(blocks, x[:tokens], ids, tolerance=3e-2)


@pytest.mark.parametrize("top_k", [1, 2])
@pytest.mark.parametrize("expert", [one_choice.Plain, one_choice.OneBias, one_choice.Transposed])
@torch.no_grad()
def test_one_choice_for_the_batch_infers_at_real_sizes_in_a_cuda_graph(expert, top_k):
    x, ids = torch.randn(4099, 768, device="cuda").bfloat16(), torch.arange(top_k, device="cuda")
    module, original = rewritten(one_choice.Block(expert, 768, 3008).to(x), (x, ids))
    for tokens in (4099, 130, 3):
        with no_fallback():
            module(x[:tokens], ids)
            with never_waiting():
                module(x[:tokens], ids)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                out = module(x[:tokens], ids)
        for choice in [(3, 1), (-2, 0)]:
            ids.copy_(torch.tensor(choice[:top_k]))
            graph.replay()
            assert_close_gradients({"out": out}, {"out": original(x[:tokens], ids)}, 3e-2)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_one_choice_for_the_batch_trains_between_compiled_graphs(mode):
    torch.compiler.reset()
    x = torch.randn(900, ByTask.hidden, device="cuda")
    blocks = module, _ = rewritten(ByTask().cuda(), (x, torch.arange(2, device="cuda")))
    module.compile(mode=mode)
    for ids in ROUTINGS:
        torch.compiler.cudagraph_mark_step_begin()
        one_choice.check_step(blocks, x, torch.tensor(ids, device="cuda"), tolerance=1e-3)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_idle_experts_get_none_in_a_compiled_step(mode):
    torch.compiler.reset()
    module, original = rewritten(Steered().cuda())
    compiled = torch.compile(module, mode=mode, fullgraph=True)
    for experts in ROUTINGS:
        torch.compiler.cudagraph_mark_step_begin()
        for block in (compiled, original):
            step(block, tokens_for(*experts, "cuda"))
        assert assert_same_gradients(module, original) == 8


@pytest.mark.parametrize("mode", [None, "default", "reduce-overhead"])
def test_stacked_weights_get_none_where_every_pair_is_dropped(mode):
    torch.compiler.reset()
    kept, dropped = ([each.cuda() for each in call] for call in kept_and_dropped())
    module, original = rewritten(Stacked("mask").cuda(), tuple(kept))
    run = torch.compile(module, mode=mode, fullgraph=True) if mode else module
    for (x, is_real), missing in [(kept, 0), (dropped, 3)] * 3:
        torch.compiler.cudagraph_mark_step_begin()
        for block in (run, original):
            block.zero_grad()
            with no_fallback():
                block(x.clone().requires_grad_(), is_real).square().sum().backward()
        assert assert_same_gradients(module, original) == missing


def captured_step(module, x):
    """Return a graph of forward and backward, and the tensors in which a replay leaves the parameters' gradients."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(2):
            step(module, x)
    torch.cuda.current_stream().wait_stream(stream)
    module.zero_grad()
    with torch.cuda.graph(graph, stream=stream):
        step(module, x)
    return graph, {name: parameter.grad for name, parameter in module.named_parameters()}


def test_a_captured_step_gives_idle_experts_zeros():
    module, original = rewritten(Steered().cuda())
    graph, got = captured_step(module, x := tokens_for(0, 1, "cuda"))
    for experts in ROUTINGS:
        x.copy_(tokens_for(*experts, "cuda"))
        graph.replay()
        step(original, x)
        want = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in original.named_parameters()}
        assert_close_gradients(got, want)


class RareDropout(kinds.DropoutInExperts):
    """Draws masks, but at a rate that drops nothing."""

    def make_expert(self, index):
        expert = super().make_expert(index)
        expert.drop.p = 1e-12
        return expert


@pytest.mark.parametrize("block", [kinds.DropsOverflow, kinds.ExpertsEndInSoftmax, RareDropout])
def test_a_step_that_recomputes_can_be_captured(block):
    module, original = rewritten(block().cuda())
    graph, got = captured_step(module, x := torch.randn(2, 500, kinds.HIDDEN, device="cuda"))
    x.normal_()
    graph.replay()
    step(original, x)
    want = {name: parameter.grad for name, parameter in original.named_parameters()}
    assert_close_gradients(got, want)


@pytest.mark.parametrize("kind", [ExpertChoice, TightCapacity, ChainOfSteps])
def test_a_step_that_recomputes_is_right_and_keeps_little(kind):
    torch.compiler.reset()
    x = torch.randn(600, 64, device="cuda")
    module, original = rewritten(kind(64, 256, 8, 2).cuda(), (x,))
    want, compiled = gradients(original, x), torch.compile(lambda rows: module(rows), fullgraph=True)
    with no_fallback():
        assert_close_gradients(gradients(module, x), want)
    x.requires_grad_()
    got, want = (
        torch.autograd.grad(f(x).square().sum(), [x, *m.parameters()]) for f, m in [(compiled, module), (original,) * 2]
    )
    assert_close_gradients(dict(enumerate(got)), dict(enumerate(want)))
    most = MOST * saved_bytes(original, lambda: original(x))[0]
    assert saved_bytes(module, lambda: module(x))[0] <= most
    assert saved_bytes(module, lambda: compiled(x))[0] <= most
