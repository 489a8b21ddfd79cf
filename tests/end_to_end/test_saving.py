"""What `save_pretrained` writes loads in every supported way, and a save loses nothing, even when it fails."""

import copy
import io
import json
import os
import pickle
import resource
import shutil
import signal
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

transformers = pytest.importorskip("transformers", minversion="5.17")

from safetensors.torch import load_file

import moe_compiler
from tests.support import checkpoints
from tests.support.checkpoints import LAYOUTS, TOKENS, assert_same_logits, tiny, write_checkpoint

pytestmark = pytest.mark.usefixtures("shared_analyses")

RELEASE = Path(__file__).parents[1] / "data" / "release_0_2"
stock_load = transformers.AutoModelForCausalLM.from_pretrained


def tensors_in(folder):
    files = sorted(folder.glob("*.safetensors"))
    return {key: tensor.clone() for file in files for key, tensor in load_file(file).items()}


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def files_in(folder):
    return {each: each.is_file() and each.read_bytes() for each in folder.rglob("*")}


def assert_same_bits(got, want):
    assert got.keys() == want.keys()
    for key, tensor in want.items():
        assert (got[key].dtype, got[key].shape) == (tensor.dtype, tensor.shape), key
        assert torch.equal(*(each.contiguous().flatten().view(torch.uint8) for each in (got[key], tensor))), key


def through_a_file(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def blanked(model):
    """Return a copy of a model whose weights are all zero, or one in the case of scales that are divisors."""
    other, state = copy.deepcopy(model), model.state_dict()
    fill = {key: torch.ones_like if "global_scale" in key else torch.zeros_like for key in state}
    other.load_state_dict({key: each if key.endswith("format") else fill[key](each) for key, each in state.items()})
    return other


def assert_loads_by_every_door(model, folder):
    """Load the files whole, and as shards that part codes from their scales. Return `from_pretrained`'s model."""
    model.save_pretrained(folder)
    tensors, want = tensors_in(folder), model.state_dict()
    assert all(tensor.numel() for tensor in tensors.values())
    (whole := blanked(model)).load_state_dict(tensors)
    assert_same_bits(whole.state_dict(), want)
    in_shards, keys = blanked(model), sorted(tensors)
    for start in (2, 0, 4, 1, 3):
        assert not in_shards.load_state_dict(
            {key: tensors[key] for key in keys[start::5]}, strict=False
        ).unexpected_keys
    assert_same_bits(in_shards.state_dict(), want)
    return moe_compiler.from_pretrained(folder)


@pytest.fixture(scope="module")
def quantised():
    """Granite's checkpoints stack the experts, and rename the routers."""
    torch.manual_seed(0)
    moe_compiler.quantize(model := tiny("granitemoe", 64, 64, tie_word_embeddings=True), "int4")
    return model


@pytest.fixture(scope="module")
def fp8():
    torch.manual_seed(0)
    moe_compiler.quantize(model := tiny(), "fp8_block")
    return model


@pytest.mark.parametrize(
    ("family", "format", "inner"), [("mixtral", "fp8_block", 64), ("gpt_oss", "mxfp4", 64), ("gpt_oss", "nf4", 64)]
)
def test_a_rounded_model_loads_by_every_door(family, format, inner, tmp_path):
    moe_compiler.quantize(model := tiny(family, 64, inner), format)
    assert_same_bits(assert_loads_by_every_door(model, tmp_path).state_dict(), model.state_dict())


@pytest.mark.parametrize(("layout", "family"), [("modelopt", "mixtral"), ("awq", "qwen3_moe")])
def test_a_loaded_model_loads_by_every_door(layout, family, tmp_path):
    write_checkpoint(tmp_path, tiny(family, 64, 64), layout)
    model, given = moe_compiler.from_pretrained(tmp_path), tensors_in(tmp_path)
    assert_same_bits(assert_loads_by_every_door(model, tmp_path / "saved").state_dict(), model.state_dict())
    if layout == "modelopt":  # the experts come back as they were, with their static scales
        saved = tensors_in(tmp_path / "saved")
        assert_same_bits(*({key: each[key] for key in each if ".experts." in key} for each in (saved, given)))
        assert config_in(tmp_path / "saved")["quantization_config"]["quant_algo"] == "NVFP4"


def test_fp8_scales_that_make_no_blocks_are_saved_by_group(tmp_path):
    config = checkpoints.compressed("float", num_bits=8, type="float", strategy="group", group_size=128)
    with mock.patch.dict(LAYOUTS, groups=("fp8_group", checkpoints.fp8(block=(1, 128), suffix="_scale"), config)):
        write_checkpoint(tmp_path, tiny(), "groups")
    model = moe_compiler.from_pretrained(tmp_path)
    assert_same_bits(assert_loads_by_every_door(model, tmp_path / "saved").state_dict(), model.state_dict())


def test_a_checkpoint_that_does_not_fit_is_refused(quantised, fp8, tmp_path):
    quantised.save_pretrained(tmp_path)
    tensors, key = tensors_in(tmp_path), "model.layers.0.block_sparse_moe.experts.1.up_proj.weight_scale"
    with pytest.raises(RuntimeError, match=f"Missing key.*{key}"):
        copy.deepcopy(quantised).load_state_dict({name: each for name, each in tensors.items() if name != key})
    with pytest.raises(RuntimeError, match=rf"{key} has shape \[5, 2\]"):
        copy.deepcopy(quantised).load_state_dict(tensors | {key: tensors[key][:5]}, strict=False)
    write_checkpoint(tmp_path / "int4", tiny(), "int4", others=False)
    with pytest.raises(RuntimeError, match=r"layers\.0\.mlp\.experts: "):
        copy.deepcopy(fp8).load_state_dict(tensors_in(tmp_path / "int4"), strict=False)


@pytest.mark.parametrize("name", ["int4", "nvfp4"])
def test_the_last_releases_checkpoints_load_as_state_dicts(name):
    model = moe_compiler.from_pretrained(RELEASE / f"saved_{name}")
    (other := blanked(model)).load_state_dict(tensors_in(RELEASE / f"saved_{name}"))
    assert_same_bits(other.state_dict(), model.state_dict())


def test_transformers_is_stopped_by_the_config_where_it_would_run_random_experts(quantised, fp8, tmp_path):
    quantised.save_pretrained(tmp_path)
    with pytest.raises((ValueError, ImportError), match=r"moe_compiler\.from_pretrained|compressed"):
        stock_load(tmp_path)
    fp8.save_pretrained(tmp_path)
    assert "transformers_weights" not in config_in(tmp_path)


def trainer(model, folder, **options):
    pytest.importorskip("accelerate")
    settings = {"max_steps": 2, "save_steps": 1, "use_cpu": True, "report_to": "none", "disable_tqdm": True}
    data = [{"input_ids": TOKENS[0], "labels": TOKENS[0]}] * 2
    arguments = transformers.TrainingArguments(str(folder), learning_rate=0.01, **settings, **options)
    return transformers.Trainer(copy.deepcopy(model), arguments, train_dataset=data, eval_dataset=data)


@pytest.mark.parametrize("max_shard_size", ["1GB", "9kB"])
def test_trainer_resumes_from_its_own_checkpoint(quantised, max_shard_size, tmp_path):
    """Routers and attention train over frozen int4 experts, and a resumed run ends where an unbroken one does."""
    (first := trainer(quantised, tmp_path / "a")).train()
    (other := blanked(quantised)).load_state_dict(tensors_in(checkpoint := tmp_path / "a" / "checkpoint-1"))
    other.save_pretrained(checkpoint, max_shard_size=max_shard_size)
    assert (checkpoint / "model.safetensors").exists() == (max_shard_size == "1GB")
    (second := trainer(blanked(quantised), tmp_path / "b")).train(resume_from_checkpoint=str(checkpoint))
    assert_same_bits(second.model.state_dict(), first.model.state_dict())


def test_trainer_loads_its_best_checkpoint_at_the_end(quantised, tmp_path):
    """The highest loss counts as the best here, so that the best checkpoint is not the last."""
    options = {"eval_strategy": "steps", "eval_steps": 1, "greater_is_better": True, "metric_for_best_model": "loss"}
    (run := trainer(quantised, tmp_path, load_best_model_at_end=True, **options)).train()
    assert run.state.best_model_checkpoint.endswith("checkpoint-1")
    run.model.save_pretrained(tmp_path / "best")
    assert_same_bits(tensors_in(tmp_path / "best"), tensors_in(tmp_path / "checkpoint-1"))


def _with_mtp(layout):
    """Return a change to a checkpoint that adds a layer for multi-token prediction, and the values of its expert."""
    parts, weights = LAYOUTS[layout][1]("mtp.experts.0.up_proj.weight", torch.Size([128, 128]))
    extra = parts | {"mtp.fc.weight": torch.randn(8, 8), "model.layers.0.self_attn.k_scale": torch.tensor(0.5)}
    return extra, weights


def test_tensors_that_are_not_used_survive(tmp_path):
    """They outlast the folder that they came from, and no cast or copy of the model changes them."""
    extra, weights = _with_mtp("fp8_bf16_scales")
    write_checkpoint(given := tmp_path / "given", tiny(), "fp8", change=lambda tensors, _: tensors.update(extra))
    model = moe_compiler.from_pretrained(given)
    (given / "model.safetensors").write_bytes(b"overwritten")
    shutil.rmtree(given)
    through_a_file(model).bfloat16().save_pretrained(tmp_path)
    saved = tensors_in(tmp_path)
    assert_same_bits({key: saved[key] for key in extra}, extra)
    assert "mtp.fc" in config_in(tmp_path)["quantization_config"]["modules_to_not_convert"]
    model.load_state_dict(saved)

    moe_compiler.restore(model)
    model.save_pretrained(tmp_path)
    saved = tensors_in(tmp_path)
    torch.testing.assert_close(saved["mtp.experts.0.up_proj.weight"], weights.float())
    assert not any("scale" in key for key in saved) and "quantization_config" not in config_in(tmp_path)


def test_unused_layers_follow_the_experts_into_another_layout(tmp_path):
    extra, weights = _with_mtp("fp8_tensor")
    static = {"num_bits": 8, "type": "float", "symmetric": True, "strategy": "tensor", "dynamic": False}

    def change(tensors, config):
        tensors |= {key.replace("weight_scale", "input_scale"): torch.rand(1) for key in tensors if "_scale" in key}
        tensors |= extra
        config["quantization_config"] = {"quant_method": "modelopt", "quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}

    write_checkpoint(tmp_path, tiny(), "fp8_tensor", change=change, others=False)
    given = tensors_in(tmp_path)
    moe_compiler.from_pretrained(tmp_path).save_pretrained(tmp_path)
    saved, config = tensors_in(tmp_path), config_in(tmp_path)["quantization_config"]
    assert saved.keys() == given.keys() and all(saved[key] == given[key] for key in given if "input_scale" in key)
    group, scales = config["config_groups"]["group_0"], saved["mtp.experts.0.up_proj.weight_scale"]
    assert (group["weights"]["strategy"], scales.shape) == ("channel", (128, 1))
    assert torch.equal(saved["mtp.experts.0.up_proj.weight"].double() * scales, weights)
    assert group["input_activations"] == config["kv_cache_scheme"] == static


def test_a_restored_model_saves_a_plain_checkpoint_with_its_familys_keys(tmp_path):
    tiny("mixtral", 64, 64).save_pretrained(tmp_path)
    moe_compiler.restore(model := moe_compiler.from_pretrained(tmp_path, "int8"))
    assert "save_pretrained" not in vars(model) and b"moe_compiler" not in pickle.dumps(model)
    model.save_pretrained(saved := tmp_path / "saved")
    assert tensors_in(saved).keys() == tensors_in(tmp_path).keys() and config_in(saved) == config_in(tmp_path)
    assert_same_logits(stock_load(saved), model, 1e-6)


def test_failed_save_leaves_the_config_of_the_old_weights(quantised, tmp_path):
    """The disk is full."""
    tiny(hidden=32, inner=32).save_pretrained(tmp_path)
    before = files_in(tmp_path)
    handler, limits = signal.signal(signal.SIGXFSZ, signal.SIG_IGN), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        for folder in (tmp_path, tmp_path / "new" / "folder"):
            with pytest.raises(Exception, match=r"(?i)too large"):
                quantised.save_pretrained(folder)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert files_in(tmp_path) == before


def test_an_interrupted_save_leaves_the_folder_as_it_was(quantised, tmp_path):
    """Ctrl-C comes after each of the renames in turn. The save that gets through leaves no old shard behind."""
    tiny(hidden=32, inner=32).save_pretrained(tmp_path, max_shard_size="40kB")
    (tmp_path / "tokenizer.json").write_text("{}")
    before, replace = files_in(tmp_path), os.replace
    for count in range(100):
        calls = iter(range(100))

        def interrupted(source, target, count=count, calls=calls):
            replace(source, target)
            if next(calls) == count:
                raise KeyboardInterrupt

        try:
            with mock.patch.object(os, "replace", interrupted):
                quantised.save_pretrained(tmp_path)
            break
        except KeyboardInterrupt:
            assert files_in(tmp_path) == before
    assert count > 6
    assert set(os.listdir(tmp_path)) == {"config.json", "generation_config.json", "model.safetensors", "tokenizer.json"}


class Block(nn.Module):
    def __init__(self, linear=nn.Linear, hidden=32, inner=64):
        super().__init__()
        self.gate = nn.Linear(hidden, 4, bias=False)
        self.experts = nn.ModuleList(
            nn.Sequential(linear(hidden, inner), nn.GELU(), linear(inner, hidden)) for _ in range(4)
        )

    def forward(self, x):
        weights, ids = self.gate(x).softmax(-1).topk(2, -1)
        out = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            token, slot = torch.where(ids == index)
            out.index_add_(0, token, expert(x[token]) * weights[token, slot, None])
        return out


@pytest.fixture(scope="module")
def int4_block():
    torch.manual_seed(0)
    moe_compiler.quantize(block := Block(), "int4")
    return block


def test_a_saved_diffusers_model_keeps_its_experts(int4_block, tmp_path):
    """Its `from_pretrained` would leave the experts random, so the save is refused, however the model was built."""
    diffusers = pytest.importorskip("diffusers")

    class Model(diffusers.ModelMixin, diffusers.ConfigMixin):
        @diffusers.configuration_utils.register_to_config
        def __init__(self):
            super().__init__()
            self.block = Block()

    moe_compiler.quantize((model := Model()).block, "int8")
    with pytest.raises(RuntimeError, match="leaves random"):
        model.save_pretrained(tmp_path)
    assert not files_in(tmp_path)
    (assembled := Model()).block = copy.deepcopy(int4_block)
    with pytest.raises(RuntimeError, match="leaves random"):
        assembled.save_pretrained(tmp_path)
    assert any("fused_weights" in key for key in assembled.state_dict())


def test_a_model_of_which_a_part_was_quantised_is_saved_rightly(tmp_path):
    model = tiny(num_hidden_layers=2)
    moe_compiler.quantize(model.model.layers[1].mlp, "fp8_block")
    assert_same_bits(assert_loads_by_every_door(model, tmp_path).state_dict(), model.state_dict())
    with pytest.raises(RuntimeError, match="leaves random"):
        transformers.PreTrainedModel.save_pretrained(model, tmp_path / "stock")


def test_rewrite_of_loaded_fp8_experts_can_be_undone(tmp_path):
    """Their static scales are also saved meanwhile, one for each matrix."""
    library, model = pytest.importorskip("transformers.integrations.finegrained_fp8"), tiny()
    model.model.layers[0].mlp.experts = experts = library.FP8Experts(model.config, (128, 128), "static")
    for parameter in experts.parameters():
        parameter.data.copy_(torch.rand(parameter.shape))
    want = copy.deepcopy(experts.state_dict())
    moe_compiler.rewrite(model)
    assert "gate_up_proj" not in dict(experts.named_parameters())
    model.save_pretrained(tmp_path)
    model.load_state_dict(saved := tensors_in(tmp_path))
    assert saved["model.layers.0.mlp.experts.3.up_proj.activation_scale"] == want["gate_up_proj_activation_scale"][3]
    for each in (through_a_file(model).bfloat16(), model):
        moe_compiler.restore(each)
        assert_same_bits(each.model.layers[0].mlp.experts.state_dict(), want)
        assert not any("fused_weights" in key for key in each.state_dict())


@pytest.mark.parametrize("nested", [False, True])
def test_rewrite_of_bitsandbytes_experts_can_be_undone(nested):
    bnb = pytest.importorskip("bitsandbytes")
    block = Block(lambda *sizes: bnb.nn.Linear4bit(*sizes, compress_statistics=nested, quant_type="nf4")).to("cpu")
    x, want = torch.randn(5, 32), copy.deepcopy(block.state_dict())
    result = block(x)
    moe_compiler.rewrite(block, strict=True)
    for each in (pickle.loads(pickle.dumps(block)), copy.deepcopy(block).to("cpu"), block):
        moe_compiler.restore(each)
        assert_same_bits(each.state_dict(), want)
        assert type(each.experts[0][0]) is bnb.nn.Linear4bit and torch.equal(each(x), result)


def test_the_page_of_a_quantised_model_names_the_format(int4_block, tmp_path):
    moe_compiler.dump(int4_block, tmp_path, tokens=(1,))
    assert "int4" in (tmp_path / "index.html").read_text()


def test_a_tensor_on_the_meta_device_is_quantised():
    values, scales = moe_compiler.quantize(torch.empty(4, 64, 32, device="meta"), "int8")
    assert values.is_meta and scales.shape == (4, 64)


def test_nf4_is_not_taken_for_int4():
    """Five formats share a dtype, so `fused_experts` must not guess one that changes the result."""
    (w13, w13_scale), (w2, w2_scale) = (moe_compiler.quantize(torch.randn(4, rows, 128), "nf4") for rows in (256, 128))
    call = torch.randn(3, 128), torch.tensor([[0, 1]] * 3), torch.rand(3, 2), w13, w2
    options = {"w13_scale": w13_scale, "w2_scale": w2_scale, "group_size": 64}
    want = moe_compiler.fused_experts(*call, format="nf4", **options)
    try:
        torch.testing.assert_close(moe_compiler.fused_experts(*call, **options), want)
    except (TypeError, ValueError) as error:
        assert "format" in str(error)
