"""Each bound in a loop is claimed, or declines the block with its line, whether or not a usual probe reaches it."""

import copy
import inspect

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import moe_compiler
from tests.support.helpers import assert_fused_and_same, assert_same, rewritten
from tests.support.idle import Steered

pytestmark = pytest.mark.filterwarnings("ignore:moe-compiler runs the original")
HIDDEN = 4


class Picking(nn.Module):
    """`pick(expert, token, x)` gives the index of the pairs that an expert keeps."""

    def __init__(self, pick, experts=4, top_k=2):
        super().__init__()
        self.pick, self.top_k, self.router = pick, top_k, nn.Linear(HIDDEN, experts)
        self.up, self.down = (nn.Parameter(torch.randn(experts, HIDDEN, HIDDEN)) for _ in range(2))

    def forward(self, x):
        rows = x.reshape(-1, HIDDEN)
        weights, ids = self.router(rows).softmax(-1).topk(self.top_k)
        out = torch.zeros_like(rows)
        for index in range(len(self.up)):
            token, slot = torch.where(ids == index)
            kept = self.pick(index, token, x)
            token, slot = token[kept], slot[kept]
            out.index_add_(
                0, token, F.silu(rows[token] @ self.up[index]) @ self.down[index] * weights[token, slot, None]
            )
        return out.view_as(x)


ALL, NONE = slice(None), slice(0)


def crowding(module, expert, *shape):
    """Tokens that all choose this expert first."""
    with torch.no_grad():
        module.router.bias.copy_(50 * F.one_hot(torch.tensor(expert), len(module.up)))
    return torch.randn(*shape, HIDDEN)


def one_count(e, token, x):
    return NONE if len(token) == 37 else ALL


def one_count_of_one_expert(e, token, x):
    return NONE if e == 3 and int((token >= 0).sum()) == 1 else ALL


def one_count_through_numpy(e, token, x):
    return NONE if torch.tensor([len(token)]).numpy()[0] == 37 else ALL


def counts_in_a_set(e, token, x):
    return NONE if len(token) in {37, 41} else ALL


def one_position_of_one_expert(e, token, x):
    return token != 0 if e == 3 else ALL


def window_of_positions(e, token, x):
    return (token < 300) | (token > 302) | (e != 3)


def multiple_of_a_count(e, token, x):
    return slice(len(token) // 64 * 64 or None)


def one_size(e, token, x):
    return NONE if e == 3 and x.shape[1] == 777 else ALL


def many_sequences(e, token, x):
    return slice(1) if x.shape[0] > 40 else ALL


def limit_by_the_length(e, token, x):
    return slice(40 * x.shape[1])


def distance_to_a_constant(e, token, x):
    return slice(700 - len(token) if e == 3 else None)


def narrow_positions(e, token, x):
    return torch.arange(len(token)).to(torch.uint8).long() if e == 3 else ALL


def caught_error(e, token, x):
    try:
        token[200 if e == 3 else 10**6]
    except IndexError:
        return ALL
    return NONE


@pytest.mark.parametrize(
    "pick",
    [
        *(one_count, one_count_of_one_expert, one_count_through_numpy, one_position_of_one_expert, window_of_positions),
        *(multiple_of_a_count, one_size, many_sequences, limit_by_the_length, distance_to_a_constant, narrow_positions),
        *(caught_error, counts_in_a_set),
    ],
)
def test_a_rule_for_less_than_all_experts_and_sizes_is_declined_with_a_line(pick):
    with torch.device("meta"):
        (declined,) = moe_compiler.explain(Picking(pick, experts=6)).declined
    assert "analysis failed" not in declined.reason and "test_account.py" in declined.source


def test_the_line_is_that_of_the_bound():
    (declined,) = moe_compiler.explain(Picking(one_count)).declined
    assert "tests a count" in declined.reason and declined.source.endswith(
        inspect.getsource(one_count).split("  ")[-1].strip()
    )


def test_one_of_many_experts_is_probed_too():
    pick = lambda e, token, x: slice(20 if e == 21 else None)  # noqa: E731
    assert "loses an expert's result" in moe_compiler.explain(Picking(pick, experts=24)).declined[0].reason


def test_a_harmless_branch_on_a_size_stays_fused_on_both_sides():
    module, original = rewritten(Picking(lambda e, token, x: slice(0, None) if x.shape[1] > 100 else ALL))
    for shape in [(1, 1), (300, 1), (2, 100), (2, 101)]:
        assert_fused_and_same(module, original, torch.randn(*shape, HIDDEN))


def test_a_least_capacity_may_be_an_if():
    def pick(e, token, x):
        capacity = x.shape[0] * x.shape[1] // 3
        return slice(4 if capacity < 4 else capacity)

    module, original = rewritten(Picking(pick))
    for length in (3, 6, 11, 12, 15, 90):
        x = crowding(module, 3, 1, length)
        original.load_state_dict(module.state_dict())
        assert_fused_and_same(module, original, x)


@pytest.mark.parametrize(
    ("pick", "beyond"),
    [
        (lambda e, token, x: NONE if x.shape[0] > 20_000 else ALL, (20_001, 1)),
        (lambda e, token, x: slice(x.shape[1] // 20_000, None), (1, 20_001)),
        (lambda e, token, x: slice(min(len(x) * x.shape[1] // 2, 9_000)), (1, 20_001)),
    ],
)
def test_a_distant_size_fuses_below_it_and_holds_beyond(pick, beyond):
    module = Picking(pick)
    x, original = crowding(module, 0, *beyond), copy.deepcopy(module)
    moe_compiler.rewrite(module)
    assert_same(module, original, x, tolerance=1e-4)
    assert_same(module, original, x[:9, :9])


class CutsItsIds(Picking):
    def forward(self, rows):
        weights, ids = self.router(rows).softmax(-1).topk(self.top_k)
        ids, out = ids[: self.pick], torch.zeros_like(rows)
        for index in range(len(self.up)):
            token, slot = torch.where(ids == index)
            out.index_add_(
                0, token, F.silu(rows[token] @ self.up[index]) @ self.down[index] * weights[token, slot, None]
            )
        return out


@pytest.mark.parametrize("most", [40, 3000, 30_000])
def test_a_slice_before_the_loop_holds_at_every_size(most):
    original = copy.deepcopy(module := CutsItsIds(most))
    moe_compiler.rewrite(module)
    for tokens in (9, most, most + 1):
        assert_same(module, original, torch.randn(tokens, HIDDEN), tolerance=1e-4)


class SkipsOneCombination(Picking):
    def forward(self, rows):
        weights, ids = self.router(rows).softmax(-1).topk(self.top_k)
        out = torch.zeros_like(rows)
        for index in range(len(self.up)):
            token, slot = torch.where((ids == index) & ~self.pick(ids)[:, None])
            out.index_add_(
                0, token, F.silu(rows[token] @ self.up[index]) @ self.down[index] * weights[token, slot, None]
            )
        return out


@pytest.mark.parametrize(
    "rule",
    [lambda ids: (ids[:, 0] == 29) & (ids[:, 1] == 7), lambda ids: (ids == 3).any(1) & (ids == 22).any(1)],
    ids=["in order", "in any slots"],
)
def test_a_rule_for_two_experts_that_a_token_has_both_chosen(rule):
    original = copy.deepcopy(module := SkipsOneCombination(rule, experts=40, top_k=2))
    moe_compiler.rewrite(module)
    for pair in ([29, 7], [3, 22]):
        for each in (module, original):
            each.router.bias.data.zero_()[pair] = torch.tensor([21.0, 20.0])
        assert_same(module, original, torch.randn(9, HIDDEN) / 10, tolerance=1e-4)


class ConfusesSlots(Picking):
    """The expert `pick` takes a token's first routing weight, whichever slot it is in."""

    def forward(self, rows):
        weights, ids = self.router(rows).softmax(-1).topk(self.top_k)
        out = torch.zeros_like(rows)
        for index in range(len(self.up)):
            token, slot = torch.where(ids == index)
            slot = torch.zeros_like(slot) if index == self.pick else slot
            out.index_add_(
                0, token, F.silu(rows[token] @ self.up[index]) @ self.down[index] * weights[token, slot, None]
            )
        return out


@pytest.mark.parametrize("expert", [3, 9])
@torch.no_grad()
def test_a_rule_for_the_slots_of_one_of_many_experts(expert):
    original = copy.deepcopy(module := ConfusesSlots(expert, experts=40))
    moe_compiler.rewrite(module)
    for each in (module, original):
        each.router.bias.zero_()[[39, expert]] = torch.tensor([21.0, 20.0])
    assert_same(module, original, torch.randn(9, HIDDEN) / 10, tolerance=1e-4)


class SkipsThePaddingId(Picking):
    def forward(self, rows):
        weights, ids = self.router(rows).softmax(-1).topk(self.top_k)
        out, flags = torch.zeros_like(rows), F.one_hot(ids, len(self.up))
        for index in ids.unique():
            if index == len(self.up):
                continue
            token, slot = torch.where(flags[..., index])
            out.index_add_(
                0, token, F.silu(rows[token] @ self.up[index]) @ self.down[index] * weights[token, slot, None]
            )
        return out


def test_a_test_for_the_padding_id_needs_no_probe_of_every_two_experts(monkeypatch):
    """transformers' loops have that test. With 128 experts, the probe takes hundreds of megabytes."""
    monkeypatch.delattr("moe_compiler.lowering.verify.probes.Routings.every_combination")
    module, original = rewritten(SkipsThePaddingId(None, experts=12, top_k=2))
    assert_fused_and_same(module, original, torch.randn(9, HIDDEN))


def test_a_pair_that_is_too_light_takes_up_a_place_or_not():
    from tests.corpus.dropping import Dropping, late_threshold, thresholded

    for spelling in (late_threshold, thresholded):
        module, original = rewritten(Dropping(4, spelling))
        for _ in range(5):
            assert_fused_and_same(module, original, 2 * torch.randn(1, 1, 12) + torch.randn(2, 30, 12), tolerance=1e-4)


class Labelled(Picking):
    def forward(self, rows, labels):
        weights, ids = self.router(rows).softmax(-1).topk(self.top_k)
        out = torch.zeros_like(rows)
        for index in range(len(self.up)):
            token, slot = torch.where((ids == index) & self.pick(index, labels)[:, None])
            out.index_add_(
                0, token, F.silu(rows[token] @ self.up[index]) @ self.down[index] * weights[token, slot, None]
            )
        return out


@pytest.mark.parametrize(
    "pick",
    [lambda e, labels: (labels != 0) & (labels != -100), lambda e, labels: (labels != 0) & ((labels != 7) | (e != 3))],
)
def test_a_label_that_the_example_lacks(pick):
    module, x = Labelled(pick), torch.randn(60, HIDDEN)
    original = copy.deepcopy(module)
    moe_compiler.rewrite(module, (x, torch.arange(60) % 2))
    assert_same(module, original, x, torch.tensor([0, 1, 7, -100]).repeat(15))


def test_an_id_that_only_the_code_mentions():
    class Experts(Picking):
        def forward(self, rows, ids, weights):
            out = torch.zeros_like(rows)
            for index in range(len(self.up)):
                token, slot = torch.where((ids == index) | ((ids == 100) & (index == 0)))
                y = F.silu(rows[token] @ self.up[index]) @ self.down[index]
                out.index_add_(0, token, y * weights[token, slot, None])
            return out

    original = copy.deepcopy(module := Experts(None))
    moe_compiler.rewrite(module)
    assert_same(module, original, torch.randn(2, HIDDEN), torch.tensor([[1, 100], [2, 3]]), torch.rand(2, 2))


class CountsItsExperts(Picking):
    """Doubles its result if `pick(counts)` is true of the experts' numbers of tokens."""

    def forward(self, rows, ids, weights):
        out, counts = torch.zeros_like(rows), ids.flatten().bincount(minlength=len(self.up))
        factor = 2 if self.pick(counts) else 1
        for index in counts.nonzero()[:, 0].tolist():
            token, slot = torch.where(ids == index)
            y = F.silu(rows[token] @ self.up[index]) @ self.down[index]
            out.index_add_(0, token, (y if factor == 1 else y + y) * weights[token, slot, None])
        return out


def routed_to(number):
    """Inputs of `CountsItsExperts` that use so many experts."""
    return torch.randn(7, HIDDEN), torch.arange(14).view(7, 2) % number, torch.rand(7, 2)


def counter(counts):
    idle = 0
    for count in counts.tolist():
        if count == 0:
            idle += 1
    return idle == len(counts) - 7


def counter_that_is_cleared(counts):
    busy = 0
    for _ in counts.nonzero():
        busy += 1
    is_seven, busy = busy == 7, None
    return is_seven


def length_of(items):
    length = 0
    for _ in items:
        length += 1
    return length


COUNTINGS = {
    "counter": counter,
    "helper": lambda counts: length_of([0 for _ in counts.nonzero()]) == 7,
    "length": lambda counts: {7: True}.get(len(counts.nonzero().tolist())),
    "method": lambda counts: counts.bool().tolist().count(True) == 7,
    "tensor": lambda counts: 6 < (counts > 0).sum() < 8,
}


@pytest.mark.parametrize(
    ("rule", "experts"),
    [*((rule, 9) for rule in COUNTINGS.values()), (counter_that_is_cleared, 8)],
    ids=[*COUNTINGS, "few experts"],
)
def test_a_rule_for_one_number_of_experts_in_use(rule, experts):
    original = copy.deepcopy(module := CountsItsExperts(rule, experts))
    moe_compiler.rewrite(module, routed_to(3))
    assert_same(module, original, *routed_to(7))


def test_a_harmless_count_of_the_experts_in_use_stays_fused():
    original = copy.deepcopy(module := CountsItsExperts(lambda counts: len(counts.nonzero().tolist()) == 99, 9))
    moe_compiler.rewrite(module, routed_to(3))
    assert_fused_and_same(module, original, *routed_to(7))


def test_many_experts_may_be_tested_for_none_in_use_but_not_counted():
    def has_any(hit):
        busy = 0
        for _ in hit:
            busy += 1
        return busy != 0 and len(hit) > 0

    class Collects(Picking):
        def forward(self, rows, ids, weights):
            out, hit = torch.zeros_like(rows), ids.unique().tolist()
            if not self.pick(hit):
                return out
            for place in range(len(hit)):
                token, slot = torch.where(ids == hit[place])
                y = F.silu(rows[token] @ self.up[hit[place]]) @ self.down[hit[place]]
                out.index_add_(0, token, y * weights[token, slot, None])
            return out

    assert moe_compiler.explain(Collects(has_any, 65), routed_to(3)).fused
    (declined,) = moe_compiler.explain(Collects(lambda hit: len(hit) != 37, 65), routed_to(3)).declined
    assert "counts the experts in use" in declined.reason and "!= 37" in declined.source


class RouterBySize(nn.Linear):
    def forward(self, rows):
        return super().forward(rows).softmax(-1).topk(self.top_k(len(rows)))


class KeepsItsRouter(Picking):
    def __init__(self, top_k):
        super().__init__(None)
        self.router = RouterBySize(HIDDEN, len(self.up))
        self.router.top_k = top_k

    def forward(self, rows):
        out = torch.zeros_like(rows)
        weights, ids = self.router(rows)
        ids = ids + 0
        for index in range(len(self.up)):
            token, slot = torch.where(ids == index)
            y = F.silu(rows[token] @ self.up[index]) @ self.down[index]
            out.index_add_(0, token, y * weights[token, slot, None])
        return out


@pytest.mark.parametrize("top_k", [lambda n: 2 if n < 20_000 else 3, lambda n: 2 + n // 20_000], ids=["if", "//"])
def test_a_router_whose_top_k_follows_the_tokens(top_k):
    original = copy.deepcopy(module := KeepsItsRouter(top_k))
    moe_compiler.rewrite(module)
    assert_same(module, original, torch.randn(20_000, HIDDEN), tolerance=1e-4)


class ScalesAtOneSize(Steered):
    def __init__(self, axis):
        super().__init__()
        self.axis = axis

    def forward(self, x):
        rows = x.reshape(-1, self.hidden)
        (weights, ids), out = self.route(rows), torch.zeros_like(rows)
        for index, expert in enumerate(self.experts):
            token, slot = torch.where(ids == index)
            inputs = rows[token] / x.shape[self.axis] if rows.shape[0] == 547 else rows[token]
            out.index_add_(0, token, expert(inputs) * weights[token, slot, None])
        return out.view(x.shape)


@pytest.mark.parametrize("axis", range(3))
def test_a_size_that_counts_on_only_one_branch_is_no_constant(axis):
    example = (torch.randn(2, 3, 5, Steered.hidden),)
    (declined,) = moe_compiler.explain(ScalesAtOneSize(axis), example).declined
    assert "547" in declined.reason


class DropsAtSomeSizes(Steered):
    """Drops pairs by a mask and a threshold, but in another way if `is_special` holds for the batch and the length."""

    def __init__(self, is_special, change):
        super().__init__()
        self.is_special, self.change = is_special, change

    def forward(self, x, is_real):
        rows = x.reshape(-1, self.hidden)
        (weights, ids), out = self.route(rows), torch.zeros_like(rows)
        for index, expert in enumerate(self.experts):
            is_kept, change = ids == index, self.is_special(x.shape[0], x.shape[1]) and self.change
            is_kept = is_kept if change == "no mask" else is_kept & is_real.view(-1, 1)
            is_kept = is_kept if change == "no threshold" else is_kept & (weights > 0.1)
            is_kept = is_kept & (weights > 0.3) if change == "second threshold" else is_kept
            token, slot = torch.where(is_kept)
            out.index_add_(0, token, expert(rows[token]) * weights[token, slot, None])
        return out.view(x.shape)


@pytest.mark.parametrize("change", ["no mask", "no threshold", "second threshold", None])
@pytest.mark.parametrize(
    "is_special", [lambda batch, length: length == 1, lambda batch, length: batch > length], ids=["decode", "wide"]
)
def test_masks_and_thresholds_hold_on_every_branch_on_sizes(is_special, change):
    def inputs(batch, length):
        return torch.randn(batch, length, Steered.hidden), torch.rand(batch, length) < 0.6

    original = copy.deepcopy(module := DropsAtSomeSizes(is_special, change))
    report = moe_compiler.rewrite(module, inputs(2, 9))
    assert report.fused or change
    for shape in [(2, 9), (30, 1)]:
        assert_same(module, original, *inputs(*shape))


class HasAPathForOneToken(Steered):
    """Its usual loop adds nothing for the id -1, and counts a repeated id twice. The loop for one token may not."""

    def __init__(self, change):
        super().__init__()
        self.change = change

    def forward(self, x, ids, weights):
        out = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            change = x.shape[0] == 1 and self.change
            token, slot = torch.where((ids % self.count if change == "wraps" else ids) == index)
            if change == "takes one slot":
                token, slot = token[:1], slot[:1]
            out.index_add_(0, token, expert(x[token]) * weights[token, slot, None])
        return out


@pytest.mark.parametrize("change", ["wraps", "takes one slot", None])
def test_unusual_ids_hold_on_every_branch_on_sizes(change):
    original = copy.deepcopy(module := HasAPathForOneToken(change))
    report = moe_compiler.rewrite(
        module, (torch.randn(9, module.hidden), torch.rand(9, 4).topk(2)[1], torch.rand(9, 2))
    )
    assert report.fused or change
    for ids in ([0, 1], [2, -1], [2, 2]):
        assert_same(module, original, torch.randn(1, module.hidden), torch.tensor([ids]), torch.rand(1, 2))
