"""`status` and `MOE_COMPILER_STRICT`: users can see, and insist, that calls run fused."""

import types
import warnings

import pytest
import torch
from torch import nn

import moe_compiler
from tests.corpus.idioms import WhereIndexAdd
from tests.corpus.sized_forms import OneChoiceForTheBatch
from tests.support.helpers import assert_same, rewritten


def two_layers():
    return rewritten(nn.Sequential(WhereIndexAdd(), WhereIndexAdd()))


def test_each_block_counts_its_own_calls_and_reasons():
    model, original = two_layers()
    model(x := torch.randn(2, 5, 32))
    model[1].experts[3].register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="has hooks"):
        assert_same(model, original, x)
    status = moe_compiler.status(model)
    assert [(path, each.fused, each.unfused) for path, each in status.items()] == [("0", 2, 0), ("1", 1, 1)]
    assert "1: 1 fused, 1 not\n    1: `experts.3` has hooks" in repr(status)


@pytest.mark.parametrize(
    "change",
    [
        lambda expert: expert[1].register_forward_hook(lambda _, __, result: result * 2),
        lambda expert: expert.append(nn.Tanh()),
        lambda expert: expert.__setitem__(1, nn.ReLU()),
    ],
    ids=["hook", "layer", "activation"],
)
def test_a_change_to_one_of_many_sequential_experts_is_seen(change):
    module, original = rewritten(OneChoiceForTheBatch(32, 16, 8, 2))
    for block in (module, original):
        block.router.weight.data[5] = 1
        change(block.experts[5])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "moe-compiler runs the original")
        assert_same(module, original, torch.rand(20, 32))


def test_a_model_that_is_not_rewritten():
    assert repr(moe_compiler.status(WhereIndexAdd())) == "No block is rewritten."
    with pytest.raises(TypeError, match=r"expected a torch\.nn\.Module"):
        moe_compiler.status("model")


def their_forward(self, x):
    return x


def test_a_forward_that_another_library_put_on_the_instance_is_named():
    model, _ = two_layers()
    vars(model[0])["forward"] = types.MethodType(their_forward, model[0])  # as Liger patches
    status = moe_compiler.status(model)
    assert [each.replaced_by for each in status.values()] == [f"{__name__}.their_forward", None]
    assert "replaced by" in repr(status)


def test_a_compiled_graph_is_reported():
    model, _ = two_layers()
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    compiled(torch.randn(2, 5, 32))
    assert [each.compiled for each in moe_compiler.status(compiled).values()] == [("fused",), ("fused",)]


def test_strict_raises_on_every_fallback_and_on_nothing_else(monkeypatch):
    monkeypatch.setenv("MOE_COMPILER_STRICT", "1")
    model, original = two_layers()
    assert_same(model, original, x := torch.randn(2, 5, 32))
    hook = model[1].experts[3].register_forward_hook(lambda *_: None)
    for _ in range(2):
        with pytest.raises(moe_compiler.NotFusedError, match=r"has hooks.*MOE_COMPILER_STRICT"):
            model(x)
    hook.remove()
    assert_same(model, original, x)


def test_a_profile_has_a_range_for_each_fused_call():
    model, _ = rewritten(WhereIndexAdd().eval())
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(torch.randn(1, 3, 32))
    assert [event.name for event in profile.events()].count("moe_compiler::WhereIndexAdd") == 1
