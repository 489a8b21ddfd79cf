"""What happens when Triton finds that a kernel does not fit."""

from types import SimpleNamespace

import pytest

triton = pytest.importorskip("triton")

import torch

from moe_compiler.runtime import cache
from moe_compiler.runtime.launch import Launcher
from tests.support.cases import Case, Layer


def launch_with_failures(monkeypatch, tokens, failures, tried):
    def load(source, stem):
        def run(*arguments):
            tried.append(source)
            assert len(tried) < 50, "the retry does not end"
            if len(tried) <= failures:
                raise triton.OutOfResources(2, 1, "shared memory")
            return "result"

        return SimpleNamespace(run=run)

    monkeypatch.setattr(cache, "load", load)
    layer = Layer(Case(hidden=256, inner=256))
    return Launcher(layer.spec, torch.device("cpu")).infer(*layer.inputs(tokens), layer.tensors)


def test_a_file_that_cannot_shrink_is_tried_once(monkeypatch):
    with pytest.raises(triton.OutOfResources):
        launch_with_failures(monkeypatch, 1, 99, tried := [])
    assert len(tried) == 1


def test_smaller_tiles_are_tried_with_a_warning(monkeypatch):
    with pytest.warns(UserWarning, match="falls back on smaller tiles"):
        assert launch_with_failures(monkeypatch, 300, 1, tried := []) == "result"
    assert len(set(tried)) == len(tried) == 2


def test_the_retry_ends_with_the_smallest_tile(monkeypatch):
    with pytest.warns(UserWarning, match="falls back"), pytest.raises(ValueError, match="too little shared memory"):
        launch_with_failures(monkeypatch, 300, 99, tried := [])
    assert len(set(tried)) == len(tried) > 2
