"""A block stays fused, or becomes fused again, while its adapters and scalars change, and keeps one arithmetic."""

import copy
import io
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import moe_compiler
from moe_compiler import stores
from moe_compiler.analysis import planner
from moe_compiler.calls import pacing
from moe_compiler.calls.keys import STATE
from moe_compiler.lowering.ir.block import BlockSpec
from moe_compiler.ops import lora as lora_ops
from tests.support.forks import run_interpreted
from tests.support.helpers import assert_close_gradients, assert_same, gradients, no_fallback

pytestmark = pytest.mark.usefixtures("shared_analyses")

try:
    import peft
    from peft.helpers import rescale_adapter_scale
    from peft.utils.hotswap import hotswap_adapter, prepare_model_for_compiled_hotswap
except ImportError:
    peft = None

needs_peft = pytest.mark.skipif(peft is None, reason="needs peft")
SETTINGS = {"scale": 1.0}


class Expert(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(32, 32, bias=False), nn.Linear(32, 32, bias=False)

    def forward(self, x):
        return self.down(F.silu(self.up(x)))


class Block(nn.Module):
    """A projection, and then a loop over a list of experts."""

    def __init__(self, experts=3):
        super().__init__()
        self.first, self.router = nn.Linear(32, 32), nn.Linear(32, experts)
        self.experts = nn.ModuleList(Expert() for _ in range(experts))

    def forward(self, x):
        x = self.first(x)
        weights, ids = self.router(x).softmax(-1).topk(2)
        out = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            rows, slots = torch.where(ids == index)
            out.index_add_(0, rows, expert(x[rows]) * weights[rows, slots, None])
        return out


class Scaled(nn.Module):
    """Its loop reads a scalar of the module, one of the call and a global one."""

    is_transposed = True  # which tells PEFT that the stacks are [experts, inputs, outputs]

    def __init__(self):
        super().__init__()
        self.router, self.scale = nn.Linear(32, 2), 1.0
        self.up, self.down = (nn.Parameter(torch.randn(2, 32, 32) / 6) for _ in range(2))

    def forward(self, x, scale=1.0):
        weights, ids = self.router(x).softmax(-1).topk(1)
        out = torch.zeros_like(x)
        for index in range(2):
            rows, slots = torch.where(ids == index)
            y = (x[rows] @ self.up[index]).relu() @ self.down[index]
            out.index_add_(0, rows, y * (self.scale * scale * SETTINGS["scale"]) * weights[rows, slots, None])
        return out


class Layer(Scaled):
    def forward(self, x):
        return x + 0.1 * super().forward(x)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def analyses(monkeypatch):
    """Gets an entry for each analysis of a loop."""
    seen, lower = [], planner.lower_block
    monkeypatch.setattr(planner, "lower_block", lambda *args: (seen.append(None), lower(*args))[1])
    return seen


def record_specs(monkeypatch, module):
    seen, run = [], module.run_experts
    monkeypatch.setattr(module, "run_experts", lambda *args: (seen.append(args[4]), run(*args))[1])
    return seen


def quantised(model, format, **options):
    assert moe_compiler.quantize(model, format, **options).fused
    return model


def lora(**options):
    return peft.LoraConfig(**{"r": 4, "init_lora_weights": False, "target_modules": ["up", "down"]} | options)


def pair(model):
    original = copy.deepcopy(model)
    moe_compiler.rewrite(model, strict=True)
    return model, original


def error(got, want):
    return float((got.double() - want.double()).norm() / want.double().norm())


def lora_layers(model):
    return [each for each in model.modules() if isinstance(each, peft.tuners.lora.LoraLayer)]


def assert_agree(model, original, x):
    with no_fallback():
        assert_same(model, original, x)
        assert_close_gradients(gradients(model, x), gradients(original, x))


# Adapters are data.


@needs_peft
def test_forty_adapters_in_turn_on_quantised_experts(analyses):
    config, x = lora(target_modules=["up"]), torch.randn(9, 32)
    model = peft.get_peft_model(quantised(Block(), "int8"), config, adapter_name="user0").eval()
    factors = {key: each.clone() for key, each in peft.get_peft_model_state_dict(model, adapter_name="user0").items()}
    analyses.clear()
    with torch.no_grad(), no_fallback():
        want = model(x)
        for user in range(1, 40):
            model.add_adapter(f"user{user}", config)
            peft.set_peft_model_state_dict(model, factors, adapter_name=f"user{user}")
            model.set_adapter(f"user{user}")
            model.delete_adapter(f"user{user - 1}")
            assert error(model(x), want) < 1e-6, user
    assert len(analyses) == 1


@needs_peft
def test_no_change_of_the_adapters_needs_an_analysis_and_no_name_or_strength_a_kernel(analyses, monkeypatch):
    models, x = pair(peft.get_peft_model(Block(experts=4), lora()).eval()), torch.randn(40, 32)
    specs = record_specs(monkeypatch, lora_ops)
    analyses.clear()

    def check(change):
        for model in models:
            torch.manual_seed(3)
            change(model)
        assert_agree(*models, x)

    def switch(name, **options):
        check(lambda model: (model.add_adapter(name, lora(**options)), model.set_adapter(name), model.eval()))

    for strength in (1.0, 0.5, 0.3, -7):
        check(lambda model, by=strength: [each.set_scale("default", by) for each in lora_layers(model)])
    with rescale_adapter_scale(models[0], 0.1), rescale_adapter_scale(models[1], 0.1):
        assert_agree(*models, x)
    check(lambda model: [each.set_scale("default", n) for n, each in enumerate(lora_layers(model))])
    switch("other", lora_alpha=13)
    check(prepare_model_for_compiled_hotswap)
    check(lambda model: lora_layers(model)[2].set_scale("other", 3))  # one number among tensors
    assert len(set(specs)) == 1

    switch("wide", r=20, lora_dropout=0.5)
    with no_fallback():
        assert not torch.equal(models[0].train()(x), models[0].eval()(x))
        with models[0].disable_adapter(), models[1].disable_adapter():
            assert_same(*models, x)
        for change in ("merge_adapter", "unmerge_adapter"):
            getattr(models[0], change)()
            assert_same(*models, x)
    assert not analyses


@needs_peft
def test_adapters_on_stacked_weights_change_without_an_analysis(analyses):
    config = {"target_modules": [], "target_parameters": ["0.up", "0.down"]}
    models, x = pair(peft.get_peft_model(nn.Sequential(Layer()), lora(**config)).eval()), torch.randn(9, 32)
    assert_agree(*models, x)
    analyses.clear()
    for rank, scale in [(2, 0.3), (5, torch.tensor(3.0))]:
        for model in models:
            torch.manual_seed(rank)
            model.add_adapter(f"user{rank}", lora(r=rank, **config))
            model.set_adapter(f"user{rank}")
            for layer in lora_layers(model):
                layer.scaling[f"user{rank}"] = scale
        assert_agree(*models, x)
    assert not analyses


@needs_peft
def test_adapters_that_cannot_be_fused_run_the_original_until_they_are_switched_off(analyses):
    models, x = pair(peft.get_peft_model(Block(experts=4), lora()).eval()), torch.randn(9, 32)
    analyses.clear()
    cases = {
        "is a variant of LoRA": lora(use_dora=True),
        "do not all have the same adapters": lora(rank_pattern={"experts.2.up": 8}),
        "is not a single number": lora(),
    }
    for name, (reason, config) in zip("xyz", cases.items(), strict=True):
        for model in models:
            torch.manual_seed(3)
            model.add_adapter(name, config)
            model.set_adapter(name)
            lora_layers(model)[-1].scaling["z"] = torch.rand(32)
        with pytest.warns(UserWarning, match=reason):
            assert_same(*models, x)
    for model in models:
        model.set_adapter("default")
    assert_agree(*models, x)
    assert not analyses


@needs_peft
@pytest.mark.parametrize(("scale", "size_of_b", "size_of_gradient"), [(64.0, 1e-4, 1e-4), (1 / 128, 1e-4, 100.0)])
def test_a_scale_costs_fp16_adapters_no_range(scale, size_of_b, size_of_gradient):
    model, x = peft.get_peft_model(Block().half(), lora(), autocast_adapter_dtype=False), torch.randn(64, 32).half()
    for layer in lora_layers(model):
        layer.scaling["default"], layer.lora_B["default"].weight.data = scale, size_of_b * torch.randn(32, 4).half()
    exact = copy.deepcopy(model).float()
    results = []
    for each in (*pair(model), exact):
        tokens = x.float() if each is exact else x
        with no_fallback():
            each(tokens).backward(tokens * size_of_gradient)
        results.append([p.grad.flatten() for p in each.parameters() if p.requires_grad])
    for factor in (0, 1):
        ours, pefts, want = (torch.cat(each[factor::2]) for each in results)
        assert error(ours, want) < 1.5 * error(pefts, want)


@needs_peft
def test_lora_stays_fused_once_it_is_prepared_for_hotswapping(tmp_path):
    """PEFT then keeps each scale in a tensor. A swap changes those and the factors in place, and compiles nothing."""
    base, x = Block().eval(), torch.randn(9, 32)
    tuned = [peft.get_peft_model(copy.deepcopy(base), lora(r=r, lora_alpha=alpha)) for r, alpha in [(4, 8), (2, 7)]]
    tuned[1].save_pretrained(tmp_path)
    model = copy.deepcopy(tuned[0]).eval()
    prepare_model_for_compiled_hotswap(model, target_rank=8)
    assert moe_compiler.rewrite(model).fused
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    with no_fallback():
        assert_same(compiled, tuned[0], x)
        hotswap_adapter(model, str(tmp_path), "default", torch_device="cpu")
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_same(compiled, tuned[1], x)


# A scalar that keeps changing.


def plans_of(block):
    return [plan for loop in vars(block)[STATE].plans.outline.loops.values() for plan in loop.plans]


def unfused_calls(model):
    return sum(each.unfused for each in moe_compiler.status(model).values())


@pytest.mark.parametrize("where", ["module", "argument", "global"])
def test_a_scalar_that_changes_on_each_call_is_fused_again_once_it_settles(where, analyses, monkeypatch):
    monkeypatch.setattr(pacing, "ALLOWANCE", pacing.WASTED)  # fewer analyses make this quicker
    (block, original), x = pair(Scaled().eval()), torch.randn(9, 32)

    def call(value):
        block.unread = getattr(block, "unread", 0) + 1  # this never settles, but the loop does not read it
        if where == "module":
            block.scale = original.scale = value
        elif where == "global":
            monkeypatch.setitem(SETTINGS, "scale", value)
        assert_same(block, original, x, **{"scale": value} if where == "argument" else {})

    call(1.0)
    analyses.clear()
    with pytest.warns(UserWarning, match="keeps changing") as caught:
        for step in range(60):
            call(2.0 + step)
    assert len(analyses) == 2 and len(caught) == 1 and unfused_calls(block) == 58 and len(plans_of(block)) == 2
    for _ in range(3):
        call(0.5)
    assert len(analyses) == 3 and unfused_calls(block) == 59


@pytest.mark.filterwarnings("ignore:moe-compiler runs")
def test_layers_share_the_allowance_and_another_dtype_is_fused_at_once(analyses):
    (model, original), x = pair(nn.Sequential(*(Layer() for _ in range(6))).eval()), torch.randn(9, 32)
    analyses.clear()
    for step in range(40):
        for layer in (*model, *original):
            layer.scale = 2.0 + step
        assert_same(model, original, x)
    assert len(analyses) == 5
    before = unfused_calls(model)
    assert_same(model.bfloat16(), original.bfloat16(), x.bfloat16(), tolerance=0.2)
    assert len(analyses) == 6 and unfused_calls(model) == before


def count_analyses(pace, calls, period, start=0):
    """A setting changes every `period` calls. A call asks for an analysis unless the last one was for its value."""
    count, fused = 0, None
    for call in range(start, start + calls):
        if (settings := {("scale",): call // period}) != fused and pace.admits(0, call, settings):
            pace.charge(0, fused := settings)
            count += 1
    return count


def test_analyses_stay_rare_at_any_rate_of_change_and_a_calm_restores_the_allowance():
    for period in (1, 2, 7, 100):
        assert count_analyses(pace := pacing.Pace(), 20_000, period) <= 12
        assert count_analyses(pace, 10 * 300, 300, start=21_000) == 10


# One arithmetic.


def rounds_tokens(model, specs):
    with torch.no_grad(), no_fallback():
        model(torch.randn(40, 32))
    return BlockSpec.parse(specs.pop()).format.quantizes_tokens


@needs_peft
@pytest.mark.parametrize(("format", "activations"), [("fp8_block", None), ("mxfp4", "fp8")])
def test_tokens_are_rounded_to_8_bits_only_in_eval_mode_without_any_adapter(format, activations, monkeypatch):
    specs, config = record_specs(monkeypatch, stores), lora(target_modules=["first", "router"])
    block = quantised(Block(), format, activations=activations)
    assert not rounds_tokens(block.train(), specs) and rounds_tokens(block.eval(), specs)
    model = peft.get_peft_model(block, config).eval()
    with model.disable_adapter():
        assert not rounds_tokens(model, specs)
    if format == "fp8_block":
        torch.save(model, file := io.BytesIO())
        assert not rounds_tokens(torch.load(io.BytesIO(file.getvalue()), weights_only=False), specs)
        earlier = peft.inject_adapter_in_model(
            peft.IA3Config(target_modules=["first"], feedforward_modules=[]), Block()
        )
        assert not rounds_tokens(quantised(earlier, format).eval(), specs)
    assert rounds_tokens(model.merge_and_unload(), specs)


@needs_peft
def test_adapters_outside_the_quantised_part_or_in_an_earlier_pickle_count_too(monkeypatch):
    specs, model = record_specs(monkeypatch, stores), nn.Sequential(nn.Linear(32, 32), Block())
    model = peft.get_peft_model(model, lora(target_modules="0")).eval()
    block = quantised(model.get_base_model()[1], "fp8_block")
    assert not rounds_tokens(model, specs)
    del block.fused_weights.model_has_adapters  # as release 0.2 pickled it
    torch.save(model, file := io.BytesIO())
    model = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert not rounds_tokens(model, specs)
    assert rounds_tokens(model.merge_and_unload(), specs)


@needs_peft
def test_a_compiled_block_follows_its_models_mode_and_adapters():
    model, seen = nn.Sequential(nn.Linear(32, 32), quantised(Block(), "fp8_block")).eval(), []

    def backend(graph, _):
        (spec,) = (node.args[4] for node in graph.graph.nodes if "moe_compiler.experts" in str(node.target))
        return lambda *args: (seen.append(spec), graph(*args))[1]

    torch.compiler.reset()
    model[1].compile(backend=backend, fullgraph=True)
    assert rounds_tokens(model, seen) and not rounds_tokens(model.train(), seen)
    assert not rounds_tokens(peft.get_peft_model(model, lora(target_modules="0")).eval(), seen)


def check_two_passes():
    """The pass with gradients equals the reference pass: in training mode, and with a fresh adapter in eval mode."""
    warnings.filterwarnings("error", "moe-compiler runs")
    torch.manual_seed(0)
    model, x = quantised(Block().half(), "fp8_block"), torch.randn(40, 32).half()
    policy = model(x).detach()
    with torch.no_grad():
        assert error(model(x), policy) < 2e-3 < error(model.eval()(x), policy)
    model = peft.get_peft_model(model, lora(init_lora_weights=True)).eval()
    policy = model(x).detach()
    with torch.no_grad(), model.disable_adapter():
        assert error(model(x), policy) < 2e-3


@needs_peft
def test_a_fresh_adapter_on_fp8_experts_equals_its_reference_pass():
    """Only the kernels round tokens, so this takes Triton's interpreter, and a process of its own."""
    run_interpreted("-c", f"from {__name__} import check_two_passes; check_two_passes()")
