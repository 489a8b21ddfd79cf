"""A rewritten model under torch.compile and torch.export."""

import math

import pytest
import torch
from torch import nn

from tests.corpus.idioms import InterleavedClamped, LoopOverHit, SortNumpyOffsets, SwiGLU, WhereIndexAdd
from tests.support.helpers import assert_same, no_fallback, rewritten

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def fused_nodes(graph):
    return sum("moe_compiler.experts" in str(node.target) for node in graph.nodes)


@pytest.fixture
def graphs():
    torch.compiler.reset()
    return []


def recording(graphs):
    return lambda module, _: graphs.append(fused_nodes(module.graph)) or module


def test_one_graph_for_all_sizes_and_routings(graphs):
    model, original = rewritten(
        nn.Sequential(LoopOverHit(), SortNumpyOffsets(), InterleavedClamped()).to(DEVICE).eval()
    )
    compiled = torch.compile(model, backend=recording(graphs), fullgraph=True, dynamic=True)
    with no_fallback():
        for batch, length in [(2, 5), (3, 40), (7, 9)]:
            assert_same(compiled, original, torch.randn(batch, length, 32, device=DEVICE))
    assert graphs == [3]


def test_layers_compiled_one_by_one_share_a_graph_even_after_a_cast(graphs):
    model, original = rewritten(nn.Sequential(*(InterleavedClamped() for _ in range(12))).to(DEVICE).eval())
    backend = recording(graphs)
    for layer in model.half():
        layer.compile(backend=backend, fullgraph=True)
    with no_fallback():
        for layer, twin in zip(model, original.half(), strict=True):
            assert_same(layer, twin, torch.randn(2, 5, 32, device=DEVICE).half(), tolerance=4e-3)
    assert graphs == [1]


def test_inductor(graphs):
    model, original = rewritten(LoopOverHit().to(DEVICE).eval())
    compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead" if DEVICE == "cuda" else None)
    with no_fallback():
        for _ in range(4):
            assert_same(compiled, original, torch.randn(2, 5, 32, device=DEVICE))


class UsesMath(SwiGLU):
    """A tracer wraps the functions of `math` while it runs."""

    def forward(self, x):
        return self.c(torch.tanh(math.sqrt(2 / math.pi) * self.a(x)) * self.b(x) * math.pow(2, -1))


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict, graphs):
    model = LoopOverHit()
    model.experts = nn.ModuleList(UsesMath(32, 48) for _ in model.experts)
    model, original = rewritten(model.to(DEVICE).eval())
    with torch.no_grad():
        x = torch.randn(2, 5, 32, device=DEVICE)
        program = torch.export.export(model, (x,), dynamic_shapes=({1: torch.export.Dim.DYNAMIC},), strict=strict)
    assert fused_nodes(program.graph) == 1
    assert_same(program.module(), original, torch.randn(2, 19, 32, device=DEVICE))


def test_compiled_autograd_works_on_another_model_once_a_block_is_rewritten():
    """It builds modules between compiled frames, which calls the package's hook for new submodules."""
    rewritten(WhereIndexAdd())
    layer, x = torch.nn.Linear(4, 1), torch.randn(4)
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda loss: loss.backward(), backend="eager")(layer(x).sum())
    torch.testing.assert_close(layer.weight.grad[0], x)


def test_each_class_of_block_has_its_own_allowance_of_recompilations():
    torch.compiler.reset()
    with torch._dynamo.config.patch(recompile_limit=1), torch.no_grad():
        for kind in (WhereIndexAdd, LoopOverHit):
            module, original = rewritten(kind())
            module.compile(backend="eager", fullgraph=True)
            assert_same(module, original, torch.randn(2, 5, 32))
