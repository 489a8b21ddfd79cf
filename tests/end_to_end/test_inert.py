"""Casts, collectives, offloading and compilers leave a quantised model's codes and scales as they are."""

import copy
import sys
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import moe_compiler
from tests.corpus.idioms import WhereIndexAdd
from tests.end_to_end.test_distributed import run_ranks
from tests.support.forks import run_interpreted
from tests.support.helpers import no_fallback

pytestmark = pytest.mark.usefixtures("shared_analyses")

peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")

IDS = torch.tensor([[4, 11, 30, 7, 19, 5, 22, 8, 13]])
FORMATS = ["fp8_block", "int8", "int4", "mxfp4", "nf4"]


@pytest.fixture(scope="module")  # DeepSpeed keeps the group
def one_rank(tmp_path_factory):
    dist.init_process_group("gloo", init_method=f"file://{tmp_path_factory.mktemp('ranks')}/meet", rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


def language_model(layers=1):
    config = transformers.Qwen3MoeConfig(
        vocab_size=32, hidden_size=128, moe_intermediate_size=128, num_hidden_layers=layers, head_dim=32,
        num_attention_heads=2, num_key_value_heads=2, num_experts=4, num_experts_per_tok=2, initializer_range=0.1,
    )  # fmt: skip
    return transformers.Qwen3MoeForCausalLM(config).eval()


def quantiser_of(model):
    """Returns a function that quantises a copy of the model. The copies share their plans."""
    moe_compiler.rewrite(model, strict=True)

    def quantised(form, dtype=torch.float32):
        result = copy.deepcopy(model).to(dtype)
        assert moe_compiler.quantize(result, form).fused
        return result

    return quantised


@pytest.fixture(scope="module")
def quantised():
    torch.manual_seed(0)
    return quantiser_of(language_model())


@pytest.fixture(scope="module")
def quantised_block():
    torch.manual_seed(0)
    return quantiser_of(WhereIndexAdd(experts=2).eval())


def with_lora(model):
    targets = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    return peft.get_peft_model(model, peft.LoraConfig(r=4, init_lora_weights=False, **targets))


def error(got, want):
    return float((got.double() - want.double()).norm() / want.double().norm())


def gradients(model, loss):
    loss.backward()
    return torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad])


def coded(module):
    return {key: each.clone() for key, each in module.state_dict().items() if "fused_weights.w" in key}


def assert_same_bits(got, want):
    assert got.keys() == want.keys()
    assert all(
        got[key].dtype == each.dtype and torch.equal(got[key].float(), each.float()) for key, each in want.items()
    )


@pytest.mark.parametrize("form", FORMATS)
@torch.no_grad()
def test_no_cast_changes_codes_or_scales(form, quantised_block):
    block, x = quantised_block(form), torch.randn(1, 5, 32).bfloat16()
    want, state = copy.deepcopy(block).bfloat16()(x), coded(block)
    assert block.state_dict().keys() == dict(block.named_parameters()).keys()
    assert {each.dtype for name, each in block.named_parameters() if name in state} == {torch.uint8}
    for parameter in block.parameters():  # even the integers
        parameter.data = parameter.data.bfloat16()
    assert torch.equal(block(x), want)
    assert_same_bits(coded(block), state)
    assert_same_bits(coded(block.type(torch.float16).to(memory_format=torch.contiguous_format)), state)


@pytest.mark.parametrize("dtypes", [(torch.bfloat16, torch.float16), (torch.float16, torch.bfloat16)])
def test_the_bytes_of_scales_load_as_the_dtype_that_they_had(dtypes, quantised_block):
    source, target = (quantised_block("int4", dtype) for dtype in dtypes)
    target.load_state_dict(dict(source.named_parameters()))
    assert all(torch.equal(coded(target)[key].float(), each.float()) for key, each in coded(source).items())


@pytest.mark.parametrize("form", ["fp8_block", "int4"])
@torch.no_grad()
def test_a_compiled_graph_passes_the_parameters_straight_to_the_op(form, quantised_block):
    torch.compiler.reset()
    block, x, seen = quantised_block(form), torch.randn(1, 5, 32), []

    def backend(graph, inputs):
        (node,) = graph.graph.find_nodes(op="call_function", target=torch.ops.moe_compiler.experts.default)
        seen.extend(each.op for each in node.args[3])
        return graph

    torch.testing.assert_close(torch.compile(block, backend=backend, fullgraph=True)(x), block(x))
    assert seen == ["placeholder"] * 4
    torch.testing.assert_close(torch.export.export(block, (x,)).module()(x), block(x))


def test_the_kernels_read_the_bytes_and_do_not_keep_them():
    run_interpreted("-m", "tests.support.byte_kernels")


@pytest.mark.parametrize("form", ["int4", "fp8_block"])
@torch.no_grad()
def test_quantised_experts_run_under_accelerates_offloading(form, quantised):
    accelerate, model = pytest.importorskip("accelerate"), quantised(form)
    want, state = model(IDS).logits, coded(model)
    accelerate.cpu_offload(model, torch.device("cpu"), offload_buffers=True)
    with no_fallback():
        for _ in range(2):
            torch.testing.assert_close(model(IDS).logits, want)
            assert all(each.is_meta for each in model.parameters())
    accelerate.hooks.remove_hook_from_submodules(model)
    assert_same_bits(coded(model), state)
    torch.testing.assert_close(model(IDS).logits, want)


@torch.no_grad()
def test_quantised_experts_run_from_disk(quantised, tmp_path):
    accelerate, model = pytest.importorskip("accelerate"), quantised("int4")
    want, places = (
        model(IDS).logits,
        dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu"),
    )
    accelerate.dispatch_model(model, places | {"model.layers": "disk"}, offload_dir=tmp_path)
    with no_fallback():
        torch.testing.assert_close(model(IDS).logits, want)


@pytest.mark.parametrize("form", ["fp8_block", "int4"])
@torch.no_grad()
def test_fsdp_mixed_precision_keeps_fp8_experts_right(form, quantised, one_rank):
    block, x = quantised(form).model.layers[0].mlp, torch.randn(1, 9, 128).bfloat16()
    want, state = block(x.float()), coded(block)
    fully_shard(block, mesh=one_rank, mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16))
    block.load_state_dict(block.state_dict())
    assert_same_bits({key: each.to_local() for key, each in coded(block).items()}, state)
    assert error(block(x), want) < 0.03


def test_qlora_trains_under_ddp(quantised, one_rank):
    model = with_lora(quantised("nf4"))
    twin = copy.deepcopy(model)
    want = gradients(twin, twin(IDS, labels=IDS).loss)
    wrapped = nn.parallel.DistributedDataParallel(model)
    assert error(gradients(model, wrapped(IDS, labels=IDS).loss), want) < 1e-5


def test_a_sharded_qlora_model_gives_its_state_dict(quantised, one_rank):
    model = with_lora(quantised("nf4"))
    want = {key: each.clone() for key, each in model.state_dict().items() if "lora_" in key}
    fully_shard(model, mesh=one_rank)
    got = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    assert len(want) == 4 and all(torch.equal(got[key], each) for key, each in want.items())


@pytest.fixture
def zero3(one_rank, monkeypatch):
    for name, value in {"DS_ACCELERATOR": "cpu", "RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}.items():
        monkeypatch.setenv(name, value)
    deepspeed = pytest.importorskip("deepspeed")
    monkeypatch.setattr(sys.modules["deepspeed.comm.torch"], "build_shm_op", lambda: None)  # needs no compiler
    monkeypatch.setattr(F, "linear", F.linear)  # DeepSpeed never puts it back
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    stage = {"stage": 3, "reduce_bucket_size": 100_000}
    yield (
        deepspeed,
        {"train_micro_batch_size_per_gpu": 1, "zero_allow_untested_optimizer": True, "zero_optimization": stage},
    )
    transformers.integrations.deepspeed.unset_hf_deepspeed_config()


def test_training_under_zero3_is_fused(zero3):
    (deepspeed, config), model = zero3, language_model().train()
    want = model(IDS, labels=IDS).loss.item()
    moe_compiler.rewrite(model)
    engine = deepspeed.initialize(model=model, config=config, optimizer=torch.optim.SGD(model.parameters(), 0.1))[0]
    engine.backward(loss := engine(IDS, labels=IDS).loss)
    assert loss.item() == pytest.approx(want, rel=1e-5)
    assert [(each.fused, each.unfused) for each in moe_compiler.status(model).values()] == [(1, 0)]


def test_blocks_are_found_in_a_model_that_zero3_has_loaded(zero3, tmp_path):
    language_model().save_pretrained(tmp_path)
    active = transformers.integrations.HfDeepSpeedConfig(zero3[1])  # as TrainingArguments(deepspeed=...) does
    model = moe_compiler.from_pretrained(tmp_path)
    assert active.is_zero3() and list(moe_compiler.status(model)) == ["model.layers.0.mlp.experts"]


def test_a_model_that_is_quantised_as_it_loads_trains_under_zero3(zero3, tmp_path):
    (deepspeed, config), _ = zero3, language_model().save_pretrained(tmp_path)
    want = moe_compiler.from_pretrained(tmp_path, quantize="nf4")(IDS, labels=IDS).loss.item()
    active = transformers.integrations.HfDeepSpeedConfig(config)
    model = with_lora(moe_compiler.from_pretrained(tmp_path, quantize="nf4")).train()
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.zero_()
    optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 0.1)
    engine, losses = deepspeed.initialize(model=model, config=config, optimizer=optimizer)[0], []
    for _ in range(2):
        engine.backward(loss := engine(IDS, labels=IDS).loss)
        engine.step()
        losses.append(loss.item())
    assert active.is_zero3() and losses[1] < losses[0] == pytest.approx(want, rel=1e-5)
    assert [(each.fused, each.unfused) for each in moe_compiler.status(model).values()] == [(2, 0)]


def test_a_backward_never_reads_weights_that_zero3_has_released(zero3):
    (deepspeed, config), block = zero3, WhereIndexAdd(experts=2)
    deepspeed.zero.Init(module=block, config_dict_or_path=config)
    moe_compiler.rewrite(block, strict=True)
    with deepspeed.zero.GatheredParameters(list(block.parameters())), no_fallback():
        loss = block(torch.randn(1, 3, 32)).sum()
    with pytest.raises(RuntimeError, match="ZeRO-3 has partitioned"):
        loss.backward()


def test_two_ranks_train_as_one_process_does(tmp_path):
    checks = ["ddp", "fsdp_with_mixed_precision", "state_dicts_under_fsdp"]
    run_ranks(2, tmp_path, checks + ["zero3"] * bool(find_spec("deepspeed")), "tests.support.wrapped_ranks")
