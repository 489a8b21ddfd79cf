"""Tests of the cache of offloaded experts, which run on a GPU and, for CI, in Triton's interpreter.

In the interpreter, bf16 experts run on the CPU's back end behind the same cache, which is far quicker than fp16.
"""

import copy
import random
import threading
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import moe_compiler
from moe_compiler.runtime.offload.layer import HostLayer
from moe_compiler.runtime.offload.pool import SlotPool
from moe_compiler.runtime.offload.runner import Offloaded
from tests.support.helpers import gradients
from tests.support.offloading import (
    DEVICE,
    EXPERTS,
    HIDDEN,
    TOP_K,
    Layers,
    Listed,
    Stacked,
    Transposed,
    WithSharedExpert,
    assert_same_bits,
    call,
    counts,
    expert_bytes,
    offloaded,
    resident,
)

pytestmark = pytest.mark.filterwarnings("error:moe-compiler runs the original")
BF16, FP16 = torch.bfloat16, torch.float16
PROMPT = 2 * EXPERTS // TOP_K + 1  # the fewest tokens for which whole layers are copied


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return resident(dtype=BF16, count=3)


def token(model, *chosen, dtype=BF16):
    """Return the arguments of one token that chooses these experts in every block."""
    return call(model, 1, dtype, [[chosen]] * len(model.blocks))


def with_lora(model, **options):
    peft = pytest.importorskip("peft")
    targets = {"target_modules": [], "target_parameters": ["gate_up", "down"]}
    if isinstance(model.blocks[0], Listed):
        targets = {"target_modules": ["gate", "down"]}
    torch.manual_seed(2)
    return peft.get_peft_model(model, peft.LoraConfig(r=4, init_lora_weights=False, **targets, **options))


@pytest.mark.parametrize(
    ("kind", "format"),
    [(Stacked, None), (Transposed, None), (Listed, None), (Transposed, "mxfp4"), (Listed, "nf4")]
    + [(Stacked, format) for format in ("int4", "int8", "fp8_block")],
)
def test_results_have_the_resident_bits(kind, format):
    model = resident(kind, FP16, format, count=1, experts=4)
    other = offloaded(model, slots=4)
    for tokens in (1, 3, 5):  # matrix-vector kernels, grouped ones on slots, and a whole layer
        assert_same_bits(model, other, *call(model, tokens, FP16))
    assert counts(other)[1] > 0


@pytest.mark.parametrize("kind", [Stacked, Listed])
def test_one_choice_for_the_batch_has_the_resident_bits(kind):
    model = resident(kind, FP16, count=1, experts=4, inner=64)
    other = offloaded(model, slots=4)
    for tokens, choice in [(3, (3, 1)), (3, (2, -1)), (5, (0, 3))]:  # on slots, and on a whole layer
        x, ids, weights = call(model, tokens, FP16, [[choice]])
        assert_same_bits(model, other, x, ids.expand(-1, tokens, -1), weights)


@pytest.mark.parametrize("kind", [Stacked, Listed])
def test_a_shared_expert_runs_in_the_same_kernels_as_when_resident(kind, monkeypatch):
    model, specs, infer = WithSharedExpert(kind).to(DEVICE, FP16).eval(), [], Offloaded.infer
    monkeypatch.setattr(Offloaded, "infer", lambda *args: (specs.append(args[0]._resident.spec), infer(*args))[1])
    x = torch.randn(5, HIDDEN).to(DEVICE, FP16)
    moe_compiler.rewrite(model, (x,), strict=True)
    moe_compiler.offload(other := copy.deepcopy(model), DEVICE, "50kB", example_inputs=(x,))
    for tokens in (1, 3, 5):
        assert_same_bits(model, other, x[:tokens])
    assert [spec.has_shared for spec in specs] == [True] * 3 and counts(other)[1] > 0


def test_odd_sizes_have_the_resident_bits():
    model = resident(Transposed, FP16, count=2, hidden=21, inner=9, experts=3)
    other = offloaded(model, slots=3)
    for tokens in (1, 2, 7):
        assert_same_bits(model, other, *call(model, tokens, FP16))


@pytest.mark.parametrize("seed", range(4))
def test_any_routings_batches_and_cache_sizes(model, seed):
    """Each chosen expert is a hit or a miss, a repeated call only hits if it fits, and no result changes."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    slots = [TOP_K, draw.randint(TOP_K + 1, EXPERTS), draw.randint(EXPERTS + 1, 3 * EXPERTS), 3 * EXPERTS][seed]
    other = offloaded(model, slots, BF16)
    for _ in range(12):
        tokens, before = draw.choice([0, 1, 1, 1, 2, 3, PROMPT - 1, PROMPT]), counts(other)
        ids = torch.randint(-1, draw.randint(1, EXPERTS + 2), (3, tokens, TOP_K))  # with repeats, and no expert
        arguments = call(model, tokens, BF16, ids)
        assert_same_bits(model, other, *arguments)
        chosen = sum(len({each for each in layer.flatten().tolist() if 0 <= each < EXPERTS}) for layer in ids)
        is_cached = tokens < PROMPT and min(tokens * TOP_K, EXPERTS) <= slots
        assert sum(counts(other)) - sum(before) == (chosen if is_cached else 0)
    if slots == 3 * EXPERTS:
        assert counts(other)[1] <= slots


def test_a_miss_evicts_no_expert_of_the_same_call():
    model = resident(dtype=BF16, count=1)
    other = offloaded(model, TOP_K, BF16)
    for chosen in [(0, 1)] * 3 + [(1, 2), (3, 2), (1, 3)]:  # 1 and then 2 have the lowest score when they are kept
        assert_same_bits(model, other, *token(model, *chosen))
    assert counts(other) == (7, 5)


def test_prompts_evict_nothing_and_fill_empty_slots(model):
    other = offloaded(model, 3 * TOP_K, BF16)
    for arguments in (token(model, 6, 7), call(model, PROMPT, BF16), token(model, 6, 7)):
        assert_same_bits(model, other, *arguments)
    assert counts(other) == (3 * TOP_K, 3 * TOP_K)
    assert "cache: 2 hits, 2 misses (50%)" in repr(moe_compiler.status(other))
    other = offloaded(model, 3 * EXPERTS, BF16)
    for arguments in (call(model, PROMPT, BF16), token(model, 6, 7)):
        assert_same_bits(model, other, *arguments)
    assert counts(other) == (3 * TOP_K, 0)


def test_each_layer_is_copied_once_and_ahead_in_both_directions(model, monkeypatch):
    other, events, copy_layer = offloaded(model, TOP_K, BF16), [], SlotPool.copy_layer
    monkeypatch.setattr(SlotPool, "copy_layer", lambda *args: (events.append(args[1].index), copy_layer(*args)))
    x, ids, weights = call(model, PROMPT, BF16)
    x.requires_grad_()
    for index, block in enumerate(other.blocks):
        x = checkpoint(block, x, ids[index], weights, use_reentrant=False)
        x.register_hook(lambda _, index=index: events.append(f"back {index}"))
        events.append(f"ran {index}")
    x.sum().backward()
    assert events == [0, 1, "ran 0", 2, "ran 1", "ran 2", "back 2", "back 1", 0, "back 0"]


def test_layers_of_two_kinds_share_a_cache():
    model = Layers(count=1)
    model.blocks.extend([Transposed(inner=16), Stacked()])
    model.to(DEVICE, BF16).eval().requires_grad_(False)
    moe_compiler.rewrite(model, call(model, 5, BF16), strict=True)
    other = offloaded(model, 9, BF16)
    for tokens in (1, PROMPT, 1, PROMPT):
        assert_same_bits(model, other, *call(model, tokens, BF16))


def test_a_call_between_the_steps_of_another_evicts_none_of_its_experts(monkeypatch):
    """That is what the replay of a CUDA graph on another thread does."""
    model = resident(dtype=BF16, count=1)
    other, fetch = offloaded(model, 2 * TOP_K, BF16), SlotPool._fetch

    def interrupted(*arguments, **options):
        monkeypatch.undo()
        assert_same_bits(model, other, *token(model, 0, 2))  # expert 0 has a slot, and no weights yet
        fetch(*arguments, **options)
        for chosen in [(3, 4), (5, 6)]:
            assert_same_bits(model, other, *token(model, *chosen))

    monkeypatch.setattr(SlotPool, "_fetch", interrupted)
    for _ in range(2):
        assert_same_bits(model, other, *token(model, 0, 1))


def test_eager_calls_leave_room_for_a_captured_graph(model, monkeypatch):
    """Or a replay would wait on the device for a call that the host has launched only in part."""
    other = offloaded(model, 2 * TOP_K, BF16)
    with monkeypatch.context() as patch:
        patch.setattr("moe_compiler.runtime.offload.pool.is_capturing", lambda _: True)
        assert_same_bits(model, other, *token(model, 0, 1))
    assert_same_bits(model, other, *token(model, 0, 1))
    assert sum(counts(other)) == 2 * 3 * TOP_K
    monkeypatch.setattr(SlotPool, "_claiming", None)
    for tokens in (2, PROMPT):
        assert_same_bits(model, other, *call(model, tokens, BF16))


def test_ctrl_c_leaves_no_slot_half_filled(model, monkeypatch):
    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    other = offloaded(model, TOP_K, BF16)
    for arguments in (token(model, 0, 1), call(model, PROMPT, BF16)):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt), torch.no_grad():
            patch.setattr(SlotPool, "_fetch", interrupt)
            other(*arguments)
        assert_same_bits(model, other, *arguments)


def test_two_threads_on_two_streams(model):
    other, results = offloaded(model, EXPERTS, BF16), {}
    calls = [call(model, tokens, BF16) for tokens in (1, 2, PROMPT, 1) * (50 if DEVICE == "cuda" else 2)]
    with torch.no_grad():
        wanted = [model(*each) for each in calls]
        other(*calls[0])

    @torch.no_grad()
    def work(first):
        with torch.cuda.stream(torch.cuda.Stream()) if DEVICE == "cuda" else torch.no_grad():
            results.update({index: other(*calls[index]) for index in range(first, len(calls), 2)})

    torch.get_device_module(DEVICE).synchronize()
    threads = [threading.Thread(target=work, args=(first,)) for first in range(2)]
    [each.start() for each in threads], [each.join() for each in threads]
    torch.get_device_module(DEVICE).synchronize()
    assert all(torch.equal(results[index], want) for index, want in enumerate(wanted))


def test_memory_that_cannot_be_pinned_is_copied_by_the_host(model, monkeypatch):
    serve = HostLayer.serve
    monkeypatch.setattr(HostLayer, "serve", lambda *args: (serve(*args), setattr(args[0], "is_pageable", True)))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        other = offloaded(model, EXPERTS, BF16)
        for arguments in (token(model, 0, 1), call(model, PROMPT, BF16), token(model, 0, 2)):
            assert_same_bits(model, other, *arguments)
    assert sum("could not pin" in str(each.message) for each in caught) == 1
    assert counts(other)[0] >= 3


@pytest.mark.parametrize(("kind", "format", "dtype"), [(Stacked, "nf4", FP16), (Listed, None, BF16)])
def test_lora_gives_the_resident_results_and_gradients(kind, format, dtype):
    plain = resident(kind, dtype, format, count=1, experts=4)
    other, arguments = offloaded(plain, 4, dtype), call(plain, 2, dtype, [[[0, 3], [3, 2]]])
    assert_same_bits(plain, other, *arguments)
    other, model = with_lora(other).to(dtype), with_lora(plain).to(dtype)
    assert_same_bits(model, other, *arguments)
    assert counts(other) == (3, 3)
    arguments = call(plain, 6, dtype)
    want = gradients(model.train(), *arguments)
    with torch.autograd.graph.save_on_cpu():
        got = gradients(other.train(), *arguments)
    assert got.keys() == want.keys() and all(torch.equal(got[name], want[name]) for name in want)


@pytest.mark.parametrize("format", [None, "int4"])
def test_changed_weights_reach_the_device(format):
    """By loading, by assigning, by a write to the state dict or to the module's attribute, and by a merge."""
    model, source = resident(dtype=BF16, format=format), resident(dtype=BF16, format=format)
    other, calls = offloaded(model, 2 * EXPERTS, BF16), [token(model, 0, 1), call(model, PROMPT, BF16)]
    first = copy.deepcopy(model.state_dict())
    changes = [
        lambda each: None,
        lambda each: each.load_state_dict(source.state_dict()),
        lambda each: each.load_state_dict(copy.deepcopy(first), assign=True),
        lambda each: [tensor.copy_(source.state_dict()[key]) for key, tensor in each.state_dict().items()],
        lambda each: each.blocks[1].down[0].zero_(),
    ]
    for change in changes:
        change(model), change(other)
        for arguments in calls:
            assert_same_bits(model, other, *arguments)
    with torch.no_grad():
        before = model(*calls[0])
        want, got = (with_lora(each).merge_and_unload()(*calls[0]) for each in (model, other))
    assert (got - want).norm() < 0.05 * (before - want).norm()


def test_a_cast_a_copy_and_a_new_size_keep_the_results(model):
    other, arguments = offloaded(model, 3 * TOP_K, BF16), token(model, 0, 1)
    assert_same_bits(model, other, *arguments)
    twin = copy.deepcopy(other)
    other.blocks[0].down.zero_()
    assert_same_bits(model, twin, *arguments)
    moe_compiler.offload(twin, DEVICE, TOP_K * expert_bytes(model), example_inputs=call(model, 5, BF16))
    assert_same_bits(model, twin, *arguments)
    assert counts(twin) == (0, 12)
    assert_same_bits(copy.deepcopy(model).half(), twin.half(), *token(model, 0, 1, dtype=FP16))


def test_a_compiled_model_is_one_graph(model):
    other = offloaded(model, EXPERTS, BF16)
    torch.compiler.reset()
    compiled = torch.compile(other, backend="aot_eager", fullgraph=True)
    for _ in range(2):
        assert_same_bits(model, compiled, *token(model, 3, 4))
    assert counts(other) == (6, 6)
    arguments = call(model, PROMPT, BF16)
    assert torch.equal(*(gradients(each, *arguments)["argument 0"] for each in (model, compiled)))
    other.requires_grad_()
    with pytest.raises(RuntimeError, match="offloaded experts cannot be trained"):
        compiled(*arguments).sum().backward()


def test_what_offloaded_experts_cannot_do_raises(model):
    other, (x, *routing) = offloaded(model, TOP_K, BF16), call(model, 3, BF16)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(other(x.requires_grad_(), *routing).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="exported program cannot hold offloaded experts"), torch.no_grad():
        torch.export.export(other, (x, *routing))


def test_only_small_parameters_stay_on_the_device(model):
    other = nn.Sequential(offloaded(model, TOP_K, BF16)).to(DEVICE)
    assert {(each.device.type, each.numel()) for each in other.parameters()} == {(DEVICE, 1)}
    assert {each.device.type for each in other.state_dict().values()} == {"cpu"}
