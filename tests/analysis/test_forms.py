"""Images, series and sorted rows, experts that differ, further inputs, and what must still be declined among those."""

import copy

import pytest
import torch
from torch import nn

import moe_compiler
from tests.corpus import forms
from tests.corpus.kinds import BALANCE_TERMS, EXPERTS, HIDDEN, INNER, _Block
from tests.support.helpers import (
    assert_close_gradients,
    assert_fused_and_same,
    assert_same,
    assert_trains_fused_and_same,
    fused_calls,
    gradients,
    no_fallback,
    rewritten,
)


def reason_for(module, *inputs):
    (declined,) = moe_compiler.explain(module, inputs or None).declined
    return declined.reason


def taking_its_layout(block):
    return type(block.__name__, (block,), {"forward": block.run})()


def arguments_for(module, *shape):
    given = module.arranged(torch.randn(*shape, HIDDEN))
    return given if isinstance(given, tuple) else (given,)


def without_gradient(module, x):
    module.zero_grad()
    with no_fallback():
        module(x := x.clone().requires_grad_()).sum().backward()
    return [name for name, each in [("x", x), *module.named_parameters()] if each.grad is None]


@pytest.mark.parametrize("block", forms.ARRANGED)
def test_block_may_be_given_its_tokens_in_another_layout(block):
    module = taking_its_layout(block)
    module, original = rewritten(module, arguments_for(module, 2, 9))
    for shape in ((1, 1), (7, 12)):
        assert_fused_and_same(module, original, *(given := arguments_for(module, *shape)))
    assert module(*given).is_contiguous()
    assert_trains_fused_and_same(module, original, *given)


@pytest.mark.parametrize("block", forms.OTHERS)
def test_block_runs_and_trains_fused_and_skips_the_same_gradients(block):
    module, original = rewritten(block())
    for shape in ((1, 1), (7, 12)):
        assert_fused_and_same(module, original, x := torch.randn(*shape, HIDDEN))
    assert_trains_fused_and_same(module, original, x)
    for x in (torch.randn(1, 1, HIDDEN).clamp(max=1), torch.full((2, 3, HIDDEN), 2.0)):  # the second may be all padding
        assert without_gradient(module, x) == without_gradient(original, x)


def test_experts_may_pick_their_tokens_through_a_one_hot_table_that_is_empty_for_short_sequences():
    class PicksByTable(nn.Module):
        def __init__(self):
            super().__init__()
            self.router = nn.Linear(HIDDEN, EXPERTS)
            self.up = nn.Parameter(torch.randn(EXPERTS, HIDDEN, INNER) / 6)
            self.down = nn.Parameter(torch.randn(EXPERTS, INNER, HIDDEN) / 6)

        def forward(self, x):
            scores, picked = self.router(x).softmax(-1).mT.topk(x.shape[1] // 4)
            table = nn.functional.one_hot(picked, x.shape[1]).to(x.dtype)
            hidden = torch.einsum("bech,ehi->beci", torch.einsum("becs,bsh->bech", table, x), self.up).relu()
            results = torch.einsum("beci,eih->bech", hidden, self.down) * scores[..., None]
            return torch.einsum("becs,bech->bsh", table, results)

    module, original = rewritten(PicksByTable())
    for shape in ((2, 3), (1, 4), (3, 41), (1, 600)):
        assert_fused_and_same(module, original, x := torch.randn(*shape, HIDDEN))
        assert_trains_fused_and_same(module, original, x)


def test_logits_that_tie_keep_all_their_experts():
    module, original = rewritten(forms.SoftmaxOfMaskedLogits())
    assert_fused_and_same(module, original, torch.zeros(1, 3, HIDDEN))


def test_images_keep_their_memory_format():
    x = torch.randn(3, HIDDEN, 5, 4)
    module, original = rewritten(taking_its_layout(forms.ChannelsFirst), (x,))
    x = torch.randn(4, HIDDEN, 2, 7).contiguous(memory_format=torch.channels_last)
    assert_fused_and_same(module, original, x)
    assert module(x).stride() == original(x).stride()


def test_a_batch_norm_fuses_in_eval_mode_alone():
    class Normalises(forms.ChannelsFirst):
        def make_expert(self, index):
            norm = nn.BatchNorm2d(INNER)
            norm.running_mean.normal_(), norm.running_var.uniform_(1, 2)
            return nn.Sequential(nn.Conv2d(HIDDEN, INNER, 1), norm, nn.ReLU(), nn.Conv2d(INNER, HIDDEN, 1))

    module, original = rewritten(Normalises().eval())
    assert_fused_and_same(module, original, x := torch.randn(5, 6, HIDDEN))
    with pytest.warns(UserWarning, match="a batch norm that takes their statistics"):
        assert_same(module.train(), original.train(), x)


def test_a_group_norm_over_part_of_an_image_is_declined():
    class ByLines(forms.ChannelsFirst):
        def make_expert(self, index):
            return nn.Conv2d(HIDDEN, HIDDEN, 1)

        def mix(self, x, weights, ids):
            total = torch.zeros_like(x)
            for index, expert in enumerate(self.experts):
                image, slot = torch.where(ids == index)
                lines = [nn.functional.group_norm(line, 2) for line in expert(x[image]).split(1, 2)]
                total.index_add_(0, image, torch.cat(lines, 2) * weights[image, slot, None, None, None])
            return total

    assert "group norm over other tokens" in reason_for(taking_its_layout(ByLines), torch.randn(3, HIDDEN, 5, 4))


def test_experts_that_mix_pixels_are_declined_for_that():
    class Blurs(forms.ChannelsFirst):
        def make_expert(self, index):
            return nn.Conv2d(HIDDEN, HIDDEN, 3, padding=1)

    assert "which mix tokens" in reason_for(taking_its_layout(Blurs), torch.randn(3, HIDDEN, 5, 4))


def test_experts_that_apply_attention_are_declined_for_that():
    class Attends(forms.SequencesAsFlatRows):
        def make_expert(self, index):
            return nn.TransformerEncoderLayer(HIDDEN, 2, INNER, dropout=0, batch_first=True)

    assert "experts apply attention" in reason_for(Attends(), torch.randn(3, 5, HIDDEN))


def test_a_loop_that_needs_its_inputs_strides_is_declined_for_that():
    class ViewsAcross(_Block):
        def forward(self, x):
            weights, ids = self.route(x.transpose(0, 1).reshape(-1, HIDDEN))
            total = 0
            for index, expert in enumerate(self.experts):
                shares = (weights * (ids == index)).sum(1, keepdim=True)
                total = total + expert(x.transpose(0, 1).view(-1, HIDDEN)) * shares
            return total

    assert "cannot run on contiguous" in reason_for(ViewsAcross(), torch.randn(3, 5, HIDDEN).transpose(0, 1))


def test_a_router_with_a_batch_norm_and_a_falling_temperature_stays_outside_the_fused_statements():
    class Anneals(_Block):
        def __init__(self):
            super().__init__()
            self.norm, self.temperature = nn.BatchNorm1d(HIDDEN), 2.0

        def forward(self, rows):
            total = torch.zeros_like(rows)
            scores = self.router(self.norm(rows))
            weights, ids = (scores / self.temperature).softmax(-1).topk(2)
            for index, expert in enumerate(self.experts):
                token, slot = torch.where(ids == index)
                total.index_add_(0, token, expert(rows[token]) * weights[token, slot, None])
            if self.training:
                self.temperature *= 0.9
            return total

    module, original = rewritten(Anneals().eval(), (rows := torch.randn(9, HIDDEN),))
    for _ in range(2):
        assert_trains_fused_and_same(module.train(), original.train(), rows)
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        module(rows[:1])


def test_each_loop_of_a_block_is_fused():
    module, _ = rewritten(forms.OneLoopForEachLayer())
    assert fused_calls(module, torch.randn(2, 5, HIDDEN)) == 2


def test_experts_that_differ_are_not_quantised():
    with pytest.raises(ValueError, match="differ in size"):
        moe_compiler.quantize(forms.UnequalInnerSizes(), "int8")


def test_counts_that_do_not_add_up_reach_the_original():
    rows, counts = torch.randn(9, HIDDEN), [1] * EXPERTS
    module = taking_its_layout(forms.SlicedByAList)
    module, original = rewritten(module, arguments_for(module, 2, 9))
    with pytest.warns(UserWarning, match="do not add up"):
        assert_same(module, original, rows, counts)
    module = taking_its_layout(forms.SplitByCounts)
    module, _ = rewritten(module, arguments_for(module, 2, 9))
    with pytest.warns(UserWarning, match="do not add up"), pytest.raises(RuntimeError, match="sum exactly to 9"):
        module(rows, torch.tensor(counts))


def test_a_reported_loss_is_reported_once_for_each_call():
    BALANCE_TERMS.clear()
    module, original = rewritten(forms.OneHotRouterReportsLoss())
    assert not BALANCE_TERMS and not module.notes
    with no_fallback():
        module(x := torch.randn(2, 9, HIDDEN)), original(x)
    torch.testing.assert_close((BALANCE_TERMS[0], module.notes), (BALANCE_TERMS[1], original.notes))
    assert len(BALANCE_TERMS) == 2 and BALANCE_TERMS[0].requires_grad
    BALANCE_TERMS.clear()


def test_a_list_that_is_also_read_is_no_log():
    class Reads(forms.OneHotRouterReportsLoss):
        def route(self, rows):
            mask, gates = super().route(rows)
            return mask, gates * len(BALANCE_TERMS)

    assert "each call changes" in reason_for(Reads())


def grouped_linear(spoil):
    class Grouped(torch.autograd.Function):
        @staticmethod
        def forward(ctx, rows, counts, weight):
            ctx.save_for_backward(rows, counts, weight)
            out = rows.new_empty(len(rows), weight.shape[2])
            for index, part in enumerate(out.split(sizes := counts.tolist())):
                torch.mm(rows.split(sizes)[index], weight[index], out=part)
            return out

        @staticmethod
        def backward(ctx, gradient):
            rows, counts, weight = ctx.saved_tensors
            parts = list(zip(rows.split(counts.tolist()), gradient.split(counts.tolist()), strict=True))
            of_rows = torch.cat([each @ weight[index].T for index, (_, each) in enumerate(parts)])
            return of_rows, None, torch.stack([spoil(part).T @ spoil(each) for part, each in parts])

    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(4, HIDDEN, INNER))

        def forward(self, rows, counts):
            return Grouped.apply(rows, counts, self.weight)

    return rewritten(Layer(), (torch.randn(9, HIDDEN), torch.tensor([4, 0, 3, 2])))


def test_a_grouped_linear_layer_with_its_own_backward_trains_fused():
    assert_trains_fused_and_same(*grouped_linear(lambda x: x), torch.randn(20, HIDDEN), torch.tensor([0, 15, 1, 4]))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda x: x + x,
        lambda x: x[:500],
        lambda x: x.clamp(-50, 50),
        lambda x: x + x if len(x) > 500 else x,
        lambda x: x if x.shape[0] > x.shape[1] else x + x,
        lambda x: x + x if x.dtype == torch.float32 else x,
    ],
    ids=["doubled", "cut off", "clipped", "by size", "by width", "by dtype"],
)
def test_a_backward_that_is_no_derivative_is_kept(spoil):
    inputs = 30 * torch.randn(600, HIDDEN), torch.tensor([0, 590, 6, 4])
    module, original = grouped_linear(spoil)
    with pytest.warns(UserWarning, match="backward of its own"):
        assert_close_gradients(gradients(module, *inputs), gradients(original, *inputs))


class Router(nn.Linear):
    def forward(self, rows):
        return torch.nn.functional.linear(rows, self.weight).softmax(-1).topk(2)


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is")
def test_the_router_may_be_a_scripted_module():
    class Scripted(_Block):
        def route(self, rows):
            return self.router(rows)

    (block := Scripted()).router = torch.jit._script.script(Router(HIDDEN, EXPERTS, bias=False))
    assert_trains_fused_and_same(*rewritten(block), torch.randn(3, 9, HIDDEN))


def test_an_undefined_row_does_not_excuse_the_other_tokens():
    """The router's ids are always in range, but nothing guards that, and an id of -1 changes every token's result."""

    class Doubles(_Block):
        def mix(self, rows, weights, ids):
            copies = rows.repeat_interleave(2, 0) * (1 + (ids < 0).any())
            results = torch.empty_like(copies)
            for index, expert in enumerate(self.experts):
                results[ids.view(-1) == index] = expert(copies[ids.view(-1) == index])
            return (results.view(-1, 2, HIDDEN) * weights[..., None]).sum(1)

    def route(rows):
        ids = torch.tensor([[0, 1]] * (len(rows) - 1) + [[-1, 2]])
        return rows[:, :2].sigmoid(), ids

    original, x = copy.deepcopy(module := Doubles()), torch.randn(1, 5, HIDDEN)
    moe_compiler.rewrite(module)
    module.route = original.route = route
    with torch.no_grad(), pytest.warns(UserWarning, match="runs the original"):
        torch.testing.assert_close(module(x)[0, :-1], original(x)[0, :-1])


def test_a_loop_may_return_zeros_early_if_all_experts_are_idle():
    class ReturnsEarly(forms.RunsAnExpertIfAllAreIdle):
        def mix(self, rows, weights, ids):
            shares = [(weights * (ids == index)).sum(1, keepdim=True) for index in range(EXPERTS)]
            results = [expert(rows) * shares[index] for index, expert in enumerate(self.experts) if index in ids]
            if not results:
                return torch.zeros_like(rows)
            return torch.stack(results).sum(0)

    module, original = rewritten(ReturnsEarly())
    assert_fused_and_same(module, original, torch.randn(2, 5, HIDDEN))
    assert_fused_and_same(module, original, torch.full((2, 3, HIDDEN), 2.0))


def test_a_loop_that_adds_something_if_all_experts_are_idle_is_declined():
    class AddsAnExpert(forms.RunsAnExpertIfAllAreIdle):
        def mix(self, rows, weights, ids):
            total, is_idle = torch.zeros_like(rows), True
            for index, expert in enumerate(self.experts):
                token, slot = torch.where(ids == index)
                if len(token):
                    total.index_add_(0, token, expert(rows[token]) * weights[token, slot, None])
                    is_idle = False
            return total + self.experts[0](rows) if is_idle else total

    assert "with no expert in use" in reason_for(AddsAnExpert())


def test_an_analysis_during_training_draws_no_random_numbers():
    class DrawsInInference(_Block):
        def run_expert(self, index, rows):
            if not torch.is_grad_enabled():
                torch.rand(1)
            return super().run_expert(index, rows)

    (module, _), x = rewritten(DrawsInInference()), torch.randn(2, 5, HIDDEN)
    before = torch.get_rng_state()
    with no_fallback():
        module(x)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_count_that_outlives_an_idle_loop_is_no_error_of_the_analysis():
    class Counts(forms.UnequalInnerSizes):
        make_expert = _Block.make_expert

        def mix(self, rows, weights, ids):
            total = torch.zeros_like(rows)
            for index, expert in enumerate(self.experts):
                token, slot = torch.where(ids == index)
                if len(token):
                    total.index_add_(0, token, expert(rows[token]) * weights[token, slot, None])
                count = (ids == index).sum().item()
            print(count, end="\r")
            return total

    assert_fused_and_same(*rewritten(Counts()), torch.randn(2, 5, HIDDEN))


class DampsCrowdedExperts(forms.SequencesAsFlatRows):
    def mix(self, x, weights, ids):
        total = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            sequence, slot = torch.where(ids == index)
            rows = x[sequence] * min(1, 342 / max(sequence.shape[0], 1))
            total[sequence] += expert(rows.unflatten(1, (-1, HIDDEN))).flatten(1) * weights[sequence, slot, None]
        return total


class OverwritesLateChoices(forms.SequencesAsFlatRows):
    def mix(self, x, weights, ids):
        total = torch.zeros_like(x)
        ids = torch.where(torch.arange(len(ids))[:, None] < 18, ids, 3)
        for index, expert in enumerate(self.experts):
            sequence, slot = torch.where(ids == index)
            total[sequence] += expert(x[sequence].unflatten(1, (-1, HIDDEN))).flatten(1) * weights[sequence, slot, None]
        return total


@pytest.mark.filterwarnings("ignore:moe-compiler")
@pytest.mark.parametrize("kind", [DampsCrowdedExperts, OverwritesLateChoices])
def test_a_rule_for_many_sequences_holds(kind):
    original = copy.deepcopy(module := kind())
    moe_compiler.rewrite(module, (torch.randn(3, 7, HIDDEN),))
    x = torch.randn(HIDDEN) + torch.randn(400, 1, HIDDEN) / 100  # all choose the same experts
    got, want = (torch.autograd.grad(each(x).square().sum(), each.router.weight) for each in (module, original))
    torch.testing.assert_close(got, want)


def test_an_image_may_choose_an_expert_with_a_group_norm_twice():
    block = forms.GroupNormOverEachImage
    module, ids = type("GivenIds", (block,), {"forward": block.mix})(), torch.tensor([[0, 1], [2, 2], [1, 2], [3, 3]])
    call = torch.randn(4, HIDDEN, 3, 5), torch.rand(4, 2), ids
    module, original = rewritten(module, call)
    assert_fused_and_same(module, original, *call)
    assert_trains_fused_and_same(module, original, *call)
    torch.compiler.reset()
    assert_same(torch.compile(module, backend="aot_eager", fullgraph=True), original, *call)


class PostNormExpert(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp, self.norm = forms._mlp(INNER), nn.LayerNorm(HIDDEN)
        nn.init.normal_(self.norm.weight), nn.init.normal_(self.norm.bias)

    def forward(self, x):
        return self.norm(x + self.mlp(x))


class HashedWithoutWeights(_Block):
    def make_expert(self, index):
        return PostNormExpert()

    def forward(self, x, token_ids):
        rows, ids = x.reshape(-1, HIDDEN), token_ids.flatten() % EXPERTS
        parts = rows[order := ids.argsort()].split(ids.bincount(minlength=EXPERTS).tolist())
        return torch.cat([each(part) for each, part in zip(self.experts, parts, strict=True)])[order.argsort()].view_as(
            x
        )


def test_a_single_unweighted_expert_may_end_in_a_sum():
    module, original = rewritten(HashedWithoutWeights(), (torch.randn(2, 9, HIDDEN), torch.randint(99, (2, 9))))
    assert_fused_and_same(module, original, *(call := (torch.randn(3, 11, HIDDEN), torch.randint(99, (3, 11)))))
    assert_trains_fused_and_same(module, original, *call)
    with pytest.raises(ValueError, match="not two matmuls"):
        moe_compiler.quantize(original, "int8", example_inputs=call)


class ChecksItsScoresAndCountsBusyExperts(_Block):
    def __init__(self):
        super().__init__()
        self.usage = torch.zeros(EXPERTS)

    def table(self, x):
        scores = self.router(x).softmax(-1)
        if not scores.isfinite().all():
            self.usage.fill_(-1)
        flags = torch.zeros_like(scores).scatter_(-1, scores.topk(2).indices, 1)
        return flags, torch.zeros_like(scores).scatter_(-1, *reversed(scores.topk(2)))

    def forward(self, x):
        (flags, gates), total = self.table(x), torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            if (mask := flags[..., index].bool()).any():
                total[mask] += gates[..., index][mask][:, None] * expert(x[mask])
                self.usage[index] += mask.sum().item()
        return total


def test_the_reason_names_the_line_in_the_loop_and_not_a_check_before_it():
    (declined,) = moe_compiler.explain(ChecksItsScoresAndCountsBusyExperts()).declined
    assert "self.usage[index] +=" in declined.source


def test_an_expert_that_lists_its_layers_is_no_block():
    class ListedExpert(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(HIDDEN, HIDDEN) for _ in range(2))

        def forward(self, x):
            return self.layers[1](self.layers[0](x).relu())

    assert str(moe_compiler.explain(ListedExpert())).startswith("No MoE block found")
