"""`experts_implementation="moe_compiler"`."""

import copy

import pytest
import torch

transformers = pytest.importorskip("transformers", minversion="5.17")

import moe_compiler
import moe_compiler.huggingface
from tests.end_to_end.test_distributed import run_ranks
from tests.support.checkpoints import TOKENS, assert_same_logits, tiny

pytestmark = pytest.mark.usefixtures("shared_analyses")


class Watching(torch.overrides.BaseTorchFunctionMode):
    pass


def counts(model):
    return [(block.fused, block.unfused) for block in moe_compiler.status(model).values()]


def test_a_model_that_is_loaded_by_name_runs_fused_with_adapters_and_falls_back_aloud(tmp_path):
    peft = pytest.importorskip("peft")
    tiny(hidden=32, inner=32).save_pretrained(tmp_path)
    models = []
    for name in ("moe_compiler", "eager"):
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation=name)
        torch.manual_seed(1)
        models.append(peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)))
    assert_same_logits(*models)
    assert counts(models[0]) == [(1, 0)] and counts(models[1]) == []
    ours, stock = (each.unload() for each in models)
    with pytest.warns(UserWarning, match="runs the original"), Watching():
        assert_same_logits(ours, stock)


def test_it_can_be_set_later():
    model = tiny(hidden=32, inner=32)
    want = model(TOKENS).logits
    model.set_experts_implementation("moe_compiler")
    torch.testing.assert_close(model(TOKENS).logits, want)
    assert counts(model) == [(1, 0)]


def test_a_family_that_has_no_switch_between_implementations():
    stock = tiny("llama4_text", 32, 32, intermediate_size_mlp=32)
    model = type(stock)._from_config(copy.deepcopy(stock.config), experts_implementation="moe_compiler").eval()
    model.load_state_dict(stock.state_dict())
    assert_same_logits(model, stock)
    assert counts(model) == [(1, 0)]


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_two_ranks_under_fsdp_and_expert_parallelism_have_the_stock_losses(tmp_path):
    tiny(hidden=32, inner=32).save_pretrained(tmp_path)
    run_ranks(2, tmp_path, ["fsdp", "experts", "fully_shard"], "tests.support.transformers_ranks")
