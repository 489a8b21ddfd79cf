"""`from_pretrained` loads what exporters write: releases' configs and keys at tiny sizes, classes, adapters, files."""

import json
import re
import warnings
from pathlib import Path

import pytest
import torch

transformers = pytest.importorskip("transformers", minversion="5.17")

from safetensors.torch import load_file, save_file

import moe_compiler
from moe_compiler.analysis import callers
from moe_compiler.checkpoints.classes import own_class
from moe_compiler.checkpoints.readers import reader_for
from moe_compiler.checkpoints.schemes import scheme_of
from moe_compiler.checkpoints.source import Checkpoint
from moe_compiler.huggingface import loading
from tests.support import checkpoints
from tests.support.checkpoints import (
    LAYOUTS,
    SIZES,
    assert_same_logits,
    compressed,
    fp8,
    gptq,
    logits,
    nf4,
    randomised,
    tiny,
    write_encoded,
)

pytestmark = pytest.mark.usefixtures("shared_analyses")

EXPERTS, ATTENTION = r"experts\.\d+\.\w+\.weight$", r"self_attn\.[qkvo]_proj\.weight$"
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
MIXED = NVFP4 | {"quant_algo": "MIXED_PRECISION"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}
AUTO_ROUND = GPTQ | {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq", "data_type": "int"}
nvfp4, fp8_by_tensor = checkpoints.nvfp4(divides=False), fp8(block=(0, 0), suffix="_scale", flat=True)
CausalLM = transformers.AutoModelForCausalLM


@pytest.fixture(autouse=True)
def strict_and_quick(monkeypatch):
    """Tracing the modules around each block would take much of these tests' time, and has tests of its own."""
    monkeypatch.setenv("MOE_COMPILER_STRICT", "1")
    monkeypatch.setattr(callers, "is_near", lambda *_: False)
    torch.manual_seed(0)


def formats_of(model):
    return [module.form.name for module in model.modules() if hasattr(module, "form")]


def assert_loads(folder, encoders, settings, model=None):
    plain = write_encoded(folder, model or tiny(), encoders, quantization_config=settings)
    assert_same_logits(loaded := moe_compiler.from_pretrained(folder), plain)
    assert formats_of(loaded)
    return loaded


def assert_reads(encode, settings):
    tensors, weights = encode("layer.weight", torch.Size((128, 256)))
    scheme = scheme_of(settings)
    reader = reader_for(tensors, "layer.weight", scheme)(tensors, "layer.weight", scheme)
    torch.testing.assert_close(reader.weights(None), weights.float())


# Classes


@pytest.fixture(scope="module")
def kimi(tmp_path_factory):
    """Kimi-K2.5 in NVFP4, as it loads, with the warnings. transformers' class is Kimi_K25ForConditionalGeneration."""
    torch.manual_seed(0)
    text = SIZES | {"model_type": "deepseek_v3", "hidden_size": 64, "first_k_dense_replace": 0, "kv_lora_rank": 32}
    text |= {"moe_intermediate_size": 32, "n_routed_experts": 4, "num_experts_per_tok": 2, "q_lora_rank": 32}
    text |= {"n_group": 1, "topk_group": 1, "pad_token_id": 0}
    vision = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model("kimi_k25", text_config=text, vision_config=vision)
    model = randomised(transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32))
    settings = {"architectures": ["KimiK25ForConditionalGeneration"], "quantization_config": NVFP4}
    plain = write_encoded(folder := tmp_path_factory.mktemp("kimi"), model, {EXPERTS: nvfp4}, **settings)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return moe_compiler.from_pretrained(folder), plain, [str(each.message) for each in caught]


def test_a_release_that_spells_its_class_otherwise_keeps_its_head(kimi):
    loaded, plain, _ = kimi
    assert type(loaded) is type(plain)
    assert_same_logits(loaded, plain)


def test_a_vision_towers_embedding_is_not_reported_as_experts_left_unquantised(kimi):
    assert not [message for message in kimi[2] if "moe-compiler" in message]


@pytest.mark.parametrize(
    ("family", "name", "expected"),
    [
        ("step3p7", "Step3p7FlashForCausalLM", "AutoModelForImageTextToText"),
        ("qwen3_5_moe", "OtherForConditionalGeneration", "AutoModelForImageTextToText"),
        ("qwen3_moe", "OtherForSequenceClassification", "AutoModelForSequenceClassification"),
        ("qwen3_moe", "Qwen3MoeModel", "Qwen3MoeModel"),
        ("qwen3_moe", None, "AutoModelForCausalLM"),
    ],
)
def test_the_class_has_the_head_that_the_config_names(family, name, expected):
    config = transformers.AutoConfig.for_model(family, architectures=name and [name])
    assert own_class(config).__name__ == expected


def test_an_unknown_head_is_refused_and_auto_class_chooses_another(tmp_path):
    write_encoded(tmp_path, model := tiny(hidden=32, inner=32), {}, architectures=["Qwen3MoeForReward"])
    with pytest.raises(ValueError, match=r"no Qwen3MoeForReward .* `auto_class`"):
        moe_compiler.from_pretrained(tmp_path, "int8")
    with pytest.raises(TypeError, match="auto_class: expected a class"):
        moe_compiler.from_pretrained(tmp_path, auto_class="AutoModel")
    auto_class = transformers.AutoModelForSequenceClassification
    classifier = moe_compiler.from_pretrained(tmp_path, "int8", auto_class=auto_class, num_labels=3)
    assert formats_of(classifier) == ["int8"] and logits(classifier).shape == (1, 3)
    assert logits(classifier).isfinite().all() and classifier.score.weight.std() > 0
    model.model.save_pretrained(tmp_path / "headless")
    with pytest.raises(ValueError, match=r"lm_head\.weight is missing"):
        moe_compiler.from_pretrained(tmp_path / "headless", "int8", auto_class=CausalLM)


# Adapters


def tuned(model):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=["q_proj"], target_parameters=STACKS, task_type="CAUSAL_LM")
    model = peft.get_peft_model(model, config)
    for parameter in (each for each in model.parameters() if each.requires_grad):
        torch.nn.init.normal_(parameter, std=0.1)
    return model.eval()


def test_from_pretrained_takes_an_adapters_folder(tmp_path):
    tiny(hidden=32, inner=32).save_pretrained(tmp_path / "base")
    (model := tuned(CausalLM.from_pretrained(tmp_path / "base"))).save_pretrained(tmp_path / "adapter")
    assert_same_logits(loaded := moe_compiler.from_pretrained(tmp_path / "adapter", adapter_name="mine"), model)
    assert loaded.active_adapters() == ["mine"]
    assert [block.fused for block in moe_compiler.status(loaded).values()] == [1]


def test_an_adapter_reaches_the_model_that_transformers_loads(tmp_path):
    """Qwen3.5's checkpoints have a vision tower, and its causal LM has none, so their layers' paths differ."""
    peft = pytest.importorskip("peft")
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]}
    text = SIZES | {"hidden_size": 64, "layer_types": ["full_attention"], "head_dim": 32, "rope_parameters": rope}
    text |= {"num_experts": 4, "num_experts_per_tok": 2}
    text |= {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
    whole = transformers.Qwen3_5MoeForConditionalGeneration
    whole(transformers.Qwen3_5MoeConfig(text_config=text, vision_config=vision)).save_pretrained(tmp_path / "base")
    model = tuned(moe_compiler.from_pretrained(tmp_path / "base", "int8", auto_class=CausalLM))
    model.save_pretrained(adapter := tmp_path / "adapter")
    stock = peft.PeftModel.from_pretrained(CausalLM.from_pretrained(tmp_path / "base"), adapter)
    assert_same_logits(stock.merge_and_unload(), model, 1e-2)  # but for int8's rounding
    assert_same_logits(loaded := moe_compiler.from_pretrained(adapter, "int8"), model)
    assert type(loaded) is transformers.Qwen3_5MoeForCausalLM and formats_of(loaded) == ["int8"]
    with pytest.raises(ValueError, match="does not fit Qwen3_5MoeForConditionalGeneration"):
        moe_compiler.from_pretrained(adapter, auto_class=whole)


# Files and options


def test_quantize_takes_a_bin_checkpoint(tmp_path, capsys):
    (model := tiny(hidden=32, inner=32)).save_pretrained(tmp_path)
    tensors, file = load_file(tmp_path / "model.safetensors"), tmp_path / "pytorch_model.bin"
    torch.save(tensors, file)
    (tmp_path / "model.safetensors").unlink()
    loaded = moe_compiler.from_pretrained(tmp_path, quantize="int4")
    assert re.search(r"Loading experts.* 1/1", capsys.readouterr().err)
    torch.save(tensors | {"code": print}, file)  # which must not change the model
    moe_compiler.quantize(model, "int4")
    assert_same_logits(loaded, model, 1e-6)
    with pytest.raises(ValueError, match="holds more than tensors"):
        moe_compiler.from_pretrained(tmp_path, quantize="int4")


def test_bin_files_are_found_through_their_index_and_after_safetensors(tmp_path):
    files = {"a": "first.bin", "b": "second.bin"}
    for number, (key, file) in enumerate(files.items()):
        torch.save({key: torch.tensor(number)}, tmp_path / file)
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    save_file({"c": torch.ones(1)}, tmp_path / "model.safetensors")
    source = Checkpoint(str(tmp_path), {})
    assert list(source.entries(None)) == ["c"]
    assert {key: each[...].item() for key, each in source.entries(None, False).items()} == {"a": 0, "b": 1}


def test_a_bitsandbytes_config_quantises_the_layers_outside_the_experts(tmp_path):
    bnb, _ = pytest.importorskip("bitsandbytes"), pytest.importorskip("accelerate")
    tiny(hidden=64, inner=64).save_pretrained(tmp_path)
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    options = {"quantization_config": config, "device_map": "cpu"}
    model = moe_compiler.from_pretrained(tmp_path, "nf4", **options)
    assert isinstance(model.model.layers[0].self_attn.q_proj, bnb.nn.Linear4bit) and formats_of(model) == ["nf4"]
    model.save_pretrained(tmp_path / "saved")
    moe_compiler.quantize(stock := CausalLM.from_pretrained(tmp_path, **options), "nf4")
    for each in (model, moe_compiler.from_pretrained(tmp_path / "saved", device_map="cpu")):
        assert_same_logits(each, stock)
    with pytest.raises(ValueError, match="expected a BitsAndBytesConfig, got Mxfp4Config"):
        moe_compiler.from_pretrained(tmp_path, "nf4", quantization_config=transformers.Mxfp4Config())


def test_installing_does_not_put_pypis_triton_over_that_of_a_rocm_or_xpu_torch():
    project = (Path(__file__).parents[2] / "pyproject.toml").read_text()
    (required,) = re.findall(r"^dependencies = \[(.*?)\]$", project, re.MULTILINE | re.DOTALL)
    assert '"torch' in required and '"triton' not in required


# Layers that are left to transformers


def test_nf4_with_a_quantised_router_loads_when_bitsandbytes_is_installed(tmp_path):
    """transformers 4 quantised the router, which was an `nn.Linear`. The config need not list the plain layers."""
    pytest.importorskip("bitsandbytes"), pytest.importorskip("accelerate")
    settings = LAYOUTS["nf4"][2] | {"llm_int8_skip_modules": None}
    encoders = {rf"{EXPERTS}|(mlp\.gate|q_proj)\.weight$": nf4}
    plain = write_encoded(tmp_path, tiny(hidden=64, inner=64), encoders, quantization_config=settings)
    model = moe_compiler.from_pretrained(tmp_path, device_map="cpu", dtype=torch.float16)
    assert {each.dtype for each in model.parameters() if each.dim() == 2} == {torch.float16, torch.uint8}
    attention = model.model.layers[0].self_attn
    assert [type(each).__name__ for each in (attention.q_proj, attention.k_proj)] == ["Linear4bit", "Linear"]
    assert_same_logits(model, plain, 1e-2)  # bitsandbytes' CPU matmul is in bf16


@pytest.fixture
def as_on_hopper(monkeypatch):
    """Layers go to transformers' `FP8Linear` as they do on a GPU from sm_89 on, with `kernels`."""
    pytest.importorskip("accelerate")
    choose = loading._stock_quantizer

    def patched(scheme, settings, device_map, *more):
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "is_available", lambda: True)
            patch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
            patch.setattr(loading, "_has", lambda _: True)
            return choose(scheme, settings, "cuda", *more)

    monkeypatch.setattr(loading, "_stock_quantizer", patched)
    quantizer = "transformers.quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer"
    monkeypatch.setattr(f"{quantizer}.validate_environment", lambda *_, **__: None)


def test_fp8_by_tensor_loads_where_other_layers_are_left_to_transformers(tmp_path, as_on_hopper):
    settings = {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head"]}
    assert_loads(tmp_path, {f"{EXPERTS}|{ATTENTION}": fp8_by_tensor}, settings)


def test_only_the_layers_that_are_in_fp8_blocks_are_left_to_transformers(tmp_path, as_on_hopper):
    checkpoints.write_checkpoint(tmp_path, tiny(), "fp8")
    attention = moe_compiler.from_pretrained(tmp_path).model.layers[0].self_attn
    assert [type(each).__name__ for each in (attention.q_proj, attention.k_proj)] == ["FP8Linear", "Linear"]
    saved = load_file(tmp_path / "model.safetensors")["model.layers.0.self_attn.q_proj.weight_scale_inv"]
    assert torch.equal(attention.q_proj.weight_scale_inv, saved)


# Layouts and their configs


def test_minimax_m2_spells_its_fmt_as_torch_does(tmp_path):
    settings = LAYOUTS["fp8"][2] | {"fmt": "float8_e4m3fn"}
    settings["modules_to_not_convert"] = ["gate", "e_score_correction_bias", "lm_head"]
    assert_loads(tmp_path, {f"{EXPERTS}|{ATTENTION}": fp8()}, settings, tiny("minimax_m2"))


def dividing(**options):
    def encode(key, shape):
        tensors, weights = fp8(**options)(key, shape)
        return tensors | {f"{key}_scale_inv": 1 / tensors[f"{key}_scale_inv"]}, weights

    return encode


def test_gptqmodels_fp8_scales_divide(tmp_path, as_on_hopper):
    settings = {"quant_method": "fp8", "bits": 8, "format": "float8_e4m3fn", "weight_scale_semantics": "inverse"}
    assert_reads(dividing(block=(1, 0), flat=True), settings | {"weight_scale_method": "row"})
    assert_reads(dividing(block=(0, 0), flat=True), settings | {"weight_scale_method": "tensor"})
    settings |= {"weight_scale_method": "block", "weight_block_size": [128, 128]}
    assert_loads(tmp_path, {f"{EXPERTS}|{ATTENTION}": dividing()}, settings)


@pytest.mark.parametrize("algorithm", ["NVFP4", "W4A16_NVFP4"])
def test_modelopts_mixed_precision_of_fp8_attention_and_nvfp4_experts(algorithm, tmp_path):
    layers = {f"model.layers.0.self_attn.{name}_proj": {"quant_algo": "FP8"} for name in "qkv"}
    layers["model.layers.0.self_attn.o_proj"] = {"quant_algo": "MXFP8"}
    layers["model.layers.0.mlp.experts"] = {"quant_algo": algorithm, "group_size": 16}
    mxfp8 = fp8(torch.float8_e8m0fnu, (1, 32), "_scale")
    encoders = {EXPERTS: nvfp4, "o_proj": mxfp8, ATTENTION: fp8_by_tensor}
    assert formats_of(assert_loads(tmp_path, encoders, MIXED | {"quantized_layers": layers})) == ["nvfp4"]


def test_modelopts_nvfp4_with_16_bit_activations():
    assert_reads(nvfp4, NVFP4 | {"quant_algo": "W4A16_NVFP4"})


def test_modelopt_0_31_names_no_quant_method(tmp_path):
    producer = {"producer": {"name": "modelopt", "version": "0.31.0"}}
    beside = producer | {"quantization": {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["lm_head"]}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(beside))
    assert_loads(tmp_path, {EXPERTS: nvfp4}, producer | {"quant_algo": "NVFP4", "ignore": ["lm_head"]})
    assert_reads(nvfp4, beside | {"quant_method": "modelopt"})


def test_modelopts_nvfp4_for_llama_4_is_stacked_and_transposed(tmp_path):
    model = tiny("llama4_text", inner=96, intermediate_size_mlp=128)
    assert_loads(tmp_path, {r"experts\.\w+_proj$": checkpoints.stacked_nvfp4}, NVFP4, model)


def test_a_gptq_zero_point_of_0_leaves_its_neighbour_alone(tmp_path):
    settings = GPTQ | {"sym": False, "checkpoint_format": "gptq", "meta": {"quantizer": ["gptqmodel:5.0.0"]}}
    assert_loads(tmp_path, {EXPERTS: gptq(symmetric=False)}, settings)


def test_autorounds_own_format_is_gptqs():
    assert_reads(gptq(), AUTO_ROUND | {"iters": 0, "autoround_version": "0.16.1"})
    assert_reads(gptq(symmetric=False, version=2), AUTO_ROUND | {"packing_format": "auto_round", "sym": False})
    assert_reads(LAYOUTS["awq"][1], AUTO_ROUND | {"packing_format": "auto_round:auto_awq", "group_size": 64})


_AUTO_ROUND_MIXED = AUTO_ROUND | {
    "extra_config": {".*self_attn.*": {"bits": 8, "group_size": 64}, "gate": {"bits": 16}}
}
_DYNAMIC = GPTQ | {"dynamic": {r"+:.*\.experts\..*": {"bits": 4, "group_size": 32}, "-:.*attn.*": {}}}
_FP8_EXPERTS = MIXED | {"quantized_layers": {"model.layers.0.mlp.experts": {"quant_algo": "FP8"}}}


@pytest.mark.parametrize(
    ("settings", "encoders"),
    [
        (_AUTO_ROUND_MIXED, {EXPERTS: gptq(), ATTENTION: gptq(bits=8, group=64)}),
        (_DYNAMIC, {EXPERTS: gptq(group=32)}),
        (_FP8_EXPERTS, {EXPERTS: fp8_by_tensor}),
    ],
    ids=["auto_round", "gptq_dynamic", "modelopt_mixed"],
)
def test_known_tensors_load_under_a_variant_of_their_config(settings, encoders, tmp_path):
    assert_loads(tmp_path, encoders, settings)


def test_experts_in_8_bit_gptq_are_refused(tmp_path):
    write_encoded(tmp_path, tiny(), {EXPERTS: gptq(bits=8, group=64)}, quantization_config=_AUTO_ROUND_MIXED)
    with pytest.raises(ValueError, match="bits=8, which is not supported in the experts"):
        moe_compiler.from_pretrained(tmp_path)


def test_experts_load_with_their_number_after_the_projections_name(tmp_path):
    def encode(key, shape):
        return fp8_by_tensor(re.sub(r"experts\.(\d+)\.(\w+)", r"experts.\2.\1", key), shape)

    assert_loads(tmp_path, {EXPERTS: encode}, NVFP4 | {"quant_algo": "FP8"}, tiny("mixtral"))


@pytest.mark.parametrize(
    "settings", [*(each[2] for each in LAYOUTS.values()), AUTO_ROUND], ids=[*LAYOUTS, "auto_round"]
)
def test_a_key_that_is_not_known_is_refused_by_name_unless_it_is_null(settings):
    assert scheme_of(settings | {"rotation": None}) == scheme_of(settings)
    with pytest.raises(ValueError, match="rotation='hadamard' is not supported"):
        scheme_of(settings | {"rotation": "hadamard"})


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        (compressed("pack", strategy="channel", sub_block_structure=[1, 8]), "sub_block_structure"),
        (GPTQ | {"dynamic": {"+:.*": {"adapter": {"rank": 8}}}}, "adapter"),
        (GPTQ | {"dynamic": {"+:.*": {"bits": 3}}}, "bits"),
        (GPTQ | {"dynamic": {"+:.*": {"desc_act": True}}}, "desc_act"),
        (GPTQ | {"bits": 8}, "bits"),
        (AUTO_ROUND | {"data_type": "mx_fp"}, "data_type"),
        (AUTO_ROUND | {"packing_format": None}, "packing_format"),
        (MIXED | {"quantized_layers": {"lm_head": {"quant_algo": "NVFP4_AWQ"}}}, "quant_algo"),
        ({"quant_method": "modelopt", "quantization": {"quant_algo": "NVFP4", "lora_rank": 8}}, "lora_rank"),
        ({"quant_method": "fp8", "format": "float8_e5m2"}, "format"),
    ],
)
def test_a_setting_that_changes_what_tensors_mean_is_refused_wherever_it_stands(settings, name):
    with pytest.raises(ValueError, match=f"quantization_config: {name}="):
        scheme_of(settings)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("GPTQConfig", {"bits": 4}),
        ("AwqConfig", {}),
        ("AutoRoundConfig", {}),
        ("FineGrainedFP8Config", {}),
        ("Mxfp4Config", {}),
        ("BitsAndBytesConfig", {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}),
    ],
)
def test_the_keys_that_transformers_writes_are_known(name, options):
    assert scheme_of(getattr(transformers, name)(**options)).form
