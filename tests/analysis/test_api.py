import pytest
import torch
from torch import nn

import moe_compiler
from moe_compiler.lowering.plan import block as plan
from tests.corpus.idioms import LoopOverHit, MixesTokens, SwiGLU, WhereIndexAdd
from tests.support.helpers import assert_fused_and_same, rewritten


def test_report_folds_layers_and_gives_reasons():
    model = nn.ModuleDict({"layers": nn.ModuleList([*(LoopOverHit() for _ in range(3)), MixesTokens(), LoopOverHit()])})
    lines = str(moe_compiler.explain(model)).splitlines()
    assert lines[0] == "4 of 5 MoE blocks fused"
    assert lines[2].split() == ["layers.{0-2,4}", "8", "2", "32", "48", "float32", "up*silu(gate)"]
    assert lines[3].startswith("layers.3 declined: ") and "idioms.py" in lines[4]


@pytest.mark.parametrize(
    "model",
    [
        nn.Sequential(SwiGLU(8, 16), SwiGLU(8, 16), nn.Conv1d(4, 4, 3)),
        nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2),
        nn.LSTM(8, 8, 2),
        nn.ReLU(),
        nn.Sequential(nn.LazyLinear(4), nn.Linear(4, 4), nn.Linear(4, 4)),
    ],
)
def test_model_with_no_moe(model):
    report = moe_compiler.rewrite(model)
    assert not report.fused and not report.declined and "No MoE block found" in str(report)
    with pytest.raises(moe_compiler.NotFusedError, match="No MoE block found"):
        moe_compiler.rewrite(model, strict=True)


def test_strict_raises_and_changes_nothing():
    model = nn.Sequential(LoopOverHit(), MixesTokens())
    with pytest.raises(moe_compiler.NotFusedError, match="1 declined: ") as caught:
        moe_compiler.rewrite(model, strict=True)
    assert len(caught.value.report.fused) == 1 and type(model[0]) is LoopOverHit


def test_a_failure_inside_the_analysis_declines(monkeypatch):
    monkeypatch.setattr(plan, "verify", lambda *_: 1 / 0)
    model = nn.Sequential(SwiGLU(32, 8), type("Fresh", (LoopOverHit,), {})())
    assert [(block.path, block.reason[:42]) for block in moe_compiler.rewrite(model).declined] == [
        ("1", "the analysis failed with ZeroDivisionError")
    ]


class NeedsExample(WhereIndexAdd):
    def forward(self, x, *, temperature):
        return super().forward(x / temperature)


def test_report_asks_for_example_inputs_where_it_needs_them():
    assert "pass example_inputs" in str(moe_compiler.explain(NeedsExample()))
    module, original = rewritten(NeedsExample(), {"x": torch.randn(1, 1, 32), "temperature": 2.0})
    for temperature in (2.0, 0.5):
        assert_fused_and_same(module, original, torch.randn(2, 5, 32), temperature=temperature)


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        (torch.zeros(2, 32), TypeError, "expected a tuple of arguments or a dict, got Tensor"),
        ((), TypeError, "expected the arguments of LoopOverHit.forward"),
        ({"y": torch.zeros(2, 32)}, TypeError, "expected the arguments of LoopOverHit.forward"),
        ((torch.zeros(2, 31),), ValueError, "LoopOverHit does not run on them"),
        ((torch.zeros(2, 32).double(),), ValueError, "LoopOverHit does not run on them.*float64"),
        ((torch.zeros(0, 32),), ValueError, "expected at least one token"),
    ],
)
def test_bad_example_inputs(inputs, error, message):
    with pytest.raises(error, match=f"^example_inputs: {message}"):
        moe_compiler.rewrite(LoopOverHit(), inputs)


@pytest.mark.parametrize("function", [moe_compiler.rewrite, moe_compiler.explain, moe_compiler.restore])
def test_model_must_be_a_module(function):
    with pytest.raises(TypeError, match=r"^model: expected a torch\.nn\.Module, got str"):
        function("granite")


def test_names_stay_text_in_generated_code():
    name = "x'\"]); raise SystemExit #\n{0}"

    class OddNames(WhereIndexAdd):
        def forward(self, x):
            return super().forward(getattr(self, name)(x)) * getattr(self, "class")

    module = OddNames()
    module.add_module(name, nn.LayerNorm(32))
    setattr(module, "class", 2.0)
    assert_fused_and_same(*rewritten(module), torch.randn(2, 5, 32))


@pytest.mark.filterwarnings("error:example_inputs")
def test_an_example_is_not_blamed_for_shapes_that_follow_from_made_up_values():
    class Picky(WhereIndexAdd):
        def mix(self, x, ids, weights):
            rows = self.experts[0](x)
            kept = rows[rows[:, 0] > 0] + rows[rows[:, 0] > 0]  # the analysis makes up values for each comparison
            return super().mix(x, ids, weights) + kept.mean()

    block, x = Picky(), torch.randn(2, 100, 32)
    want = block(x)
    moe_compiler.rewrite(block, (x,))
    torch.testing.assert_close(block(x), want)


def test_an_embedding_that_refuses_one_shape_does_not_end_the_guessing():
    class TakesIdsOrRows(WhereIndexAdd):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(10, 32)

        def forward(self, x):
            return super().forward(self.embed(x) if x.dim() == 3 else x[None])

    assert moe_compiler.explain(TakesIdsOrRows()).fused
