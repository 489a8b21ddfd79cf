"""The formats of released checkpoints on a real card. In bf16, their readers run PTX that the interpreter cannot."""

from dataclasses import replace

import pytest
import torch

import moe_compiler
from moe_compiler.lowering.schedule.choose import choose_forward
from moe_compiler.quantization.convert import quantized, quantized_spec
from moe_compiler.runtime import loader
from moe_compiler.runtime.launch import Launcher
from moe_compiler.runtime.rounding import make_format
from tests.checks.low_rank import WITH_DROPOUT, check_lora_on_packed_weights
from tests.support.cards import this_card
from tests.support.cases import TOLERANCE, Case, Layer, assert_rows_close
from tests.support.helpers import never_waiting
from tests.support.quantized import EXTREME_SCALES, FOUR_BITS, NF4, Quantized, QuantizedLayer, make_scales_extreme

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("format", [*FOUR_BITS, "int4", "int8", "fp8_channel", "fp8_group"])
def test_each_kernel_form_in_bf16(format):
    sizes = {"experts": 8, "hidden": 576, "inner": 320}
    layer = QuantizedLayer(Quantized(format, activations="float", **sizes, dtype=torch.bfloat16), "cuda")
    for tokens in (1, 16, 150, 2000):  # matrix-vector kernels, and tiles of 16, 64 and 256 rows
        inputs = layer.inputs(tokens)
        assert_rows_close(layer(*inputs), layer.reference(*inputs), TOLERANCE[torch.bfloat16])


@pytest.mark.parametrize(
    ("format", "hidden", "inner", "dtype"),
    [
        ("int4", 576, 320, torch.bfloat16),
        ("nf4", 600, 328, torch.bfloat16),
        ("int4", 600, 328, torch.float16),
        ("nf4", 576, 320, torch.float16),
    ],
)
def test_under_two_rows_for_each_expert(format, hidden, inner, dtype):
    case = Quantized(format, activations="float", experts=16, hidden=hidden, inner=inner, dtype=dtype)
    layer = QuantizedLayer(case, "cuda")
    x, ids, weights = layer.inputs(14)
    for _ in range(2):
        got = layer(x, ids, weights)
        assert_rows_close(got, layer.reference(x, ids, weights), TOLERANCE[dtype])
        assert all(torch.equal(layer(x, ids, weights), got) for _ in range(20))
        ids[:, 0] = 0  # too many rows for the shortest tile


@pytest.mark.parametrize(("inner", "dtype"), [(320, torch.bfloat16), (200, torch.bfloat16), (384, torch.float16)])
def test_fp8_blocks_with_float_activations_and_many_rows(inner, dtype):
    """Up to an inner size of 256, the second matmul keeps its rows."""
    case = Quantized("fp8_block", activations="float", experts=4, hidden=576, inner=inner, dtype=dtype)
    layer = QuantizedLayer(case, "cuda")
    for tokens in (1000, 2000):  # dequantised in each tile, and into a copy
        inputs = layer.inputs(tokens)
        assert_rows_close(layer(*inputs), layer.reference(*inputs), TOLERANCE[dtype])


RAGGED = Case(experts=6, hidden=656, inner=720, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("format", "activations", "case"),
    [
        ("fp8_block", None, replace(RAGGED, activation="clamped", bias=True)),
        ("fp8_block", None, replace(RAGGED, activation="relu2", weight_at="inner", hidden=4096, inner=640)),
        ("fp8_block", None, replace(RAGGED, weight_at="input", bias=True)),
        ("int8", "int8", replace(RAGGED, hidden=640, dtype=torch.float16)),
    ],
    ids=str,
)
def test_specialised_warps_give_the_bits_of_the_other_loops(format, activations, case, monkeypatch):
    if not (card := this_card()).specializes_warps:
        pytest.skip("only Hopper's kernels specialise their warps")
    layer, form = Layer(case, "cuda"), make_format(format, None, activations, False)
    spec, tensors = quantized_spec(layer.spec, form), list(quantized(layer.spec, layer.tensors, form).values())
    for tokens in (400, 9000):  # fewer tiles than programs, and several for each
        schedule = choose_forward(spec, card, tokens)
        assert schedule.up.loop == schedule.down.loop == "8_bit_specialized"
        x, ids, weights = inputs = layer.inputs(tokens)
        ids[ids == 1], ids[::7, 0] = 0, -1
        launcher = Launcher(spec, x.device)
        got = launcher.infer(*inputs, tensors)
        assert_rows_close(got, layer.reference(x, ids, weights), 0.2)
        assert all(torch.equal(launcher.infer(*inputs, tensors), got) for _ in range(20))
        with monkeypatch.context() as patch:
            patch.setattr(loader, "target_of", lambda _: replace(card, has_gluon=False))
            assert torch.equal(Launcher(spec, x.device).infer(*inputs, tensors), got)


@pytest.mark.parametrize(("format", "hidden"), [("fp8_block", 1024), ("fp8_block", 2304), ("fp8_group", 1024)])
def test_few_rows_take_two_blocks_at_a_time(format, hidden):
    case = Quantized(format, activations="float", experts=8, hidden=hidden, inner=1024, dtype=torch.bfloat16)
    layer = QuantizedLayer(case, "cuda")
    inputs = layer.inputs(24)
    assert_rows_close(layer(*inputs), layer.reference(*inputs), TOLERANCE[torch.bfloat16])


@pytest.mark.parametrize("activations", ["float", "fp8"])
def test_long_loops_over_mxfp4_repeat_exactly(activations):
    """They would not, if a matmul still read the registers that the next block is dequantised into."""
    case = Quantized("mxfp4", activations=activations, experts=8, hidden=2880, inner=1408, dtype=torch.bfloat16)
    layer, is_hopper = QuantizedLayer(case, "cuda"), this_card().tensor_cores == "wgmma"
    for tokens in (16, 190, 2000):
        inputs = layer.inputs(tokens)
        got, exact = layer(*inputs), layer.reference(*inputs)
        if activations == "fp8" and is_hopper and tokens > 96:
            # A row's largest value moves all its roundings, so the sizes of the errors are compared.
            ours, theirs = ((each - exact).norm(dim=1) for each in (got, layer.reference(*inputs, in_8_bits=True)))
            assert ours.norm() < 1.05 * theirs.norm() and (ours < 1.5 * theirs).all()
        else:
            assert_rows_close(got, exact, 1.5e-2)
        assert all(torch.equal(layer(*inputs), got) for _ in range(40))


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize(("format", "dtype", "change", "fits"), EXTREME_SCALES, ids=str)
@torch.no_grad()
def test_extreme_scales_are_right_and_are_checked_once(format, dtype, change, fits):
    layer = QuantizedLayer(Quantized(format, experts=8, hidden=576, inner=320, dtype=dtype), "cuda")
    layer(*layer.inputs(16))  # a verdict on the earlier scales must not outlive them
    factor = make_scales_extreme(layer, *change)
    for tokens in (1, 16, 150, 2000):  # matrix-vector kernels, and tiles of 16, 64 and 256 rows
        x, *routing = layer.inputs(tokens)
        got = layer(x := x * factor, *routing)
        assert_rows_close(got, layer.reference(x, *routing), 2 * TOLERANCE[dtype])
        with never_waiting():
            repeats = [layer(x, *routing) for _ in range(10)]
        assert all(torch.equal(each, got) for each in repeats)


@pytest.mark.parametrize(("dtype", "change"), [case[1:3] for case in EXTREME_SCALES if case[0] == "mxfp4"], ids=str)
def test_extreme_mxfp4_scales_with_fp8_activations_and_in_training(dtype, change):
    case = Quantized("mxfp4", activations="fp8", experts=8, hidden=576, inner=320, dtype=dtype)
    layer = QuantizedLayer(case, "cuda")
    factor, (x, ids, weights) = make_scales_extreme(layer, *change), layer.inputs(150)
    exact = layer.reference(x := x * factor, ids, weights)
    ours, theirs = ((each - exact).norm() for each in (layer(x, ids, weights), layer.reference(x, ids, weights, True)))
    assert ours < 1.1 * theirs
    assert_rows_close(layer(x, ids, weights.requires_grad_()), exact, 2 * TOLERANCE[dtype])
    layer.check_gradients(x, ids, weights)


@pytest.mark.parametrize(
    ("format", "dtype", "change"), [case[:3] for case in EXTREME_SCALES if case[0] != "mxfp4"], ids=str
)
def test_extreme_int4_and_nf4_scales_in_training(format, dtype, change):
    layer = QuantizedLayer(Quantized(format, experts=8, hidden=576, inner=320, dtype=dtype), "cuda")
    factor, (x, ids, weights) = make_scales_extreme(layer, *change), layer.inputs(150)
    layer.check_gradients(x * factor, ids, weights)


def test_gradients_at_the_sizes_of_gpt_oss():
    layer = QuantizedLayer(Quantized("mxfp4", experts=4, hidden=2880, inner=2880, dtype=torch.bfloat16), "cuda")
    layer.check_gradients(*layer.inputs(600))


@pytest.mark.parametrize("tokens", [16, 150, 600, 2000])  # tiles of 16, 64, 128 and 256 rows
@pytest.mark.parametrize(
    ("format", "dtype"),
    [*((name, torch.bfloat16) for name in (*FOUR_BITS, "int4")), ("nf4", torch.float16)],
    ids=str,
)
def test_gradients_on_packed_weights_are_right_and_repeat_exactly(format, dtype, tokens):
    layer = QuantizedLayer(Quantized(format, experts=8, hidden=1160, inner=328, dtype=dtype), "cuda")
    layer.check_gradients(*(inputs := layer.inputs(tokens)))
    first, *others = (torch.autograd.grad(layer(*inputs), inputs[0], inputs[0])[0] for _ in range(20))
    assert all(torch.equal(each, first) for each in others)


@pytest.mark.parametrize(
    ("format", "ranks", "tokens"),
    [("nf4", (16, 16), 150), ("nf4", (16, 16), 2000), ("mxfp4", (64, 32), 600), ("int4", WITH_DROPOUT, 2000)],
    ids=str,
)
def test_lora_on_packed_weights_at_real_sizes(format, ranks, tokens):
    case = Case(experts=8, hidden=2048, inner=768, dtype=torch.bfloat16, ranks=ranks)
    check_lora_on_packed_weights(case, format, tokens, "cuda")


@pytest.mark.parametrize(("format", "most"), [("nf4", 2**26), ("int8", 2**29 + 2**26)])
def test_a_training_step_holds_no_whole_copy_of_the_weights(format, most):
    """The first matmul's weights would take 768 MiB in bf16."""
    layer = QuantizedLayer(Quantized(format, experts=128, hidden=2048, inner=768, dtype=torch.bfloat16), "cuda")
    x, ids, weights = layer.inputs(256)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    layer(x.requires_grad_(), ids, weights).backward(x)
    assert torch.cuda.max_memory_allocated() - before <= most


def test_each_nf4_code_is_decoded_to_its_value():
    """Every code stands in every place of a word. With one token for each input, the result is the matrix itself."""
    values = torch.tensor(NF4, device="cuda")[torch.randint(16, (1, 128, 128), device="cuda")]
    values[..., ::64] = 1  # so that each scale is 1
    w2, w2_scale = moe_compiler.quantize(values, "nf4")
    w13, w13_scale = moe_compiler.quantize(torch.eye(128, device="cuda").repeat(1, 2, 1), "nf4")
    x, ids = 64 * torch.eye(128, device="cuda", dtype=torch.bfloat16), torch.zeros(128, 1, dtype=int, device="cuda")
    scales = {"w13_scale": w13_scale, "w2_scale": w2_scale}
    for trains in (False, True):
        out = moe_compiler.fused_experts(x.requires_grad_(trains), ids, ids + 1.0, w13, w2, **scales, format="nf4")
        torch.testing.assert_close(out.float() / 64**2, values[0].T, rtol=2**-7, atol=0)


@pytest.mark.parametrize(("layout", "family"), [("gpt_oss", "gpt_oss"), ("awq", "qwen3_moe"), ("fp8", "qwen3_moe")])
def test_a_checkpoint_loads_onto_the_card_and_is_saved_from_it(layout, family, tmp_path, monkeypatch):
    pytest.importorskip("transformers", minversion="5.17")
    from tests.support.checkpoints import assert_same_logits, tiny, write_checkpoint

    monkeypatch.setenv("MOE_COMPILER_STRICT", "1")
    plain = write_checkpoint(tmp_path, tiny(family), layout, others=False)
    model = moe_compiler.from_pretrained(tmp_path, device_map="cuda")
    assert all(parameter.is_cuda for parameter in model.parameters())
    assert_same_logits(model, plain)
    model.save_pretrained(tmp_path / "saved")
    assert_same_logits(moe_compiler.from_pretrained(tmp_path / "saved"), plain)


@pytest.mark.parametrize("format", ["mxfp4", "nf4"])
def test_the_card_rounds_as_the_cpu_does(format):
    weights = torch.randn(2, 64, 160)
    for ours, theirs in zip(*(moe_compiler.quantize(each, format) for each in (weights.cuda(), weights)), strict=True):
        assert (ours.cpu() != theirs).float().mean() < 1e-3
