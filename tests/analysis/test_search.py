"""Which modules are reported, and what becomes of those whose inputs cannot be made up."""

import copy
import logging
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import moe_compiler
from tests.support.helpers import assert_fused_and_same, assert_same, assert_trains_fused_and_same, no_fallback

HIDDEN, INNER, EXPERTS = 32, 48, 4
log = logging.getLogger(__name__)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(HIDDEN, EXPERTS)
        mlps = (nn.Sequential(nn.Linear(HIDDEN, INNER), nn.SiLU(), nn.Linear(INNER, HIDDEN)) for _ in range(EXPERTS))
        self.experts = nn.ModuleList(mlps)

    def mix(self, x, logits, is_real=None):
        rows, (weights, ids) = x.flatten(0, 1), logits.flatten(0, 1).softmax(-1).topk(2)
        out = torch.zeros_like(rows)
        for index, expert in enumerate(self.experts):
            chosen = ids == index
            token, slot = torch.where(chosen if is_real is None else chosen & is_real.view(-1, 1))
            out.index_add_(0, token, expert(rows[token]) * weights[token, slot, None])
        return out.view_as(x)


class TakesLabels(Block):
    def example(self, batch, length):
        return torch.randn(batch, length, HIDDEN), torch.arange(batch) % EXPERTS

    def forward(self, x, labels):
        return self.mix(x, self.router(x) + F.one_hot(labels, EXPERTS).view(len(x), 1, EXPERTS))


class LogsAndTakesLabels(TakesLabels):
    def forward(self, x, labels):
        log.debug("routing")
        return super().forward(x, labels)


class RoutesOnlyWithLabels(TakesLabels):
    def forward(self, x, labels=None):
        return self.experts[0](x) if labels is None else super().forward(x, labels)


class SkipsPadding(Block):
    """No name tells whether its flags mark the tokens or the padding."""

    def example(self, batch, length):
        return torch.randn(batch, length, HIDDEN), torch.arange(length).expand(batch, -1) % 4 != 3

    def forward(self, x, flags):
        return self.mix(x, self.router(x), flags.bool().contiguous()) if flags.any() else x


class Stacks(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Parameter(torch.randn(EXPERTS, HIDDEN, INNER) / 6)
        self.down = nn.Parameter(torch.randn(EXPERTS, INNER, HIDDEN) / 7)

    def forward(self, rows, counts):
        return torch.cat([F.silu(part @ self.up[n]) @ self.down[n] for n, part in enumerate(rows.split(counts))])


class SortsForItsChild(TakesLabels):
    """Neither the module with the experts nor the one with the router runs on made-up inputs."""

    def __init__(self):
        super().__init__()
        self.experts = Stacks()

    def mix(self, x, logits):
        rows, (weights, ids) = x.flatten(0, 1), logits.flatten(0, 1).softmax(-1).topk(2)
        order = ids.flatten().argsort()
        results = self.experts(rows[order // 2], ids.flatten().bincount(minlength=EXPERTS).tolist())
        return torch.zeros_like(rows).index_add(0, order // 2, results * weights.flatten()[order, None]).view_as(x)


def test_a_made_up_mask_is_tried_both_ways():
    original = copy.deepcopy(module := SkipsPadding())
    assert moe_compiler.rewrite(module, strict=True).fused
    assert_trains_fused_and_same(module, original, *module.example(5, 30))


@pytest.mark.parametrize("block", [TakesLabels, LogsAndTakesLabels, RoutesOnlyWithLabels, SortsForItsChild])
def test_a_block_whose_inputs_cannot_be_made_up_waits_and_fuses_at_its_first_call(block):
    original = copy.deepcopy(module := block())
    report = moe_compiler.rewrite(module)
    assert ([each.path for each in report.waiting], report.fused, report.declined) == ([""], [], [])
    assert_fused_and_same(module, original, *module.example(2, 9))
    assert_trains_fused_and_same(module, original, *module.example(5, 30))
    moe_compiler.restore(module)
    assert type(module) is block


class GroupedByAnyName(Stacks):
    def forward(self, rows, lengths):
        return super().forward(rows, lengths.tolist())


class LogsAmongItsExperts(SortsForItsChild):
    """In training, the statements that call its experts also change a list, so only the child can be replaced."""

    def __init__(self):
        super().__init__()
        self.experts, self.norms = GroupedByAnyName(), []

    def mix(self, x, logits):
        rows, (weights, ids) = x.flatten(0, 1), logits.flatten(0, 1).softmax(-1).topk(2)
        order = ids.flatten().argsort()
        results = self.experts(rows[order // 2], ids.flatten().bincount(minlength=EXPERTS))
        if self.training:
            self.norms.append(results.detach().norm())
        return torch.zeros_like(rows).index_add(0, order // 2, results * weights.flatten()[order, None]).view_as(x)


def test_the_experts_of_a_waiting_block_fuse_alone_where_the_block_cannot():
    original = copy.deepcopy(module := LogsAmongItsExperts().eval())
    assert [each.path for each in moe_compiler.rewrite(module).waiting] == [""]
    assert_fused_and_same(module, original, *module.example(2, 9))
    assert list(moe_compiler.status(module)) == [""]
    assert_trains_fused_and_same(module.train(), original.train(), *module.example(5, 30))
    torch.testing.assert_close(module.norms, original.norms)
    assert {path: (each.fused, each.unfused) for path, each in moe_compiler.status(module).items()} == {
        "": (2, 0),
        "experts": (1, 0),
    }


def test_waiting_blocks_in_reports_and_dumps(tmp_path):
    model = nn.ModuleList([TakesLabels(), TakesLabels()])
    with pytest.raises(
        moe_compiler.NotFusedError, match=r"0 of 2 MoE blocks fused, 2 waiting\n\{0-1} waits for"
    ) as error:
        moe_compiler.rewrite(model, strict=True)
    assert not moe_compiler.status(model) and error.value.__cause__ is None
    assert moe_compiler.dump(model, tmp_path) == pickle.loads(pickle.dumps(error.value.report))
    assert "waits for its first call" in (tmp_path / "index.html").read_text()


def test_a_block_that_the_example_does_not_reach_waits():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.dense, self.sparse = nn.Linear(HIDDEN, HIDDEN), TakesLabels()

        def forward(self, x):
            return self.dense(x)

    report = moe_compiler.explain(Model(), (torch.randn(2, 9, HIDDEN),))
    assert [each.path for each in report.waiting] == ["sparse"] and not report.declined


def test_quantize_cannot_wait_and_names_no_error_from_a_guess():
    with pytest.raises(ValueError, match=r"its inputs could not be made up, so pass example_inputs$"):
        moe_compiler.quantize(TakesLabels(), "int8")


@pytest.mark.parametrize("block", [TakesLabels, SortsForItsChild])
def test_a_waiting_block_fuses_if_its_first_call_is_compiled(block):
    torch.compiler.reset()
    original = copy.deepcopy(module := block())
    moe_compiler.rewrite(module)
    with no_fallback():
        assert_same(torch.compile(module, backend="eager", fullgraph=True), original, *module.example(2, 9))
    assert moe_compiler.status(module)[""].compiled == ("fused",)


def test_a_first_call_may_have_sequences_of_one_token():
    original = copy.deepcopy(module := TakesLabels())
    moe_compiler.rewrite(module)
    for length in (1, 20):
        assert_fused_and_same(module, original, *module.example(3, length))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_first_call_may_have_a_condition_as_wide_as_its_sequences_are_long(is_compiled):
    class Conditioned(Block):
        def __init__(self):
            super().__init__()
            self.shift = nn.Linear(20, EXPERTS)

        def forward(self, x, condition=None):
            return self.mix(x, self.router(x) + (0 if condition is None else self.shift(condition)[:, None]))

    torch.compiler.reset()
    original = copy.deepcopy(module := Conditioned())
    moe_compiler.rewrite(module, strict=True)
    call = torch.compile(module, backend="eager", fullgraph=True) if is_compiled else module
    with no_fallback():
        for length in (20, 9):
            assert_same(call, original, torch.randn(3, length, HIDDEN), torch.randn(3, 20))
    status = moe_compiler.status(module)[""]
    assert (status.fused, status.compiled) == ((0, ("fused",)) if is_compiled else (2, ()))


def test_a_waiting_block_that_cannot_fuse_says_why_at_its_first_call():
    module = TakesLabels()
    module.experts[2].append(nn.Softmax(0))
    original = copy.deepcopy(module)
    assert moe_compiler.rewrite(module).waiting
    with pytest.warns(UserWarning, match="runs the original TakesLabels.forward"):
        assert_same(module, original, *module.example(2, 9))


def test_a_waiting_block_whose_tokens_come_in_a_dict_says_so():
    class TakesADict(Block):
        def forward(self, batch):
            return self.mix(batch["x"], self.router(batch["x"]))

    original = copy.deepcopy(module := TakesADict())
    assert moe_compiler.rewrite(module).waiting
    with pytest.warns(UserWarning, match="can make one only from plain tensors"):
        assert_same(module, original, {"x": torch.randn(2, 9, HIDDEN)})


def test_a_condition_for_each_sequence_is_made_up():
    class Conditioned(Block):
        def forward(self, x, condition):
            return self.mix(x, self.router(x + condition.view(len(x), 1, HIDDEN)))

    original = copy.deepcopy(module := Conditioned())
    moe_compiler.rewrite(module, strict=True)
    assert_fused_and_same(module, original, torch.randn(5, 30, HIDDEN), torch.randn(5, HIDDEN))


class MaskIsOptional(Block):
    def forward(self, x, mask=None, *, bias=None):
        return self.mix(x, self.router(x) if bias is None else self.router(x) + bias, mask)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_optional_arguments_that_the_first_analysis_did_not_see_are_fused(is_compiled):
    torch.compiler.reset()
    original = copy.deepcopy(module := MaskIsOptional())
    moe_compiler.rewrite(module, strict=True)
    x, mask, bias = torch.randn(3, 20, HIDDEN), torch.rand(3, 20) > 0.3, torch.randn(EXPERTS)
    call = torch.compile(module, backend="eager", fullgraph=True) if is_compiled else module
    with no_fallback():
        for arguments in ({"mask": mask}, {}, {"bias": bias}, {"mask": ~mask, "bias": bias}, {"mask": None}):
            assert_same(call, original, x, **arguments)
    status = moe_compiler.status(module)[""]
    assert (status.fused, status.compiled) == ((0, ("fused",)) if is_compiled else (5, ()))


class TakesAnAttentionMask(Block):
    def forward(self, x, mask=None):
        is_real = None if mask is None else (mask if mask.dim() == 2 else mask[:, 0, -1]).reshape(x.shape[:2]) > 0
        return self.mix(x, self.router(x), is_real)


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize(("queries", "dtype"), [(None, torch.float32), ("one", torch.bool), ("all", torch.float32)])
def test_a_mask_may_be_floating_or_have_attentions_four_axes(queries, dtype, is_compiled):
    torch.compiler.reset()
    original = copy.deepcopy(module := TakesAnAttentionMask())
    moe_compiler.rewrite(module, strict=True)
    call = torch.compile(module, backend="eager", fullgraph=True) if is_compiled else module
    with no_fallback():
        for batch, length in ((3, 20), (2, 9)):
            middle = {None: (), "one": (1, 1), "all": (1, length)}[queries]
            mask = torch.randint(2, (batch, *middle, length)).to(dtype)
            assert_same(call, original, torch.randn(batch, length, HIDDEN), mask)
    status = moe_compiler.status(module)[""]
    assert (status.fused, status.compiled) == ((0, ("fused",)) if is_compiled else (2, ()))


class SkipsMaskedExperts(Block):
    """Runs no expert at all if its masks, whose names say nothing, drop every token."""

    def __init__(self, keeps):
        super().__init__()
        self.keeps = keeps

    def forward(self, x, first, second):
        (weights, ids), out = self.router(x).softmax(-1).topk(2), torch.zeros_like(x)
        is_kept = (first == self.keeps[0]) & (second == self.keeps[1])
        for index, expert in enumerate(self.experts):
            token, slot = torch.where((ids == index) & is_kept[:, None])
            if len(token):
                out = out.index_add(0, token, expert(x[token]) * weights[token, slot, None])
        return out


@pytest.mark.parametrize("first_call", ["compiled", "all padding"])
@pytest.mark.parametrize(
    ("keeps", "dtype"), [((1, 1), torch.bool), ((1, 0), torch.bool), ((0, 1), torch.long), ((0, 0), torch.float32)]
)
def test_a_first_call_whose_masks_drop_every_token_still_finds_the_experts(keeps, dtype, first_call):
    original = copy.deepcopy(module := SkipsMaskedExperts(keeps))
    moe_compiler.rewrite(module)
    x, call = torch.randn(20, HIDDEN), module
    with no_fallback():
        if first_call == "compiled":
            torch.compiler.reset()
            call = torch.compile(module, backend="eager", fullgraph=True)
        else:
            assert_fused_and_same(module, original, x, *(torch.full((20,), 1 - each, dtype=dtype) for each in keeps))
        assert_same(call, original, x, *(torch.randint(2, (20,)).to(dtype) for _ in keeps))
    status = moe_compiler.status(module)[""]
    assert (status.fused, status.compiled) == ((0, ("fused",)) if first_call == "compiled" else (3, ()))


def test_additive_masks_with_lora_saved_and_quantised():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=r"experts\.\d\.[02]", init_lora_weights=False)
    original = copy.deepcopy(module := peft.inject_adapter_in_model(config, SkipsMaskedExperts((0, 0))))
    x, mask = torch.randn(20, HIDDEN), -1e9 * (torch.arange(20) >= 15)
    moe_compiler.rewrite(module, call := (x, mask, mask.roll(2)), strict=True)
    assert_trains_fused_and_same(module, original, *call)
    assert_fused_and_same(pickle.loads(pickle.dumps(module)), original, *call)
    moe_compiler.quantize(module, "int8", example_inputs=call)
    assert_fused_and_same(module, original, *call, tolerance=5e-2)


def test_a_batch_of_padding_in_a_new_dtype_is_fused():
    original = copy.deepcopy(module := SkipsMaskedExperts((1, 1)))
    x, mask = torch.randn(20, HIDDEN), torch.arange(20) < 15
    moe_compiler.rewrite(module, (x, mask, mask), strict=True)
    for flags in (torch.zeros_like(mask), mask):
        assert_fused_and_same(module.double(), original.double(), x.double(), flags, flags)


class Patches(nn.Module):
    """Projects each colour's patches by a matrix of its own."""

    def __init__(self):
        super().__init__()
        self.weight, self.out = nn.Parameter(torch.randn(3, 16, HIDDEN)), nn.Linear(HIDDEN, HIDDEN)

    def forward(self, images):
        return self.out(torch.einsum("bcpn,cph->bnh", F.unfold(images, 4, stride=4).unflatten(1, (3, 16)), self.weight))


class Heads(nn.Module):
    """Has a head for each of four masks, and one that scores the four."""

    def __init__(self):
        super().__init__()
        self.masks = nn.ModuleList(nn.Linear(HIDDEN, 8) for _ in range(4))
        self.quality = nn.Sequential(nn.Linear(HIDDEN, HIDDEN), nn.Linear(HIDDEN, 4))
        self.quality.out_features = ["stage1"]  # as transformers' backbones have

    def forward(self, x):
        return [head(x) for head in self.masks], self.quality(x)


@pytest.mark.parametrize(
    "build",
    [Patches, Heads, lambda: nn.Bilinear(8, 8, 4), lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 8, 3))],
)
def test_a_module_without_experts_is_not_reported(build):
    assert str(moe_compiler.explain(build())).startswith("No MoE block found")
