"""A rewritten model behaves as the original does, whatever is done to it."""

import copy
import io
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import moe_compiler
from moe_compiler import dispatch
from tests.corpus.idioms import GatedSharedExpert, InterleavedClamped, LoopOverHit, PlainMlpWithBias, SortSplit
from tests.support.helpers import (
    assert_call_holds_no_tensor,
    assert_fused_and_same,
    assert_same,
    assert_trains_fused_and_same,
    fused_calls,
    no_fallback,
    rewritten,
)

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def tokens(*shape, dtype=None):
    return torch.randn(*shape or (3, 11), 32, device=DEVICE, dtype=dtype)


def pair(block=LoopOverHit):
    return rewritten(block().to(DEVICE).eval())


def assert_falls_back_with_one_warning(module, original, reason):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            assert_same(module, original, tokens())
    (warning,) = [str(w.message) for w in caught if "moe-compiler" in str(w.message)]
    assert reason in warning


def test_parameters_and_names_are_kept_and_restore_undoes_all():
    module = LoopOverHit().to(DEVICE).eval()
    parameters, attributes, text = dict(module.named_parameters()), set(vars(module)), repr(module)
    for _ in range(2):
        assert len(moe_compiler.rewrite(module).fused) == 1
        assert isinstance(module, LoopOverHit) and repr(module) == text and fused_calls(module, tokens()) == 1
        assert list(module.state_dict()) == list(parameters)
        assert all(parameter is parameters[name] for name, parameter in module.named_parameters())
    moe_compiler.restore(module)
    assert type(module) is LoopOverHit and set(vars(module)) == attributes and fused_calls(module, tokens()) == 0


def test_explain_fires_no_hook_and_changes_nothing():
    class Noisy(LoopOverHit):
        def forward(self, x):
            self.seen += x.shape[1]
            return super().forward(x + 0.01 * torch.randn_like(x))

    module, fired = Noisy().to(DEVICE), []
    module.register_buffer("seen", torch.zeros((), device=DEVICE))
    for child in (module, module.router):
        child.register_forward_hook(lambda *_: fired.append(1))
    x, state = tokens(), torch.get_rng_state()
    assert moe_compiler.explain(module, (x,)).fused
    assert type(module) is Noisy and not fired and module.seen == 0 and torch.equal(torch.get_rng_state(), state)
    assert "len" not in globals()

    module, original = rewritten(module)
    assert_same(module, original, x)
    assert module.seen == original.seen == 11


def test_explain_leaves_a_large_buffer_alone():
    class Counting(LoopOverHit):
        def forward(self, x):
            self.history.add_(1)
            return super().forward(x)

    module = Counting()
    module.register_buffer("history", torch.zeros(2, 2**22))
    assert moe_compiler.explain(module).fused and not module.history.any()


def save_and_load(module):
    file = io.BytesIO()
    torch.save(module, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, save_and_load, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_copy_is_fused_and_has_its_own_weights(clone):
    module, original = pair()
    twin = clone(module)
    for parameter in module.parameters():
        parameter.data.zero_()
    assert_fused_and_same(twin, original, tokens())


def test_a_pickle_from_a_later_release_is_refused():
    with pytest.raises(ValueError, match="pickled in format 2"):
        dispatch.load_state(2)


@pytest.mark.parametrize("block", [LoopOverHit, InterleavedClamped])
def test_weights_are_read_at_each_call(block):
    module, original = pair(block)
    assert_fused_and_same(module, original, tokens())
    other = block().to(DEVICE).eval()
    module.load_state_dict(other.state_dict(), assign=True)
    assert_fused_and_same(module, other, tokens())
    for parameter in module.parameters():  # the same values, in another layout
        parameter.data = parameter.data.mT.contiguous().mT
    assert_fused_and_same(module, other, tokens())


def test_other_dtypes_and_ranks_are_planned_when_they_come():
    module, original = pair()
    assert_fused_and_same(module, original, tokens(7))
    assert_fused_and_same(module, original, x=tokens(2, 3, 4))
    assert_fused_and_same(module.half(), original.half(), tokens(dtype=torch.half), tolerance=4e-3)


def test_rewritten_on_the_meta_device_and_loaded_later():
    with torch.device("meta"):
        module = SortSplit().eval()
    assert moe_compiler.rewrite(module).fused
    original = SortSplit().to(DEVICE).eval()
    module.load_state_dict(original.state_dict(), assign=True)
    assert_fused_and_same(module, original, tokens())


def test_no_tokens():
    module, original = pair()
    with no_fallback():
        assert_same(module, original, tokens(2, 0))


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_autocast(stored):
    module, original = rewritten(LoopOverHit().to(DEVICE, stored).eval())
    with torch.autocast(DEVICE, torch.bfloat16):
        assert_fused_and_same(module, original, tokens(), tolerance=2e-2)
        assert_trains_fused_and_same(module, original, tokens(), tolerance=3e-2)


def test_inference_mode():
    with torch.inference_mode():
        module, original = pair()
        assert_fused_and_same(module, original, tokens(5))


def test_forward_mode_gradients_come_from_the_original():
    module, original = pair(InterleavedClamped)
    x, tangent = tokens(), tokens()
    with torch.no_grad(), pytest.warns(UserWarning, match="torch.func"):
        torch.testing.assert_close(torch.func.jvp(module, (x,), (tangent,)), torch.func.jvp(original, (x,), (tangent,)))


def test_noise_in_the_experts_fuses_in_eval_mode_only():
    module = PlainMlpWithBias().to(DEVICE)
    for expert in module.experts:
        expert[-1] = nn.AlphaDropout(0.1)
    original = copy.deepcopy(module)
    report = moe_compiler.rewrite(module)
    assert report.fused[0].eval_only and "(eval only)" in str(report) and module.training
    assert_falls_back_with_one_warning(module, original, "random numbers")
    assert_fused_and_same(module.eval(), original.eval(), tokens())


def test_router_and_shared_expert_stay_modules():
    module, original = pair(GatedSharedExpert)
    fired = []
    module.shared.a.register_forward_hook(lambda *_: fired.append(1))
    for block in (module, original):
        block.router.register_forward_hook(lambda _, args, logits: -logits)
    with no_fallback():
        assert_same(module, original, tokens())
    assert fired == [1]


def test_settings_changed_after_the_rewrite_are_followed():
    module, original = pair()
    module.k = original.k = 3
    assert_fused_and_same(module, original, tokens())


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


class Halved(nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh() / 2


def swap_class(module):
    module.experts[3].c.__class__ = Halved


def patch_forward(module):
    module.experts[3].forward = torch.sin


CHANGES = {
    "has hooks": lambda module: module.experts[3].a.register_forward_hook(lambda _, args, out: out + 1),
    "is wrapped": patch_forward,
    "computed on each call": lambda module: parametrize.register_parametrization(
        module.experts[3].b, "weight", Doubled()
    ),
}


@pytest.mark.parametrize("reason", CHANGES)
def test_an_expert_that_is_changed_is_never_fused_wrongly(reason):
    module, original = pair()
    for block in (module, original):
        CHANGES[reason](block)
    assert_falls_back_with_one_warning(module, original, reason)
    assert reason in moe_compiler.explain(original).declined[0].reason


def test_an_expert_whose_class_is_swapped_is_fused_with_its_new_steps():
    module, original = pair()
    for block in (module, original):
        swap_class(block)
    assert_fused_and_same(module, original, torch.randn(2, 9, 32))


class Int8Linear(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.register_buffer("scale", linear.weight.detach().abs().amax(1, keepdim=True) / 127)
        self.register_buffer("packed", (linear.weight.detach() / self.scale).round().to(torch.int8))

    def forward(self, x):
        return x @ (self.packed * self.scale).T


class Rounded(torch.Tensor):
    """A weight whose bytes are not what a matmul uses, as torchao's are."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is nn.functional.linear:
            return function(args[0], args[1].as_subclass(torch.Tensor).round(decimals=1))
        return super().__torch_function__(function, types, args, kwargs or {})


def quantise(module, kind):
    for expert in module.experts:
        for name, linear in list(expert.named_children()):
            if kind == "module":
                setattr(expert, name, Int8Linear(linear))
            else:
                linear.weight = nn.Parameter(linear.weight.detach().as_subclass(Rounded))


@pytest.mark.parametrize("kind", ["module", "tensor subclass"])
def test_another_librarys_quantisation_is_kept_and_reported(kind):
    module, original = pair()
    for block in (module, original):
        quantise(block, kind)
    assert_falls_back_with_one_warning(module, original, "runs the original")
    report = moe_compiler.rewrite(original)
    assert not report.fused and len(report.declined) == 1 and "analysis failed" not in report.declined[0].reason


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(DEVICE != "cpu", reason="dynamic quantisation is for CPUs")
def test_experts_with_no_visible_weights_are_reported():
    module = torch.ao.quantization.quantize_dynamic(LoopOverHit().eval(), {"experts"})
    report = moe_compiler.rewrite(module)
    assert not report.fused and len(report.declined) == 1 and "raised" not in report.declined[0].reason


@pytest.mark.filterwarnings("ignore:moe-compiler runs the original")
@pytest.mark.parametrize("is_pickled", [False, True])
@pytest.mark.parametrize("change", [nn.Module.bfloat16, CHANGES["has hooks"]], ids=["fuses", "declines"])
def test_an_analysis_during_a_call_keeps_no_tensor_alive(change, is_pickled):
    module, _ = pair()
    module = save_and_load(module) if is_pickled else module
    change(module)
    assert_call_holds_no_tensor(module, tokens(dtype=module.router.weight.dtype))


def test_removing_a_hook_fuses_again():
    module, original = pair()
    with module.experts[0].register_forward_pre_hook(lambda *_: None), pytest.warns(UserWarning, match="has hooks"):
        assert fused_calls(module, tokens()) == 0
    assert_fused_and_same(module, original, tokens())


def test_global_hooks_see_the_experts():
    module, _ = pair()
    seen = set()
    hook = nn.modules.module.register_module_forward_hook(lambda child, *_: seen.add(child))
    with hook, torch.no_grad(), pytest.warns(UserWarning, match="global module hooks"):
        module(tokens(8, 20))
    assert module.experts[0] in seen


def test_one_layer_with_a_hook_does_not_hold_back_the_others():
    model = nn.Sequential(*(LoopOverHit() for _ in range(3))).to(DEVICE).eval()
    model[1].experts[0].register_forward_hook(lambda *_: None)
    report = moe_compiler.rewrite(model)
    assert [block.path for block in report.fused] == ["0", "2"] and [block.path for block in report.declined] == ["1"]


def test_data_parallel_replica():
    module, original = pair(InterleavedClamped)
    replica = module._replicate_for_data_parallel()
    for name, parameter in module.named_parameters(recurse=False):
        setattr(replica, name, parameter.detach())
    assert_fused_and_same(replica, original, tokens())
