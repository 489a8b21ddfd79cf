"""Quantised checkpoints: loading them packed, saving them, and experts that other libraries have loaded."""

import json
from unittest import mock

import pytest
import torch

transformers = pytest.importorskip("transformers", minversion="5.17")

import moe_compiler
from moe_compiler.checkpoints import files
from moe_compiler.huggingface import loading
from moe_compiler.offline.command import main
from tests.support.checkpoints import LAYOUTS, TOKENS, assert_same_logits, logits, tiny, write_checkpoint

pytestmark = pytest.mark.usefixtures("shared_analyses")

stock_load = transformers.AutoModelForCausalLM.from_pretrained
EXPERT = "model.layers.0.mlp.experts.2.up_proj"


@pytest.fixture(autouse=True)
def strict(monkeypatch):
    monkeypatch.setenv("MOE_COMPILER_STRICT", "1")


def formats_of(model):
    return [module.form.name for module in model.modules() if hasattr(module, "form")]


@pytest.mark.parametrize(
    ("layout", "family", "inner", "stock"),
    [
        ("fp8", "qwen3_moe", 128, "same"),
        ("fp8", "granitemoe", 128, "fails"),
        ("fp8_bf16_scales", "mixtral", 192, "fails"),
        ("gpt_oss", "gpt_oss", 64, "same"),
        ("int4", "mixtral", 64, "same"),
        ("modelopt", "qwen3_moe", 32, "fails"),
        ("nf4", "qwen3_moe", 32, "fails"),
    ],
)
def test_a_checkpoint_loads_packed_and_is_saved_as_a_standard_one(layout, family, inner, stock, tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "_has", lambda package: False)
    plain = write_checkpoint(tmp_path, tiny(family, inner=inner), layout, shards=1 + (family == "mixtral"))
    model = moe_compiler.from_pretrained(tmp_path)
    assert formats_of(model) == ["fp8_group" if inner == 192 else LAYOUTS[layout][0]]
    assert not any(each.dim() == 3 and each.dtype == torch.float32 and each.shape[1] > 8 for each in model.parameters())
    assert_same_logits(model, plain, 1e-5)
    model.save_pretrained(saved := tmp_path / "saved", max_shard_size="200kB")
    assert not hasattr(model.config, "quantization_config")
    assert_same_logits(moe_compiler.from_pretrained(saved), plain, 1e-5)
    if stock == "fails":
        with pytest.raises((RuntimeError, ImportError, IndexError, ValueError)):
            logits(stock_load(saved))
    elif not torch.cuda.is_available():  # there, it needs kernels from the Hub
        pytest.importorskip("compressed_tensors" if layout == "int4" else "accelerate")
        assert_same_logits(stock_load(saved), plain, 1e-5 if layout == "fp8" else 1e-2)  # it expands into 16 bits


def test_a_checkpoints_own_format_can_be_named_to_choose_its_activations(tmp_path):
    plain = write_checkpoint(tmp_path, tiny("gpt_oss", inner=64), "gpt_oss")
    model = moe_compiler.from_pretrained(tmp_path, quantize="mxfp4", activations="fp8")
    assert [module.form.quantizes_tokens for module in model.modules() if hasattr(module, "form")] == [True]
    model.save_pretrained(tmp_path / "saved")
    assert_same_logits(moe_compiler.from_pretrained(tmp_path / "saved"), plain, 1e-5)
    with pytest.raises(ValueError, match="is quantised already, as mxfp4"):
        moe_compiler.from_pretrained(tmp_path, quantize="int4")


@pytest.mark.parametrize(("family", "format", "inner"), [("gpt_oss", "nf4", 64), ("qwen3_moe", "fp8_block", 96)])
def test_quantising_while_loading_equals_quantising_afterwards(family, format, inner, tmp_path):
    (model := tiny(family, 64, inner)).save_pretrained(tmp_path)
    loaded = moe_compiler.from_pretrained(tmp_path, format, attn_implementation="eager", use_cache=False)
    assert (loaded.config._attn_implementation, loaded.config.use_cache) == ("eager", False)
    assert loaded.name_or_path == str(tmp_path)
    moe_compiler.quantize(model, format)
    model.save_pretrained(tmp_path / "saved")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert_same_logits(moe_compiler.from_pretrained(tmp_path / "saved"), model, 1e-6)


def _setting(**settings):
    return lambda tensors, config: config["quantization_config"].update(settings)


def _tensor(key, change):
    return lambda tensors, config: tensors.update({key: change(tensors.get(key))})


def _without(prefix):
    return lambda tensors, config: [tensors.pop(key) for key in list(tensors) if key.startswith(prefix)]


@pytest.mark.parametrize(
    ("layout", "change", "message"),
    [
        ("gptq", _setting(desc_act=True), "desc_act=True is not supported"),
        ("gptq", _without(f"{EXPERT}."), rf"{EXPERT}\.weight is missing"),
        ("fp8", _without(f"{EXPERT}.weight_scale_inv"), rf"{EXPERT}\.weight_scale_inv is missing"),
        ("int4", _tensor(f"{EXPERT}.weight_scale", lambda it: it[:5]), r"weight_scale has shape \[5, 2\]"),
        ("int4", _tensor(f"{EXPERT}.weight_g_idx", lambda _: torch.zeros(64)), "weight_g_idx may change what"),
    ],
)
def test_what_cannot_be_read_is_refused_before_any_weight_is(layout, change, message, tmp_path):
    write_checkpoint(tmp_path, tiny(hidden=64, inner=64), layout, change=change)
    read = files.Lazy.__getitem__

    def read_only_sizes(entry, index):
        assert entry.shape.numel() <= 2
        return read(entry, index)

    with mock.patch.object(files.Lazy, "__getitem__", read_only_sizes), pytest.raises(ValueError, match=message):
        moe_compiler.from_pretrained(tmp_path)


def test_scales_are_not_dropped_for_lack_of_a_config(tmp_path):
    write_checkpoint(tmp_path, tiny(hidden=32, inner=32), "fp8", change=lambda _, it: it.pop("quantization_config"))
    with pytest.raises(ValueError, match="has no quantization_config"):
        moe_compiler.from_pretrained(tmp_path)


def test_a_16_bit_checkpoint_is_fused_and_never_gets_random_experts(tmp_path):
    model = tiny("granitemoe", 32, 32)
    model.save_pretrained(tmp_path)
    assert_same_logits(loaded := moe_compiler.from_pretrained(tmp_path), model)
    assert [block.fused for block in moe_compiler.status(loaded).values()] == [1]
    with pytest.raises(ValueError, match="cannot be offloaded"):
        moe_compiler.from_pretrained(tmp_path, "int4", device_map={"": "disk"})
    model.save_pretrained(tmp_path, state_dict={k: v for k, v in model.state_dict().items() if "down_proj" not in k})
    for format in (None, "int4"):
        with pytest.raises(ValueError, match=r"experts\.down_proj is missing"):
            moe_compiler.from_pretrained(tmp_path, format)


def test_rewrite_takes_the_fp8_experts_of_transformers(tmp_path):
    pytest.importorskip("accelerate")
    only_experts = _setting(modules_to_not_convert=["lm_head", ".*self_attn"])
    plain = write_checkpoint(tmp_path, tiny(num_hidden_layers=2), "fp8", change=only_experts, others=False)
    with mock.patch("transformers.quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer.validate_environment"):
        model = stock_load(tmp_path)  # which would expand them on a CPU
    assert [block.format for block in moe_compiler.explain(model).fused] == ["fp8_block"] * 2 and not formats_of(model)
    moe_compiler.rewrite(model, strict=True)
    assert_same_logits(model, plain, 1e-5)
    model.save_pretrained(tmp_path / "saved")
    assert_same_logits(moe_compiler.from_pretrained(tmp_path / "saved"), plain, 1e-5)


def test_other_layers_are_left_to_bitsandbytes(tmp_path):
    bnb = pytest.importorskip("bitsandbytes")
    plain = write_checkpoint(tmp_path, tiny(hidden=64, inner=64), "nf4")
    model = moe_compiler.from_pretrained(tmp_path, device_map="cpu")
    model.save_pretrained(tmp_path / "saved")
    for each in (model, moe_compiler.from_pretrained(tmp_path / "saved", device_map="cpu")):
        assert isinstance(each.model.layers[0].self_attn.q_proj, bnb.nn.Linear4bit) and formats_of(each) == ["nf4"]
        assert_same_logits(each, plain, 1e-2)  # its CPU matmul is in bf16


def test_a_compressed_tensors_model_that_has_run_can_be_explained(tmp_path):
    pytest.importorskip("compressed_tensors")
    attention = _setting(ignore=["lm_head", "re:.*[kvo]_proj"])
    write_checkpoint(tmp_path, tiny(hidden=64, inner=64), "int4", change=attention)
    (model := stock_load(tmp_path, dtype=torch.float16))(TOKENS)
    assert "quantised with compressed-tensors" in moe_compiler.explain(model).declined[0].reason


def test_the_command_goes_by_the_quantization_config(tmp_path, capsys):
    def run(*arguments):
        status = main([*arguments, "--json"])
        captured = capsys.readouterr()
        return status, json.loads(captured.out) if captured.out else captured.err

    tiny(hidden=128, inner=128).config.save_pretrained(tmp_path)
    block = run("explain", str(tmp_path), "--quantize", "mxfp4")[1]["fused"][0]
    assert (block["format"], block["bytes"]) == ("mxfp4", 4 * 3 * 128 * 128 * 17 // 32)
    config = json.loads((tmp_path / "config.json").read_text()) | {"quantization_config": LAYOUTS["nvfp4"][2]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    status, data = run("bench", str(tmp_path), "--tokens", "3")
    assert (status, data["fused"][0]["format"], data["timings"][0]["ok"]) == (0, "nvfp4", True)
    assert run("dump", str(tmp_path), "--tokens", "1", "--out", str(tmp_path / "out"))[0] == 0
    assert "global_scales" in next((tmp_path / "out").glob("*/kernels_1.py")).read_text()
    assert "is quantised already" in run("explain", str(tmp_path), "--quantize", "int4")[1]


def test_zero_points_for_a_single_group_are_saved(tmp_path):
    plain = write_checkpoint(tmp_path, tiny(hidden=32, inner=32), "int4_zeros", others=False)
    moe_compiler.from_pretrained(tmp_path).save_pretrained(tmp_path / "saved")
    assert_same_logits(moe_compiler.from_pretrained(tmp_path / "saved"), plain)
