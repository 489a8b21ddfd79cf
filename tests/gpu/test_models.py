"""Rewritten modules on a real card."""

import copy
from datetime import timedelta

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import moe_compiler
from moe_compiler.runtime import loader
from tests.corpus.idioms import InterleavedClamped, LoopOverHit, SortSplit
from tests.support.helpers import (
    assert_close_gradients,
    assert_fused_and_same,
    gradients,
    never_waiting,
    no_fallback,
    rewritten,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("block", [LoopOverHit, SortSplit])
@torch.no_grad()
def test_a_loop_that_waited_for_the_device_now_replays_in_a_graph(block):
    module, original = rewritten(block(64, 96).cuda().half().eval())
    x, graph = torch.randn(1, 4, 64, device="cuda").half(), torch.cuda.CUDAGraph()
    with never_waiting():
        module(x)
    with no_fallback(), torch.cuda.graph(graph):
        out = module(x)
    for _ in range(3):
        x.normal_()
        graph.replay()
        torch.testing.assert_close(out, original(x), atol=1e-3, rtol=4e-3)


def test_rewritten_on_the_cpu_and_then_moved():
    module, original = rewritten(LoopOverHit().eval())
    x = torch.randn(2, 9, 32)
    assert_fused_and_same(module.cuda(), original.cuda(), x.cuda())
    assert_fused_and_same(module.cpu(), original.cpu(), x)


def test_layers_on_different_devices():
    devices = ["cpu", *(f"cuda:{index}" for index in range(min(torch.cuda.device_count(), 2)))]
    model, original = rewritten(nn.ModuleList(InterleavedClamped().to(device) for device in devices))
    for device, layer, twin in zip(devices, model, original, strict=True):
        assert_fused_and_same(layer, twin, torch.randn(2, 9, 32, device=device))


def test_a_branch_on_the_device_is_followed():
    class DoublesOnGpu(LoopOverHit):
        def mix(self, x, ids, weights):
            return super().mix(x, ids, weights.cpu().to(x.device) * (2 if x.is_cuda else 1))

    module, original = rewritten(DoublesOnGpu().eval())
    assert_fused_and_same(module.cuda(), original.cuda(), torch.randn(2, 9, 32, device="cuda"))


def test_float64_says_that_it_has_no_kernels():
    module, original = rewritten(LoopOverHit().cuda().double().eval())
    x = torch.randn(2, 9, 32, device="cuda").double()
    loader._warn_once.cache_clear()  # an earlier test in this process may have had the warning
    with pytest.warns(UserWarning, match="no kernels for float64"):
        module(x)
    assert_fused_and_same(module, original, x, tolerance=1e-12)


@pytest.fixture(scope="module")
def one_rank():
    torch.distributed.init_process_group(
        "nccl", store=torch.distributed.HashStore(), rank=0, world_size=1, timeout=timedelta(seconds=60)
    )
    yield init_device_mesh("cuda", (1,))
    torch.distributed.destroy_process_group()


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_each_mode_on_one_nccl_rank_and_decode_in_a_graph(one_rank):
    original = LoopOverHit(64, 96).cuda().half().eval()
    x = torch.randn(1, 5, 64, device="cuda").half()
    for options in ({}, {"mode": "replicated"}, {"mode": "decode", "max_tokens": 8}):
        moe_compiler.parallelize(module := copy.deepcopy(original), one_rank, record_load=True, **options)
        assert_fused_and_same(module, original, x, tolerance=4e-3)
        ours, theirs = gradients(module, x), gradients(original, x)
        theirs |= {f"fused_weights.rank_0_of_1x1.down_{e}": theirs[f"experts.{e}.c.weight"] for e in range(8)}
        assert len(ours.keys() & theirs.keys()) > 8
        assert_close_gradients(
            *({name: each[name] for name in ours.keys() & theirs.keys()} for each in (ours, theirs)), 1e-2
        )

    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        with never_waiting():
            module(x)
        with torch.cuda.graph(graph):
            out = module(x)
        for _ in range(3):
            x.normal_()
            graph.replay()
            torch.testing.assert_close(out, original(x), atol=1e-3, rtol=4e-3)
    graph.reset()  # NCCL cannot shut down while a graph holds it


@pytest.mark.parametrize("options", [{}, {"fused": True}], ids=str)
@pytest.mark.parametrize("wrapper", ["ddp", "fully_shard"])
def test_sharded_experts_train_under_a_wrapper_with_clipping_and_a_scaler(wrapper, options, one_rank):
    original, x = LoopOverHit(64, 96).cuda(), torch.randn(1, 200, 64, device="cuda")
    moe_compiler.parallelize(module := copy.deepcopy(original), one_rank)
    wrapped = DistributedDataParallel(module) if wrapper == "ddp" else fully_shard(module, mesh=one_rank)
    for each in (wrapped, original):
        optimizer, scaler = torch.optim.AdamW(each.parameters(), 1e-2, eps=1e-3, **options), torch.amp.GradScaler()
        for _ in range(2):
            optimizer.zero_grad()
            scaler.scale(each(x).square().mean()).backward()
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(each.parameters(), 1e-3)
            scaler.step(optimizer)
            scaler.update()
    with torch.no_grad():
        torch.testing.assert_close(wrapped(x), original(x), rtol=1e-4, atol=1e-5)


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_a_training_step_never_waits_and_its_launches_do_not_grow_with_the_experts():
    counts = []
    for experts in (8, 64):
        module, _ = rewritten(LoopOverHit(64, 96, experts, 8).cuda().bfloat16())
        x = torch.randn(1, 300, 64, device="cuda").bfloat16().requires_grad_()
        module(x).sum().backward()
        module.zero_grad()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            with never_waiting():
                module(x).sum().backward()
            torch.cuda.synchronize()
        counts.append(sum(event.device_type.name == "CUDA" for event in profile.events()))
    assert 10 < counts[1] <= counts[0] + 4  # torch's own top-k and matmuls may take another path


def test_a_quantised_model_moves_between_devices():
    module, x = InterleavedClamped().eval(), torch.randn(1, 5, 32)
    moe_compiler.quantize(module, "int4")
    state, want = copy.deepcopy(module.state_dict()), module(x)
    torch.testing.assert_close(module.cuda()(x.cuda()).cpu(), want, rtol=1e-4, atol=1e-4)
    assert all(torch.equal(value.cpu(), state[key]) for key, value in module.state_dict().items())
    assert torch.equal(module.cpu()(x), want)


@pytest.mark.parametrize("is_warm", [False, True])
@pytest.mark.parametrize(("family", "format"), [("gpt_oss", "mxfp4"), ("qwen3_moe", "int4")])
def test_a_model_that_was_quantised_on_another_device_compiles_whole(family, format, is_warm):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 128}
    counts = {"num_hidden_layers": 2, "num_local_experts": 4, "num_experts": 4, "num_experts_per_tok": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64}
    config = transformers.AutoConfig.for_model(family, **sizes, **counts, **heads)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    moe_compiler.quantize(model, format)
    model, ids = model.cuda(), torch.tensor([[5]], device="cuda")
    with torch.no_grad():
        if is_warm:
            model(ids)
        got = torch.compile(model, backend="aot_eager", fullgraph=True)(ids, use_cache=False).logits
        torch.testing.assert_close(got, model(ids).logits, atol=0.02, rtol=0.02)
