"""A call reuses the kernels of an earlier one, so whatever differs between the two must be noticed."""

import pytest
import torch

from moe_compiler.ops.experts import run_experts
from tests.checks.router_fusion import Ops
from tests.support.cases import Case, Layer


def warmed(layout, device):
    layer = Layer(Case(layout, experts=4, hidden=32, inner=16), device)
    inputs = layer.inputs(3)
    run_experts(*inputs, layer.tensors, layer.spec.text)
    return layer, inputs


def shifted(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


@torch.no_grad()
@pytest.mark.parametrize("layout", ["stacked", "modules"])
def test_a_repeated_call_reads_its_own_tensors(layout, device):
    warmed(layout, device)
    other = Layer(Case(layout, experts=4, hidden=32, inner=16), device)
    inputs = other.inputs(3)
    other.check(*inputs, got=run_experts(*inputs, other.tensors, other.spec.text))


@torch.no_grad()
def test_a_repeat_with_other_layouts_is_still_right(device):
    layer, (x, ids, weights) = warmed("stacked", device)
    calls = [
        (shifted(x), ids, weights),
        (x, shifted(ids), shifted(weights)),
        (x.T.contiguous().T, ids, weights),
        (x, ids.int(), weights.half()),
        layer.inputs(40),
    ]
    for inputs in calls * 2:
        layer.check(*inputs, got=run_experts(*inputs, layer.tensors, layer.spec.text))
    layer.check(x, ids, weights, got=run_experts(x, ids, weights, list(map(shifted, layer.tensors)), layer.spec.text))
    with pytest.raises(ValueError, match="topk_ids: expected shape"):
        run_experts(x, ids[:2], weights, layer.tensors, layer.spec.text)


def test_a_repeat_is_seen_by_autograd_and_by_modes(device):
    with torch.no_grad():
        layer, (x, ids, weights) = warmed("stacked", device)
        with Ops() as ops:
            run_experts(x, ids, weights, layer.tensors, layer.spec.text)
        assert "experts" in ops.names
    trained = [tensor.requires_grad_() for tensor in layer.tensors]
    assert run_experts(x, ids, weights, trained, layer.spec.text).requires_grad
