"""The benchmarks run only by hand, and they reach into the package, so a refactoring can break them unseen."""

import importlib
import pkgutil
import re
from functools import partial
from pathlib import Path

import pytest
import torch

for package in ("peft", "transformers", "triton"):
    pytest.importorskip(package)

import benchmarks
from benchmarks import formats, quantized_layers, quantized_models, saved_memory
from benchmarks.inputs import error, reference
from benchmarks.peers import PEERS
from benchmarks.quantized import weights

MODULES = [each.name.removeprefix("benchmarks.") for each in pkgutil.walk_packages(benchmarks.__path__, "benchmarks.")]


def small_layer(hidden=128, inner=128):
    """Return the two stacks of weights of two experts, and the inputs of five tokens."""
    sizes = (2 * inner, hidden), (hidden, inner)
    matrices = [torch.nn.Parameter(torch.randn(2, *size).bfloat16() / 11) for size in sizes]
    return matrices, (torch.randn(5, hidden).bfloat16(), torch.rand(5, 2).argsort(), torch.rand(5, 2).bfloat16())


@pytest.mark.parametrize("name", MODULES)
def test_a_benchmark_imports_and_parses_its_arguments(name, monkeypatch, capsys):
    if name == "chart":
        pytest.importorskip("matplotlib")
    if hasattr(benchmark := importlib.import_module(f"benchmarks.{name}"), "argparse"):
        monkeypatch.setattr("sys.argv", [name, "--help"])
        with pytest.raises(SystemExit, match="0"):
            benchmark.main()
        assert capsys.readouterr().out.startswith("usage:")


@pytest.mark.parametrize("name", ["ours", "ours-list", "ours-mxfp4-a8", "ours-share"])
def test_our_entries_compute_the_layer(name):
    matrices, inputs = small_layer()
    with torch.no_grad():
        assert error(PEERS[name].build(*matrices)(*inputs), reference(*matrices, *inputs)) < PEERS[name].max_error


def test_the_docs_name_only_benchmarks_that_exist():
    text = (Path(__file__).parents[2] / "docs/performance.md").read_text()
    assert set(re.findall(r"python -m benchmarks\.(\w+)", text)) <= set(MODULES)


@pytest.mark.parametrize("form", weights.FORMATS)
def test_rounded_weights_are_values_of_their_format(form):
    (w13, w2), _ = small_layer()
    before = w2.detach().clone()
    weights.round_in_place(w13, w2, form)
    assert 0.01 < error(w2, before) < 0.15
    assert error(weights.FORMATS[form](w2[0].detach())[2], w2[0]) < 0.005  # bf16 rounds them once more


def test_padding_a_peer_changes_no_result():
    matrices, inputs = small_layer(hidden=40, inner=24)

    def build(w13, w2):
        assert w2.shape[1:] == (64, 32)
        return partial(reference, w13, w2)

    torch.testing.assert_close(weights.padded(build, *matrices, 64, 32)(*inputs), reference(*matrices, *inputs))


def test_a_quantised_entry_is_checked_at_each_token_count(monkeypatch):
    matrices, inputs = small_layer()
    monkeypatch.setattr(quantized_layers, "make_weights", lambda shape: matrices)
    monkeypatch.setattr(quantized_layers, "make_calls", lambda shape, tokens: [[each[:tokens] for each in inputs]])
    with torch.no_grad():
        rows = [row for row, _, _ in quantized_layers.compile_and_check("ours-int4-g32", "olmoe", [1, 5])]
    assert [row["tokens"] for row in rows] == [5, 1]
    assert all(0 < row["rel_err"] < quantized_layers.OUR_ERROR for row in rows)


def test_the_quantised_table_takes_the_fastest_rival_and_fails_on_a_wrong_or_missing_result(capsys):
    suite = quantized_layers.SUITES["fp8"]
    case = {"shape": "olmoe", "tokens": 1, "rel_err": 0.01}
    rows = [case | {"peer": peer, "device_us": us} for peer, us in zip(suite, (10, 30, 20, 40), strict=True)]
    assert quantized_layers.report([suite], rows, 1)
    assert "2.00x (10 us)" in capsys.readouterr().out
    assert not quantized_layers.report([suite], rows[:-1], 1)
    assert not quantized_layers.report([suite], [rows[0] | {"rel_err": 0.5}, *rows[1:]], 1)


@pytest.mark.parametrize("format", formats.FORMATS)
def test_each_format_has_a_layer_of_random_codes(format):
    out = formats.random_layer(format, 128, 128, 2, "cpu")(*small_layer()[1])
    assert out.isfinite().all() and out.any()


def test_a_quantised_model_of_random_weights_runs_fused():
    setting = quantized_models.Setting("qwen3-30b", is_smoke=True)
    model = quantized_models.random_model(setting, "quantized", num_experts=8)
    with torch.no_grad():
        assert model(torch.arange(4, device=model.device)[None]).logits.isfinite().all()
    quantized_models.assert_all_ran_fused(model)


def test_saved_memory_compares_a_small_block():
    row, passes = saved_memory.compare("Dropless", is_smoke=True, is_timed=False, gpu_bytes=0)
    assert passes, row
