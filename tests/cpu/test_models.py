"""What a user of the C++ kernels sees: threads, rounding, the compiler and its cache, and dumps."""

import copy
import pickle
import subprocess
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import moe_compiler
from moe_compiler.lowering.schedule import cpu
from moe_compiler.runtime import cpu_libraries, cpu_runner
from moe_compiler.runtime.compiled import compiled_experts
from tests.corpus.idioms import WhereIndexAdd
from tests.support.cases import Case, Layer

OWN = cpu_libraries.instruction_set()
TINY_SOURCE = 'extern "C" __attribute__((visibility("default"))) int answer() { return 42; }'


def int4_block(dtype=torch.float16, **options):
    torch.manual_seed(0)
    moe_compiler.quantize(block := WhereIndexAdd(160, 96, experts=3).to(dtype).eval(), "int4", **options)
    return block


def difference_from_a_pass_with_gradients(block):
    x = torch.randn(1, 20, 160, dtype=block.fused_weights.dtype)
    with torch.no_grad():
        without = block(x).float()
    return (block(x.requires_grad_()).float() - without).norm() / without.norm()


@pytest.mark.skipif(not OWN.dot, reason="needs integer dot products")
def test_activations_are_rounded_only_in_plain_inference(kernel_calls):
    block, agree, differ = int4_block(), 1.5e-3, 4e-3
    assert differ < difference_from_a_pass_with_gradients(block) < 2e-2
    assert difference_from_a_pass_with_gradients(block.train()) < agree
    kept = int4_block(activations="float")
    for each in (kept, pickle.loads(pickle.dumps(kept)), copy.deepcopy(block).eval().float()):
        assert difference_from_a_pass_with_gradients(each) < agree
    assert kernel_calls.count("run_experts") == 5


def test_a_model_with_adapters_anywhere_does_not_round(kernel_calls):
    peft = pytest.importorskip("peft")
    model = torch.nn.Sequential(torch.nn.Linear(160, 160).half(), block := int4_block())
    peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=r"0")).eval()
    assert difference_from_a_pass_with_gradients(block) < 1.5e-3 and "run_experts" in kernel_calls


@torch.no_grad()
def test_results_repeat_to_the_bit_on_any_threads_and_in_any_chunks(monkeypatch):
    block, x, before, results, teams = int4_block(), torch.randn(1, 70, 160).half(), torch.get_num_threads(), [], []
    block(x)
    library = compiled_experts(resolved_spec(block), x.device).runner._experts
    entry = library._entries["run_experts"]
    library._entries["run_experts"] = lambda *arguments: teams.append(arguments[-1]) or entry(*arguments)
    try:
        for threads in (1, 2, 5, 5):
            torch.set_num_threads(threads)
            results.append(block(x))
    finally:
        torch.set_num_threads(before)
    monkeypatch.setattr(cpu_runner, "MAX_PAIRS", 32)
    compiled_experts.cache_clear()
    assert teams == [1, 2, 5, 5] and all(torch.equal(each, block(x)) for each in results)


def resolved_spec(block):
    return block.fused_weights.resolve(None, block.fused_weights.spec).spec


def test_calls_from_several_threads_at_once():
    layer = Layer(Case())
    inputs = [layer.inputs(40) for _ in range(8)]
    with ThreadPoolExecutor(4) as pool:
        for each, got in zip(inputs, pool.map(lambda each: layer(*each), inputs), strict=True):
            layer.check(*each, got)


def test_weights_whose_memory_was_freed_raise():
    layer = Layer(Case())
    layer.tensors[0].untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage"):
        layer(*layer.inputs(2))


def test_small_blocks_and_float64_compile_nothing(kernel_calls, monkeypatch):
    (layer := Layer(Case(dtype=torch.float64))).check(*layer.inputs(2))
    monkeypatch.setattr(cpu, "MIN_WEIGHTS", 8 * 3 * 64 * 96 + 1)
    (layer := Layer(Case())).check(*layer.inputs(2))
    assert not kernel_calls


def test_torchs_matmul_takes_many_rows_beside_amx(kernel_calls, monkeypatch):
    layer, schedule = Layer(Case()), cpu.choose_for_cpu(Layer(Case()).spec, cpu.INSTRUCTION_SETS["avx512_bf16"])
    monkeypatch.setattr(
        cpu_runner, "rows_for_torch", lambda spec, *_: cpu.rows_for_torch(spec, schedule, {"amx_fp16": 1})
    )
    for tokens in (3, 300):
        layer.check(*layer.inputs(tokens))
    assert kernel_calls == ["run_experts"]


@pytest.mark.parametrize(
    "case",
    [
        Case(dtype=torch.bfloat16, bias=True, scale=2.5),
        Case("modules", dtype=torch.float32, weight_at="input", bias=True, scale=0.5),
        Case("interleaved_transposed", weight_at="inner"),
    ],
    ids=str,
)
def test_torchs_matmul_is_followed_by_one_sum_that_skips_dropped_pairs(case, monkeypatch):
    monkeypatch.setattr(cpu_runner, "rows_for_torch", lambda *_: 1)
    monkeypatch.setattr(cpu_runner.Portable, "infer", None)
    x, ids, weights = (layer := Layer(case)).inputs(40)
    ids[0], ids[1, 0], weights[0] = -1, case.experts, torch.nan
    layer.check(x, ids, weights.to(case.dtype))


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false", "'"])
def test_without_a_compiler_torchs_ops_run_with_one_warning(compiler, kernel_calls, monkeypatch):
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setattr(cpu_runner, "_warned", [])
    layers = [Layer(Case()), Layer(Case(bias=True))]
    with pytest.raises(moe_compiler.NotFusedError, match="MOE_COMPILER_STRICT forbids"):
        layers[0](*layers[0].inputs(2))
    monkeypatch.delenv("MOE_COMPILER_STRICT")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for layer in layers * 2:
            layer.check(*layer.inputs(2))
    assert len(caught) == 1 and "Install g++ or clang++" in str(caught[0].message) and not kernel_calls


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_COMPILER_CACHE", str(tmp_path / "a cache"))
    return tmp_path / "a cache"


def test_racing_builds_leave_one_library_that_needs_no_compiler(folder, monkeypatch):
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda _: cpu_libraries.load(TINY_SOURCE, "tiny", OWN).answer(), range(3))) == [42] * 3
    assert sorted(path.suffix for path in folder.iterdir()) == [".cpp", ".so"]
    monkeypatch.setenv("PATH", "")
    assert cpu_libraries.load(TINY_SOURCE, "tiny", OWN).answer() == 42


def test_a_library_that_was_cut_short_is_built_again(folder, tmp_path, monkeypatch):
    cpu_libraries.load(TINY_SOURCE, "tiny", OWN)
    (whole,) = folder.glob("*.so")
    (tmp_path / whole.name).write_bytes(whole.read_bytes()[:5000])
    monkeypatch.setenv("MOE_COMPILER_CACHE", str(tmp_path))
    assert cpu_libraries.load(TINY_SOURCE, "tiny", OWN).answer() == 42


@pytest.mark.skipif(OWN.name == "plain", reason="needs a second instruction set")
def test_machines_with_other_cpus_share_a_cache_and_no_library(folder):
    for instructions in (OWN, cpu.INSTRUCTION_SETS["plain"]):
        cpu_libraries.load(TINY_SOURCE, "tiny", instructions)
    assert len(list(folder.glob("*.so"))) == 2


def test_a_cache_that_cannot_be_written_gives_way_to_a_temporary_folder(folder):
    folder.write_text("a file")
    with pytest.warns(UserWarning, match="uses a temporary folder"):
        assert cpu_libraries.load(TINY_SOURCE, "tiny", OWN).answer() == 42


def test_a_dump_has_the_source_that_runs_and_none_of_the_users_text(tmp_path, monkeypatch):
    model, sources, load = torch.nn.Sequential(), [], cpu_libraries.load
    model.add_module("*/\n#error mine", block := int4_block())
    monkeypatch.setattr(cpu_libraries, "load", lambda source, *rest: sources.append(source) or load(source, *rest))
    difference_from_a_pass_with_gradients(block)
    moe_compiler.dump(model, tmp_path, target="cpu")
    files = sorted(tmp_path.glob("*/*.cpp"))
    assert [file.name for file in files] == ["kernels.cpp", "matmuls.cpp"]
    assert [file.read_text() for file in files] == sources and "#error" not in "".join(sources)
    assert max(len(line) for source in sources for line in source.splitlines()) <= 120
    assert "run_experts" in (tmp_path / "index.html").read_text()
    _, *flags, _ = sources[0].partition("To build it:")[2].partition("#")[0].replace("//", "").split()
    subprocess.run(["c++", *flags, "-fsyntax-only", "-Wall", "-Werror", files[0]], check=True)
