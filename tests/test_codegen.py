import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from moe_compiler import cache
from moe_compiler.codegen import generate
from moe_compiler.lowering.schedule import choose, token_buckets
from moe_compiler.lowering.spec import BlockSpec, Projection, View
from moe_compiler.lowering.target import TARGETS
from tests.cases import CASES, Case, Layer


def source(case, tokens, target="sm_80"):
    spec = Layer(case, "meta").spec
    return generate(spec, choose(spec, TARGETS[target], tokens))


def test_only_needed_masks_and_arguments_are_emitted():
    even, odd = source(Case(hidden=2048, inner=1024), 4096), source(Case(hidden=2040, inner=1000, bias=True), 4096)
    for text in ("< 2040", "< 1000", "w2"):
        assert text in odd and text not in even


def test_offsets_are_64_bit_only_where_they_can_pass_int32():
    case = Case(experts=512, top_k=8, hidden=64)
    assert "row.to(tl.int64)" not in source(replace(case, inner=1024), 135000)
    assert "row.to(tl.int64)" in source(replace(case, inner=4160), 135000)
    assert "expert.to(tl.int64)" in source(case, 1)

    spec = Layer(case, "meta").spec
    spread = replace(spec, down=Projection(View(1, 0, 96, 2**26, 1)))
    for tokens in (1, 64):
        assert ".to(tl.int64) * 67108864" in generate(spread, choose(spread, TARGETS["sm_80"], tokens))


def test_few_buckets_cover_every_token_count():
    spec = Layer(Case(experts=128, top_k=8), "meta").spec
    schedules = {choose(spec, TARGETS["sm_90"], tokens) for tokens in [*range(1, 2000, 7), 10**4, 10**5, 10**7]}
    assert len(schedules) == len(token_buckets(spec)) <= 9


def test_source_is_the_same_in_every_process():
    script = "from tests.test_codegen import *; print(source(Case(activation='clamped', bias=True), 300), end='')"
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
        ('"version":1', '"version":3', "format version 3"),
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
        assert precision in generate(spec, choose(spec, TARGETS["sm_90"], 64, tf32=tf32))
