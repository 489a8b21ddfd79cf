"""A quantised transformers model works on a GPU, from loading to saving."""

import copy

import pytest
import torch
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.flop_counter import FlopCounterMode

import moe_compiler
from tests.gpu.test_models import one_rank  # noqa: F401

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers", "5.17")

from tests.support import journey

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
formats = pytest.mark.parametrize("format", journey.FORMATS)


def load(folder, format):
    journey.write_base_model(folder)
    return moe_compiler.from_pretrained(folder / "base", quantize=format, device_map="cuda", dtype=torch.bfloat16)


def with_lora(model):
    experts = ["experts.gate_up_proj", "experts.down_proj"]
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=[], target_parameters=experts))


def error(got, want):
    return float((got.double() - want.double()).norm() / want.double().norm())


def gradients(wrapped, model, ids):
    wrapped(ids, labels=ids, use_cache=False).loss.backward()
    trained = [each.grad for each in model.parameters() if each.requires_grad]
    return torch.cat([getattr(each, "full_tensor", each.clone)().flatten() for each in trained])


@formats
@torch.no_grad()
def test_a_loaded_model_decodes_in_one_cuda_graph(format, tmp_path):
    model, prompt = load(tmp_path, format), journey.PROMPT.cuda()
    options = {"max_new_tokens": 6, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    config = transformers.CompileConfig(fullgraph=True)
    got = model.generate(prompt, cache_implementation="static", compile_config=config, **options)
    assert [block.compiled for block in moe_compiler.status(model).values()] == [("fused",)]
    moe_compiler.restore(model)
    want = model(got.sequences[:, :-1]).logits[0, -6:]
    assert error(torch.cat(got.logits), want) < 0.05


@formats
@pytest.mark.parametrize("wrapper", ["ddp", "fully_shard"])
def test_qlora_trains_under_a_wrapper(wrapper, format, tmp_path, one_rank):  # noqa: F811
    model, ids = with_lora(load(tmp_path, format)).to(torch.bfloat16).train(), journey.PROMPT.cuda()
    want = gradients(alone := copy.deepcopy(model), alone, ids)
    if wrapper == "ddp":
        wrapped = DistributedDataParallel(model)
    else:
        wrapped = fully_shard(model, mesh=one_rank, mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16))
    assert error(gradients(wrapped, model, ids), want) < 0.02
    journey.assert_all_ran_fused(model)


@formats
@torch.no_grad()
def test_a_model_falls_back_merges_and_saves(format, tmp_path):
    model, ids = with_lora(load(tmp_path, format)).eval(), journey.PROMPT.cuda()
    base = model(ids).logits
    for parameter in (each for each in model.parameters() if each.requires_grad):
        parameter.normal_(std=0.2)
    tuned = model(ids).logits
    with FlopCounterMode(display=False):
        assert error(model(ids).logits, tuned) < 0.03
    merged = model.merge_and_unload()
    logits = merged(ids).logits
    assert error(logits, tuned) < error(base, tuned) / 2  # a merge rounds again
    merged.save_pretrained(tmp_path / "merged")
    loaded = moe_compiler.from_pretrained(tmp_path / "merged", device_map="cuda")
    assert error(loaded(ids).logits, logits) < 1e-3
    loaded.model.layers[0].mlp.experts.act_fn.register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="has hooks"):
        assert error(loaded(ids).logits, logits) < 0.03
