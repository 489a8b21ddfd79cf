"""A device with no kernels runs PyTorch's own ops with a warning, or raises in strict mode."""

import pytest
import torch

import moe_compiler
from moe_compiler.runtime import loader
from moe_compiler.runtime.compiled import compiled_experts
from moe_compiler.runtime.portable import Portable
from tests.support.cases import Case, Layer

GPU = torch.device("cuda", 0)  # never touched: float64 has no kernels on any


@pytest.fixture
def layer():
    loader._warn_once.cache_clear()
    return Layer(Case(dtype=torch.float64))


def test_strict_mode_refuses_a_fallback_even_after_one_has_run(layer, monkeypatch):
    with pytest.warns(UserWarning, match="with PyTorch's own ops"):
        runner = compiled_experts(layer.spec.text, GPU).runner
    assert isinstance(runner, Portable)
    monkeypatch.setenv("MOE_COMPILER_STRICT", "1")
    for run in (runner.infer, runner.forward):
        with pytest.raises(moe_compiler.NotFusedError, match="MOE_COMPILER_STRICT forbids a fallback"):
            run(*layer.inputs(3), layer.tensors)


def test_strict_mode_lets_a_cpu_run(layer, monkeypatch):
    monkeypatch.setenv("MOE_COMPILER_STRICT", "1")
    layer.check(*layer.inputs(3))
