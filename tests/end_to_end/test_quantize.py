import copy
import io
import warnings
import weakref

import pytest
import torch
from safetensors.torch import load, save
from torch import nn

import moe_compiler
from moe_compiler.lowering.schedule import cpu
from moe_compiler.runtime.compiled import compiled_experts
from tests.corpus.idioms import InterleavedClamped, MixesTokens, PlainMlpWithBias, WeightOnInput, WhereIndexAdd
from tests.corpus.kinds import HIDDEN, _Block
from tests.support.cases import assert_rows_close
from tests.support.helpers import assert_fused_and_same, assert_same, gradients
from tests.support.quantized import Quantized, QuantizedLayer, dequantized

pytestmark = pytest.mark.usefixtures("shared_analyses")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FORMATS = {"fp8_block": (0.04, 0.55), "int8": (0.008, 0.55), "int4": (0.1, 0.35)}  # error of the weights, and bytes


def tokens(hidden=32, count=9):
    return torch.randn(2, count, hidden, device=DEVICE)


def quantized(block, form, *sizes, **options):
    module = block(*sizes).to(DEVICE).eval()
    original = copy.deepcopy(module)
    assert len(moe_compiler.quantize(module, form, **options).fused) == 1
    return module, original


@pytest.mark.parametrize(
    ("form", "options"),
    [*((form, {}) for form in FORMATS), ("int4", {"group_size": 96}), ("fp8_block", {"power_of_two_scales": True})],
)
def test_rounding_is_close_and_in_the_documented_layout(form, options):
    weight = torch.randn(2, 200, 300) * torch.tensor([1e-3, 50])[:, None, None]
    weight[:, 5] = 0
    values, scales = moe_compiler.quantize(weight, form, **options)
    error = (dequantized(values, scales, 300, options.get("group_size")) - weight).norm(dim=(1, 2))
    assert (error < FORMATS[form][0] * (1.15 if options else 1) * weight.norm(dim=(1, 2))).all()
    assert "power_of_two_scales" not in options or torch.equal(scales.log2(), scales.log2().round())


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("block", [WhereIndexAdd, InterleavedClamped, PlainMlpWithBias, WeightOnInput])
def test_a_block_computes_what_its_dequantised_twin_does(block, form):
    module, twin = quantized(block, form, activations="float")
    state = {name.rpartition(".")[2]: value for name, value in module.state_dict().items() if "fused_weights" in name}
    w13, w2 = (dequantized(state[name], state[f"{name}_scale"], depth) for name, depth in (("w13", 32), ("w2", 48)))
    with torch.no_grad():
        if block is InterleavedClamped:
            twin.up.copy_(torch.stack(w13.chunk(2, 1), 2).flatten(1, 2).mT)
            twin.down.copy_(w2.mT)
        for expert, first, second in zip(getattr(twin, "experts", ()), w13, w2, strict=False):
            *ups, down = (layer.weight for layer in expert.modules() if isinstance(layer, nn.Linear))
            for weight, values in zip([*ups, down], [*first.chunk(len(ups)), second], strict=True):
                weight.copy_(values)
    for x in (tokens(), tokens()[:1, :1]):
        assert_fused_and_same(module, twin, x, tolerance=1e-4)
    ours, theirs = gradients(module, x := tokens()), gradients(twin, x)
    torch.testing.assert_close(
        ours, {name: theirs[name] for name in ("argument 0", "router.weight")}, rtol=1e-3, atol=1e-3
    )


@pytest.mark.parametrize("form", FORMATS)
def test_the_originals_are_freed_and_the_rest_is_small(form):
    module = WhereIndexAdd(256, 128).to(DEVICE, torch.bfloat16)
    size, weights = (
        sum(p.nbytes for p in module.experts.parameters()),
        list(map(weakref.ref, module.experts.parameters())),
    )
    moe_compiler.rewrite(module)
    moe_compiler.quantize(module, form)
    module(tokens(256).bfloat16())
    assert not any(weight() is not None for weight in weights)
    assert sum(p.untyped_storage().nbytes() for p in module.fused_weights.parameters()) <= FORMATS[form][1] * size


@pytest.mark.parametrize(("form", "options"), [*((form, {}) for form in FORMATS), ("int4", {"group_size": -1})])
def test_state_dicts_copies_and_pickles_round_trip(form, options):
    (module, original), x = quantized(InterleavedClamped, form, **options), tokens()
    other = quantized(InterleavedClamped, form, **options)[0]
    other.load_state_dict(load(save(module.state_dict())))
    torch.save(module, file := io.BytesIO())
    with torch.device("meta"):
        empty = InterleavedClamped().eval()
    moe_compiler.quantize(empty, form, **options)
    empty.to_empty(device=DEVICE).load_state_dict(original.state_dict())  # floating weights are quantised as they load
    for each in (other, empty, copy.deepcopy(module), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert torch.equal(each(x), module(x))

    matrices = torch.cat([original.up[..., ::2], original.up[..., 1::2]], 2).mT
    for name, want in zip(("w13", "w13_scale"), moe_compiler.quantize(matrices, form, **options), strict=True):
        for each in (module, copy.deepcopy(module).cpu().half()):
            assert torch.equal(each.state_dict()[f"fused_weights.{name}"].cpu().float(), want.cpu().float())


def test_other_dtypes_ranks_and_no_tokens_are_planned_without_the_originals():
    module, _ = quantized(WhereIndexAdd, "int4")
    want = module(x := tokens())
    assert module(x[0, :0]).shape == (0, 32)
    torch.testing.assert_close(module.double()(x[0].double()).float(), want[0])
    assert len(moe_compiler.rewrite(module).fused) == 1


def test_compiles_as_one_graph():
    torch.compiler.reset()
    module, _ = quantized(WhereIndexAdd, "int4")
    assert_same(torch.compile(module, backend="aot_eager", fullgraph=True), module, tokens())


def test_fp8_checkpoints_are_taken_as_they_are():
    module, original = quantized(WhereIndexAdd, "fp8_block", 160, 128, 2)
    state = {"router.weight": original.router.weight}
    for name, weight in original.experts.state_dict(prefix="experts.").items():
        state[name] = torch.randn(weight.shape).to(torch.float8_e4m3fn)
        state[f"{name}_scale_inv"] = torch.rand([-(-size // 128) for size in weight.shape])
    module.load_state_dict(state)
    for ours, theirs in [("w13", "weight"), ("w13_scale", "weight_scale_inv")]:
        want = torch.cat([state[f"experts.1.{layer}.{theirs}"].float() for layer in "ab"])
        assert torch.equal(module.fused_weights.state_dict()[ours][1].float().cpu(), want)
    del state["experts.0.c.weight_scale_inv"]
    with pytest.raises(RuntimeError, match=r"experts\.0\.c\.weight_scale_inv is missing"):
        module.load_state_dict(state)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": torch.tensor([2, 2, 32])}, "format version 2"),
        ({"format": torch.tensor([1, 1, 0])}, "the weights are int8"),
        ({"w2": torch.zeros(8, 1, 32, 32)}, "w2 has been converted to torch.float32"),
        ({"w2_scale": torch.zeros(8, 4, 32, dtype=torch.uint8)}, "w2_scale is torch.uint8"),
    ],
)
def test_a_state_dict_in_another_format_is_refused_and_changes_nothing(change, message):
    (module, _), x = quantized(WhereIndexAdd, "int4"), tokens()
    before, state = module(x), quantized(WhereIndexAdd, "int4")[0].fused_weights.state_dict(prefix="fused_weights.")
    with pytest.raises(RuntimeError, match=message):
        module.load_state_dict(state | {f"fused_weights.{name}": value for name, value in change.items()}, strict=False)
    assert torch.equal(module(x), before)


def test_what_needs_the_originals_raises():
    module, _ = quantized(WhereIndexAdd, "fp8_block")
    with pytest.raises(ValueError, match="quantised already"):
        moe_compiler.quantize(module, "int8")
    with pytest.raises(RuntimeError, match="fp8_block weights have no gradient"):
        module.requires_grad_(True)
    with pytest.raises(RuntimeError, match="only Tensors of floating point dtype can require gradients"):
        nn.Sequential(module).requires_grad_(True)


def test_plain_attributes_are_not_replaced_whatever_was_planned_for_a_like_block():
    class Block(InterleavedClamped):
        pass

    plain, registered = Block(), Block()
    plain.up = plain._parameters.pop("up").detach()
    with pytest.warns(UserWarning, match="`up` is neither a parameter nor a buffer"):
        moe_compiler.quantize(plain, "int8")
    assert moe_compiler.quantize(registered, "int8").fused and "up" not in registered.state_dict()
    assert type(plain.up) is torch.Tensor


def test_skipped_blocks_are_reported_and_left_whole():
    model = nn.Sequential(WhereIndexAdd(), MixesTokens(), WhereIndexAdd())
    model[2].experts[7].c.weight.data[0, 0] = torch.inf
    with pytest.warns(UserWarning, match="did not quantise every block"):
        report = moe_compiler.quantize(model, "int8")
    assert [block.path for block in report.declined] == ["1", "2"] and "not all finite" in report.declined[1].reason
    assert type(model[2].experts[0].a.weight) is nn.Parameter


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"format": "int3"}, "format: expected one of"),
        ({"format": "int4", "group_size": 48}, "group_size: expected a multiple of 32"),
        ({"format": "int4", "group_size": 2**70}, "group_size: expected at most"),
        ({"format": "int8", "group_size": 32}, "group_size: only int4"),
        ({"format": "int4", "activations": "int8"}, "activations: expected 'float'"),
        ({"format": "int8", "power_of_two_scales": True}, "power_of_two_scales: only fp8_block"),
        ({"format": "int8"}, "nothing to quantise"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        moe_compiler.quantize(nn.Linear(4, 4), **arguments)


def test_fused_experts_names_a_scale_that_does_not_fit():
    layer = QuantizedLayer(Quantized("int4", 64), DEVICE)
    with pytest.raises(ValueError, match=r"w13_scale: expected shape \[3, 8, 256\]"):
        moe_compiler.fused_experts(*layer.inputs(2), **layer.tensors)
    with pytest.raises(TypeError, match="w2_scale: expected the scales"):
        moe_compiler.fused_experts(*layer.inputs(2), **layer.tensors | {"w2_scale": None}, group_size=64)


def test_a_group_that_is_longer_than_a_row_is_the_row():
    (module, original), x = quantized(InterleavedClamped, "int4", group_size=2**30), tokens()
    weight = original.down.detach().mT
    torch.testing.assert_close(*(moe_compiler.quantize(weight, "int4", group_size=size) for size in (2**30, -1)))
    moe_compiler.quantize(original, "int4", group_size=-1)
    assert_fused_and_same(module, original, x)
    assert torch.equal(*(each.state_dict()["fused_weights.w2_scale"] for each in (module, original)))


@torch.no_grad()
def test_int4_scales_beyond_fp16_load_into_a_model_in_fp16_and_keep_their_values(monkeypatch):
    monkeypatch.setattr(cpu, "MIN_WEIGHTS", 0)  # the C++ kernels scale in fp32, and PyTorch's own ops in fp16
    compiled_experts.cache_clear()
    wide = WhereIndexAdd(64, 32, experts=3).eval()
    for expert in wide.experts:
        expert.a.weight *= 2**-17
    moe_compiler.quantize(wide, "int4")
    moe_compiler.quantize(model := WhereIndexAdd(64, 32, experts=3).eval().half(), "int4", activations="float")
    model.load_state_dict(wide.state_dict())
    for name in ("fused_weights.w13_scale", "fused_weights.w2_scale"):
        assert torch.equal(model.state_dict()[name].float(), wide.state_dict()[name])
    x = 2**8 * torch.randn(1, 1, 64).half()
    assert_rows_close(model(x), wide(x.float()), 3e-3)


@pytest.mark.parametrize("form", [*FORMATS, "mxfp4", "nf4"])
def test_a_meta_tensor_gives_meta_values_and_scales(form):
    weight = torch.randn(2, 200, 300, dtype=torch.bfloat16)
    got = moe_compiler.quantize(weight.to("meta"), form)
    want = moe_compiler.quantize(weight, form)
    assert [(each.shape, each.dtype, each.is_meta) for each in got] == [(e.shape, e.dtype, True) for e in want]


@pytest.mark.parametrize(
    ("use", "is_quantised"),
    [
        (lambda block, x: block(x) + block.experts[0](x), False),
        (lambda block, x: block(x) + sum(each.norm() for each in block.experts.parameters()), False),
        (lambda block, x: block(x.to(block.experts[1].up.weight.dtype)), False),
        (lambda block, x: block.forward(x) * len(block.experts) + block.router.weight.sum(), True),
    ],
    ids=["call", "penalty", "dtype", "harmless"],
)
def test_experts_that_a_caller_uses_too_are_left_as_they_are(use, is_quantised):
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = _Block()

        def forward(self, x):
            return use(self.block, x)

    model, x = nn.Sequential(Layer(), Layer()).eval(), torch.randn(2, 9, HIDDEN)
    original = copy.deepcopy(model)
    with warnings.catch_warnings(record=True):
        report = moe_compiler.quantize(model, "int8")
    assert len(report.fused) == 2 * is_quantised
    assert all("outside the block" in each.reason and "lambda block" in each.source for each in report.declined)
    assert_same(model[0], original[0], x, tolerance=3e-2 if is_quantised else 2e-5)
