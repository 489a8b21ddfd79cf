import warnings
from dataclasses import replace

import pytest
import torch

from moe_compiler.lowering.schedule import tiles
from moe_compiler.ops.experts import run_experts
from moe_compiler.ops.transposes import with_experts_first
from moe_compiler.quantization.convert import quantized, quantized_spec
from moe_compiler.runtime.loader import has_kernels
from moe_compiler.runtime.portable import Portable
from moe_compiler.runtime.rounding import make_format
from tests.checks.router_fusion import Ops
from tests.support.cases import TOLERANCE, Case, Layer, assert_rows_close, assert_slices_close, terms_of
from tests.support.quantized import dequantized, dequantized_as

_SMALL = {"experts": 3, "hidden": 40, "inner": 24}
LOW_RANK_CASES = [
    Case(ranks=(16, 16), experts=2),
    Case("up_first", ranks=(48, 0), bias=True, weight_at="input", **_SMALL),
    Case("interleaved_transposed", ranks=(32, 96), scale=1.5, **_SMALL),
    Case("modules", ranks=(16, 16), weight_at="inner", **_SMALL),
    Case("transposed", ranks=(0, 16), activation="relu2", **_SMALL),
    Case(ranks=(((5, 2.0), (8, 2.0), (8, -0.25)), ((3, 0.5),)), **_SMALL),
    Case("modules", ranks=(((16, 0.5, 0.25), (16, 0.5, 0.25)), ((16, 2.0, 0.5),)), experts=2, hidden=136),
    Case("separate", ranks=(((8, 1.0, 0.5), (8, 1.0), (64, 0.5, 0.125)), 0), weight_at="input", **_SMALL),
    Case(ranks=(16, ((4, 1.0, 1.0), (4, 1.0, 0.25))), weight_at="inner", experts=3, hidden=67, inner=37),
]


@pytest.mark.parametrize("case", LOW_RANK_CASES, ids=str)
def test_lora_and_its_gradients_match_fp64(case, device):
    layer = Layer(case, device)
    for tokens in (1, 50 * case.experts // case.top_k):
        x, ids, weights = layer.inputs(tokens)
        ids[1:2, 0] = -1  # not a lone token's: its routing gradient would be one number, whose terms may cancel
        layer.check(x, ids, weights)
        layer.check_gradients(x, ids, weights)


@pytest.mark.parametrize("case", [LOW_RANK_CASES[1], LOW_RANK_CASES[2], LOW_RANK_CASES[6]], ids=str)
def test_loras_gradients_through_the_ops_of_a_compiled_graph(case, device):
    """Their forward keeps no first product, so their backward computes it again."""
    layer = Layer(case, device)
    with Ops() as ops:
        layer.check_gradients(*layer.inputs(9))
    assert {"up", "down_backward"} <= set(ops.names)


@pytest.mark.parametrize(("experts", "outputs", "rank"), [(3, 37, 5), (64, 8, 16), (70, 40, 3)])
def test_a_factor_with_its_experts_last_is_transposed_exactly(experts, outputs, rank, device):
    stored = torch.randn(outputs, rank * experts, device=device, dtype=torch.float16, requires_grad=True)
    factor, ids = stored.view(outputs, rank, experts).permute(2, 0, 1), torch.empty(100 * experts, 1)
    moved, d_moved = with_experts_first(factor, ids), torch.randn_like(factor, memory_format=torch.contiguous_format)
    assert moved.is_contiguous() and torch.equal(moved, factor)
    (gradient,) = torch.autograd.grad(moved, factor, d_moved, retain_graph=True)
    assert torch.equal(gradient, d_moved)
    assert (gradient.stride() == factor.stride()) == has_kernels(stored.dtype, stored.device)
    (gradient,) = torch.autograd.grad(moved, factor, d_moved.requires_grad_(), create_graph=True)
    assert torch.equal(torch.autograd.grad(gradient, d_moved, moved)[0], moved)


@pytest.mark.parametrize("wanted", [[0], [4], [5], [6], [7]], ids=str)
def test_each_of_loras_gradients_alone(wanted, device):
    layer = Layer(Case(ranks=(16, 16), experts=2, hidden=32, inner=16), device)
    layer.check_gradients(*layer.inputs(6), wanted)


@pytest.mark.parametrize(("format", "tokens"), [("mxfp4", 5), ("nf4", 80), ("int8", 80)])
def test_lora_on_quantised_weights_in_inference(format, tokens, device):
    """Against the PyTorch path, which tests/end_to_end/test_qlora.py compares with PEFT."""
    layer, form = Layer(Case(experts=3, hidden=144, inner=40), device), make_format(format, None, None, False)
    spec = quantized_spec(layer.spec, form).with_terms(terms_of((16, 32)))
    tensors = quantized(layer.spec, layer.tensors, form)
    factors = [torch.randn(each.shape, dtype=each.dtype, device=device) / 8 for each in spec.operands[len(tensors) :]]
    inputs = (*layer.inputs(tokens), [*tensors.values(), *factors])
    assert_rows_close(
        run_experts(*inputs, spec.text), Portable(spec).infer(*inputs).double(), 2 * TOLERANCE[spec.dtype]
    )


def test_loras_dropout_in_blocks_that_take_half_of_each_counters_bits(device, monkeypatch):
    usual = tiles.lora_tile
    monkeypatch.setattr(tiles, "lora_tile", lambda *arguments: replace(usual(*arguments), block_k=16))
    layer = Layer(Case(experts=2, hidden=56, inner=16, ranks=(((16, 1.0, 0.5),),) * 2), device)
    layer.check_gradients(*layer.inputs(20))


def test_loras_dropout_on_quantised_weights_in_training(device):
    layer, form = Layer(Case(experts=2, hidden=128, inner=32), device), make_format("nf4", None, None, False)
    spec = quantized_spec(layer.spec, form).with_terms(terms_of([[(16, 0.5, 0.25)]] * 2))
    tensors = list(quantized(layer.spec, layer.tensors, form).values())
    factors = [
        torch.randn(each.shape, dtype=each.dtype, device=device) / 8 for each in spec.operands[len(tensors) : -1]
    ]
    (x, ids, weights), seed = layer.inputs(20), torch.tensor([7], device=device)
    leaves = [each.requires_grad_() for each in (x, *factors)]
    out = run_experts(x, ids, weights, [*tensors, *factors, seed], spec.text)
    with torch.no_grad():
        want = Portable(spec).infer(x, ids, weights, [*tensors, *factors, seed])
    assert_rows_close(out, want.double(), 2 * TOLERANCE[spec.dtype])
    got = torch.autograd.grad(out, leaves, want, retain_graph=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "moe-compiler takes second")
        by_autograd = torch.autograd.grad(out, leaves, want, create_graph=True)
    for ours, theirs in zip(got, by_autograd, strict=True):
        assert_slices_close(ours, theirs, 2 * TOLERANCE[spec.dtype])


def check_lora_on_packed_weights(case, format, tokens, device):
    """Compare the result and all gradients with fp64's on the dequantised weights."""
    layer, form = Layer(case, device), make_format(format, None, None, False)
    plain, (matrices, factors) = layer.spec.with_terms(((), ())), (layer.tensors[:2], layer.tensors[2:])
    spec, packed = quantized_spec(plain, form).with_terms(layer.terms), list(quantized(plain, matrices, form).values())
    for matrix, values, scales in zip(matrices, packed[::2], packed[1::2], strict=True):
        depth, is_int4 = matrix.shape[2], format == "int4"
        matrix.copy_(
            dequantized(values, scales, depth) if is_int4 else dequantized_as(format, depth, None, values, scales)
        )
    x, ids, weights = layer.inputs(tokens)
    exact = layer.gradients(x, ids, weights, d_out := torch.randn_like(x), [0, 1, 4, 5, 6, 7])[1]
    leaves = [each.requires_grad_() for each in (x, weights, *factors)]
    out = torch.ops.moe_compiler.experts(x, ids, weights, [*packed, *factors, *layer.seeds], spec.text)
    for got, want in zip([out.detach(), *torch.autograd.grad(out, leaves, d_out)], exact, strict=True):
        assert_slices_close(got, want, 2 * TOLERANCE[case.dtype])


WITH_DROPOUT = (((16, 0.5, 0.25),), ((8, 2.0, 0.5), (8, 1.0)))


@pytest.mark.parametrize(
    ("format", "ranks", "tokens"),
    [("nf4", (16, 64), 20), ("mxfp4", WITH_DROPOUT, 20), ("int4", (16, 16), 200)],
    ids=str,
)
def test_loras_gradients_on_packed_weights(format, ranks, tokens, device):
    check_lora_on_packed_weights(Case(experts=2, hidden=144, inner=40, ranks=ranks), format, tokens, device)
