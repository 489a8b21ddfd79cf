import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")

import moe_compiler
from moe_compiler.ops import lora as lora_ops
from tests.checks.router_fusion import Ops
from tests.corpus import hf_zoo
from tests.corpus.idioms import PlainMlpWithBias, WeightOnInput, WhereIndexAdd
from tests.support.helpers import (
    assert_close_gradients,
    assert_fused_and_same,
    assert_same,
    assert_trains_fused_and_same,
    gradients,
    no_fallback,
)

pytestmark = pytest.mark.usefixtures("shared_analyses")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
stacked_only = pytest.mark.skipif(int(transformers.__version__.split(".")[0]) < 5, reason="needs transformers 5")
STACKED = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def adapt(model, **options):
    torch.manual_seed(2)
    return peft.get_peft_model(model, peft.LoraConfig(r=3, lora_alpha=5, init_lora_weights=False, **options))


def pair(model, first="rewrite", **options):
    original = adapt(copy.deepcopy(model), **options)
    if first == "rewrite":
        moe_compiler.rewrite(model, strict=True)
    model = adapt(model, **options)
    if first == "lora":
        moe_compiler.rewrite(model, strict=True)
    return model, original


def tiny(family):
    model, (input_ids,) = dict(hf_zoo.models())[family]()
    return model.to(DEVICE), input_ids.to(DEVICE)


@pytest.mark.parametrize(
    ("block", "first", "targets"),
    [
        (WhereIndexAdd, "rewrite", ["a", "b", "c", "router"]),
        (WhereIndexAdd, "lora", ["b"]),
        (WeightOnInput, "lora", ["a", "c"]),
        (PlainMlpWithBias, "rewrite", r"experts\.\d\.[02]"),
    ],
)
def test_lora_on_each_experts_linear_layers(block, first, targets):
    model, original = (each.eval() for each in pair(block().to(DEVICE).eval(), first, target_modules=targets))
    x = torch.randn(2, 9, 32, device=DEVICE)
    assert_trains_fused_and_same(model, original, x)
    assert_fused_and_same(model, original, x)
    with model.disable_adapter(), original.disable_adapter():
        assert_fused_and_same(model, original, x)
    model.merge_adapter()
    assert_fused_and_same(model, original, x)


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if not op.is_view and torch.is_tensor(result):
            self.elements = max(self.elements, result.numel())
        return result


@stacked_only
@pytest.mark.parametrize(("family", "first"), [("mixtral", "rewrite"), ("gpt_oss", "lora"), ("llama4", "rewrite")])
def test_lora_on_stacked_weights_builds_no_delta_and_loads_into_the_stock_model(family, first, tmp_path):
    base, input_ids = tiny(family)
    stock, (model, original) = copy.deepcopy(base), pair(base, first, **STACKED)
    assert_trains_fused_and_same(model, original, input_ids)
    with Largest() as largest:
        model(input_ids[:1, :2]).logits.square().sum().backward()
    assert largest.elements < min(
        p.numel() for name, p in stock.named_parameters() if name.endswith("experts.down_proj")
    )

    torch.optim.SGD(model.parameters(), lr=1e-2).step()
    model.save_pretrained(tmp_path)
    assert_fused_and_same(model, peft.PeftModel.from_pretrained(stock, tmp_path), input_ids, tolerance=1e-4)
    assert_fused_and_same(copy.deepcopy(model).merge_and_unload(), model, input_ids, tolerance=1e-4)


@stacked_only
def test_lora_on_stacked_weights_with_so_many_tokens_that_a_kernel_transposes_a_factor():
    base, input_ids = tiny("mixtral")
    assert_trains_fused_and_same(*pair(base, **STACKED), input_ids.repeat(-(-512 // input_ids.numel()), 1))


@stacked_only
def test_lora_compiles_as_one_graph():
    torch.compiler.reset()
    model, original = pair(WhereIndexAdd(experts=3).to(DEVICE), target_modules=["a", "c"])
    x = torch.randn(2, 9, 32, device=DEVICE)
    model.base_model.model.compile(backend="aot_eager", fullgraph=True)
    with no_fallback():
        assert_close_gradients(gradients(model, x), gradients(original, x))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"target_modules": ["a"], "use_dora": True}, "is a variant of LoRA"),
        ({"target_modules": ["experts.1.a"]}, "do not all have the same adapters"),
    ],
)
def test_other_adapters_run_the_original_with_a_warning(options, reason):
    model, original = pair(WhereIndexAdd().to(DEVICE), **options)
    with pytest.warns(UserWarning, match=reason):
        assert_same(model, original, torch.randn(2, 9, 32, device=DEVICE))


def test_several_active_adapters_of_other_ranks_and_layers():
    models = pair(WhereIndexAdd().to(DEVICE), target_modules=["a", "c"])
    for model in models:
        torch.manual_seed(3)
        model.add_adapter("other", peft.LoraConfig(r=20, init_lora_weights=False, target_modules=["a", "b"]))
        model.base_model.set_adapter(["default", "other"])
    assert_trains_fused_and_same(*models, torch.randn(2, 9, 32, device=DEVICE))


@pytest.fixture(params=["inside", "beside"])
def dropout_path(request, monkeypatch):
    """The masks are drawn inside the fused ops where there are kernels. Take either way on any device."""
    monkeypatch.setattr(lora_ops, "why_no_kernels", lambda *_: request.param == "beside")


def seeded_step(model, x, create_graph=False):
    torch.manual_seed(1)
    leaves = [x, *(parameter for parameter in model.parameters() if parameter.requires_grad)]
    y = model(x)
    return y, *torch.autograd.grad(y.square().sum(), leaves, create_graph=create_graph)


@pytest.mark.filterwarnings("ignore:moe-compiler takes second")
def test_gradients_use_the_masks_of_their_forward(dropout_path):
    model, _ = pair(WhereIndexAdd(experts=2).to(DEVICE), target_modules=["a", "b", "c"], lora_dropout=0.5)
    x, step = torch.randn(2, 9, 32, device=DEVICE, requires_grad=True), torch.randn(2, 9, 32, device=DEVICE) * 1e-3
    results = seeded_step(model, x)
    higher, lower = (seeded_step(model, x + each)[0].double().square().sum() for each in (step, -step))
    torch.testing.assert_close((higher - lower) / 2, (results[1] * step).sum().double(), rtol=0.02, atol=0)
    assert_close_gradients(dict(enumerate(seeded_step(model, x, create_graph=True))), dict(enumerate(results)))


def test_dropout_in_a_compiled_model(dropout_path):
    model, _ = pair(WhereIndexAdd(experts=2).to(DEVICE), target_modules=["a", "c"], lora_dropout=0.5)
    x = torch.randn(2, 9, 32, device=DEVICE, requires_grad=True)
    with no_fallback():
        want = seeded_step(model, x)
        got = seeded_step(torch.compile(model, backend="aot_eager", fullgraph=True), x)
        compiled = torch.compile(model, fullgraph=True)
        assert torch.equal(seeded_step(compiled, x)[1], seeded_step(compiled, x)[1])
        assert not torch.equal(compiled(x), compiled(x))
    assert_close_gradients(dict(enumerate(got)), dict(enumerate(want)))


def test_dropout_has_torchs_distribution_and_follows_its_seed(dropout_path):
    model, original = pair(WhereIndexAdd(experts=2).to(DEVICE), target_modules=["a", "b", "c"], lora_dropout=0.3)
    x = torch.randn(1, 1, 32, device=DEVICE).repeat(1, 8000, 1).requires_grad_()
    with no_fallback():
        got, want = model(x)[0], original(x)[0]
        assert (got.mean(0) - want.mean(0)).norm() < 0.05 * want.std(0).norm()
        assert (got.std(0) - want.std(0)).norm() < 0.05 * want.std(0).norm()
        results = []
        for run in (model, lambda x: checkpoint(model, x, use_reentrant=False)):
            torch.manual_seed(1)
            results.append([y := run(x), *torch.autograd.grad(y.square().sum(), x)])
        torch.testing.assert_close(*results, rtol=0, atol=0)
        assert not torch.equal(model(x), y)
    assert_fused_and_same(model.eval(), original.eval(), x.detach()[:, :3])


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
def test_each_replay_of_a_cuda_graph_draws_new_masks():
    model, _ = pair(WhereIndexAdd().to(DEVICE), target_modules=["a", "c"], lora_dropout=0.3)
    x, graph = torch.randn(1, 9, 32, device=DEVICE), torch.cuda.CUDAGraph()
    with no_fallback(), torch.no_grad():
        model(x)
        with torch.cuda.graph(graph):
            y = model(x)
    graph.replay()
    first = y.clone()
    graph.replay()
    assert not torch.equal(first, y)


def small_gradients(model, x):
    model(x).backward(x * 1e-4)
    return torch.cat([p.grad.flatten() for name, p in model.named_parameters() if "lora_A" in name])


@pytest.mark.parametrize("block", [WhereIndexAdd, WeightOnInput])
def test_small_gradients_of_fp32_adapters_survive_over_fp16_weights(block):
    models = pair(block().to(DEVICE).half(), target_modules=["a", "b", "c"])
    for model in models:
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.data = parameter.sign() * 1e-4
    x = torch.randn(2, 64, 32, device=DEVICE).half()
    with no_fallback():
        got, want = (small_gradients(model, x) for model in models)
    assert (got - want).norm() < 0.02 * want.norm()


def test_fp32_adapters_over_bf16_weights_run_inside_the_kernels():
    model, _ = pair(WhereIndexAdd().to(DEVICE).bfloat16(), target_modules=["a", "c"])
    with Ops() as ops:
        small_gradients(model, torch.randn(2, 9, 32, device=DEVICE).bfloat16())
    assert "up_backward" in ops.names and "grouped_gemm" not in ops.names


@pytest.mark.parametrize("block", [WhereIndexAdd, WeightOnInput])
def test_a_residual_in_place_around_lora(block):
    x, results = torch.randn(2, 9, 32, device=DEVICE, requires_grad=True), []
    for model in pair(block().to(DEVICE), target_modules=["a", "c"]):
        h = x.clone()
        with no_fallback():
            h += model(h)
        leaves = [x, *(parameter for parameter in model.parameters() if parameter.requires_grad)]
        results.append(dict(enumerate(torch.autograd.grad(h.square().sum(), leaves))))
    assert_close_gradients(*results)
