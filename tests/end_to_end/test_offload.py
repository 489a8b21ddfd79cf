"""An offloaded model is an ordinary model: it loads, saves, copies, trains adapters and is restored.

The cache's own tests are in tests/checks/cache.py. Without a GPU they need Triton's interpreter, and a process.
"""

import copy
import io
import json
import os
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict

import moe_compiler
from moe_compiler.offline.command import main
from moe_compiler.runtime.offload import budget
from tests.corpus import plain
from tests.end_to_end.test_distributed import run_ranks
from tests.support.forks import run_interpreted
from tests.support.helpers import assert_same, no_fallback
from tests.support.offloading import DEVICE, Layers, Listed, Stacked, Transposed, assert_same_bits, call, resident

transformers = pytest.importorskip("transformers", "5.17")
peft = pytest.importorskip("peft")

from tests.support import checkpoints
from tests.support.checkpoints import TOKENS, logits, tiny

pytestmark = pytest.mark.usefixtures("shared_analyses")
FP32 = torch.float32


def test_the_cache_in_the_interpreter():
    file = Path(__file__).parents[1] / "checks/cache.py"
    run_interpreted("-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", file)


def offload(model, cache_bytes="1MiB"):
    example = call(model, 5, FP32) if isinstance(model, Layers) else None
    with no_fallback():
        assert moe_compiler.offload(model, DEVICE, cache_bytes, example_inputs=example).fused
    return model


def assert_equal_states(model, other):
    ours, theirs = model.state_dict(), other.state_dict()
    assert ours.keys() == theirs.keys()
    for key, tensor in ours.items():
        assert tensor.dtype == theirs[key].dtype and torch.equal(tensor.cpu().float(), theirs[key].cpu().float()), key


@pytest.mark.parametrize(("kind", "format"), [(Transposed, None), (Listed, None), (Transposed, "int4")])
def test_state_dicts_pickles_and_restore(kind, format):
    model = resident(kind, FP32, format)
    other, arguments = offload(copy.deepcopy(model)), call(model, 3, FP32)
    assert_equal_states(model, other)
    assert get_model_state_dict(other).keys() == model.state_dict().keys()
    assert set(other.load_state_dict({}, strict=False).missing_keys) == other.state_dict().keys()
    torch.save(other, file := io.BytesIO())
    unpickled = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for each in (other, unpickled):
        assert_same_bits(model, each, *arguments)
    moe_compiler.restore(model), moe_compiler.restore(other)
    assert_equal_states(model, other)
    assert_same_bits(model, other, *arguments)
    assert type(other.blocks[0]) is kind and repr(other) == repr(model)
    assert [each.requires_grad for each in other.parameters()] == [each.requires_grad for each in model.parameters()]


def test_a_call_that_cannot_be_fused_runs_the_loop_and_still_refuses_to_train():
    original = plain.Block().to(DEVICE)
    model, x = offload(copy.deepcopy(original)), plain.tokens().to(DEVICE)
    model.experts[1].register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="runs the original"):
        assert_same(model, original, x)
    with pytest.raises(RuntimeError, match="offloaded experts cannot be trained"):
        model(x).sum().backward()


def test_training_the_offloaded_weights_raises_and_all_else_trains():
    original = plain.Block().to(DEVICE)
    model, x = offload(copy.deepcopy(original)), plain.tokens().to(DEVICE).requires_grad_()
    got, want = (torch.autograd.grad(each(x).square().sum(), [x, each.router.weight]) for each in (model, original))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)
    with pytest.raises(RuntimeError, match="offloaded experts cannot be trained: add LoRA"):
        model(x).sum().backward()
    with pytest.raises(RuntimeError, match="is offloaded, and has no gradient"):
        model.experts[0][0].weight.requires_grad_()
    model.requires_grad_(False).router.requires_grad_()
    model(x).sum().backward()
    moe_compiler.restore(model)
    assert not model.experts[0][0].weight.requires_grad


def test_experts_that_cannot_be_copied_apart_stay_on_the_device():
    model = Layers()
    model.blocks[1].down = nn.Parameter(model.blocks[1].down.detach().transpose(0, 1).contiguous().transpose(0, 1))
    original, arguments = copy.deepcopy(model).to(DEVICE), call(model, 5, FP32, device="cpu")
    with pytest.warns(UserWarning, match="interleaved in memory"):
        report = moe_compiler.offload(model, DEVICE, example_inputs=arguments)
    assert [each.path for each in report.fused] == ["blocks.0"]
    assert_same(model, original, *(each.to(DEVICE) for each in arguments))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"cache_bytes": "9 kB"}, ValueError, "9.00 kB is too small for one token.* 49.15 kB.* at least 49152"),
        ({"cache_bytes": "47.9KiB"}, ValueError, "too small for one token"),
        ({"cache_bytes": "lots"}, ValueError, "cache_bytes: expected a size such as"),
        ({"cache_bytes": 0.5}, TypeError, "cache_bytes: expected an integer"),
        ({"cache_bytes": -1}, ValueError, "not negative"),
        ({"device": "cuda:99"}, ValueError, "there is no cuda:99"),
        ({"device": "meta"}, ValueError, "not on meta"),
        ({"device": "auto"}, ValueError, "expected one device"),
        ({"host": 300_000}, ValueError, "needs 589.82 kB of host memory.* would fit"),
    ],
)
def test_bad_arguments_and_short_memory_are_refused_and_move_nothing(options, error, message, monkeypatch):
    model, options = Layers(Stacked), {"device": DEVICE} | options
    parameters = dict(model.named_parameters())
    if host := options.pop("host", None):  # with the 393 kB that the experts give back
        monkeypatch.setattr(budget, "available_host_bytes", lambda: host - 393_216)
    with pytest.raises(error, match=message):
        moe_compiler.offload(model, **options, example_inputs=call(model, 5, FP32, device="cpu"))
    assert all(each is parameters[name] and each.is_cpu for name, each in model.named_parameters())


def test_models_with_no_experts_or_no_weights_are_refused():
    with pytest.raises(ValueError, match="nothing to offload"):
        moe_compiler.offload(nn.Linear(4, 4), DEVICE)
    with pytest.raises(ValueError, match="meta device"):
        moe_compiler.offload(plain.Block().to("meta"), DEVICE)
    with pytest.raises(ValueError, match="offloaded already"):
        moe_compiler.quantize(offload(plain.Block()), "int8")


def test_the_host_memory_that_is_available_is_known():
    assert 0 < budget.available_host_bytes() <= os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def load(folder, **options):
    with no_fallback():
        return moe_compiler.from_pretrained(folder, device_map=DEVICE, **options)


def is_offloaded(model):
    return all(layer.mlp.experts.fused_weights.description == "offloaded" for layer in model.model.layers)


@pytest.mark.parametrize(
    ("family", "layout", "options"),
    [
        ("gpt_oss", "gpt_oss", {}),
        ("gpt_oss", None, {"dtype": torch.bfloat16}),
        ("mixtral", None, {}),
        ("qwen3_moe", None, {"quantize": "nf4"}),
        ("qwen3_moe", "awq", {}),
        ("qwen3_moe", "nvfp4", {}),
    ],
)
def test_a_checkpoint_loads_offloaded_and_saves_as_the_resident_model_does(family, layout, options, tmp_path):
    source = tiny(family, num_hidden_layers=2)
    checkpoints.write_checkpoint(tmp_path, source, layout) if layout else source.save_pretrained(tmp_path)
    model, other = load(tmp_path, **options), load(tmp_path, offload=True, cache_bytes="1MiB", **options)
    assert is_offloaded(other) and other.num_parameters() == model.num_parameters()
    assert torch.equal(logits(other), logits(model))
    tokens = (each.generate(TOKENS.to(DEVICE), max_new_tokens=4, do_sample=False) for each in (model, other))
    assert torch.equal(*tokens)
    for name, each in [("resident", model), ("offloaded", other)]:
        each.save_pretrained(tmp_path / name)
    for file in ("model.safetensors", "config.json"):
        assert (tmp_path / "resident" / file).read_bytes() == (tmp_path / "offloaded" / file).read_bytes()


def test_from_pretrained_refuses_before_it_reads_a_weight(tmp_path, monkeypatch):
    tiny().save_pretrained(tmp_path)
    monkeypatch.setattr("moe_compiler.checkpoints.files.Lazy.__getitem__", None)
    with pytest.raises(ValueError, match="too small for one token"):
        load(tmp_path, offload=True, cache_bytes=1000)
    with pytest.raises(ValueError, match="cache_bytes: expected only with"):
        load(tmp_path, cache_bytes="1GiB")
    with pytest.raises(ValueError, match="device_map: expected one device"):
        moe_compiler.from_pretrained(tmp_path, offload=True, device_map="balanced")
    monkeypatch.setattr(budget, "available_host_bytes", lambda: 1000)
    with pytest.raises(ValueError, match="of host memory"):
        load(tmp_path, offload=True)


@pytest.mark.parametrize("options", [{}, {"quantize": "int8"}])
def test_a_model_that_does_not_fit_is_offloaded_by_itself(options, tmp_path, monkeypatch):
    tiny().save_pretrained(tmp_path)
    want, placement = logits(load(tmp_path, **options)), "moe_compiler.huggingface.placement"
    if DEVICE == "cpu":  # it stands for a GPU
        monkeypatch.setattr(f"{placement}._rooms", lambda limits: {torch.device("cpu"): limits[0]})
        monkeypatch.setattr(f"{placement}.why_no_kernels", lambda *_: None)
    with pytest.warns(UserWarning, match="keeps this model's experts, .* in host memory"):
        model = moe_compiler.from_pretrained(
            tmp_path, device_map="auto", max_memory={0: 400_000}, cache_bytes="1MB", **options
        )
    assert is_offloaded(model) and torch.equal(logits(model), want)


@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_lora_trains_under_trainer_as_on_the_resident_model_and_loads_again(quantize, tmp_path):
    tiny(num_hidden_layers=2).save_pretrained(tmp_path)
    results, experts = [], ["experts.gate_up_proj", "experts.down_proj"]
    for options in ({}, {"offload": True, "cache_bytes": "1MiB"}):
        model = load(tmp_path, quantize=quantize, **options)
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj"], target_parameters=experts))
        settings = transformers.TrainingArguments(
            tmp_path / "run", max_steps=2, learning_rate=1e-2, gradient_checkpointing=True, save_strategy="no"
        )
        data = [{"input_ids": TOKENS[0], "labels": TOKENS[0]}] * 2
        with no_fallback():
            transformers.Trainer(model, settings, train_dataset=data).train()
        results.append(logits(model.eval()))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
    model.save_pretrained(tmp_path / "adapter")
    loaded = load(tmp_path / "adapter", quantize=quantize, offload=True, cache_bytes="1MiB")
    torch.testing.assert_close(logits(loaded), results[1], rtol=1e-4, atol=1e-5)


def test_two_ranks_start_from_the_first_ones_experts_and_train_lora_alike(tmp_path):
    run_ranks(2, tmp_path, ["lora"], "tests.support.offloaded_ranks")


def test_explain_gives_the_memory_from_a_config(tmp_path, capsys):
    """GPT-OSS-120B has 2.13 billion weights outside its experts, and 13.5 MB for each of 36 x 128 experts."""
    transformers.GptOssConfig(quantization_config={"quant_method": "mxfp4"}).save_pretrained(tmp_path)
    assert main(["explain", str(tmp_path), "--json"]) == 0
    figures = {name: size / 1e9 for name, size in json.loads(capsys.readouterr().out)["memory"].items()}
    assert figures == pytest.approx({"resident_gpu": 66.6, "offloaded_gpu": 7.8, "offloaded_host": 62.4}, abs=0.1)
