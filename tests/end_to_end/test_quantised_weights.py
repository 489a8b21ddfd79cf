"""Other code sees a quantised block's weights dequantised: in its own loop, after `restore`, and in PEFT's merges."""

import copy
import functools
import importlib
import io
import linecache
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import moe_compiler
from moe_compiler.quantization import originals, restoring
from tests.corpus.idioms import GatherWeights, InterleavedClamped, PlainMlpWithBias, WhereIndexAdd
from tests.support.helpers import fused_calls, no_fallback

pytestmark = [
    pytest.mark.filterwarnings("ignore:moe-compiler runs the original"),
    pytest.mark.usefixtures("shared_analyses"),
]
STACKED = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
LAST_RELEASE = Path(__file__).parents[1] / "data" / "release_0_2"
X = torch.randn(2, 5, 32, generator=torch.Generator().manual_seed(0))


@functools.cache
def _quantised(kind, form):
    torch.manual_seed(0)
    block = kind(experts=4).eval()
    assert moe_compiler.quantize(block, form).fused
    return block


def quantised(kind=WhereIndexAdd, form="nf4"):
    return copy.deepcopy(_quantised(kind, form))


def restored(model):
    moe_compiler.restore(model := copy.deepcopy(model))
    return model


def hooked(block):
    block.experts[0].register_forward_hook(lambda *_: None)
    return block


@pytest.fixture(scope="module")
def support():
    pytest.importorskip("transformers", minversion="5.17")
    return importlib.import_module("tests.support.checkpoints")


@pytest.fixture(scope="module")
def language_models(support):
    @functools.cache
    def made(form):
        torch.manual_seed(0)
        model = support.tiny()
        assert moe_compiler.quantize(model, form).fused
        return model

    return lambda form: copy.deepcopy(made(form))


def adapt(model, **options):
    peft = pytest.importorskip("peft")
    torch.manual_seed(2)
    defaults = {"r": 4, "init_lora_weights": False, "target_modules": []}
    return peft.get_peft_model(model, peft.LoraConfig(**defaults | options)).eval()


def error(got, want):
    return float((got - want).detach().norm() / want.detach().norm())


def state(model):
    return {key: each.clone() for key, each in model.state_dict().items()}


def assert_has_state(model, want):
    got = model.state_dict()
    assert list(got) == list(want) and all(torch.equal(got[key].float(), want[key].float()) for key in want)


def assert_same_gradients(model, plain, loss):
    trained = [name for name, each in model.named_parameters() if each.requires_grad]
    got, want = (torch.autograd.grad(loss(each), list(map(each.get_parameter, trained))) for each in (model, plain))
    assert trained and all(error(*pair) < 1e-4 for pair in zip(got, want, strict=True))


# The loop


@pytest.mark.parametrize("form", ["nf4", "int4", "fp8_block"])
def test_a_call_that_cannot_be_fused_runs_the_loop(form, monkeypatch):
    block, seen = quantised(form=form), []
    want = block(X)
    hook = block.experts[0].register_forward_hook(lambda module, *_: seen.append(module))
    with pytest.warns(UserWarning, match="runs the original WhereIndexAdd.forward: `experts.0` has hooks"):
        assert error(block(X), want) < 1e-5 and seen == [block.experts[0]]
    with torch.inference_mode():
        assert error(block(X), want) < 1e-5 and block(X[:, :0]).shape == (2, 0, 32)
    assert (moe_compiler.status(block)[""].fused, moe_compiler.status(block)[""].unfused) == (1, 3)
    monkeypatch.setenv("MOE_COMPILER_STRICT", "1")
    with pytest.raises(moe_compiler.NotFusedError, match="has hooks"):
        block(X)
    hook.remove()
    assert torch.equal(block(X), want)


def test_flops_of_a_quantised_block_can_be_counted():
    counts = []
    for block in (quantised(form="int8"), restored(quantised(form="int8"))):
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            block(X)
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize("how", ["plain", "reentrant", "non-reentrant", "autocast"])
def test_the_loop_gives_gradients_to_tokens_router_and_biases(how):
    block, results = quantised(PlainMlpWithBias), []
    plain = restored(block)
    block.fused_weights.b2.requires_grad_(True)
    for each in (hooked(block), plain):
        x = X.clone().requires_grad_()
        with torch.autocast("cpu", enabled=how == "autocast"):
            y = checkpoint(each, x, use_reentrant=how == "reentrant") if "reentrant" in how else each(x)
        y.square().sum().backward()
        results.append((y, x.grad, each.router.weight.grad))
    assert_close(*results)
    assert_close(block.fused_weights.b2.grad, torch.stack([expert[2].bias.grad for expert in plain.experts]))


def test_the_loop_runs_under_torch_func():
    block = quantised(GatherWeights, "int8")

    def transformed(model):
        gradient = torch.func.grad(lambda x: model(x).square().sum())(X)
        return gradient, torch.func.vmap(model)(X), torch.func.jvp(model, (X,), (X,))

    assert_close(transformed(block), transformed(restored(block)))


def test_the_loop_dequantises_only_what_it_reads_and_keeps_nothing(monkeypatch):
    block, reads, windows = quantised(InterleavedClamped), [], weakref.WeakSet()
    read, make = originals._stored_rows, originals.Window.__init__
    monkeypatch.setattr(originals, "_stored_rows", lambda *args: reads.append(args[1:]) or read(*args))

    def watched(window, *args):
        make(window, *args)
        windows.add(window.values.untyped_storage())

    monkeypatch.setattr(originals.Window, "__init__", watched)
    y = X.clone().requires_grad_() @ block.up[2]
    assert reads == [("w13", 2)] and not windows
    y.sum().backward()
    assert reads == [("w13", 2)] * 2


def test_the_loop_runs_in_threads_and_under_torch_compile():
    want, block = quantised()(X), hooked(quantised())
    with ThreadPoolExecutor(2) as pool:
        assert all(error(each, want) < 1e-5 for each in pool.map(block, [X] * 4))
    torch.compiler.reset()
    assert error(torch.compile(block, backend="aot_eager")(X), want) < 1e-5


@pytest.mark.parametrize(("kind", "dynamo"), [(GatherWeights, True), (InterleavedClamped, False)])
def test_onnx_gets_the_loop_and_dequantised_weights(kind, dynamo):
    onnx, reference = pytest.importorskip("onnx"), pytest.importorskip("onnx.reference")
    torch.onnx.export(block := quantised(kind), (X,), file := io.BytesIO(), dynamo=dynamo)
    program = onnx.load_from_string(file.getvalue())
    (got,) = reference.ReferenceEvaluator(program).run(None, {program.graph.input[0].name: X.numpy()})
    assert error(torch.from_numpy(got), block(X)) < 1e-4


SOURCE = """
from tests.corpus.idioms import WhereIndexAdd, torch

class Counting(WhereIndexAdd):
    calls = 0

    def mix(self, x, ids, weights):
        self.calls += 1
        out = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            token, slot = torch.where(ids == index)
            out.index_add_(0, token, expert(x[token]) * weights[token, slot, None])
        return out
"""


def test_quantised_pickle_without_its_source(tmp_path, monkeypatch):
    """A model whose file has been edited since it was imported still runs."""
    (file := tmp_path / "edited_model.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "edited_model", raising=False)
    moe_compiler.quantize(model := importlib.import_module("edited_model").Counting(experts=4), "int8")
    file.write_text("# A comment.\n" + SOURCE)
    linecache.checkcache()
    loaded = pickle.loads(pickle.dumps(model))
    assert_close(loaded(X), model(X))
    assert loaded.calls == model.calls == 1


def test_dora_trains_through_the_loop():
    model, plain = (adapt(each, target_modules=["a"], use_dora=True) for each in (quantised(), restored(quantised())))
    assert_same_gradients(model, plain, lambda each: each(X).square().sum())


def test_adapters_of_stacked_weights_train_through_the_loop(language_models, support):
    model = adapt(language_models("nf4"), **STACKED)
    plain, tokens = restored(model), support.TOKENS
    model.get_base_model().model.layers[0].mlp.experts.get_base_layer().act_fn.register_forward_hook(lambda *_: None)
    assert_same_gradients(model, plain, lambda each: each(tokens, labels=tokens).loss)
    assert not any(block.fused for block in moe_compiler.status(model).values())


@pytest.mark.parametrize("is_fused", [True, False])
def test_adapters_of_stacked_weights_under_torch_compile(language_models, is_fused):
    mlp = adapt(language_models("nf4"), **STACKED).get_base_model().model.layers[0].mlp
    want = mlp(x := torch.randn(1, 5, 128))
    if not is_fused:
        mlp.experts.base_layer.register_forward_hook(lambda *_: None)
    torch.compiler.reset()
    assert error(torch.compile(mlp, backend="eager", fullgraph=is_fused)(x), want) < 1e-5


# Code outside the block


def test_a_weight_reads_as_the_original_would_and_follows_its_block():
    block = quantised(InterleavedClamped, "int8")
    plain = restored(block)
    assert torch.equal(block.up, plain.up) and torch.equal(block.up.mT[1:3, ::2], plain.up.mT[1:3, ::2])
    assert block.up[0, 0].tolist() == plain.up[0, 0].tolist() and not block.up.requires_grad
    assert torch.equal(pickle.loads(pickle.dumps(block.up.detach())), plain.up)
    assert block.bfloat16().up.dtype == torch.bfloat16 and torch.equal(block.up.float(), plain.up.bfloat16().float())
    assert block.to("meta").up.is_meta and restored(block).up.shape == plain.up.shape
    with pytest.raises(RuntimeError, match="`up` is quantised, and has no gradient"):
        block.up.requires_grad = True


@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight[1].mT[::2].zero_(),
        lambda weight: weight.data[1, :, ::2].mul_(0),
        lambda weight: weight.__setitem__((1, slice(None), slice(0, None, 2)), 0),
        lambda weight: torch.zeros(32, 48, out=weight[1, :, ::2]),
        lambda weight: setattr(
            weight, "data", weight.index_put((torch.tensor(1),), weight[1] * (torch.arange(96) % 2))
        ),
    ],
)
def test_a_write_reaches_the_fused_block_and_only_its_expert(write):
    block, other = quantised(InterleavedClamped, "int4"), quantised(InterleavedClamped, "int4")
    plain = restored(block)
    with torch.no_grad(), no_fallback():
        write(block.up), write(plain.up)
        assert torch.equal(block.up, plain.up) and error(block(X), plain(X)) < 1e-5 < error(block(X), other(X))


def test_a_write_that_cannot_be_kept_is_not_silent():
    block = quantised(form="mxfp4")
    with pytest.raises(ValueError, match="not all finite"):
        block.experts[0].a.weight[0, 0] = torch.nan
    with pytest.raises(RuntimeError, match="keeps its block's shape, dtype and device"):
        block.experts[0].a.weight.data = torch.zeros(3)
    block.experts[0].a.weight.fill_(1)
    before = state(block)
    with pytest.warns(UserWarning, match="too small to survive rounding"):
        block.experts[0].a.weight.add_(1e-3)
    assert_has_state(block, before)


def test_a_weight_that_is_assigned_is_used():
    block, new = quantised(), torch.randn(48, 32)
    plain = restored(block)
    assert_close(*(torch.func.functional_call(each, {"experts.0.a.weight": new}, X) for each in (block, plain)))
    block.experts[1].a.weight = plain.experts[1].a.weight = nn.Parameter(new)
    assert_close(block(X), plain(X))
    assert_close(restored(block)(X), plain(X))


@pytest.mark.parametrize("form", ["int4", "fp8_block"])
def test_quantising_keeps_the_count_of_parameters(language_models, support, form):
    model, plain = language_models(form), support.tiny()
    for each in (model, model.model, restored(model)):
        want = plain if hasattr(each, "lm_head") else plain.model
        assert each.num_parameters(exclude_embeddings=True) == want.num_parameters(exclude_embeddings=True)
    assert model.num_parameters(True) == sum(each.numel() for each in model.parameters() if each.requires_grad)
    assert (
        adapt(model, **STACKED).get_nb_trainable_parameters() == adapt(plain, **STACKED).get_nb_trainable_parameters()
    )


# restore


@pytest.mark.parametrize("kind", [PlainMlpWithBias, InterleavedClamped])
def test_restore_gives_the_original_modules(kind):
    block, original = pickle.loads(pickle.dumps(quantised(kind, "int8"))).double(), kind(experts=4).double()
    want, store = _quantised(kind, "int8")(X), weakref.ref(block.fused_weights)
    moe_compiler.restore(block)
    assert type(block) is kind and store() is None and not block._load_state_dict_pre_hooks
    for (name, got), (key, like) in zip(block.named_parameters(), original.named_parameters(), strict=True):
        assert (name, got.dtype, got.stride(), got.requires_grad) == (key, like.dtype, like.stride(), True)
    assert error(block(X.double()), want) < 1e-5


def test_an_interrupted_restore_leaves_whole_blocks(monkeypatch):
    model = nn.Sequential(quantised(), quantised())
    want, detach = model(X), restoring.detach

    def interrupted(block):
        monkeypatch.setattr(restoring, "detach", detach)
        raise KeyboardInterrupt

    monkeypatch.setattr(restoring, "detach", interrupted)
    with pytest.raises(KeyboardInterrupt):
        moe_compiler.restore(model)
    with no_fallback():
        assert [hasattr(each, "fused_weights") for each in model] == [False, True] and error(model(X), want) < 1e-5
    assert error(restored(model)(X), want) < 1e-5


def test_offloaded_experts_are_neither_restored_nor_merged():
    model = pytest.importorskip("accelerate").cpu_offload(adapt(quantised(), target_modules=["c"]), torch.device("cpu"))
    for change in (functools.partial(moe_compiler.restore, model), model.merge_adapter):
        with pytest.raises(RuntimeError, match="are offloaded"):
            change()


def test_restore_gives_plain_weights_for_an_exact_merge(language_models, support):
    want = support.logits(model := adapt(language_models("nf4"), **STACKED))
    moe_compiler.restore(model)
    assert all(each.requires_grad == ("lora_" in name) for name, each in model.named_parameters())
    assert error(support.logits(merged := model.merge_and_unload()), want) < 1e-4
    assert set(merged.state_dict()) == set(support.tiny().state_dict())


# Merging


def test_adapters_merge_into_quantised_experts(language_models, support):
    """The merged weights are rounded again, as bitsandbytes' are."""
    model = adapt(base := language_models("int8"), target_modules=["q_proj", "v_proj"], **STACKED)
    want = support.logits(model)
    with model.disable_adapter():
        without = support.logits(model)
    with no_fallback():
        model.merge_adapter(safe_merge=True)
        assert error(support.logits(model), want) < 0.02 < 0.1 < error(without, want)
        with model.disable_adapter(), pytest.warns(UserWarning, match="about to be unmerged"):
            assert error(support.logits(model), without) < 0.03
        assert model.merge_and_unload() is base and error(support.logits(base), want) < 0.05
        assert fused_calls(base, support.TOKENS) == 1 and not any("lora_" in key for key in base.state_dict())


@pytest.mark.parametrize("form", ["fp8_block", "int8", "int4", "mxfp4", "nf4"])
def test_a_merge_rounds_as_quantize_does_and_leaves_other_layers_alone(form):
    model = adapt(block := quantised(form=form), target_modules=["c"])
    exact, before = restored(model).merge_and_unload(), restored(quantised(form=form))
    model.merge_and_unload()
    assert torch.equal(block.experts[1].a.weight, before.experts[1].a.weight)
    values, scales = moe_compiler.quantize(torch.stack([each.c.weight for each in exact.experts]), form)
    stored = block.fused_weights.stored()
    assert torch.equal(stored["w2"].float(), values.float()) and torch.equal(stored["w2_scale"], scales)


@pytest.mark.parametrize(
    ("layout", "inner", "tolerance"),
    [("awq", 128, 0.12), ("nvfp4", 128, 0.12), ("fp8_channel", 64, 0.04), ("fp8", 64, 0.04)],
)
def test_formats_from_checkpoints_merge_save_and_restore(support, tmp_path, layout, inner, tolerance):
    support.write_checkpoint(tmp_path / "given", support.tiny(inner=inner), layout, others=False)
    model = adapt(moe_compiler.from_pretrained(tmp_path / "given"), lora_alpha=100, **STACKED)
    exact = restored(model).merge_and_unload().model.layers[0].mlp.experts
    before = model.get_base_model().model.layers[0].mlp.experts.get_base_layer().down_proj.clone()
    experts = (merged := model.merge_and_unload()).model.layers[0].mlp.experts
    assert error(experts.down_proj, exact.down_proj) < tolerance < error(before, exact.down_proj) / 2
    assert error(experts.gate_up_proj, exact.gate_up_proj) < tolerance
    merged.save_pretrained(tmp_path / "merged")
    support.assert_same_logits(moe_compiler.from_pretrained(tmp_path / "merged"), merged)


@pytest.mark.parametrize("method", ["merge_and_unload", "merge_adapter"])
@pytest.mark.parametrize("failure", [ValueError, KeyboardInterrupt])
def test_a_merge_that_fails_changes_nothing(method, failure):
    model = adapt(quantised(form="int4"), target_modules=["router", "a", "c"])
    last = model.get_base_model().experts[3].c
    if failure is ValueError:
        last.lora_B["default"].weight.data[0, 0] = 1e38
        last.lora_A["default"].weight.data[0, 0] = 1e38
    else:
        last.get_delta_weight = lambda _: (_ for _ in ()).throw(KeyboardInterrupt)
    before, layers = state(model), list(model.modules())
    with pytest.raises(failure):
        getattr(model, method)()
    assert_has_state(model, before)
    assert layers == list(model.modules()) and model.get_model_status().merged_adapters == []
    assert torch.equal(model.get_base_model().experts[0].a.weight, quantised(form="int4").experts[0].a.weight)


@pytest.mark.parametrize("kind", ["dora", "ia3"])
def test_other_adapters_merge(kind):
    peft, block = pytest.importorskip("peft"), quantised(form="int8")
    config = peft.IA3Config(target_modules=["c"], feedforward_modules=[], init_ia3_weights=False)
    model = adapt(block, target_modules=["c"], use_dora=True) if kind == "dora" else peft.get_peft_model(block, config)
    want = model(X)
    with no_fallback():
        assert error(model.merge_and_unload()(X), want) < 0.02 < error(quantised(form="int8")(X), want)


def test_a_pickle_of_the_last_release_merges_and_is_restored():
    pytest.importorskip("peft")
    model = torch.load(LAST_RELEASE / "qlora.pt", weights_only=False)
    want = model(x := load_file(LAST_RELEASE / "results.safetensors")["x"])
    assert error(restored(model).merge_and_unload()(x), want) < 1e-4
    merged = copy.deepcopy(model).merge_and_unload()
    assert fused_calls(merged, x) == 2 and error(merged(x), want) < 0.3
    assert b"stand_in" not in pickle.dumps(model)
