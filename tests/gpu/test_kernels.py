"""The generated kernels on a real card."""

from dataclasses import replace

import pytest
import torch

from moe_compiler import grouped_gemm, permute, unpermute
from tests.checks import *  # noqa: F403
from tests.checks.repeats import *  # noqa: F403
from tests.checks.router_fusion import *  # noqa: F403
from tests.support.cards import this_card
from tests.support.cases import CASES, Case, Layer, assert_rows_close, assert_slices_close
from tests.support.helpers import never_waiting
from tests.support.quantized import Quantized, QuantizedLayer
from tests.support.tf32 import assert_tf32_rounds_each_kind_of_value

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("error:moe-compiler falls back on smaller tiles"),
]


@pytest.fixture
def device():
    return "cuda"


def needs_gib(amount):
    if torch.cuda.mem_get_info()[0] < amount * 2**30:
        pytest.skip(f"needs {amount} GiB of free GPU memory")


@pytest.mark.parametrize(
    "case",
    [
        Case(experts=128, top_k=8, hidden=2048, inner=768),
        Case("interleaved_transposed", 32, 4, 2880, 2880, activation="clamped", bias=True),
        Case("modules", 64, 6, 2048, 1408),
        Case("transposed", 16, 1, 1024, 2048, weight_at="input"),
        Case("transposed", 4, 1, 768, 4352, activation="relu2"),
        Case("transposed", hidden=1025, inner=37),
        replace(CASES[0], stored=torch.float32, hidden=512, inner=512),
    ],
    ids=str,
)
def test_real_sizes_in_bf16(case):
    layer = Layer(replace(case, dtype=torch.bfloat16), "cuda")
    for tokens in (1, 16, 256, 4099):
        layer.check(*layer.inputs(tokens))


@pytest.mark.parametrize("layout", ["stacked", "modules"])
@pytest.mark.parametrize("tokens", [1, 4, 1500])
def test_graph_replay_follows_new_routing(layout, tokens):
    layer = Layer(Case(layout), "cuda")
    static = layer.inputs(tokens)
    layer(*static)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = layer(*static)
    for _ in range(3):
        for buffer, fresh in zip(static, layer.inputs(tokens), strict=True):
            buffer.copy_(fresh)
        graph.replay()
        layer.check(*static, out)


@pytest.mark.parametrize("tokens", [1, 16, 512])
def test_repeats_are_bit_identical(tokens):
    layer = Layer(Case(experts=64, top_k=8, hidden=512, inner=256, dtype=torch.bfloat16), "cuda")
    inputs = layer.inputs(tokens)
    first = layer(*inputs)
    assert all(torch.equal(layer(*inputs), first) for _ in range(40))


@pytest.mark.parametrize("tokens", [1, 16, 1500])
def test_chained_calls_wait_for_each_other(tokens, monkeypatch):
    """Kernels start before the previous ones end, and the allocator reuses scratch at once."""
    monkeypatch.undo()  # filling scratch would put other kernels in between
    layer = Layer(Case(experts=64, top_k=8, hidden=512, inner=256, dtype=torch.bfloat16, activation="clamped"), "cuda")
    x, ids, weights = layer.inputs(tokens)

    def chain(between):
        value = x
        for _ in range(8):
            value = layer(value, ids, weights)
            between()
        return value

    want, graph = chain(torch.cuda.synchronize), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = chain(lambda: None)
    for _ in range(10):
        graph.replay()
        assert torch.equal(got, want)


@pytest.mark.parametrize("tokens", [40, 6000])
def test_chained_steps_wait_for_gradient_kernels_that_overlap(tokens, monkeypatch):
    """A replay has no gaps between kernels, and the next layer's backward reuses their inputs' memory at once."""
    monkeypatch.undo()
    layer = Layer(Case("modules", 3, 2, 768, 1536, torch.bfloat16, bias=True), "cuda")
    (x, ids, weights), leaves = layer.inputs(tokens), [each.requires_grad_() for each in layer.tensors]

    def step(between):
        value = x
        for _ in range(3):
            value = torch.nn.functional.normalize(layer(value, ids, weights))
            value.register_hook(lambda _: between())
        return torch.autograd.grad(value, leaves, x)

    want, graph = step(torch.cuda.synchronize), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = step(lambda: None)
    for _ in range(10):
        graph.replay()
        assert all(map(torch.equal, got, want))


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("case", [Case(experts=64), Case("modules", experts=64, dtype=torch.float32)], ids=str)
def test_never_waits_for_the_device(case):
    layer = Layer(case, "cuda")
    calls = [layer.inputs(tokens) for tokens in (1, 33, 1500)]
    with never_waiting():
        outs = [layer(*inputs) for inputs in calls]
    for inputs, out in zip(calls, outs, strict=True):
        layer.check(*inputs, out)


def test_fp32_follows_the_tf32_setting():
    layer = Layer(Case(hidden=256, inner=256, dtype=torch.float32), "cuda")
    inputs, errors = layer.inputs(200), {}
    want = layer.reference(*inputs)
    for precision in ("high", "highest"):
        torch.set_float32_matmul_precision(precision)
        errors[precision] = (layer(*inputs) - want).norm() / want.norm()
    assert errors["highest"] < 1e-6
    assert 1e-5 < errors["high"] < 5e-3


@pytest.fixture
def tf32():
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


def assert_like_cublas(got, cublas, exact):
    """Cutting the factors short, and not rounding them, shrinks a product by 7e-4 and more than doubles its error."""
    error, theirs = ((each.double() - exact).norm() / exact.norm() for each in (got, cublas))
    assert 1e-5 < error < 1.15 * theirs
    assert abs((got.double() * exact).sum() / exact.square().sum() - 1) < 5e-5


def loop(x, ids, weights, w13, w2, weight_at):
    out = torch.zeros_like(x)
    for expert in range(len(w13)):
        token, slot = torch.where(ids == expert)
        weight = weights[token, slot, None]
        gate, up = (x[token] * (weight if weight_at == "input" else 1) @ w13[expert].T).chunk(2, 1)
        y = torch.nn.functional.silu(gate) * up @ w2[expert].T
        out = out.index_add(0, token, y if weight_at == "input" else y * weight)
    return out


@pytest.mark.parametrize("weight_at", ["input", "output"])
@pytest.mark.parametrize("tokens", [90, 2000])
def test_tf32_has_no_bias_and_the_error_of_cublas(tokens, weight_at, tf32):
    layer = Layer(Case(hidden=512, inner=256, dtype=torch.float32, weight_at=weight_at), "cuda")
    x, ids, weights = layer.inputs(tokens)
    ours, exact = layer.gradients(x, ids, weights, d_out := torch.randn_like(x))
    assert all(map(torch.equal, ours, layer.gradients(x, ids, weights, d_out)[0]))
    leaves = [tensor.detach().requires_grad_() for tensor in (x, weights, *layer.tensors)]
    theirs = [out := loop(leaves[0], ids, *leaves[1:], weight_at), *torch.autograd.grad(out, leaves, d_out)]
    assert_like_cublas(layer(x, ids, weights), theirs[0], exact[0])
    for index in (0, 1, 3, 4) if tokens < 1000 else range(5):  # few routing weights are too small a sample
        assert_like_cublas(ours[index], theirs[index], exact[index])


def test_tf32_grouped_gemm_has_no_bias_and_the_error_of_cublas(tf32):
    rows, weight, d_y = (torch.randn(shape, device="cuda") for shape in [(900, 512), (3, 256, 512), (900, 256)])
    offsets, results = torch.arange(0, 901, 300, device="cuda"), []
    for dtype, is_ours in [(torch.float32, True), (torch.float32, False), (torch.float64, False)]:
        leaves = [each.detach().to(dtype).requires_grad_() for each in (rows, weight)]
        y = grouped_gemm(*leaves, offsets) if is_ours else (leaves[0].view(3, 300, 512) @ leaves[1].mT).flatten(0, 1)
        results.append([y, *torch.autograd.grad(y, leaves, d_y.to(dtype))])
    for three in zip(*results, strict=True):
        assert_like_cublas(*three)


def test_tf32_keeps_nan_and_infinity(tf32):
    assert_tf32_rounds_each_kind_of_value("cuda")


@pytest.mark.parametrize("name", ["fp8_block", "int8", "int4"])
def test_quantised_weights_in_tf32(name, tf32):
    layer = QuantizedLayer(Quantized(name, dtype=torch.float32), "cuda")
    for tokens in (9, 200, 700):
        assert_rows_close(layer(*(inputs := layer.inputs(tokens))), layer.reference(*inputs), 1.5e-3)


@pytest.mark.parametrize(("hidden", "inner", "tokens"), [(64, 1024, 135000), (64, 4160, 65536), (4160, 64, 65536)])
def test_row_offsets_past_int32(hidden, inner, tokens):
    needs_gib(8)
    layer = Layer(Case(experts=512, top_k=8, hidden=hidden, inner=inner, dtype=torch.bfloat16), "cuda")
    inputs = layer.inputs(tokens)
    out = layer(*inputs)
    layer.check(*(tensor[-64:] for tensor in inputs), out[-64:])


def test_weight_offsets_past_int32():
    needs_gib(10)
    layer = Layer(Case(experts=72, hidden=4096, inner=4096, dtype=torch.bfloat16), "cuda")
    for tokens in (1, 16, 2000):
        x, ids, weights = layer.inputs(tokens)
        layer.check(x, 71 - ids % 4, weights)


@pytest.mark.parametrize(
    "case",
    [
        Case(experts=16, top_k=8, hidden=2048, inner=768),
        Case("interleaved_transposed", 8, 4, 2880, 2880, bias=True),
        Case("modules", 8, 6, 2048, 1408, stored=torch.float32),
        Case("modules", 4, 2, 768, 3000, activation="relu2", bias=True),
    ],
    ids=str,
)
def test_gradients_at_real_sizes_in_bf16(case):
    layer = Layer(replace(case, dtype=torch.bfloat16), "cuda")
    for tokens in (300, 4099):
        layer.check_gradients(*layer.inputs(tokens))


@pytest.mark.parametrize("tokens", [700, 4096])
def test_lora_at_real_sizes_in_bf16(tokens):
    layer = Layer(Case(experts=8, hidden=2048, inner=768, dtype=torch.bfloat16, ranks=(32, 16)), "cuda")
    layer.check(*layer.inputs(tokens))
    layer.check_gradients(*layer.inputs(tokens))


@pytest.mark.parametrize("tokens", [150, 1500, 4000])
def test_loras_dropout_at_real_sizes_in_bf16(tokens):
    terms = ((16, 0.5, 0.125),) * 2, ((16, 0.5, 0.125),)
    layer = Layer(Case("modules", experts=8, hidden=2048, inner=768, dtype=torch.bfloat16, ranks=terms), "cuda")
    layer.check_gradients(*layer.inputs(tokens))


@pytest.mark.parametrize(("layout", "hidden", "ranks"), [("separate", 256, (64, 32)), ("transposed", 64, (48, 128))])
def test_lora_after_a_loop_that_is_short_enough_to_unroll(layout, hidden, ranks):
    layer = Layer(Case(layout, experts=2, hidden=hidden, inner=hidden // 2, ranks=ranks), "cuda")
    layer.check_gradients(*layer.inputs(200))


@pytest.mark.parametrize("layout", ["stacked", "transposed"])
def test_gradients_of_few_rows_through_deep_matmuls(layout):
    layer = Layer(Case(layout, experts=4, hidden=4352, inner=2304, dtype=torch.bfloat16), "cuda")
    layer.check_gradients(*layer.inputs(12))


def test_forty_training_steps_are_bit_identical():
    layer = Layer(Case(experts=64, top_k=8, hidden=512, inner=256, dtype=torch.bfloat16, bias=True), "cuda")
    x, ids, weights = layer.inputs(512)
    leaves = [tensor.requires_grad_() for tensor in (x, weights, *layer.tensors)]
    first, *others = ([out := layer(x, ids, weights), *torch.autograd.grad(out, leaves, x)] for _ in range(40))
    assert all(all(map(torch.equal, first, other)) for other in others)


def test_gradients_with_row_offsets_past_int32():
    needs_gib(16)
    layer = Layer(Case(experts=16, top_k=8, hidden=64, inner=1024, dtype=torch.bfloat16), "cuda")
    x, ids, weights = layer.inputs(135000)
    d_out = torch.zeros_like(x)
    d_out[-64:].normal_()  # so that the weights' gradients come from these tokens alone
    want = layer.gradients(x[-64:], ids[-64:], weights[-64:], d_out[-64:])[1]
    leaves = [tensor.requires_grad_() for tensor in (x, weights, *layer.tensors)]
    got = [out := layer(x, ids, weights), *torch.autograd.grad(out, leaves, d_out)]
    for ours, theirs in zip(got, want, strict=True):
        assert_slices_close(ours[-len(theirs) :], theirs, 3e-2)


@pytest.mark.parametrize("case", [Quantized("fp8_block"), Quantized("int8"), Quantized("int4")], ids=str)
def test_quantised_real_sizes_in_bf16(case):
    layer = QuantizedLayer(replace(case, experts=8, hidden=2880, inner=1408, dtype=torch.bfloat16), "cuda")
    for tokens in (1, 3, 90, 190, 700, 2000):
        inputs, in_8_bits = layer.inputs(tokens), case.format == "fp8_block" and tokens > 32 and this_card().fp8
        assert_rows_close(got := layer(*inputs), layer.reference(*inputs, in_8_bits), 3e-2 if in_8_bits else 1.5e-2)
        assert all(torch.equal(layer(*inputs), got) for _ in range(40))


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_the_three_ops_never_wait_and_repeat_exactly_with_many_experts():
    layer = Layer(Case(experts=300, top_k=6, hidden=256, inner=128, dtype=torch.bfloat16), "cuda")
    x, ids, weights = layer.inputs(3000)
    leaves = [tensor.requires_grad_() for tensor in (x, weights, *layer.tensors)]

    def step():
        rows, row_map, offsets, *_ = permute(x, ids, 300, pad_to=16)
        gate, up = grouped_gemm(rows, leaves[2], offsets).chunk(2, 1)
        out = unpermute(grouped_gemm(torch.nn.functional.silu(gate) * up, leaves[3], offsets), row_map, weights)
        return [out, *torch.autograd.grad(out, leaves, x)]

    with never_waiting():
        first, second = step(), step()
    assert all(map(torch.equal, first, second))
    for got, want in zip(first, layer.gradients(x.detach(), ids, weights.detach(), x)[1], strict=True):
        assert_slices_close(got, want, 3e-2)
