"""PEFT's LoRA on quantised experts, against the same adapters on the weights that the codes stand for."""

import copy
import pickle

import pytest
import torch

peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers", minversion="5.17")

import moe_compiler
from moe_compiler.lowering.ir.block import BlockSpec
from moe_compiler.quantization import convert
from moe_compiler.stores import store_of
from tests.corpus.idioms import WhereIndexAdd
from tests.support.checkpoints import TOKENS, assert_same_logits, logits, tiny, write_checkpoint

pytestmark = pytest.mark.usefixtures("shared_analyses")

STACKED = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


@pytest.fixture(autouse=True)
def strict(monkeypatch):
    monkeypatch.setenv("MOE_COMPILER_STRICT", "1")


def adapt(model, **options):
    torch.manual_seed(2)
    return peft.get_peft_model(
        model, peft.LoraConfig(**{"r": 3, "lora_alpha": 5, "init_lora_weights": False} | options)
    )


def round_like(plain, format):
    """Give a 16-bit model the weights that it would have if it were quantised."""
    moe_compiler.quantize(quantised := copy.deepcopy(plain), format)
    for path, block in quantised.named_modules():
        if store := store_of(block):
            tensors = [plain.get_submodule(path).get_parameter(name) for name in store.names]
            convert.expand_into(BlockSpec.parse(store.spec), tensors, store.stored(), store.form)
    return plain


def assert_same_gradients(model, original, loss=lambda each: each(TOKENS, labels=TOKENS).loss):
    gradients = []
    for each in (model, original):
        trained = {name: parameter for name, parameter in each.named_parameters() if parameter.requires_grad}
        gradients.append(dict(zip(trained, torch.autograd.grad(loss(each), list(trained.values())), strict=True)))
    assert gradients[0].keys() == gradients[1].keys() and any("experts" in name for name in gradients[0])
    for name, want in gradients[1].items():
        assert (gradients[0][name] - want).norm() <= 1e-4 * want.norm(), name


def test_all_linear_trains_on_a_loaded_checkpoint_and_its_adapter_loads_into_the_stock_model(tmp_path):
    plain = write_checkpoint(tmp_path, tiny(), "awq")
    model = adapt(moe_compiler.from_pretrained(tmp_path), target_modules="all-linear")
    assert_same_gradients(model, adapt(copy.deepcopy(plain), target_modules="all-linear"))
    with model.disable_adapter():
        assert_same_logits(model, plain)
    model.save_pretrained(tmp_path / "adapter")
    assert_same_logits(model, peft.PeftModel.from_pretrained(plain, tmp_path / "adapter"))
    with pytest.raises(ValueError, match="has adapters"):
        model.get_base_model().save_pretrained(tmp_path / "refused")
    assert_same_logits(
        model, peft.PeftModel.from_pretrained(moe_compiler.from_pretrained(tmp_path), tmp_path / "adapter")
    )


def test_adapters_that_come_before_quantising_with_interleaved_and_transposed_weights():
    model = adapt(plain := tiny("gpt_oss", 64, 32), **STACKED)
    original = adapt(round_like(copy.deepcopy(model).unload(), "mxfp4"), **STACKED)
    assert [block.format for block in moe_compiler.quantize(model, "mxfp4").fused] == ["mxfp4"]
    assert_same_gradients(model, original)
    assert not any(parameter.dim() == 3 and parameter.is_floating_point() for parameter in plain.parameters())
    assert torch.equal(logits(pickle.loads(pickle.dumps(model))), logits(model))


@pytest.mark.parametrize("first", ["quantize", "lora"])
def test_adapters_on_each_experts_linear_layers(first):
    model, x = WhereIndexAdd().eval(), torch.randn(2, 9, 32)
    original = adapt(round_like(copy.deepcopy(model), "nf4"), target_modules=["a", "c"])
    model = adapt(model, target_modules=["a", "c"]) if first == "lora" else model
    assert moe_compiler.quantize(model, "nf4").fused
    model = adapt(model, target_modules=["a", "c"]) if first == "quantize" else model
    assert_same_gradients(model, original, lambda each: each(x).square().sum())


def test_prepare_model_for_kbit_training_with_checkpointing_and_autocast():
    model = tiny(hidden=64, inner=32).bfloat16()
    moe_compiler.quantize(model, "int4")
    before = logits(model)
    model = adapt(peft.prepare_model_for_kbit_training(model), **STACKED, init_lora_weights=True)
    assert (logits(model) - before).norm() < 2e-2 * before.norm()
    model.train().gradient_checkpointing_enable()
    optimizer, losses = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 1e-2), []
    for _ in range(3):
        with torch.autocast("cpu", torch.bfloat16):
            losses.append(model(TOKENS, labels=TOKENS).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[2] < losses[1] < losses[0]


@pytest.mark.parametrize("init", ["pissa", "olora"])
def test_an_initialisation_that_rewrites_the_weights_is_refused_and_changes_nothing(init):
    moe_compiler.quantize(model := WhereIndexAdd().eval(), "int8")
    before = model(x := torch.randn(1, 4, 32))
    with pytest.raises(RuntimeError, match="rewrites experts' weights that are quantised"):
        adapt(model, target_modules=["router", "a"], init_lora_weights=init)
    assert torch.equal(model(x), before) and type(model.router) is torch.nn.Linear and model.router.weight.requires_grad
