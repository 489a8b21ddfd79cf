"""Scales beyond the range of the tokens' dtype give right values. tests/gpu/test_formats.py runs their kernels."""

import pytest
import torch

import moe_compiler
from moe_compiler.codegen import generate
from moe_compiler.lowering.schedule.target import TARGETS
from moe_compiler.runtime import compiled, loader, scale_range
from tests.support.cases import TOLERANCE, assert_rows_close
from tests.support.quantized import EXTREME_SCALES, Quantized, QuantizedLayer, dequantized, make_scales_extreme


@pytest.fixture
def scales_in_fp32(monkeypatch):
    """Give a function that calls a layer as on an H100, and says whether its kernels scale each weight in fp32."""
    sources = []

    def record(self, schedule, options, *arguments):
        sources.append(generate(schedule(TARGETS["sm_90"], *options)))

    def call(layer):
        layer(*layer.inputs(100))
        is_quick = "def unpack_pairs(" in sources[-1] or "def unpack_to_fp8(" in sources[-1]
        assert is_quick != ("0) * scales" in sources[-1])
        return not is_quick

    monkeypatch.setattr(compiled, "has_kernels", lambda dtype, device: True)
    monkeypatch.setattr(loader.Kernels, "__call__", record)
    compiled.compiled_experts.cache_clear()
    yield call
    compiled.compiled_experts.cache_clear()


@pytest.mark.parametrize(("format", "dtype", "change", "fits"), EXTREME_SCALES, ids=str)
def test_only_extreme_scales_leave_the_quick_kernels(format, dtype, change, fits, scales_in_fp32):
    for activations in ["float", "fp8"] if format == "mxfp4" else ["float"]:
        layer = QuantizedLayer(Quantized(format, activations=activations, dtype=dtype), "cpu")
        assert not scales_in_fp32(layer)
        make_scales_extreme(layer, *change)
        has_the_range_of_bf16 = activations == "fp8" and dtype == torch.float16  # it never converts scales to fp16
        assert scales_in_fp32(layer) != (fits or has_the_range_of_bf16)


def test_scales_are_checked_once_until_they_change(scales_in_fp32, monkeypatch):
    checks, check = [], scale_range._scales_fit
    monkeypatch.setattr(scale_range, "_scales_fit", lambda *arguments: checks.append(1) or check(*arguments))
    layer = QuantizedLayer(Quantized("mxfp4", dtype=torch.bfloat16), "cpu")
    for _ in range(3):
        layer.tensors = {name: tensor[:] for name, tensor in layer.tensors.items()}
        assert not scales_in_fp32(layer)
    assert len(checks) == 2  # one for each matmul
    layer.tensors["w2_scale"][2, 3, 77] = 5
    assert scales_in_fp32(layer)


@pytest.mark.parametrize(("format", "dtype", "change", "fits"), EXTREME_SCALES, ids=str)
def test_extreme_scales_on_the_cpu(format, dtype, change, fits):
    layer = QuantizedLayer(Quantized(format, dtype=dtype), "cpu")
    factor, (x, *routing) = make_scales_extreme(layer, *change), layer.inputs(9)
    assert_rows_close(layer(x * factor, *routing), layer.reference(x * factor, *routing), 2 * TOLERANCE[dtype])


@pytest.mark.parametrize(
    ("format", "dtype", "size", "error"),
    [
        ("int4", torch.float16, 2**-24, 0.01),
        ("int8", torch.bfloat16, 2**-115, 0.01),
        ("fp8_block", torch.bfloat16, 2**-115, 0.04),
    ],
)
def test_tiny_weights_do_not_vanish(format, dtype, size, error):
    weight = (torch.randint(-3, 4, (2, 8, 128)) * size).to(dtype)
    rounded = dequantized(*moe_compiler.quantize(weight, format), 128)
    assert (rounded - weight.double()).norm() < error * weight.double().norm()


@pytest.mark.parametrize(("format", "dtype"), [("mxfp4", torch.float16), ("int4", torch.bfloat16)])
def test_weights_that_would_round_to_infinity_are_refused(format, dtype):
    with pytest.raises(ValueError, match=f"{format} rounds them beyond {dtype}"):
        moe_compiler.quantize(torch.full((1, 2, 32), torch.finfo(dtype).max, dtype=dtype), format)
