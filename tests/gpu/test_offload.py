"""Offloaded experts on a real card: the cache's shared tests, CUDA graphs, and real sizes."""

import copy
import gc
import threading
from contextlib import nullcontext

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import moe_compiler
from moe_compiler.runtime.offload import host
from tests.checks.cache import *  # noqa: F403
from tests.checks.cache import BF16, PROMPT, token, with_lora
from tests.gpu.test_models import one_rank  # noqa: F401
from tests.support.helpers import gradients, never_waiting
from tests.support.offloading import (
    EXPERTS,
    TOP_K,
    Listed,
    Stacked,
    Transposed,
    assert_same_bits,
    call,
    counts,
    offloaded,
    resident,
)

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("error:moe-compiler runs", "ignore:Synchronization debug mode"),
]


@pytest.mark.parametrize(
    ("kind", "format"),
    [(Stacked, None), (Transposed, None), (Listed, None), (Transposed, "mxfp4")]
    + [(Stacked, format) for format in ("int4", "nf4", "int8", "fp8_block")],
)
def test_real_sizes_have_the_resident_bits(kind, format):
    model = resident(kind, BF16, format, count=2, hidden=2048, inner=768, experts=32)
    other = offloaded(model, 40, BF16)
    for tokens in (1, 2, 16, 1, 600, 32):
        assert_same_bits(model, other, *call(model, tokens, BF16))


def captured(model, arguments):
    with torch.no_grad():
        model(*arguments)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            return graph, model(*arguments)


@pytest.mark.parametrize("tokens", [1, 4, PROMPT])
def test_few_tokens_wait_for_nothing_and_any_call_replays_in_a_graph(model, tokens):
    other, arguments = offloaded(model, EXPERTS, BF16), call(model, tokens, BF16)
    graph, out = captured(other, arguments)
    for _ in range(5):
        fresh, between = call(model, tokens, BF16), call(model, PROMPT, BF16)
        with torch.no_grad():
            torch._foreach_copy_(arguments, fresh)
            other(*between)
            with never_waiting() if tokens < PROMPT else nullcontext():
                eager = other(*fresh)
            graph.replay()
            assert torch.equal(out, eager) and torch.equal(out, model(*fresh))


@pytest.mark.parametrize("slots", [TOP_K, 2 * EXPERTS])
def test_graphs_replay_on_two_streams_beside_eager_calls(model, slots):
    """With the smallest cache, each replay must wait on the device for the other, and eager calls go around it."""
    other, wrong = offloaded(model, slots, BF16), []
    calls = [token(model, 0, 1), token(model, 1, 2), call(model, PROMPT, BF16)]
    with torch.no_grad():
        wanted = [model(*each) for each in calls]
        other(*calls[2])
    graphs = [captured(other, each) for each in calls[:2]]
    (wanted[0] != wanted[0]).sum()  # loading a kernel would wait for all streams
    torch.cuda.synchronize()

    @torch.no_grad()
    def work(index):
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(200):
                out = other(*calls[2]) if index == 2 else (graphs[index][0].replay(), graphs[index][1])[1]
                wrong.append((out != wanted[index]).sum())

    threads = [threading.Thread(target=work, args=(index,)) for index in range(3)]
    [each.start() for each in threads], [each.join() for each in threads]
    torch.cuda.synchronize()
    assert len(wrong) == 600 and not torch.stack(wrong).any()


@pytest.mark.parametrize("is_pinned", [True, False])
def test_inductor_replays_its_graphs_and_records_them_again_for_a_new_cache(model, is_pinned, monkeypatch, recwarn):
    if not is_pinned:  # the second registration is really refused
        register = host._register
        monkeypatch.setattr(host, "_register", lambda *args: register(*args) and refused_again(register, *args))
    other = offloaded(model, EXPERTS, BF16)
    assert sum("could not pin" in str(each.message) for each in recwarn) == (not is_pinned)
    torch.compiler.reset()
    compiled, twin = (torch.compile(each, mode="reduce-overhead", fullgraph=True) for each in (other, model))
    for step in range(8):
        if step == 4:
            moe_compiler.offload(other, cache_bytes="1MiB", example_inputs=call(model, 5, BF16))
        with torch.no_grad():
            arguments = call(model, 1, BF16)
            assert torch.equal(compiled(*arguments).clone(), twin(*arguments))
    assert sum(counts(other)) == 8 * 3 * TOP_K
    arguments = call(model, PROMPT, BF16)
    for _ in range(3):
        got, want = (gradients(each, *arguments)["argument 0"].clone() for each in (compiled, twin))
        assert torch.equal(got, want)


def refused_again(register, memory, device):
    try:
        return register(memory, device)
    finally:
        torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())


def test_lora_trains_under_ddp(model, one_rank):  # noqa: F811
    arguments, results = call(model, PROMPT, BF16), []
    for each in (copy.deepcopy(model), offloaded(model, TOP_K, BF16)):
        wrapped = DistributedDataParallel(with_lora(each).train())
        wrapped(*arguments).square().sum().backward()
        results.append(torch.cat([it.grad.flatten() for it in wrapped.parameters() if it.requires_grad]))
    assert torch.equal(*results)


def test_the_model_moves_to_the_cpu_and_back_and_frees_its_memory(model):
    gc.collect()
    arguments, before = token(model, 0, 1), torch.cuda.memory_allocated()
    other = offloaded(model, 3 * EXPERTS, BF16)
    with torch.no_grad():
        on_cpu = other.cpu()(*(each.cpu() for each in arguments))
        torch.testing.assert_close(on_cpu, model(*arguments).cpu(), atol=0.1, rtol=0.05)
    assert_same_bits(model, other.cuda(), *arguments)
    del other
    gc.collect()
    assert torch.cuda.memory_allocated() < before + 2**14  # the layers' keys stay


def test_a_model_that_does_not_fit_is_refused_and_then_restored_to_the_cpu(model, monkeypatch):
    other = offloaded(model, TOP_K, BF16)
    monkeypatch.setattr("moe_compiler.runtime.offload.budget.gpu_memory", lambda device: (250_000, 250_000))
    with pytest.raises(ValueError, match=r"the GPU has 250.* A cache of up to 53.* would fit"):
        moe_compiler.offload(other, cache_bytes="1MB", example_inputs=call(model, 5, BF16))
    assert_same_bits(model, other, *token(model, 0, 1))
    with pytest.warns(UserWarning, match="restores the whole model to the CPU"):
        moe_compiler.restore(other)
    assert all(torch.equal(a, b.cpu()) for a, b in zip(other.parameters(), model.parameters(), strict=True))


@torch.no_grad()
def test_a_loaded_model_decodes_in_one_cuda_graph_with_a_cache_of_the_default_size(tmp_path):
    transformers = pytest.importorskip("transformers", "5.17")
    from tests.support import checkpoints

    checkpoints.write_checkpoint(tmp_path, checkpoints.tiny("gpt_oss", num_hidden_layers=2), "gpt_oss")
    options = {"max_new_tokens": 6, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    options |= {"cache_implementation": "static", "compile_config": transformers.CompileConfig(fullgraph=True)}
    results = []
    for settings in ({"device_map": "cuda"}, {"offload": True}):
        model = moe_compiler.from_pretrained(tmp_path, dtype=BF16, **settings)
        results.append(torch.cat(model.generate(checkpoints.TOKENS.cuda(), **options).logits))
        assert {block.compiled for block in moe_compiler.status(model).values()} == {("fused",)}
    assert torch.equal(*results) and sum(counts(model)) == 5 * 2 * 2
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
