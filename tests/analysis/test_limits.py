"""The analysis keeps to its limits, gives true reasons, and leaves nothing behind."""

import io
import linecache

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import moe_compiler
from moe_compiler.lowering import budget, privates
from moe_compiler.lowering.capture import selftest
from tests.corpus.idioms import Block, GatherWeights, WhereIndexAdd
from tests.support.helpers import assert_fused_and_same, rewritten
from tests.support.idle import Steered


def reason_for(model, example_inputs=None):
    (declined,) = moe_compiler.explain(model, example_inputs).declined
    return declined.reason


def test_too_many_experts_are_refused_before_any_code_runs():
    class Unrunnable(WhereIndexAdd):
        def make_experts(self, hidden, inner):
            self.experts = nn.ModuleList([nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))] * self.n)

        def forward(self, x):
            raise ValueError

    assert reason_for(Unrunnable(4, 4, 4097)) == "it has 4,097 experts; at most 4,096 are supported"


def test_too_many_experts_for_each_token():
    assert "chooses 129 experts for each token; at most 128" in reason_for(GatherWeights(8, 8, 130, 129))


def test_a_long_list_of_experts_fuses_and_one_odd_expert_is_found():
    module, original = rewritten(WhereIndexAdd(8, 8, 40))
    assert_fused_and_same(module, original, torch.randn(2, 50, 8))
    original.experts[37] = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    assert [each.activation for each in moe_compiler.explain(original).fused] == ["up*silu(gate) | tanh(up)"]


class OneHotPlaces(Block):
    """Its mask is [tokens, experts, tokens]."""

    def forward(self, x):
        scores = self.router(rows := x.flatten(0, 1)).softmax(-1)
        chosen = F.one_hot(scores.argmax(-1), self.n)
        place = F.one_hot(((chosen.cumsum(0) - 1) * chosen).sum(-1), len(rows))
        mask = chosen.float()[:, :, None] * place.float()[:, None, :]
        inputs = torch.einsum("tep,th->eph", mask, rows)
        results = torch.stack([expert(part) for expert, part in zip(self.experts, inputs, strict=True)])
        return torch.einsum("tep,eph->th", mask * scores[:, :, None], results).view(x.shape)


def test_the_budget_of_memory(monkeypatch):
    monkeypatch.setattr(budget, "MAX_BYTES", 2**20)
    (declined,) = moe_compiler.explain(OneHotPlaces()).declined
    assert "needs more than 0.000976562 GiB" in declined.reason and "test_limits.py" in declined.source


def test_the_budget_of_time(monkeypatch):
    monkeypatch.setattr(budget, "MAX_SECONDS", 0)
    assert "takes more than 0 seconds" in reason_for(GatherWeights())


@pytest.fixture
def fresh_selftest():
    selftest.failure.cache_clear()
    yield
    selftest.failure.cache_clear()


def test_a_private_hook_that_stops_working_declines_everything(fresh_selftest, monkeypatch):
    monkeypatch.setattr(privates, "is_transformed", lambda: False)
    assert "detection of torch.func's transforms does not work" in reason_for(WhereIndexAdd())


def test_no_registry_of_subclasses_learns_of_us():
    seen = []

    class Registering(type):
        def __init__(cls, *args):
            super().__init__(*args)
            seen.append(cls)

    class Base(WhereIndexAdd):
        def __init_subclass__(cls):
            seen.append(cls)

    class Registered(Base, metaclass=Registering):
        pass

    module, original = rewritten(Registered())
    assert_fused_and_same(module, original, torch.randn(2, 5, 32))
    assert seen == [Registered, Registered]


class NeedsItsLength(WhereIndexAdd):
    def forward(self, x):
        return super().forward(x.view(len(x), 5, 32))


def test_example_inputs_are_asked_for_only_where_they_would_help():
    class Unfinished(WhereIndexAdd):
        def mix(self, x, ids, weights):
            raise NotImplementedError("no kernel for this")

    class Masked(WhereIndexAdd):
        def forward(self, x, masks):
            return super().forward(x) * masks["keep"]

    linecache.clearcache()  # as in a new process, where no source has been read yet
    assert "pass example_inputs" in repr(moe_compiler.explain(Masked()))
    assert moe_compiler.explain(Masked(), (torch.randn(2, 5, 32), {"keep": 1.0})).fused
    assert "no kernel for this" in (reason := reason_for(Unfinished())) and "example_inputs" not in reason
    assert "example_inputs" not in repr(moe_compiler.explain(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))))


def test_a_block_that_takes_one_length_only():
    assert reason_for(NeedsItsLength(), (torch.randn(2, 5, 32),)).startswith("the analysis cannot resize its")


@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx_gets_the_original(dynamo):
    onnx, reference = pytest.importorskip("onnx"), pytest.importorskip("onnx.reference")
    (module, original), x = rewritten(GatherWeights().eval()), torch.randn(2, 5, 32)
    try:
        torch.onnx.export(original, (x,), io.BytesIO(), dynamo=dynamo)
    except Exception as error:
        pytest.skip(f"this torch cannot export the original so: {error}")
    torch.onnx.export(module, (x,), file := io.BytesIO(), dynamo=dynamo)
    program = onnx.load_from_string(file.getvalue())
    (got,) = reference.ReferenceEvaluator(program).run(None, {program.graph.input[0].name: x.numpy()})
    torch.testing.assert_close(torch.from_numpy(got), original(x), rtol=1e-4, atol=1e-4)


class SplitsByCounts(Steered):
    def is_large(self, x, count):
        return False

    def mix(self, x, weights, ids):
        order, counts = ids.flatten().argsort(stable=True), ids.flatten().bincount(minlength=self.count).tolist()
        parts = zip(self.experts, x[order // 2].split(counts), counts, strict=True)
        y = torch.cat([run(rows).contiguous() if self.is_large(x, n) else run(rows) for run, rows, n in parts])
        return torch.zeros_like(x).index_add(0, order // 2, y * weights.flatten()[order, None])


class ComparesItsTokens(SplitsByCounts):
    def is_large(self, x, count):
        return x.shape[0] >= 50_000


class ComparesItsCounts(SplitsByCounts):
    def is_large(self, x, count):
        return count >= 10_000


def test_a_large_limit_on_a_count_is_not_probed_as_an_id():
    assert_fused_and_same(*rewritten(ComparesItsTokens()), torch.randn(9, Steered.hidden))
    assert "it compares a count" in reason_for(ComparesItsCounts())


def test_a_split_into_too_many_parts_is_refused():
    module = SplitsByCounts()
    module.adapter_50000 = nn.Identity()  # a number in a name may be an id
    assert "splits a tensor into more than 8,192 parts" in reason_for(module)
