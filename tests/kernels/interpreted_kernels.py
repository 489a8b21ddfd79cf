"""The generated kernels in Triton's interpreter. Needs TRITON_INTERPRET=1; test_interpreter.py sets it."""

import sys
from dataclasses import replace

import pytest
import torch

from moe_compiler.lowering.schedule import choose
from moe_compiler.lowering.schedule.target import INTERPRETER
from moe_compiler.ops import routed
from moe_compiler.ops import rows as row_ops
from moe_compiler.runtime import compiled
from moe_compiler.runtime import loader as kernels
from tests.checks import *  # noqa: F403
from tests.checks import kinds, router_fusion
from tests.checks.repeats import *  # noqa: F403
from tests.checks.router_fusion import *  # noqa: F403
from tests.corpus.idioms import InterleavedClamped, PlainMlpWithBias, WhereIndexAdd
from tests.support.cases import Case, Layer
from tests.support.helpers import (
    assert_call_holds_no_tensor,
    assert_fused_and_same,
    assert_trains_fused_and_same,
    rewritten,
)
from tests.support.tf32 import assert_tf32_rounds_each_kind_of_value


@pytest.fixture
def device():
    return "cpu"


@pytest.fixture(autouse=True)
def short_sorts(request, monkeypatch):
    """The interpreter sorts so slowly that the tests of the counting sort must reach it with few tokens."""
    if request.node.get_closest_marker("counting_sort"):
        monkeypatch.setattr(choose, "SCAN_PAIRS", 128)
        monkeypatch.setattr(choose, "SORT_CHUNK", 64)
    compiled.compiled_experts.cache_clear()  # a launcher remembers its buckets
    routed._recent.clear()


def test_generated_code_is_what_runs():
    layer = Layer(Case(experts=3, hidden=24))
    layer.check(*layer.inputs(1))
    assert any(name.startswith("moe_e3_k2_h24_") for name in sys.modules)


def test_many_tokens_go_in_chunks(monkeypatch):
    monkeypatch.setattr(choose, "MAX_PAIRS", 256)
    layer = Layer(Case(experts=6, hidden=32, inner=16))
    assert choose.token_buckets(layer.spec)[-1] == 128
    layer.check(*layer.inputs(2 * 128 + 1))


@pytest.mark.parametrize("block", [InterleavedClamped, PlainMlpWithBias])
def test_rewritten_block(block):
    module, original = rewritten(block().eval())
    for tokens in (1, 40):
        assert_fused_and_same(module, original, 8 * torch.randn(1, tokens, 32))


def test_loras_gradients_match_pefts():
    from tests.end_to_end.test_lora import pair  # which skips without PEFT

    models = pair(WhereIndexAdd(experts=3), "lora", target_modules=["a", "c"])
    assert_trains_fused_and_same(*models, torch.randn(1, 5, 32))


def test_fusing_a_router_during_a_call_keeps_no_tensor_alive():
    module, _ = rewritten(router_fusion.MoE(router_fusion.softmax_last).train())
    x = torch.randn(1, 3, 32)
    assert_call_holds_no_tensor(module, x)
    assert "route" in router_fusion.ops_of(module, x).names


@pytest.mark.parametrize("name", ["capacity", "convolution", "norm"])
def test_other_kinds_of_block(name):
    kinds.check_block(name, "cpu", [(1, 5)])


@kinds.QUEUES
def test_capacity(scope, by_slot, by_weight):
    kinds.check_capacity("cpu", 60, scope, by_slot, by_weight)


@pytest.mark.filterwarnings("ignore:.* encountered in:RuntimeWarning")
def test_tf32_factors_are_rounded(monkeypatch):
    """The interpreter multiplies in full fp32, so only our own rounding shows."""
    monkeypatch.setattr(kernels, "target_of", lambda _: replace(INTERPRETER, tf32=True))
    monkeypatch.setattr(row_ops, "uses_tf32", lambda _: True)
    assert_tf32_rounds_each_kind_of_value("cpu")
