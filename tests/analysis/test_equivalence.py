"""A rewritten model behaves as its original, whether its block is fused or declined."""

import copy
import functools
import math
import os
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import moe_compiler
from tests.corpus.plain import HIDDEN, Block, make_expert, tokens, twins
from tests.support.forks import run_interpreted

pytestmark = pytest.mark.filterwarnings("ignore:moe-compiler runs the original")


def assert_alike(make, use, example_inputs=None, tolerance=1e-4):
    """`use` takes a model, and returns what is to be compared."""
    results = []
    for model in twins(make, example_inputs):
        torch.manual_seed(2)
        results.append(use(model))
    assert_close(results[1], results[0], rtol=tolerance, atol=tolerance)


def gradients(model, x):
    model(x := x.clone().requires_grad_()).square().sum().backward()
    return [torch.zeros_like(each) if each.grad is None else each.grad for each in (x, *model.parameters())]


def on_the_gpus_path(test):
    """Triton reads TRITON_INTERPRET as it is imported, so the test gets a process of its own."""

    @functools.wraps(test)
    def wrapper():
        if os.environ.get("TRITON_INTERPRET") == "1":
            return test()
        run_interpreted("-m", __name__, test.__name__)

    return wrapper


# Effects in the loop.


def test_list_on_the_module_that_the_loop_fills():
    class Model(Block):
        def setup(self):
            self.penalties = []

        def mix(self, rows, weights, ids):
            out = torch.zeros_like(rows)
            self.penalties = []
            for index, expert in enumerate(self.experts):
                token, slot = torch.where(ids == index)
                self.penalties.append(weights[token, slot].sum() ** 2)
                out.index_add_(0, token, expert(rows[token]) * weights[token, slot, None])
            return out

    def use(model):
        (model(tokens()).sum() + sum(model.penalties)).backward()
        return model.router.weight.grad

    assert_alike(Model, use)


def test_tensor_on_the_module_that_the_loop_fills():
    class Model(Block):
        def mix(self, rows, weights, ids):
            out = torch.zeros_like(rows)
            self.load = torch.zeros(self.count)
            for index, expert in enumerate(self.experts):
                token, slot = torch.where(ids == index)
                self.load[index] = len(token)
                out.index_add_(0, token, expert(rows[token]) * weights[token, slot, None])
            return out

    assert_alike(Model, lambda model: (model(tokens()), model.load))


# The width and dtype of a router's logits.


@on_the_gpus_path
def test_router_of_another_width():
    """The second layer has two more ids, which mean no expert. It is given the first layer's router kernel."""

    class Layer(Block):
        def __init__(self, null_experts):
            super().__init__()
            self.router = nn.Linear(HIDDEN, self.count + null_experts, bias=False)

    assert_alike(lambda: nn.ModuleList([Layer(0), Layer(2)]), torch.no_grad()(lambda m: [e(tokens(1, 4)) for e in m]))


@on_the_gpus_path
def test_hook_that_steers_the_router_in_fp32():
    class Model(Block):
        def route(self, rows):
            weights, ids = self.router(rows).float().softmax(-1).topk(2)
            return weights.to(rows.dtype), ids

    @torch.no_grad()
    def use(model):
        model(x := tokens(1, 4).half())
        model.router.register_forward_hook(lambda module, inputs, logits: logits + torch.tensor([1.0, 0, 0, 0]))
        return model(x)

    assert_alike(lambda: Model().half(), use, tolerance=5e-3)


# Ids beyond the number of experts.


def test_pruned_experts_that_keep_their_ids():
    class Model(Block):
        def setup(self):
            self.router = nn.Linear(HIDDEN, 16)
            self.experts = nn.ModuleDict({str(number): make_expert() for number in (0, 1, 2, 3, 9, 12)})

        def mix(self, rows, weights, ids):
            out = torch.zeros_like(rows)
            for name, expert in self.experts.items():
                token, slot = torch.where(ids == int(name))
                out.index_add_(0, token, expert(rows[token]) * weights[token, slot, None])
            return out

    assert_alike(Model, lambda model: model(tokens()))


# A sum into a tensor that exists already.


class WithShared(Block):
    def setup(self):
        self.shared = make_expert()


def test_write_beside_a_sum_in_place():
    """Dropped pairs are marked in the ids, and counted afterwards."""

    class Model(WithShared):
        def forward(self, x):
            rows = x.reshape(-1, HIDDEN)
            weights, ids = self.route(rows)
            ids = ids.clone()
            out = self.shared(rows)
            capacity = rows.shape[0] // 2
            for index, expert in enumerate(self.experts):
                token, slot = torch.where(ids == index)
                ids[token[capacity:], slot[capacity:]] = -1
                token, slot = token[:capacity], slot[:capacity]
                out.index_add_(0, token, expert(rows[token]) * weights[token, slot, None])
            return out.view_as(x), (ids < 0).sum()

    assert_alike(Model, lambda model: model(tokens(skew=2)))


class WithFirstChoice(WithShared):
    def forward(self, x):
        rows = x.reshape(-1, HIDDEN)
        weights, ids = self.route(rows)
        out = self.shared(rows)
        for slot in range(2):
            for index, expert in enumerate(self.experts):
                chosen = ids[:, slot] == index
                out[chosen] += expert(rows[chosen]) * weights[chosen, slot, None]
            if slot == 0:
                top_1 = out.clone()
        return out.view_as(x), top_1


def test_partial_sum_of_a_model_rewritten_on_the_meta_device():
    original = WithFirstChoice()
    rewritten = copy.deepcopy(original).to("meta")
    moe_compiler.rewrite(rewritten)
    rewritten.load_state_dict(original.state_dict(), assign=True)
    with torch.no_grad():
        assert_close(rewritten(tokens()), original(tokens()))


# A norm at zero.


@on_the_gpus_path
def test_norm_of_zero_in_the_router():
    """Normalised logits, and a padding token of zeros."""

    class Model(Block):
        def setup(self):
            self.register_buffer("bias", torch.arange(self.count) * 1e-3)

        def route(self, rows):
            return (5 * F.normalize(self.router(rows), dim=-1) + self.bias).softmax(-1).topk(2)

    assert_alike(Model, lambda model: gradients(model, F.pad(tokens(1, 3), (0, 0, 0, 1)))[1:])


# Rules that hold for less than all experts and sizes.


def test_capacity_that_does_not_apply_to_decoding():
    class Model(Block):
        count = 8

        def forward(self, x):
            rows = x.reshape(-1, HIDDEN)
            weights, ids = self.route(rows)
            out = torch.zeros_like(rows)
            for index, expert in enumerate(self.experts):
                token, slot = torch.where(ids == index)
                if x.shape[1] > 1:
                    token, slot = token[:24], slot[:24]
                out.index_add_(0, token, expert(rows[token]) * weights[token, slot, None])
            return out.view_as(x)

    assert_alike(Model, lambda model: model(tokens(64, 1, skew=3)))


def test_second_limit_behind_the_first():
    class Model(Block):
        def mix(self, rows, weights, ids):
            out, capacity = torch.zeros_like(rows), math.ceil(2 * len(rows) / self.count)
            for index, expert in enumerate(self.experts):
                token, slot = torch.where(ids == index)
                token, slot = token[:capacity][:10_000], slot[:capacity][:10_000]
                out.index_add_(0, token, expert(rows[token]) * weights[token, slot, None])
            return out

    assert_alike(Model, torch.no_grad()(lambda model: model(tokens(1, 30_000, skew=5))))


def test_limit_beyond_the_probes_sequences():
    """The largest probe is two sequences of 8,192."""

    class Model(Block):
        def forward(self, x):
            weights, ids = self.route(x)
            out = torch.zeros_like(x)
            for row in range(x.shape[0]):
                for index, expert in enumerate(self.experts):
                    token, slot = torch.where(ids[row] == index)
                    token, slot = token[:8192], slot[:8192]
                    out[row].index_add_(0, token, expert(x[row, token]) * weights[row, token, slot, None])
            return out

    assert_alike(Model, torch.no_grad()(lambda model: model(tokens(1, 12_000, skew=5))))


def test_tokens_with_three_axes():
    """[batch, heads, length, features], averaged over the heads."""

    class Model(Block):
        def forward(self, x):
            weights, ids = self.route(x)
            out = torch.zeros_like(x)
            for index, expert in enumerate(self.experts):
                hit = (ids == index).any(-1)
                out[hit] += expert(x[hit]) * (weights * (ids == index)).sum(-1)[hit][:, None] / x.shape[1]
            return out

    assert_alike(Model, lambda model: model(tokens(2, 3, 9)), (tokens(2, 3, 9),))


# The analysis leaves no trace.


def test_explain_leaves_the_weights_alone():
    class Model(Block):
        def mix(self, rows, weights, ids):
            out = torch.zeros_like(rows)
            for index, expert in enumerate(self.experts):
                token, slot = torch.where(ids == index)
                out.index_add_(0, token, expert(rows[token]) * weights[token, slot, None])
                expert[0].weight.data.mul_(0.99)
            return out

    before = copy.deepcopy((model := Model()).state_dict())
    moe_compiler.explain(model)
    assert_close(model.state_dict(), before, rtol=0, atol=0)


# Ops that stop or change a gradient.


@pytest.mark.filterwarnings("ignore:To copy construct")
def test_gradient_stopped_by_a_copy():
    class Model(Block):
        def mix(self, rows, weights, ids):
            out = torch.zeros_like(rows)
            for index, expert in enumerate(self.experts):
                token, slot = torch.where(ids == index)
                out.index_add_(0, token, expert(rows[token]) * torch.tensor(weights[token, slot, None]))
            return out

    assert_alike(Model, lambda model: gradients(model, tokens()))


class WithEmbeddedBias(Block):
    def __init__(self, **options):
        super().__init__()
        self.bias = nn.Embedding(self.count, HIDDEN, **options)

    def mix(self, rows, weights, ids):
        out = torch.zeros_like(rows)
        for index, expert in enumerate(self.experts):
            token, slot = torch.where(ids == index)
            out.index_add_(0, token, (expert(rows[token]) + self.bias(ids[token, slot])) * weights[token, slot, None])
        return out


def test_embedding_with_options():
    assert_alike(lambda: WithEmbeddedBias(padding_idx=0), lambda model: gradients(model, tokens()))


# Checkpointing.


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * torch.sigmoid(x)

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        sigmoid = torch.sigmoid(x)
        return gradient * (sigmoid * (1 + x * (1 - sigmoid)))


class SwishLayer(nn.Module):
    def forward(self, x):
        return Swish.apply(x)


def test_checkpoint_that_recomputes_otherwise():
    """A new dtype is analysed inside the checkpoint, whose hooks catch the analysis's own use of autograd."""

    class Model(Block):
        def setup(self):
            self.experts = nn.ModuleList(make_expert(SwishLayer()) for _ in range(self.count))

    def use(model):
        x = tokens().bfloat16().requires_grad_()
        checkpoint(model.bfloat16(), x, use_reentrant=False).sum().backward()
        return x.grad

    assert_alike(Model, use, tolerance=3e-2)


# Strides.


def test_result_with_the_strides_of_the_tokens():
    class Model(Block):
        def forward(self, x):
            x = x.transpose(0, 1)
            weights, ids = self.route(x)
            out = torch.zeros_like(x)
            for index, expert in enumerate(self.experts):
                row, column, slot = torch.where(ids == index)
                out[row, column] += expert(x[row, column]) * weights[row, column, slot, None]
            return out.transpose(0, 1).view(-1, HIDDEN)

    assert_alike(Model, lambda model: model(tokens()))


# Variables that outlive the loop.


def test_variable_that_the_splice_does_not_hand_on():
    class Model(Block):
        def forward(self, x):
            rows = x.reshape(-1, HIDDEN)
            weights, ids = self.route(rows)
            penalty = 0

            def note(gates):
                nonlocal penalty
                penalty = penalty + gates.sum() ** 2

            out = torch.zeros_like(rows)
            for index, expert in enumerate(self.experts):
                token, slot = torch.where(ids == index)
                note(weights[token, slot])
                out.index_add_(0, token, expert(rows[token]) * weights[token, slot, None])
            return out.view_as(x), torch.as_tensor(penalty).float()

    assert_alike(Model, lambda model: model(tokens()))


# Assertions.


def raises(error, call):
    try:
        call()
    except error:
        return True
    return False


def test_assertion_in_the_loop_is_kept():
    class Model(Block):
        def mix(self, rows, weights, ids):
            y = torch.zeros_like(rows)
            for number, expert in enumerate(self.experts):
                where, place = (ids == number).nonzero(as_tuple=True)
                assert (weights[where, place] >= 0).all(), "the router has diverged"
                y.index_add_(0, where, expert(rows[where]) * weights[where, place, None])
            return y

    assert_alike(Model, lambda model: raises((AssertionError, RuntimeError), lambda: model(tokens() * math.nan)))


# Slopes at a kink.


def test_slope_of_a_clamp_by_a_tensor():
    class Clamp(nn.Module):
        def forward(self, x):
            return x.clamp(max=torch.tensor(1.0))

    class Model(Block):
        def setup(self):
            self.experts = nn.ModuleList(make_expert(Clamp(), HIDDEN) for _ in range(self.count))
            for expert in self.experts:
                nn.init.eye_(expert[0].weight)

    assert_alike(Model, lambda model: gradients(model, torch.ones(3, HIDDEN)))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
