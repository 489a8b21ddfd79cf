from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from moe_compiler.lowering.ir import pointwise
from moe_compiler.lowering.ir.pointwise import UP
from moe_compiler.lowering.schedule import choose, tiles
from moe_compiler.lowering.schedule.block_programs import forward_program
from moe_compiler.lowering.schedule.choose import choose_forward, token_buckets
from moe_compiler.lowering.schedule.steps import Dequantize
from moe_compiler.lowering.schedule.target import TARGETS
from moe_compiler.runtime.loader import has_kernels
from tests.support.cases import CASES, Case, Layer


@pytest.fixture(autouse=True)
def poisoned_scratch(monkeypatch):
    """Fill every buffer that a launch allocates, so that reading what nobody wrote shows."""

    def poisoned(allocate):
        def method(*args, **kwargs):
            buffer = allocate(*args, **kwargs)
            return buffer.fill_(torch.nan if buffer.is_floating_point() else min(2**30, torch.iinfo(buffer.dtype).max))

        return method

    for name in ("new_empty", "new_empty_strided"):
        monkeypatch.setattr(torch.Tensor, name, poisoned(getattr(torch.Tensor, name)))
    guards = torch._C._dynamo.guards
    monkeypatch.setattr(guards, "_empty_strided_cuda", poisoned(guards._empty_strided_cuda))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_each_row_matches_fp64(case, device):
    layer = Layer(case, device)
    buckets = token_buckets(layer.spec)
    for tokens in (1, buckets[1] - 1, buckets[3] + 1):
        layer.check(*layer.inputs(tokens))


@pytest.mark.parametrize("layout", ["stacked", "modules", "transposed"])
def test_a_shared_expert_takes_every_token_unweighted(layout, device):
    layer = Layer(Case(layout, experts=16, hidden=40, inner=24, shared=True, scale=0.5), device)
    for tokens in (1, 19):
        x, ids, weights = layer.inputs(tokens)
        ids[0, 0], ids[-1, 1] = 16, -1
        layer.check(x, ids, weights)


def test_fp32_weights_are_converted_once_for_many_tokens(device, monkeypatch):
    monkeypatch.setattr(choose, "COPY_ROWS", 8)
    for layout in ("interleaved_transposed", "modules"):
        layer = Layer(Case(layout, experts=3, hidden=136, inner=72, stored=torch.float32, bias=True), device)
        for tokens, conversions in [(2, 0), (30, 2)]:  # one for each matmul
            program = forward_program(layer.spec, choose_forward(layer.spec, TARGETS["sm_90"], tokens))
            assert sum(isinstance(step, Dequantize) for step in program.kernels) == conversions
        layer.check(*layer.inputs(30))
        layer.check_gradients(*layer.inputs(30))


@pytest.mark.parametrize(
    ("layout", "trains", "copies"), [("up_first", True, 2), ("up_first", False, 0), ("modules", True, 0)]
)
def test_stacked_fp32_weights_that_train_are_converted_once_a_step(layout, trains, copies, device, monkeypatch):
    monkeypatch.setattr(choose, "COPY_ROWS", 8)
    layer = Layer(Case(layout, experts=3, hidden=40, inner=24, stored=torch.float32), device)
    (x, ids, weights), saved = layer.inputs(30), []
    layer.tensors = [tensor.requires_grad_(trains) for tensor in layer.tensors]
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        layer(x.requires_grad_(), ids, weights)
    kept = [each for each in saved if each.dim() == 3 and each.dtype == x.dtype]
    assert len(kept) == copies * has_kernels(x.dtype, x.device)


@pytest.mark.parametrize(
    "options", [{"weight_at": "input"}, {"layout": "modules"}, {"layout": "transposed", "shared": True}], ids=str
)
def test_wide_experts_read_a_sorted_copy_of_the_tokens(options, device, monkeypatch):
    monkeypatch.setattr(tiles, "_repays_a_sorted_copy", lambda *_: True)
    layer = Layer(Case(experts=2, hidden=72, inner=40, **options), device)
    assert choose_forward(layer.spec, TARGETS["sm_90"], 200).up.tma_rows
    x, ids, weights = layer.inputs(200)
    ids[::7, 0], ids[3, 1] = -1, 2
    layer.check(x, ids, weights + 0.25)  # a lone small weight on the input would leave fp16's normal range


@pytest.mark.counting_sort
def test_both_ends_of_every_bucket(device):
    layer = Layer(Case(experts=4, hidden=32, inner=16), device)
    for limit in (limit for limit in token_buckets(layer.spec) if limit <= choose.SCAN_PAIRS):
        for tokens in (limit, limit + 1):
            layer.check(*layer.inputs(tokens))


@pytest.mark.parametrize(
    "counts",
    [
        [0, 1, 0, 127, 0, 0, 129, 0],
        pytest.param([0, 0, 0, 0, 0, 0, 0, None], marks=pytest.mark.counting_sort),
        [64, 65, 128, 192, 193, 1, 0, 0],
    ],
)
def test_idle_and_overloaded_experts(counts, device):
    counts = [choose.SCAN_PAIRS + 99 if count is None else count for count in counts]
    layer = Layer(Case(top_k=1, hidden=32, inner=16), device)
    x, _, weights = layer.inputs(sum(counts))
    ids = torch.arange(8).repeat_interleave(torch.tensor(counts))[torch.randperm(sum(counts)), None]
    layer.check(x, ids.to(device), weights)


@pytest.mark.counting_sort
@pytest.mark.parametrize("tokens", [1, 2, 33, "sorted"])
@pytest.mark.parametrize("weight_at", ["input", "output"])
def test_ids_with_no_expert_add_exactly_zero(tokens, weight_at, device):
    tokens = choose.SCAN_PAIRS // 2 + 9 if tokens == "sorted" else tokens
    layer = Layer(Case(experts=32, hidden=32, inner=16, bias=True, weight_at=weight_at), device)
    x, ids, weights = layer.inputs(tokens)
    strays = torch.tensor([-1, 32, 33, -7, 2**32, 2**32 + 1, -(2**40)], device=device)
    dropped = torch.rand(ids.shape, device=device) < 0.5
    dropped[0] = torch.tensor([False, True])
    dropped[1:2] = True
    ids = torch.where(dropped, strays[torch.randint(len(strays), ids.shape)], ids)
    layer.check(x, ids, weights.masked_fill(dropped, float("nan")))
    assert not layer(x, torch.full_like(ids, -1), weights).any()


@pytest.mark.parametrize("tokens", [1, 33])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int16, torch.uint8])
def test_narrow_ids_repeated_ids_and_strided_rows(tokens, dtype, device):
    layer = Layer(Case(), device)
    x, ids, weights = layer.inputs(2 * tokens)
    ids[::4, 1] = ids[::4, 0]
    layer.check(x[::2], ids.to(dtype)[::2], weights.half()[::2])


def test_no_tokens(device):
    layer = Layer(Case(), device)
    assert layer(*layer.inputs(0)).shape == (0, 64)


@pytest.mark.parametrize("tokens", [1, 33])
def test_nan_stays_in_its_row_and_passes_a_clamp(tokens, device):
    layer = Layer(Case(activation="clamped"), device)
    x, ids, weights = layer.inputs(tokens)
    x[0, 0] = float("nan")
    out = layer(x, ids, weights)
    assert out[0].isnan().all()
    layer.check(x[1:], ids[1:], weights[1:], out[1:])


_BY_TORCH = {  # of `x` and the arguments below, where that is not `torch.<name>(x)`
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
    **dict.fromkeys(("maximum", "greatest"), lambda x: x.clamp(min=0.5)),
    **dict.fromkeys(("minimum", "least"), lambda x: x.clamp(max=0.5)),
    "less": lambda x: (x < 0.5).to(x.dtype),
    "less_equal": lambda x: (x <= 0.5).to(x.dtype),
    "where": lambda x: torch.where(x < 0.5, x, 2.0),
}


@pytest.mark.parametrize("name", pointwise.TORCH_FUNCTIONS)
def test_each_pointwise_function_matches_torch(name, device):
    """Identity matrices lay the activation bare, at values where a careless formula loses digits or overflows."""
    arity = 3 if name == "where" else 1 + (name in ("maximum", "minimum", "greatest", "least", "less", "less_equal"))
    arguments = [pointwise.call("less", UP, 0.5), UP, 2.0] if arity == 3 else [UP, 0.5][:arity]
    layer = Layer(Case(experts=1, top_k=1, hidden=16, inner=16, dtype=torch.float32, activation="relu2"), device)
    layer.spec = replace(layer.spec, activation=pointwise.call(name, *arguments))
    for tensor in layer.tensors:
        tensor.copy_(torch.eye(16))
    x = torch.tensor([[1e-6, 1e-3, 0.02, 0.04, 0.09, 0.5, 3.0, 60.0]], device=device)
    x = torch.cat([x, x / 2 if name in ("log", "log1p", "sqrt") else -x], 1)
    got = layer(x, torch.zeros(1, 1, dtype=torch.long, device=device), x.new_ones(1, 1))
    by_torch = _BY_TORCH.get(name) or getattr(torch, name)
    want = by_torch(x.double())
    cancellation = torch.finfo(torch.float32).eps * x.abs() * name.startswith("gelu")  # torch's own fp32 has it too
    is_accurate = (got - want).abs() <= 1e-5 * want.abs() + cancellation + 1e-30
    is_torchs_own = got == by_torch(x)  # some builds approximate gelu
    assert (is_accurate | is_torchs_own).all(), got - want
