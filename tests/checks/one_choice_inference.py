"""Inference with experts that the whole batch runs through, whose kernels read the ids and sort nothing."""

import pytest
import torch

import moe_compiler
from moe_compiler.runtime.launch import Launcher
from moe_compiler.runtime.loader import interpreting
from tests.checks.one_choice import Block, OneBias, Plain, Transposed, UpFirst
from tests.support.helpers import assert_same, no_fallback, rewritten


@pytest.fixture
def runs_dense(monkeypatch, device):
    """Fail a test in which no call has taken the dense kernels, on a device that has them."""
    calls, infer = [], Launcher.infer_dense
    monkeypatch.setattr(Launcher, "infer_dense", lambda *args, **options: calls.append(1) or infer(*args, **options))
    yield
    assert bool(calls) == (interpreting() if device == "cpu" else torch.cuda.get_device_capability() == (9, 0))


class WeightsForAllExperts(Block):
    def forward(self, x, ids):
        scores, total = self.router(x).softmax(-1), torch.zeros_like(x)
        for index in ids.tolist():
            total = total + self.experts[index].down(self.experts[index].activations(x)) * scores[:, index, None]
        return total


@pytest.mark.usefixtures("runs_dense")
@pytest.mark.parametrize(
    ("kind", "expert", "options", "ids"),
    [
        (Block, Plain, {"hidden": 192, "inner": 64, "scale": 2.5}, (3, 1, -2)),
        (Block, Plain, {"weighs_inner": True, "scale": 0.5}, (1, -1, 1)),
        (Block, OneBias, {}, (2, 1)),
        (Block, UpFirst, {}, (-4,)),
        (Block, Transposed, {}, (3, 1)),
        (WeightsForAllExperts, Plain, {}, (-1, 2)),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_one_choice_infers_in_each_layout(device, kind, expert, options, ids):
    module = kind(expert, **{"hidden": 64, "inner": 192} | options).to(device, torch.float16).eval()
    x, ids = torch.randn(530, module.hidden, device=device).half(), torch.tensor(ids, device=device)
    blocks = rewritten(module, (x[:7], torch.arange(len(ids), device=device)))
    with no_fallback():
        for tokens in (1, 2, 70, 530):  # the matvecs, small tiles, and large ones
            assert_same(*blocks, x[:tokens], ids, tolerance=5e-3)
        assert_same(*blocks, x[:70].T.contiguous().T, ids.repeat_interleave(2)[::2], tolerance=5e-3)


@pytest.mark.usefixtures("runs_dense")
@pytest.mark.parametrize("way", ["compiled", "exported"])
def test_one_choice_infers_in_one_graph(device, way):
    x, ids = torch.randn(70, 64, device=device).half(), torch.tensor([3, 1], device=device)
    module, original = rewritten(Block(Plain, 64, 128).to(x).requires_grad_(False), (x, ids))
    torch.compiler.reset()
    with no_fallback():
        if way == "compiled":
            run = torch.compile(module, fullgraph=True, dynamic=True)
        else:
            run = torch.export.export(module, (x, ids), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}, None]).module()
        for tokens, choice in [(70, ids), (9, -ids)]:
            assert_same(run, original, x[:tokens], choice, tolerance=5e-3)


@pytest.mark.usefixtures("runs_dense")
@pytest.mark.parametrize(
    ("choice", "dtype"),
    [((2, -1, 0), torch.int64), ((4, 3, 2**32 + 1), torch.int64), ((255, 4, 9), torch.uint8), ((1, 1, 3), torch.int8)],
)
def test_fused_experts_takes_one_row_of_ids_for_all_tokens(device, choice, dtype):
    x, w13, w2 = (torch.randn(*shape, device=device).half() / 4 for shape in [(40, 64), (4, 256, 64), (4, 64, 128)])
    biases = {"b13": w13[..., 0].contiguous(), "b2": w2[..., 0].contiguous()}
    ids, weights = torch.tensor(choice, dtype=dtype, device=device).expand(40, 3), torch.rand(40, 3, device=device)
    weights[:, [not 0 <= each < 4 for each in choice]] = torch.nan  # the slots of no expert still add zero
    want = moe_compiler.fused_experts(x, ids.contiguous(), weights, w13, w2, **biases)
    moe_compiler.fused_experts(x, ids, weights, w13, w2, **biases, out=x)
    torch.testing.assert_close(x, want, rtol=5e-3, atol=5e-3 * want.abs().max().item())
