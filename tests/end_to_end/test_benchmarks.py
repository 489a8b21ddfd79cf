"""The benchmarks run only by hand, and they reach into the package, so a refactoring can break them unseen."""

import importlib
import pkgutil

import pytest
import torch

for package in ("peft", "transformers", "triton"):
    pytest.importorskip(package)

import benchmarks
from benchmarks.inputs import error, reference
from benchmarks.peers import PEERS


@pytest.mark.parametrize("name", [each.name for each in pkgutil.iter_modules(benchmarks.__path__)])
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
    torch.manual_seed(0)
    matrices = [torch.nn.Parameter(torch.randn(2, rows, 128).bfloat16() / 11) for rows in (256, 128)]
    inputs = torch.randn(5, 128).bfloat16(), torch.rand(5, 2).argsort(), torch.rand(5, 2).bfloat16()
    with torch.no_grad():
        assert error(PEERS[name].build(*matrices)(*inputs), reference(*matrices, *inputs)) < PEERS[name].max_error
