"""Each reader and each arithmetic, optimised as users get them, for several instruction sets.

By default those are this CPU's best, AVX2 and plain C++. `INSTRUCTION_SETS="avx2_vnni arm:neon"` names others: `own`
is this CPU's best, and `arm:` runs one in an emulator.
"""

import os
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from moe_compiler import functional
from moe_compiler.codegen.cpu import generate_experts
from moe_compiler.lowering.ir.block import BlockSpec
from moe_compiler.lowering.schedule.cpu import INSTRUCTION_SETS, choose_for_cpu
from moe_compiler.quantization.convert import quantized_spec
from moe_compiler.runtime import cpu_libraries, cpu_runner
from moe_compiler.runtime.rounding import make_format
from tests.cpu import arm
from tests.support.cases import TOLERANCE, Case, Layer, assert_rows_close, assert_slices_close
from tests.support.quantized import Quantized, QuantizedLayer

OWN = cpu_libraries.instruction_set()
NAMES = os.environ.get("INSTRUCTION_SETS", "").split() or sorted(
    {OWN.name, "avx2" if OWN.family == "x86" else "plain", "plain"}
)
ODD = {"hidden": 203, "inner": 137}


@pytest.fixture(scope="module")
def arm_caller(tmp_path_factory):
    return arm.build_caller(tmp_path_factory.mktemp("arm"))


@pytest.fixture(params=NAMES)
def instructions(request, monkeypatch, tmp_path):
    chosen = (INSTRUCTION_SETS | {"own": OWN})[request.param.removeprefix("arm:")]
    monkeypatch.setattr(cpu_libraries, "instruction_set", lambda: chosen)
    if request.param.startswith("arm:"):
        arm.emulate(monkeypatch, request.getfixturevalue("arm_caller"), tmp_path)
    return chosen


def each_height(layer):
    """Inputs that give the experts every number of rows that a tile can have, and more than a strip takes."""
    for counts in ([1, 2, 3], [4, 5, 0], [201, 0, 6]):
        x, _, weights = layer.inputs(sum(counts))
        ids = torch.arange(3).repeat_interleave(torch.tensor(counts))[torch.randperm(sum(counts))]
        yield x, torch.stack([ids, torch.full_like(ids, 3)], 1), weights


FLOATS = [
    Case(dtype=torch.bfloat16, experts=3, bias=True, **ODD),
    Case("interleaved_transposed", dtype=torch.bfloat16, experts=3, activation="clamped", **ODD),
    Case("modules", experts=3, hidden=1120, inner=40, bias=True),
]


@pytest.mark.parametrize("case", FLOATS, ids=str)
def test_floats(case, instructions):
    layer = Layer(case)
    for inputs in each_height(layer):
        layer.check(*inputs)


class RoundedLayer(QuantizedLayer):
    def inputs(self, tokens):
        """A feature at half of its group's largest lies at 63.5 steps, and may round either way. Those become 0."""
        x, *routing = super().inputs(tokens)
        largest = torch.cat([part.abs().amax(1, keepdim=True).expand_as(part) for part in x.split(32, 1)], 1)
        return x.masked_fill(2 * x.abs() == largest, 0), *routing

    def _rounded(self, rows):
        groups = F.pad(rows, (0, -rows.shape[1] % 32)).unflatten(1, (-1, 32))
        scale = groups.abs().amax(2, keepdim=True).clamp(min=1e-30) / 127
        return ((groups / scale).round() * scale).flatten(1)[:, : rows.shape[1]]


@pytest.fixture
def rounding(monkeypatch):
    """Have `fused_experts` allow rounding, as a model's block does. This is the list of the specs that have run."""
    specs, run = [], functional.run_experts

    def run_rounded(x, ids, weights, tensors, spec, out):
        specs.append(replace(BlockSpec.parse(spec), rounds_on_cpu=True))
        return run(x, ids, weights, tensors, specs[-1].text, out)

    monkeypatch.setattr(functional, "run_experts", run_rounded)
    return specs


def check_rounded(case, instructions, specs):
    """A value on the edge may round the other way, so the bound is a fraction of what the rounding itself changes."""
    layer = RoundedLayer(case, "cpu")
    for inputs in each_height(layer):
        got, exact, rounded = layer(*inputs), layer.reference(*inputs), layer.reference(*inputs, in_8_bits=True)
        if choose_for_cpu(specs[-1], instructions).rounds:
            assert (got - rounded).norm() < 0.25 * (rounded - exact).norm()
            assert ((got - rounded).norm(dim=1) < (rounded - exact).norm(dim=1)).all()
        else:
            assert_rows_close(got, exact, TOLERANCE[case.dtype])
    x, ids, weights = layer.inputs(3)
    x[0, 70], x[1, -1] = torch.nan, torch.inf
    got = layer(x, ids, weights)
    assert got[0].isnan().all() and not got[1].isfinite().any() and got[2].isfinite().all()


ONE_FOR_EACH_READER = [
    Quantized("int4_asymmetric", 96, **ODD),
    Quantized("nvfp4", **ODD),
    Quantized("nf4", **ODD),
    Quantized("int8", **ODD),
    Quantized("fp8_block", **ODD),
]


@pytest.mark.parametrize("case", ONE_FOR_EACH_READER, ids=str)
def test_rounded_activations(case, instructions, rounding):
    check_rounded(case, instructions, rounding)


@pytest.mark.parametrize(
    "case",
    [Quantized("int4", hidden=640), Quantized("int4", -1, **ODD), Quantized("mxfp4"), Quantized("fp8_group")],
    ids=str,
)
def test_rounded_activations_in_other_formats(case, rounding):
    check_rounded(case, OWN, rounding)


@pytest.mark.parametrize(("case", "codes"), [(ONE_FOR_EACH_READER[0], 0), (ONE_FOR_EACH_READER[3], -128)], ids=str)
def test_integer_sums_of_the_largest_products_do_not_overflow(case, codes, instructions, rounding):
    layer = RoundedLayer(case, "cpu")
    layer.tensors["w13"].fill_(codes)
    layer.tensors.get("w13_zero", torch.empty(0)).fill_(8)
    x, ids, weights = layer.inputs(2)
    x[0], x[1] = -1 / 16, 1 / 16
    assert_rows_close(layer(x, ids, weights), layer.reference(x, ids, weights), 1e-2)


@pytest.mark.parametrize("factor", [2.0**-6, 2.0**-13])
def test_fp8_weights_that_use_little_of_their_range_keep_their_digits(factor, rounding):
    layer = RoundedLayer(ONE_FOR_EACH_READER[-1], "cpu")
    for name in ("w13", "w2"):
        layer.tensors[name] = (layer.tensors[name].float() * factor).to(torch.float8_e4m3fn)
        layer.tensors[f"{name}_scale"] /= factor
    inputs = layer.inputs(20)
    exact = layer.reference(*inputs)
    assert (layer(*inputs) - exact).norm() < 1.15 * (layer.reference(*inputs, in_8_bits=True) - exact).norm()


@pytest.mark.parametrize("case", ONE_FOR_EACH_READER[::4], ids=str)
def test_gradients_and_dense_copies(case, instructions, monkeypatch):
    """Batches with many rows take a dequantised copy here, as they do beside AMX."""
    monkeypatch.setattr(cpu_runner, "rows_for_torch", lambda *_: 32)
    layer = QuantizedLayer(case, "cpu")
    for x, ids, weights in each_height(layer):
        leaves, d_out = [x.requires_grad_(), weights.requires_grad_()], torch.randn_like(x)
        results = layer(x, ids, weights), layer.reference(x, ids, weights)
        assert_rows_close(*results, TOLERANCE[case.dtype])
        for got, want in zip(*(torch.autograd.grad(it, leaves, d_out.to(it.dtype)) for it in results), strict=True):
            assert_slices_close(got, want, 2 * TOLERANCE[case.dtype])


@pytest.mark.skipif(OWN.lanes != 16 or OWN.has_bf16, reason="needs AVX-512 without its bf16 instructions")
@pytest.mark.parametrize("case", FLOATS[:2], ids=str)
def test_bf16_products_with_their_instruction_written_out(case, monkeypatch):
    instruction = 'asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(inputs));'
    written_out = (
        "sum += (Floats)(weights << 16) * (Floats)(inputs << 16)"
        " + (Floats)(weights & 0xffff0000) * (Floats)(inputs & 0xffff0000);"
    )

    def generate(*arguments):
        source = generate_experts(*arguments)
        assert instruction in source
        return source.replace(instruction, written_out)

    monkeypatch.setattr(cpu_runner, "generate_experts", generate)
    monkeypatch.setattr(cpu_libraries, "instruction_set", lambda: INSTRUCTION_SETS["avx512_bf16"])
    test_floats(case, None)


@pytest.mark.skipif(OWN.family != "x86", reason="needs a compiler for x86")
def test_instructions_that_this_cpu_may_lack_compile():
    floats, form = Layer(FLOATS[0]).spec, make_format("int8", None, None, False)
    for name, spec in [
        ("avx512_bf16", floats),
        ("avx2_vnni", replace(quantized_spec(floats, form), rounds_on_cpu=True)),
    ]:
        source = generate_experts(spec, choose_for_cpu(spec, INSTRUCTION_SETS[name]))
        assert cpu_libraries.load(source, "compiled_only", INSTRUCTION_SETS[name]).run_experts
