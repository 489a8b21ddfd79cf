import itertools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from moe_compiler.codegen import generate
from moe_compiler.lowering.ir.block import BlockSpec
from moe_compiler.lowering.ir.formats import FORMATS
from moe_compiler.lowering.ir.operands import Projection, View
from moe_compiler.lowering.schedule.block_programs import forward_program
from moe_compiler.lowering.schedule.choose import choose_forward, token_buckets
from moe_compiler.lowering.schedule.legal import is_legal, neighbours
from moe_compiler.lowering.schedule.target import TARGETS
from moe_compiler.quantization.convert import quantized_spec
from moe_compiler.runtime import cache
from moe_compiler.runtime.rounding import with_options
from tests.support.cases import CASES, Case, Layer


def source(case, tokens, target="sm_80"):
    spec = Layer(case, "meta").spec
    return generate(forward_program(spec, choose_forward(spec, TARGETS[target], tokens)))


def test_only_needed_masks_and_arguments_are_emitted():
    even, odd = source(Case(hidden=2048, inner=1024), 4096), source(Case(hidden=2040, inner=1000, bias=True), 4096)
    for text in ("< HIDDEN", "< INNER", "down_bias"):
        assert text in odd and text not in even


def test_offsets_are_64_bit_only_where_they_can_pass_int32():
    case = Case(experts=512, top_k=8, hidden=64)
    assert "row.to(tl.int64)" not in source(replace(case, inner=1024), 135000)
    assert "row.to(tl.int64)" in source(replace(case, inner=4160), 135000)
    assert "expert.to(tl.int64)" in source(case, 1)

    spec = Layer(case, "meta").spec
    spread = replace(spec, down=Projection(View(1, 0, 96, 2**26, 1)))
    for tokens in (1, 64):
        assert ".to(tl.int64) * DOWN_WEIGHT_OUT_STRIDE" in generate(
            forward_program(spread, choose_forward(spread, TARGETS["sm_80"], tokens))
        )


def test_few_buckets_cover_every_token_count():
    spec = Layer(Case(experts=128, top_k=8), "meta").spec
    schedules = {choose_forward(spec, TARGETS["sm_90"], tokens) for tokens in [*range(1, 2000, 7), 10**4, 10**5, 10**7]}
    assert len(schedules) == len(token_buckets(spec)) <= 9


def test_source_is_the_same_in_every_process():
    script = "from tests.quick.test_codegen import *; print(source(Case(activation='clamped', bias=True), 300), end='')"
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    other = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True)
    assert other.stdout == source(Case(activation="clamped", bias=True), 300)


@pytest.mark.parametrize("case", CASES[6:], ids=str)
def test_spec_survives_json(case):
    spec = Layer(case, "meta").spec
    assert BlockSpec.parse(spec.text) == spec


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version":1', '"version":99', "format version 99"),
        ('"silu"', '"__import__"', "unknown pointwise function"),
        ('"hidden":64', '"hidden":"64); print(1"', "invalid literal"),
        ('"offset":0', '"offset":99999', "outside"),
        ("{", "[", "not a block spec"),
    ],
)
def test_damaged_spec_is_refused(old, new, message):
    with pytest.raises(ValueError, match=message):
        BlockSpec.parse(Layer(Case(), "meta").spec.text.replace(old, new))


def test_racing_writers_leave_one_whole_file(tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_COMPILER_CACHE", str(tmp_path))
    text = "value = 1\n" + "# padding\n" * 20000

    def load_and_read(_):
        with open(cache.load(text, "race").__file__) as file:
            return file.read()

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(load_and_read, range(32))) == {text}
    assert len(list(tmp_path.iterdir())) == 1


def test_damaged_cache_file_is_replaced_and_never_run(tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_COMPILER_CACHE", str(tmp_path))
    cache.load("value = 1\n", "kernel")
    (file,) = tmp_path.iterdir()
    file.write_text("value = 2\n")
    assert cache.load("value = 1\n", "kernel").value == 1
    assert file.read_text() == "value = 1\n"


def test_unwritable_cache_warns_and_works(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("MOE_COMPILER_CACHE", str(tmp_path / "file" / "cache"))
    with pytest.warns(UserWarning, match="cannot write to its cache"):
        assert cache.load("value = 1\n", "kernel").value == 1


def test_fp32_precision_is_compiled_in():
    spec = Layer(Case(dtype=torch.float32), "meta").spec
    for tf32, precision in [(False, '"ieee"'), (True, '"tf32"')]:
        assert precision in generate(forward_program(spec, choose_forward(spec, TARGETS["sm_90"], 64, tf32=tf32)))


@pytest.mark.parametrize("case", [*CASES[::3], Case(experts=128, top_k=8, hidden=2048, inner=768)], ids=str)
def test_every_default_schedule_can_be_tuned(case):
    plain = Layer(case, "meta").spec
    for spec in [plain, *(quantized_spec(plain, with_options(name, None, None, False)) for name in FORMATS)]:
        for target, tokens in itertools.product(TARGETS.values(), token_buckets(spec)):
            default = choose_forward(spec, target, tokens)
            assert is_legal(spec, target, default) and next(neighbours(spec, target, default)) != default


def test_scratch_memory_is_bounded():
    for case in [Case("stacked", 8, 2, 4096, 14336), Case("stacked", 256, 8, 7168, 256)]:
        spec = Layer(case, "meta").spec
        assert token_buckets(spec)[-1] * spec.top_k * (spec.inner + spec.hidden) * 2 <= 2**32


def test_a_version_1_spec_is_read_and_written_unchanged():
    text = (
        '{"version":1,"experts":2,"top_k":1,"hidden":4,"inner":4,"out_features":4,"dtype":"float32",'
        '"out_dtype":"float32","operands":[{"shape":[2,4,4],"strides":[16,4,1],"dtype":"float32","per_expert":false}],'
        '"gate":null,"up":{"weight":{"operand":0,"offset":0,"expert_stride":16,"out_stride":4,"in_stride":1},'
        '"bias":null},"down":{"weight":{"operand":0,"offset":0,"expert_stride":16,"out_stride":1,"in_stride":4},'
        '"bias":null},"activation":["maximum","up",0.0],"weight_at":"output","scale":1.0}'
    )
    assert BlockSpec.parse(text).text == text


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_each_formats_default_schedules_are_legal_and_have_neighbours(target):
    """The tuner starts from them."""
    for sizes, (name, storage) in itertools.product([(2880, 2880), (7168, 256)], FORMATS.items()):
        plain = Layer(Case(experts=32, top_k=4, hidden=sizes[0], inner=sizes[1], dtype=torch.bfloat16), "meta").spec
        for activations in storage.activations:
            spec = quantized_spec(plain, with_options(name, None, activations, False))
            for tokens in token_buckets(spec):
                schedule = choose_forward(spec, TARGETS[target], tokens)
                assert is_legal(spec, TARGETS[target], schedule), (name, activations, tokens)
                assert generate(forward_program(spec, next(neighbours(spec, TARGETS[target], schedule))))
