"""Seeded: any composition fuses and is right; any mutation of one keeps its result."""

import copy

import pytest
import torch

import moe_compiler
from tests.corpus.composed import MUTATIONS, Composed
from tests.helpers import FusedCalls, assert_close_gradients, assert_fused_and_same, assert_same, gradients, rewritten


def inputs(hidden):
    yield from (torch.randn(batch, length, hidden) for batch, length in [(1, 1), (2, 19)])
    yield 100 * torch.randn(3, 5, hidden)
    yield from (torch.randn(1, 1, hidden).repeat(1, length, 1) for length in (333, 700))


@pytest.mark.filterwarnings("ignore:moe-compiler copies")
@pytest.mark.parametrize("seed", range(36))
def test_composition_fuses(seed):
    module, original = rewritten(Composed(seed).eval())
    for x in inputs(module.hidden):
        assert_fused_and_same(module, original, x, tolerance=1e-4)
    x = torch.randn(2, 19, module.hidden)
    with FusedCalls() as calls:
        got = gradients(module, x)
    assert calls.count
    try:
        want = gradients(original, x)
    except RuntimeError as error:  # some spellings overwrite what their own backward needs
        assert "inplace operation" in str(error)
    else:
        assert_close_gradients(got, want)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("mutation", MUTATIONS)
def test_mutation_is_declined_and_keeps_its_result(mutation, seed):
    module = Composed(7 * MUTATIONS.index(mutation) + 100 * seed, mutation).eval()
    original = copy.deepcopy(module)
    report = moe_compiler.rewrite(module)
    for x in inputs(module.hidden):
        assert_same(module, original, x, tolerance=1e-4)
    assert report.declined and not report.fused, module
    assert "analysis failed" not in report.declined[0].reason
