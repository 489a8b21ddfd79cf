"""Generated kernels compile for cards that are not here, and fit their shared memory."""

import functools
import re
from dataclasses import replace
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

from moe_compiler import functional
from moe_compiler.codegen import generate
from moe_compiler.lowering.ir.block import BlockSpec
from moe_compiler.lowering.ir.pointwise import UP, call
from moe_compiler.lowering.schedule.block_programs import forward_program
from moe_compiler.lowering.schedule.choose import choose_forward, token_buckets
from moe_compiler.lowering.schedule.target import TARGETS
from moe_compiler.quantization.convert import quantized_spec
from moe_compiler.runtime import launch, loader
from moe_compiler.runtime.rounding import make_format
from moe_compiler.runtime.scale_range import ScaleCheck
from tests.support.cases import Case, Layer, terms_of
from tests.support.offline import compile_dense, compile_kernels, compile_training, cuobjdump, spilled_bytes
from tests.support.quantized import Quantized, QuantizedLayer

QWEN = Case(experts=128, top_k=8, hidden=2048, inner=768, dtype=torch.bfloat16)
OTHERS = [
    Case("interleaved_transposed", 32, 4, 2880, 2880, torch.bfloat16, activation="clamped", bias=True),
    Case("modules", 8, 2, 4096, 14336),
    replace(QWEN, stored=torch.float32),
    replace(QWEN, dtype=torch.float32),
]
TENSOR_MEMORY_COLUMNS = 512  # of sm_100
LEFT_FACTOR_IN_REGISTERS = re.compile(r"wgmma\.mma_async\S* \{[^}]*\}, \{([^}]*)\}")
INNER_LOOP = re.compile(r"^(\$L__BB\w+):((?:(?!^\$L__BB).)*?)bra\s+\1;", re.MULTILINE | re.DOTALL)
E4M3_CONVERSION = re.compile(r"cvt\.rn\.satfinite\.e4m3x2\.f32\s+(%\w+)")


def qwen_in(format_name, activations=None):
    """None is bf16."""
    spec = Layer(QWEN, "meta").spec
    return quantized_spec(spec, make_format(format_name, None, activations, False)) if format_name else spec


def assert_no_running_matmul_loses_its_registers(ptx):
    """Triton does not keep the next step from overwriting a left factor that an unfinished matmul has in registers."""
    if set(re.findall(r"wgmma\.wait_group\S* (\d+)", ptx)) <= {"0"}:
        return
    for matmul in LEFT_FACTOR_IN_REGISTERS.finditer(ptx):
        if "wgmma.wait_group.sync.aligned 0;" in ptx[matmul.end() :].split("$L__BB", 1)[0]:
            continue  # it is awaited before any branch
        before, after = ptx[: matmul.start()].rsplit("wgmma.wait_group.sync.aligned 0;", 1)
        assert not re.search(r"^\$L__BB", after, re.MULTILINE), "the wait is not in the same iteration"
        for register in re.findall(r"%\w+", matmul[1]):
            assert re.search(rf"{register}\b", after) and not re.search(rf"{register}\b", before), register


def assert_each_converted_e4m3_pair_has_one_use(ptx):
    """ptxas 12.8 gives the other uses an undefined register."""
    for register in E4M3_CONVERSION.findall(ptx):
        assert len(re.findall(rf"{register}\b", ptx)) == 2, register


def assert_no_pair_of_int16_is_added_to(ptx):
    """ptxas 12.8 and 13.0 can drop the constant of such an addition. Some int4 weights then come out as their codes."""
    assert "add.s16x2" not in ptx


def compile_and_check(spec, target, tokens, compile_all=compile_kernels):
    kernels = compile_all(spec, tokens, target)
    assert len(kernels) >= 2
    for name, kernel in kernels.items():
        assert_no_running_matmul_loses_its_registers(kernel.asm.get("ptx", ""))
        assert_each_converted_e4m3_pair_has_one_use(kernel.asm.get("ptx", ""))
        assert_no_pair_of_int16_is_added_to(kernel.asm.get("ptx", ""))
        assert kernel.metadata.shared <= TARGETS[target].shared_memory, f"{name} at {tokens} tokens"
        assert (getattr(kernel.metadata, "tmem_size", 0) or 0) <= TENSOR_MEMORY_COLUMNS
    return kernels


@pytest.mark.parametrize("target", TARGETS)
def test_the_buckets_fit(target):
    """All of them on Hopper, and on the card of each maker with the least shared memory."""
    buckets = token_buckets(spec := Layer(QWEN, "meta").spec)
    for tokens in buckets if target in ("sm_86", "sm_90", "gfx942") else (buckets[0], buckets[-1]):
        compile_and_check(spec, target, tokens)


@pytest.mark.parametrize("target", ["sm_89", "sm_90", "gfx942"])
@pytest.mark.parametrize("case", OTHERS, ids=str)
def test_other_layouts_and_dtypes_fit(case, target):
    for tokens in (1, 16, 4096) if target == "sm_90" else (1, 4096):
        compile_and_check(Layer(case, "meta").spec, target, tokens)


@pytest.mark.parametrize("case", [QWEN, OTHERS[1]], ids=str)
def test_hopper_kernels_use_wide_loads_and_no_atomics(case):
    spec = Layer(case, "meta").spec
    decode, prefill = (compile_and_check(spec, "sm_90", tokens) for tokens in (1, 4096))
    assert "ld.global.v4" in decode["up_matvec"].asm["ptx"] and "ld.global.v4" in decode["down_matvec"].asm["ptx"]
    for name in ("up_matmul", "down_matmul"):
        assert "wgmma" in prefill[name].asm["ptx"] and "ld.global.b16" not in prefill[name].asm["ptx"]
    assert not any("atomic" in kernel.asm["ttir"] for kernel in [*decode.values(), *prefill.values()])


@pytest.mark.parametrize(
    ("case", "target"),
    [
        (replace(QWEN, weight_at="input", bias=True), "sm_90"),
        (replace(QWEN, experts=16, hidden=64), "sm_90"),
        (replace(QWEN, layout="modules", ranks=(((16, 0.5, 0.1),) * 2, ((32, 2.0, 0.1),))), "sm_90"),
        (replace(QWEN, ranks=(((8, 0.5, 0.1),) * 2, 0)), "gfx942"),
        (OTHERS[1], "sm_86"),
    ],
    ids=str,
)
def test_training_fits_and_uses_no_atomics(case, target):
    kernels = compile_and_check(Layer(case, "meta").spec, target, 8192, compile_training)
    assert not any("atomic" in kernel.asm["ttir"] for kernel in kernels.values())


@pytest.mark.parametrize(
    ("target", "tokens", "names"),
    [
        ("sm_80", 99, {"activate", "sum_slots"}),
        ("gfx942", 99, {"activate", "sum_slots"}),
        ("sm_90", 99, {"dense_up", "dense_down", "dense_inner_gradient", "dense_token_gradient", "finish_sums"}),
        ("sm_90", 12000, {"activate", "sum_slots"}),
    ],
)
def test_the_kernels_of_one_choice_for_the_batch_spill_nothing(target, tokens, names):
    spec = Layer(Case("modules", 2, 2, 768, 3008, torch.bfloat16, bias=True), "meta").spec
    kernels = compile_and_check(spec, target, tokens, compile_dense)
    assert kernels.keys() == {*names, "activation_gradient"}
    assert target == "gfx942" or not any(map(spilled_bytes, kernels.values()))


@pytest.mark.parametrize("tokens", [99, 999])
def test_inference_with_one_choice_for_the_batch_spills_nothing(tokens):
    spec = Layer(Case("modules", 16, 2, 768, 3008, torch.bfloat16, bias=True), "meta").spec
    kernels = compile_and_check(spec, "sm_90", tokens, functools.partial(compile_kernels, has_one_choice=True))
    assert kernels.keys() == {"dense_up", "dense_down"} and not any(map(spilled_bytes, kernels.values()))


@pytest.mark.parametrize("name", [None, "fp8_block", "int8", "int4", "mxfp4"])
def test_decoding_passes_only_its_sums_through_shared_memory(name):
    """If Triton lays a block of weights out unlike its inputs, it moves them there at every step."""
    spec = qwen_in(name)
    for kernel in compile_and_check(spec, "sm_90", 1).values():
        assert kernel.metadata.shared <= 256 and len(re.findall(r"\bbar(rier)?\.", kernel.asm["ptx"])) <= 8


@pytest.mark.parametrize("name", [None, "fp8_block", "int8", "int4"])
def test_hopper_kernels_keep_their_values_in_registers(name):
    spec = qwen_in(name)
    for tokens in (1, 1024):
        spills = {key: spilled_bytes(kernel) for key, kernel in compile_and_check(spec, "sm_90", tokens).items()}
        assert max(spills.values()) <= 8, spills  # in a release whose Gluon is not used, fp8 may be two registers short


@pytest.mark.parametrize("name", ["fp8_block", "int8"])
def test_specialised_warps_compile_with_biases_and_ragged_sizes(name):
    if not loader.for_this_triton(TARGETS["sm_90"]).specializes_warps:
        pytest.skip("this release's Gluon is not used")
    form = make_format(name, None, "int8" if name == "int8" else None, False)
    kernels = compile_and_check(quantized_spec(Layer(OTHERS[0], "meta").spec, form), "sm_90", 4096)
    for kernel in (kernels["up_matmul"], kernels["down_matmul"]):
        assert "setmaxnreg" in kernel.asm["ptx"] and spilled_bytes(kernel) <= 8


def test_specialised_warps_are_not_taken_to_diverge():
    """If ptxas thinks that they may, it moves each matmul's descriptors to uniform registers inside the loop."""
    plain = Layer(replace(QWEN, hidden=4096, inner=1408), "meta").spec
    kernels = compile_and_check(quantized_spec(plain, make_format("fp8_block", None, None, False)), "sm_90", 4096)
    assert "BRA.DIV" not in cuobjdump(kernels["up_matmul"], "-sass")


def test_two_programs_with_long_epilogues_fit_on_a_multiprocessor():
    spec = Layer(Case("modules", 16, 2, 768, 3072, torch.bfloat16, activation="relu2", bias=True), "meta").spec
    kernels = compile_and_check(replace(spec, activation=call("gelu", UP)), "sm_90", 12544, compile_training)
    for kernel in (kernels["up_matmul"], kernels["back_matmul"]):
        registers = int(re.search(r"REG:(\d+)", cuobjdump(kernel, "-res-usage"))[1])
        assert 2 * kernel.metadata.shared < TARGETS["sm_90"].shared_memory
        assert 2 * registers * 32 * kernel.metadata.num_warps <= 2**16


def spec_of_call(layer, monkeypatch):
    """Return the spec that `fused_experts` makes of a quantised layer's tensors."""
    monkeypatch.setattr(functional, "run_experts", lambda x, ids, weights, tensors, spec, out: BlockSpec.parse(spec))
    return layer(*layer.inputs(4))


def test_warps_are_not_specialised_for_transposed_weights(monkeypatch):
    layer = QuantizedLayer(Quantized("int8", activations="int8", hidden=640, inner=640), "cpu")
    layer.tensors["w2"] = layer.tensors["w2"].mT.contiguous().mT
    schedule = choose_forward(spec_of_call(layer, monkeypatch), TARGETS["sm_90"], 4096)
    assert (schedule.up.loop, schedule.down.loop) == ("8_bit_specialized", "8_bit_halves")


def test_a_subtile_past_the_matrix_reads_no_scales_past_theirs(monkeypatch):
    spec = spec_of_call(
        QuantizedLayer(Quantized("int8", activations="int8", hidden=640, inner=640), "cpu"), monkeypatch
    )
    source = generate(forward_program(spec, choose_forward(spec, TARGETS["sm_90"], 4096)))
    assert "% OUT_FEATURES" in source.split("down *= ")[1].split("down += ")[0]


def test_an_unknown_release_of_triton_gets_no_gluon(monkeypatch):
    monkeypatch.setattr(loader, "triton_release", lambda: (4, 0))
    schedule = choose_forward(qwen_in("fp8_block"), loader.for_this_triton(TARGETS["sm_90"]), 4096)
    assert (schedule.up.loop, schedule.down.loop) == ("8_bit_late", "8_bit_halves")


@pytest.mark.parametrize("target", ["sm_100", "sm_120"])
def test_blackwell_gets_tma_and_dependent_launch(target):
    ptx = compile_and_check(Layer(QWEN, "meta").spec, target, 1024)["down_matmul"].asm["ptx"]
    assert "cp.async.bulk.tensor" in ptx and "griddepcontrol" in ptx
    assert ("tcgen05.mma" in ptx) == (target == "sm_100")


def test_fp8_rows_that_are_shorter_than_a_group_compile_soundly():
    plain = Layer(Case(hidden=125, inner=72), "meta").spec
    kernels = compile_and_check(quantized_spec(plain, make_format("fp8_block", None, None, False)), "sm_90", 300)
    assert all(E4M3_CONVERSION.search(kernels[name].asm["ptx"]) for name in ("quantize_tokens", "up_matmul"))


@pytest.mark.parametrize(("dtype", "tokens"), [(torch.bfloat16, 16), (torch.float16, 4096)])
def test_the_kernels_for_extreme_scales_compile_soundly(dtype, tokens, monkeypatch):
    monkeypatch.setattr(ScaleCheck, "fits", lambda *_: False)
    plain = Layer(replace(QWEN, dtype=dtype), "meta").spec
    kernels = compile_and_check(quantized_spec(plain, make_format("mxfp4", None, "fp8", False)), "sm_90", tokens)
    assert not any("e4m3" in kernel.asm["ptx"] for kernel in kernels.values())


DEQUANTIZED = [
    ("int4", None, 64),
    ("mxfp4", None, 256),
    ("nf4", None, 4096),
    ("int8", None, 4096),
    ("mxfp4", "fp8", 4096),
]


@pytest.mark.parametrize(("name", "activations", "tokens"), DEQUANTIZED)
def test_dequantizing_kernels_spill_nothing_or_with_fp8_activations_four_registers(name, activations, tokens):
    kernels = compile_kernels(qwen_in(name, activations), tokens, "sm_90")
    assert max(map(spilled_bytes, kernels.values())) <= (16 if activations else 0)


@pytest.mark.parametrize(("name", "activations", "tokens"), DEQUANTIZED)
def test_weights_are_dequantized_in_registers_and_their_scales_fetched_ahead(name, activations, tokens):
    """Small changes to the loop make Triton store the dequantised weights in shared memory, or wait for each scale."""
    kernels = compile_and_check(qwen_in(name, activations), "sm_90", tokens)
    for kernel in (kernels["up_matmul"], kernels["down_matmul"]):
        loops = [body for _, body in INNER_LOOP.findall(kernel.asm["ptx"]) if "wgmma.mma_async" in body]
        assert loops and all(map(LEFT_FACTOR_IN_REGISTERS.search, loops))
        assert not any(re.search(r"st\.shared|stmatrix|ld\.global", loop) for loop in loops)


@pytest.mark.parametrize(("name", "rank"), [("nf4", 16), ("mxfp4", 32)])
def test_training_dequantizes_packed_weights_in_registers_and_fetches_their_scales_ahead(name, rank):
    kernels = compile_and_check(qwen_in(name).with_terms(terms_of((rank, rank))), "sm_90", 8192, compile_training)
    for matmul in ("up", "down", "back", "tokens"):
        loops = INNER_LOOP.findall(kernels[f"{matmul}_matmul"].asm["ptx"])
        loops = [body for _, body in loops if LEFT_FACTOR_IN_REGISTERS.search(body) and "cp.async.bulk" in body]
        assert loops and not any(re.search(r"st\.shared|stmatrix|ld\.global", loop) for loop in loops), matmul


@pytest.mark.parametrize("inner", [256, 768])
def test_fp8s_few_scales_go_straight_to_registers(inner):
    """Through shared memory, Triton 3.6 copies each of them 16 times in every iteration."""
    plain = Layer(replace(QWEN, inner=inner), "meta").spec
    spec = quantized_spec(plain, make_format("fp8_block", None, "float", False))
    ptx = compile_and_check(spec, "sm_90", 4096)["down_matmul"].asm["ptx"]
    assert LEFT_FACTOR_IN_REGISTERS.search(ptx) and "ld.global.nc" in ptx and not re.search(r"cp\.async\.c[ag]", ptx)


def test_two_programs_that_keep_their_rows_fit_on_a_multiprocessor():
    plain = Layer(replace(QWEN, experts=256, hidden=7168, inner=256), "meta").spec
    spec = quantized_spec(plain, make_format("fp8_block", None, None, False))
    assert choose_forward(spec, TARGETS["sm_90"], 16384).down.sweep > 1
    assert 2 * compile_and_check(spec, "sm_90", 16384)["down_matmul"].metadata.shared < TARGETS["sm_90"].shared_memory


@pytest.mark.parametrize(
    ("name", "target"), [("fp8_block", "sm_86"), ("int8", "sm_86"), ("nf4", "sm_86"), ("fp8_block", "sm_89")]
)
def test_quantised_kernels_fit_the_smallest_cards_and_spill_nothing(name, target):
    for tokens in (1, 1024):
        kernels = compile_and_check(qwen_in(name), target, tokens).values()
        assert not any(map(spilled_bytes, kernels))
        assert not any("cvt.rz.f16.f32" in kernel.asm["ptx"] for kernel in kernels)  # on the way to e4m3


def test_int4_in_fp32_compiles_soundly():
    plain = Layer(Case(experts=3, hidden=256, inner=128, dtype=torch.float32), "meta").spec
    for tokens in (1, 80, 4096):
        compile_and_check(quantized_spec(plain, make_format("int4", None, None, False)), "sm_90", tokens)


@pytest.mark.parametrize("target", ["sm_80", "sm_100", "gfx942"])
def test_packed_weights_compile_for_other_cards(target):
    compile_and_check(qwen_in("mxfp4", "fp8"), target, 512)


@pytest.mark.parametrize(("weight_at", "target"), [("input", "sm_90"), ("output", "sm_86")])
def test_kernels_that_round_to_tf32_compile_soundly(weight_at, target):
    spec = Layer(replace(QWEN, dtype=torch.float32, weight_at=weight_at), "meta").spec
    with mock.patch.object(launch, "uses_tf32", lambda _: True):
        kernels = compile_and_check(spec, target, 4096, compile_training)
    multiplying = [kernel for kernel in kernels.values() if "tt.dot" in kernel.asm["ttir"]]
    assert len(multiplying) == 6 and all(".tf32.tf32" in kernel.asm["ptx"] for kernel in multiplying)


def test_kernels_that_differ_only_in_their_constants_are_compiled_apart():
    """Sizes are globals of the file, so Triton's cache must tell them apart."""
    first, second = (compile_kernels(Layer(Case(hidden=size), "meta").spec, 1, "sm_90") for size in (80, 112))
    assert first["up_matvec"].src.fn.src == second["up_matvec"].src.fn.src
    assert first["up_matvec"].hash != second["up_matvec"].hash
