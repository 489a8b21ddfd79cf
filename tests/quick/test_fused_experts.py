import pytest
import torch
import torch.nn.functional as F

from moe_compiler import fused_experts, quantize
from tests.support.cases import Case, Layer

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def arguments(tokens=33, **changes):
    with torch.device(DEVICE):
        weights, ids = torch.rand(tokens, 8).topk(2)
        w13, w2 = torch.randn(8, 192, 64) / 8, torch.randn(8, 64, 96) / 8
        return {"x": torch.randn(tokens, 64), "topk_ids": ids, "topk_weights": weights, "w13": w13, "w2": w2} | changes


def reference(x, topk_ids, topk_weights, w13, w2, function=F.silu, b13=None, b2=None):
    both = torch.einsum("th,tkih->tki", x, w13[topk_ids]) + (0 if b13 is None else b13[topk_ids])
    gate, up = both.chunk(2, -1)
    y = torch.einsum("tki,tkhi->tkh", function(gate) * up, w2[topk_ids]) + (0 if b2 is None else b2[topk_ids])
    return (y * topk_weights[..., None]).sum(1)


@pytest.mark.parametrize("tokens", [0, 1, 33])
def test_matches_the_definition(tokens):
    given = arguments(tokens)
    torch.testing.assert_close(fused_experts(**given), reference(**given))


def test_biases_another_activation_and_transposed_weights():
    given = arguments(b13=torch.randn(8, 192, device=DEVICE), b2=torch.randn(8, 64, device=DEVICE))
    given["w13"] = given["w13"].mT.contiguous().mT
    torch.testing.assert_close(fused_experts(**given, activation="gelu"), reference(**given, function=F.gelu))


@pytest.mark.parametrize(
    ("name", "change", "error", "expected"),
    [
        ("x", lambda t: t[None], ValueError, "2 dimensions"),
        ("x", lambda t: t[:, :60], ValueError, r"shape \[tokens, 64\]"),
        ("x", lambda t: t.long(), TypeError, "one of the dtypes"),
        ("x", lambda t: t.tolist(), TypeError, "a tensor"),
        ("topk_ids", lambda t: t.float(), TypeError, "one of the dtypes"),
        ("topk_ids", lambda t: t[:5], ValueError, r"shape \[33, K\]"),
        ("topk_ids", lambda t: t.repeat(1, 65), ValueError, "1 to 128"),
        ("topk_ids", lambda t: t.to("meta"), ValueError, "a tensor on"),
        ("topk_weights", lambda t: t[:, :1], ValueError, r"shape \[33, 2\]"),
        ("topk_weights", lambda t: t.long(), TypeError, "one of the dtypes"),
        ("w13", lambda t: t[:, :191], ValueError, r"shape \[E, 2 \* I, H\]"),
        ("w13", lambda t: t.half(), TypeError, "dtype torch.float32"),
        ("w13", lambda t: t[:1].expand(5000, -1, -1), ValueError, "at most 4096"),
        ("w2", lambda t: t.mT, ValueError, r"shape \[8, 64, 96\]"),
        ("w2", lambda t: t.to("meta"), ValueError, "a tensor on"),
        ("b2", lambda _: torch.zeros(8, 3, device=DEVICE), ValueError, r"shape \[8, 64\]"),
        ("out", lambda _: torch.zeros(33, 3, device=DEVICE), ValueError, r"shape \[33, 64\]"),
        ("routed_scaling_factor", lambda _: "2", ValueError, "a finite number"),
        ("activation", lambda _: "swish", ValueError, "one of silu"),
    ],
)
def test_bad_input_names_the_argument(name, change, error, expected):
    given = arguments()
    given[name] = change(given.get(name))
    with pytest.raises(error, match=f"^{name}: expected {expected}"):
        fused_experts(**given)


def test_gradients_match_the_definition():
    given = arguments(b13=torch.randn(8, 192, device=DEVICE), b2=torch.randn(8, 64, device=DEVICE))
    leaves = [tensor.requires_grad_() for tensor in given.values() if tensor.is_floating_point()]
    got, want = (torch.autograd.grad(layer(**given).square().sum(), leaves) for layer in (fused_experts, reference))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-3)


def test_weights_that_overlap_are_copied_with_a_warning():
    given = arguments()
    one = given["w13"][:1].clone().requires_grad_()
    given["w13"] = one.expand(8, -1, -1)
    with pytest.warns(UserWarning, match="copies these experts' weights"):
        got, want = (torch.autograd.grad(layer(**given).sum(), one) for layer in (fused_experts, reference))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


def test_weight_on_the_input_and_a_scaling_factor():
    given = arguments()
    x, ids, weights, w13, w2 = given.values()
    slots = [reference(x * weights[:, [k]], ids[:, [k]], torch.ones_like(weights[:, [k]]), w13, w2) for k in range(2)]
    options = {"apply_router_weight_on_input": True, "routed_scaling_factor": 2.5}
    torch.testing.assert_close(fused_experts(**given, **options), 2.5 * sum(slots))
    torch.testing.assert_close(fused_experts(**given, **options, no_combine=True), 2.5 * torch.stack(slots, 1))


@pytest.mark.parametrize("tokens", [1, 33])
def test_the_output_buffer_may_be_strided_or_the_input(tokens):
    given = arguments(tokens)
    want = reference(**given)
    for out in (torch.empty(64, tokens, device=DEVICE).T, given["x"]):
        assert fused_experts(**given, out=out) is out
        torch.testing.assert_close(out, want)


def test_compiles_as_one_graph():
    compiled = torch.compile(fused_experts, backend="aot_eager", fullgraph=True, dynamic=True)
    for given in (arguments(5), arguments(33)):
        torch.testing.assert_close(compiled(**given), reference(**given))


def test_op_passes_opcheck_and_checks_its_weights():
    layer = Layer(Case("modules", dtype=torch.float32), DEVICE)
    inputs, op = layer.inputs(5), torch.ops.moe_compiler.experts.default
    torch.library.opcheck(op, (*inputs, layer.tensors, layer.spec.text))
    with pytest.raises(ValueError, match="tensors: expected 24"):
        op(*inputs, layer.tensors[1:], layer.spec.text)
    with pytest.raises(ValueError, match="tensors: expected"):
        op(*inputs, [tensor[:4] for tensor in layer.tensors], layer.spec.text)
    op(*inputs, layer.tensors, layer.spec.text)  # layouts that have passed are remembered
    for last in (layer.tensors[-1].T.contiguous().T, layer.tensors[-1].double(), layer.tensors[-1].to("meta")):
        with pytest.raises(ValueError, match="tensors: expected"):
            op(*inputs, [*layer.tensors[:-1], last], layer.spec.text)


def test_weights_that_fit_two_formats_need_theirs_named():
    inputs = torch.randn(3, 128), torch.tensor([[0], [1], [0]]), torch.ones(3, 1)
    dense = torch.randn(2, 256, 128) / 11, torch.randn(2, 128, 128) / 11
    (w13, w13_scale), (w2, w2_scale) = (quantize(each, "nf4") for each in dense)
    options = {"w13_scale": w13_scale, "w2_scale": w2_scale, "group_size": 64}
    with pytest.raises(ValueError, match='format: expected "int4" or "nf4"'):
        fused_experts(*inputs, w13, w2, **options)
    got, want = fused_experts(*inputs, w13, w2, format="nf4", **options), fused_experts(*inputs, *dense)
    assert (got - want).norm() < 0.25 * want.norm()  # what 4 bits cost
