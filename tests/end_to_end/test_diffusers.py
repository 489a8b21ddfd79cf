"""diffusers' MoE models: under the hooks that offload or cast their weights, and as folders for the command."""

import json
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import moe_compiler
from moe_compiler.offline import command
from tests.support.helpers import (
    assert_fused_and_same,
    assert_same,
    assert_trains_fused_and_same,
    no_fallback,
    rewritten,
)

diffusers = pytest.importorskip("diffusers", reason="these tests need diffusers")
hooks = pytest.importorskip("diffusers.hooks")
hidream = pytest.importorskip("diffusers.models.transformers.transformer_hidream_image")

pytestmark = pytest.mark.usefixtures("shared_analyses")

HIDDEN, CPU = 32, torch.device("cpu")
HIDREAM = {
    **{"patch_size": 2, "in_channels": 4, "num_layers": 1, "num_single_layers": 1, "llama_layers": [0, 1]},
    **{"attention_head_dim": 8, "num_attention_heads": 4, "axes_dims_rope": (4, 2, 2), "max_resolution": (8, 8)},
    **{"caption_channels": [16, 24], "text_emb_dim": 20},
}


def by_block(model, folder):
    hooks.apply_group_offloading(model, CPU, offload_type="block_level", num_blocks_per_group=1)


def by_leaf(model, folder):
    hooks.apply_group_offloading(model, CPU, offload_type="leaf_level")


def by_leaf_on_disk(model, folder):
    """Between calls the weights are then garbage, even on a CPU."""
    hooks.apply_group_offloading(model, CPU, offload_type="leaf_level", offload_to_disk_path=str(folder))


def cast(model, folder):
    hooks.apply_layerwise_casting(model, torch.float8_e4m3fn, torch.float32)


def cast_and_offload(model, folder):
    cast(model, folder)
    by_leaf(model, folder)


def block():
    torch.manual_seed(0)
    return hidream.MOEFeedForwardSwiGLU(HIDDEN, 64, 4, 2).eval()


def both(build, hook, folder, is_rewritten_first=False):
    """A rewritten model and an untouched one, each with hooks of its own."""
    model, original = build(), build()
    if is_rewritten_first:
        moe_compiler.rewrite(model, strict=True)
    hook(model, folder / "model")
    hook(original, folder / "original")
    if not is_rewritten_first:
        moe_compiler.rewrite(model, strict=True)
    return model, original


@pytest.mark.parametrize("is_rewritten_first", [False, True])
@pytest.mark.parametrize("hook", [by_leaf_on_disk, cast, cast_and_offload])
def test_a_block_stays_fused_whether_hooks_come_before_or_after_rewrite(hook, is_rewritten_first, tmp_path):
    module, original = both(block, hook, tmp_path, is_rewritten_first)
    for tokens in (1, 40):
        assert_fused_and_same(module, original, torch.randn(2, tokens, HIDDEN))


@pytest.mark.parametrize("hook", [by_block, cast_and_offload])
def test_hidream_stays_fused_under_hooks(hook, tmp_path):
    def build():
        torch.manual_seed(0)
        return diffusers.HiDreamImageTransformer2DModel(**HIDREAM).eval()

    model, original = both(build, hook, tmp_path)
    for batch in (1, 2):
        texts = torch.randn(batch, 5, 16), torch.randn(2, batch, 5, 24), torch.randn(batch, 20)
        inputs = torch.randn(batch, 4, 8, 8), torch.full((batch,), 300), *texts
        assert_fused_and_same(model, original, *inputs, return_dict=False)
    assert [(each.fused, each.unfused) for each in moe_compiler.status(model).values()] == [(4, 0)] * 2
    assert [each.dtype for each in model.parameters()] == [each.dtype for each in original.parameters()]


@pytest.mark.parametrize("hook", [by_block, by_leaf_on_disk])
def test_a_block_that_has_hooks_itself_is_rewritten_and_restored(hook, tmp_path):
    def build():
        module = block()
        module.scale = nn.Parameter(torch.ones(1))  # a parameter of its own gets the block a hook
        return module

    module, original = both(build, hook, tmp_path)
    assert "forward" in vars(module)
    assert_fused_and_same(module, original, x := torch.randn(2, 40, HIDDEN))
    assert moe_compiler.status(module)[""].replaced_by is None
    moe_compiler.restore(module)
    assert_same(module, original, x, tolerance=0)


@pytest.mark.parametrize("hook", [by_leaf_on_disk, cast])
def test_gradients_pass_through_weights_that_the_hooks_have_since_replaced(hook, tmp_path):
    module, original = (each.train().requires_grad_(False) for each in both(block, hook, tmp_path))
    assert_trains_fused_and_same(module, original, x := torch.randn(2, 40, HIDDEN, requires_grad=True))
    with no_fallback():
        (got,) = torch.autograd.grad(checkpoint(module, x, use_reentrant=False).square().sum(), x)
    torch.testing.assert_close(got, torch.autograd.grad(original(x).square().sum(), x)[0])


def test_offloaded_experts_train(tmp_path):
    module, original = (each.train() for each in both(block, by_leaf_on_disk, tmp_path))
    assert_trains_fused_and_same(module, original, torch.randn(2, 40, HIDDEN))


def test_cast_weights_are_freed_after_the_call_and_after_an_error(tmp_path):
    module, original = both(block, cast, tmp_path)
    layer, seen = module.experts[0].w1, []
    hook = layer._diffusers_hook.get_hook("layerwise_casting")
    post_forward = hook.post_forward
    hook.post_forward = lambda *args: seen.append(weakref.ref(layer.weight.untyped_storage())) or post_forward(*args)
    assert_fused_and_same(module, original, x := torch.randn(2, 40, HIDDEN))
    assert seen and all(each() is None for each in seen)

    last = module.experts[3].w2._diffusers_hook.get_hook("layerwise_casting")
    last.pre_forward = lambda *_: 1 / 0
    with pytest.raises(ZeroDivisionError):
        module(x)
    assert [each.dtype for each in module.parameters()] == [each.dtype for each in original.parameters()]


def test_a_hook_of_another_kind_is_not_bypassed(tmp_path):
    class Doubles(hooks.ModelHook):
        def post_forward(self, module, output):
            return 2 * output

    module, original = both(block, cast, tmp_path)
    for each in (module, original):
        each.experts[1].w2._diffusers_hook.register_hook(Doubles(), "doubles")
    with pytest.warns(UserWarning, match="the call of `experts.1.w2` is wrapped"):
        assert_same(module, original, torch.randn(2, 40, HIDDEN))


def test_a_wrapper_around_the_hooks_is_not_bypassed(tmp_path):
    module, original = both(block, by_leaf, tmp_path)
    for layer in (module.experts[1].w2, original.experts[1].w2):
        layer.forward = lambda rows, inner=layer.forward: 2 * inner(rows)
    with pytest.warns(UserWarning, match="the call of `experts.1.w2` is wrapped"):
        assert_same(module, original, torch.randn(2, 40, HIDDEN))


def test_lora_trains_fused_on_cast_experts(tmp_path):
    peft = pytest.importorskip("peft")

    def build():
        config = peft.LoraConfig(target_modules=["w1", "w2"], init_lora_weights=False)
        return peft.inject_adapter_in_model(config, block()).train()

    def cast_all_but_lora(model, folder):
        hooks.apply_layerwise_casting(model, torch.float8_e4m3fn, torch.float32, skip_modules_pattern=("lora",))

    assert_trains_fused_and_same(*both(build, cast_all_but_lora, tmp_path), torch.randn(2, 40, HIDDEN))


def test_experts_whose_hooks_were_removed_stay_fused(tmp_path):
    module, original = both(block, by_leaf, tmp_path)
    hooks.HookRegistry.check_if_exists_or_initialize(module).remove_hook("group_offloading")
    assert_fused_and_same(module, original, torch.randn(2, 40, HIDDEN))


def test_hooked_experts_stay_fused_under_torch_compile(tmp_path):
    module, original = both(block, cast, tmp_path)
    with no_fallback():
        assert_same(torch.compile(module, backend="eager"), original, torch.randn(2, 40, HIDDEN))
    assert moe_compiler.status(module)[""].fused == 1


def test_hooked_experts_are_not_quantised(tmp_path):
    cast(module := block(), tmp_path)
    with pytest.warns(UserWarning, match="diffusers' hooks offload or cast its weights"):
        assert not moe_compiler.quantize(module, "int8").fused


@pytest.mark.parametrize("use_grouped_mm", [False, True])
def test_nucleus_fuses_with_no_example(use_grouped_mm):
    nucleus = pytest.importorskip("diffusers.models.transformers.transformer_nucleusmoe_image")
    if use_grouped_mm and not hasattr(nn.functional, "grouped_mm"):
        pytest.skip("this torch has no grouped_mm")
    layer = nucleus.NucleusMoELayer(HIDDEN, 48, 4, 2.0, False, 2.5, use_grouped_mm).eval()
    for stack in layer.experts.parameters():
        nn.init.normal_(stack, std=0.2)
    module, original = rewritten(layer)
    inputs = torch.randn(3, 40, HIDDEN), torch.randn(3, 40, HIDDEN), torch.randn(3, HIDDEN)
    assert_fused_and_same(module, original, *inputs)
    assert_trains_fused_and_same(module.train(), original.train(), *inputs)


@pytest.fixture
def pipeline(tmp_path):
    with torch.device("meta"):
        diffusers.HiDreamImageTransformer2DModel(**HIDREAM).save_config(tmp_path / "transformer")
        diffusers.AutoencoderKL().save_config(tmp_path / "vae")
    index = {"_class_name": "HiDreamImagePipeline", "scheduler": ["diffusers", "UniPCMultistepScheduler"]}
    index |= {"transformer": ["diffusers", "HiDreamImageTransformer2DModel"], "vae": ["diffusers", "AutoencoderKL"]}
    (tmp_path / "model_index.json").write_text(json.dumps(index | {"text_encoder": [None, None]}))
    return tmp_path


def test_explain_takes_the_folder_of_a_pipeline_or_of_its_model(pipeline, capsys):
    assert command.main(["explain", str(pipeline / "vae")]) == 1
    assert capsys.readouterr().out == "No MoE block found in AutoencoderKL.\n"
    assert command.main(["explain", str(pipeline), "--json"]) == 0
    blocks = [(each["path"], each["experts"], each["dtype"]) for each in json.loads(capsys.readouterr().out)["fused"]]
    assert blocks == [
        (f"transformer.{kind}_stream_blocks.0.block.ff_i", 4, "bfloat16") for kind in ("double", "single")
    ]


def test_explain_names_a_class_that_diffusers_lacks(pipeline, capsys):
    (pipeline / "vae" / "config.json").write_text('{"_class_name": "logging", "_diffusers_version": "0.1"}')
    assert command.main(["explain", str(pipeline)]) == 2
    assert "has no model named 'logging'" in capsys.readouterr().err
