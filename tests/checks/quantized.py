from dataclasses import replace

import pytest
import torch

from moe_compiler.lowering.ir import matmuls
from moe_compiler.lowering.schedule import block_programs, choose, tiles
from moe_compiler.runtime import loader
from tests.support.cases import TOLERANCE, assert_rows_close
from tests.support.quantized import Quantized, QuantizedLayer

_ODD = {"hidden": 208, "inner": 144}
WEIGHTS_ALONE = [
    Quantized("fp8_block", activations="float"),
    Quantized("fp8_block", activations="float", **_ODD),
    Quantized("int8"),
    Quantized("int8", hidden=67, inner=37),
    Quantized("int4"),
    Quantized("int4", 96, **_ODD),
    Quantized("int4", -1, hidden=67, inner=37),
    Quantized("int4", dtype=torch.float32, hidden=128, inner=32),
    Quantized("fp8_block", dtype=torch.float32, hidden=128, inner=32),
]
AS_RELEASED = [
    Quantized("mxfp4", hidden=160, inner=40),
    Quantized("nvfp4", hidden=144, inner=40),
    Quantized("nf4", hidden=136, inner=40),
    Quantized("int4_asymmetric", 64, hidden=136, inner=40),
    Quantized("int4_asymmetric", -1, hidden=136, inner=40),
    Quantized("fp8_channel", activations="float", hidden=136, inner=40),
    Quantized("fp8_group", hidden=144, inner=40),
    Quantized("nf4", 32, dtype=torch.float32, hidden=128, inner=32),
    Quantized("nvfp4", dtype=torch.float32, hidden=128, inner=32),
]
IN_8_BITS = [
    Quantized("fp8_block"),
    Quantized("fp8_block", power_of_two_scales=True, **_ODD),
    Quantized("int8", activations="int8", **_ODD),
    Quantized("fp8_block", hidden=144, inner=528),
    Quantized("int8", activations="int8", hidden=40, inner=24),
    Quantized("int8", activations="int8", hidden=144, inner=528),
    Quantized("int8", activations="int8", hidden=136, inner=520),  # the weights' rows do not start on 16 bytes
    Quantized("fp8_channel", **_ODD),
]


@pytest.mark.parametrize("case", WEIGHTS_ALONE + AS_RELEASED, ids=str)
def test_quantised_weights_match_their_dequantised_values(case, device, monkeypatch):
    monkeypatch.setattr(choose, "COPY_ROWS", 96)
    layer = QuantizedLayer(case, device)
    for tokens in (1, 9, 150):
        inputs = layer.inputs(tokens)
        assert_rows_close(layer(*inputs), layer.reference(*inputs), TOLERANCE[case.dtype])


def routed_so(counts, device):
    """Ids that give each expert so many rows, in the first slot. The second is dropped."""
    ids = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    return torch.stack([ids[torch.randperm(len(ids))], torch.full_like(ids, -1)], 1).to(device)


@pytest.mark.parametrize(
    ("format", "counts"), [("int4", (33, 2, 30)), ("int4", (321, 130, 64)), ("int8", (300, 0, 70))]
)
def test_each_height_of_a_dequantizing_tile(format, counts, device):
    layer = QuantizedLayer(Quantized(format, hidden=80, inner=272), device)
    x, _, weights = layer.inputs(sum(counts))
    inputs = (x, routed_so(counts, device), weights)
    assert_rows_close(layer(*inputs), layer.reference(*inputs), TOLERANCE[torch.float16])


@pytest.mark.parametrize("format", ["mxfp4", "int8"])
def test_weights_and_scales_that_start_on_any_element(format, device):
    layer = QuantizedLayer(Quantized(format, hidden=80, inner=48), device)
    for name, tensor in layer.tensors.items():
        layer.tensors[name] = tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)
    inputs = layer.inputs(60)
    assert_rows_close(layer(*inputs), layer.reference(*inputs), TOLERANCE[torch.float16])


def skip_unless_hopper(device):
    place = torch.empty(0, device=device).device
    if not (loader.has_kernels(torch.float16, place) and loader.target_of(place).tensor_cores == "wgmma"):
        pytest.skip("only Hopper's kernels dequantise to e4m3")


@pytest.mark.parametrize(("hidden", "inner", "tokens"), [(200, 272, 60), (136, 72, 100), (128, 264, 300)])
def test_mxfp4_with_rows_in_fp8(hidden, inner, tokens, device):
    """A short second matmul keeps its rows in 16 bits."""
    skip_unless_hopper(device)
    layer = QuantizedLayer(Quantized("mxfp4", activations="fp8", hidden=hidden, inner=inner), device)
    inputs = layer.inputs(tokens)
    got, exact = layer(*inputs), layer.reference(*inputs)
    rounded = layer.reference(*inputs, in_8_bits=True if inner > 256 else "first")
    if loader.interpreting():  # it rounds to e4m3 wrongly, by up to a whole step
        assert (rounded - exact).norm() / 2 < (got - exact).norm() < 4 * (rounded - exact).norm()
    else:
        assert (got - rounded).norm() < 0.25 * (rounded - exact).norm()


def test_mxfp4_weights_stay_exact_in_fp8_however_far_their_scales_spread(device):
    """The tokens are exact in e4m3 too. They are zero where the scales are huge, so the small weights decide."""
    skip_unless_hopper(device)
    layer = QuantizedLayer(Quantized("mxfp4", activations="fp8", hidden=160, inner=40), device)
    scales = layer.tensors["w13_scale"]
    scales[:, 0], scales[0, 1], scales[1, 4] = torch.randint_like(scales[:, 0], 120, 160), 0, 110
    x, ids, weights = layer.inputs(50)
    x = torch.randint_like(x, -7, 8) / 4
    x[:, :32], x[:, 40] = 0, 7 / 4
    assert_rows_close(layer(x, ids, weights), layer.reference(x, ids, weights), TOLERANCE[torch.float16])


def test_long_fp8_rows_for_a_few_tokens(device):
    layer = QuantizedLayer(Quantized("fp8_block", experts=2, hidden=520, inner=528), device)
    inputs = layer.inputs(5)
    assert_rows_close(layer(*inputs), layer.reference(*inputs), TOLERANCE[torch.float16])


@pytest.mark.parametrize(
    "case", [Quantized("fp8_block"), Quantized("int8"), Quantized("int4", 96), *AS_RELEASED[1:4:2]], ids=str
)
def test_quantised_decoding_in_several_steps_with_dropped_slots(case, device, monkeypatch):
    monkeypatch.setattr(tiles, "quantized_strip", lambda *_: tiles.Strip(32, 128, warps=2))
    layer = QuantizedLayer(replace(case, experts=48, hidden=300, inner=140), device)
    x, ids = layer.inputs(2)[0], torch.tensor([[47, -1, 3], [48, 0, 9]], device=device)
    weights = torch.tensor([[0.5, torch.nan, 1.5], [torch.inf, -1.0, 0.25]], device=device)
    assert_rows_close(layer(x, ids, weights), layer.reference(x, ids, weights), TOLERANCE[case.dtype])


def check_8_bits(case, device, counts):
    """A value on the edge may round the other way, so the bound is a fraction of what the rounding itself changes."""
    layer, place = QuantizedLayer(case, device), torch.empty(0, device=device).device
    if loader.interpreting() and case.format.startswith("fp8"):
        pytest.skip("the interpreter rounds to e4m3 wrongly")
    has_8_bits = loader.has_kernels(case.dtype, place) and (case.format == "int8" or loader.target_of(place).fp8)
    for tokens in counts:
        inputs = layer.inputs(tokens)
        got, rounded, exact = layer(*inputs), layer.reference(*inputs, in_8_bits=True), layer.reference(*inputs)
        if has_8_bits:
            assert (got - rounded).norm() < 0.25 * (rounded - exact).norm()
            assert ((got - rounded).norm(dim=1) < (rounded - exact).norm(dim=1)).all()
        else:
            assert_rows_close(got, exact, TOLERANCE[case.dtype])


@pytest.mark.parametrize("case", IN_8_BITS, ids=str)
def test_8_bit_arithmetic_matches_rounded_tokens_and_activations(case, device):
    check_8_bits(case, device, (50, 200))


@pytest.mark.parametrize(("hidden", "inner"), [(125, 48), (113, 312), (352, 69), (8, 8)])
def test_fp8_rows_that_are_shorter_than_a_group(hidden, inner, device):
    """Among so few values, one tie can outweigh a row's other roundings, so the size of the error is compared."""
    if loader.interpreting():
        pytest.skip("the interpreter rounds to e4m3 wrongly")
    layer = QuantizedLayer(Quantized("fp8_block", hidden=hidden, inner=inner), device)
    for tokens in (50, 200):
        inputs = layer.inputs(tokens)
        rounded, exact = layer.reference(*inputs, in_8_bits=True), layer.reference(*inputs)
        assert (layer(*inputs) - exact).norm() < 1.15 * (rounded - exact).norm()


@pytest.mark.parametrize(
    "case",
    [
        Quantized("fp8_block", hidden=2256, inner=256),
        Quantized("fp8_block", hidden=200, inner=72),
        Quantized("int8", activations="int8", experts=2, hidden=2056, inner=144),
    ],
    ids=str,
)
def test_short_8_bit_rows_are_kept_for_many_columns(case, device, monkeypatch):
    monkeypatch.setattr(tiles, "_repays_a_sweep", lambda *_: True)
    place = torch.empty(0, device=device).device
    if not (loader.has_kernels(case.dtype, place) and loader.target_of(place).tensor_cores == "wgmma"):
        pytest.skip("only Hopper's kernels keep their rows")
    loops, real = [], block_programs.kernel.Down
    monkeypatch.setattr(block_programs.kernel, "Down", lambda *given: loops.append(given[2].loop) or real(*given))
    check_8_bits(case, device, (140,))
    assert loops[-1] == "8_bit_sweep"


@pytest.mark.parametrize("case", [IN_8_BITS[0], WEIGHTS_ALONE[3], *WEIGHTS_ALONE[5:8], *AS_RELEASED[:5]], ids=str)
def test_gradients_pass_through_quantised_weights(case, device):
    layer = QuantizedLayer(replace(case, experts=2), device)
    layer.check_gradients(*layer.inputs(9))


@pytest.mark.parametrize("counts", [(33, 2, 30), (135, 0, 60), (321, 130, 64)])
def test_each_height_of_a_backward_tile_on_packed_weights(counts, device):
    layer = QuantizedLayer(Quantized("int4", hidden=272, inner=40), device)
    x, _, weights = layer.inputs(sum(counts))
    layer.check_gradients(x, routed_so(counts, device), weights)


@pytest.mark.parametrize(
    "case", [Quantized("int8", hidden=72), Quantized("nf4", dtype=torch.float32, hidden=72)], ids=str
)
def test_a_large_layer_is_dequantised_a_few_experts_at_a_time(case, device, monkeypatch):
    """The first matmul takes its five experts in twos, and the second in threes."""
    monkeypatch.setattr(matmuls, "MAX_COPY_BYTES", 4 * 72 * 40 * case.dtype.itemsize)
    layer = QuantizedLayer(replace(case, experts=5, inner=40), device)
    for counts in [(3, 0, 0, 0, 9), (70, 1, 2, 66, 20)]:
        x, _, weights = layer.inputs(sum(counts))
        layer.check_gradients(x, routed_so(counts, device), weights)
