import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import moe_compiler
from moe_compiler.lowering import pointwise
from moe_compiler.lowering.derivatives import derivative
from moe_compiler.lowering.lift.formulas import FORMULAS
from tests.cases import Case, Layer
from tests.corpus.idioms import DenseMasked, InterleavedClamped, LoopOverHit, SkipEmpty, WhereIndexAdd
from tests.helpers import (
    assert_close_gradients,
    assert_fused_and_same,
    assert_trains_fused_and_same,
    gradients,
    no_fallback,
    rewritten,
)

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def tokens():
    return torch.randn(2, 9, 32, device=DEVICE)


def pair(block=LoopOverHit):
    return rewritten(block().to(DEVICE))


@pytest.mark.parametrize("layout", ["interleaved_transposed", "modules"])
@pytest.mark.parametrize("weight_at", ["input", "inner", "output"])
def test_gradcheck_in_fp64(layout, weight_at):
    layer = Layer(Case(layout, 3, 2, 4, 3, torch.float64, bias=True, weight_at=weight_at, scale=1.5))
    x, ids, weights = layer.inputs(5)
    ids[0, 0] = -1

    def run(x, weights, *tensors):
        return torch.ops.moe_compiler.experts(x, ids, weights, list(tensors), layer.spec.text)

    leaves = [each.requires_grad_() for each in (x, weights.double(), *layer.tensors)]
    assert torch.autograd.gradcheck(run, leaves, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(run, leaves, fast_mode=True)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *(
            (name, ())
            for name in [
                "abs",
                "relu",
                "hardtanh",
                "hardsigmoid",
                "hardswish",
                "leaky_relu",
                "elu",
                "celu",
                "softplus",
                "mish",
            ]
        ),
        ("log_sigmoid_forward", ()),
        ("clamp", (-1.0, 3.0)),
        ("threshold", (1.0, 0.5)),
        ("maximum", (torch.tensor(1.0),)),
        ("minimum", (torch.tensor(1.0),)),
    ],
)
def test_slopes_at_kinks_are_torchs(name, arguments):
    x = torch.arange(-4.0, 5.0, dtype=torch.float64, requires_grad=True)
    out = getattr(torch.ops.aten, name)(x, *arguments)
    (want,) = torch.autograd.grad((out[0] if isinstance(out, tuple) else out).sum(), x)
    formula = FORMULAS[name](pointwise.UP, *(pointwise.number(float(value)) for value in arguments))
    torch.testing.assert_close(pointwise.evaluator(derivative(formula, pointwise.UP))({pointwise.UP: x}), want)


def saved_shapes(layer, x, ids, weights):
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: shapes.append((t.dtype, *t.shape)) or t, lambda t: t):
        layer(x.requires_grad_(), ids, weights)
    return shapes


def test_only_the_tokens_and_the_pre_activations_are_saved_in_shapes_that_routing_cannot_change():
    layer = Layer(Case(), DEVICE)
    x, ids, weights = layer.inputs(33)
    shapes = saved_shapes(layer, x, ids, weights)
    assert shapes == saved_shapes(layer, x, torch.full_like(ids, -1), weights)
    assert [shape[1:] for shape in shapes if shape[0] == x.dtype and len(shape) == 3] == [(33, 64), (66, 192)]


class Results(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if op.namespace == "moe_compiler" and "backward" in op.name():
            self.counts[op.name().partition("::")[2]] = len(result)
        return result


@pytest.mark.parametrize(
    ("trained", "counts"),
    [("router", {"down_backward": 1}), ("down", {"down_backward": 1}), ("up", {"down_backward": 1, "up_backward": 1})],
)
def test_gradients_that_nobody_needs_are_not_computed(trained, counts):
    module, _ = pair(InterleavedClamped)
    for name, parameter in module.named_parameters():
        parameter.requires_grad_(name in (trained, f"{trained}.weight"))
    with Results() as results:
        module(tokens()).sum().backward()
    assert results.counts == counts


def test_an_idle_expert_gets_zeros_where_a_skipping_loop_leaves_none():
    module, original = pair(SkipEmpty)
    for block in (module, original):
        block(torch.ones(1, 1, 32, device=DEVICE)).sum().backward()
    idle = [
        ours.grad
        for ours, theirs in zip(module.parameters(), original.parameters(), strict=True)
        if theirs.grad is None
    ]
    assert len(idle) == 18 and not any(gradient.any() for gradient in idle)


def test_accumulation_and_a_retained_graph():
    module, original = pair()
    batches = [tokens(), tokens()]
    for block in (module, original):
        for x in batches:
            loss = block(x).square().sum()
            loss.backward(retain_graph=True)
            loss.backward()
    assert_close_gradients(*({n: p.grad for n, p in block.named_parameters()} for block in (module, original)))


@pytest.mark.parametrize("block", [WhereIndexAdd, InterleavedClamped])
def test_the_ops_give_the_same_bits_as_the_way_around_the_dispatcher(block):
    (module, _), x = pair(block), tokens()
    direct = gradients(module, x)
    with Results() as results:
        torch.testing.assert_close(gradients(module, x), direct, rtol=0, atol=0)
    assert results.counts.keys() == {"up_backward", "down_backward"}


@pytest.mark.filterwarnings("ignore:moe-compiler takes second")
@pytest.mark.parametrize("block", [WhereIndexAdd, InterleavedClamped])
def test_a_gradient_penalty_and_a_vectorised_jacobian(block):
    x, results = tokens()[:, :3].requires_grad_(), []
    for each in pair(block):
        (slope,) = torch.autograd.grad(each(x).square().sum(), x, create_graph=True)
        penalty = torch.autograd.grad(slope.square().sum(), [x, *each.parameters()], materialize_grads=True)
        results.append(dict(enumerate([*penalty, torch.autograd.functional.jacobian(each, x, vectorize=True)])))
    assert_close_gradients(*results)


class Jittered(LoopOverHit):
    def forward(self, x):
        if self.training:
            x = x * torch.empty_like(x).uniform_(0.8, 1.2)
        return super().forward(x)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_with_router_jitter(reentrant):
    module, original = rewritten(Jittered().to(DEVICE).eval())  # so the plan for training is made inside the checkpoint
    x, results = tokens(), []
    for block, run in [(module, functools.partial(checkpoint, use_reentrant=reentrant)), (original, lambda f, x: f(x))]:
        torch.manual_seed(1)
        with no_fallback():
            run(block.train(), leaf := x.clone().requires_grad_()).square().sum().backward()
        results.append({"x": leaf.grad} | {name: p.grad for name, p in block.named_parameters()})
    assert_close_gradients(*results)


@pytest.mark.parametrize("block", [LoopOverHit, InterleavedClamped])
def test_compiles_as_one_graph(block):
    torch.compiler.reset()
    module, original = pair(block)
    module.compile(backend="inductor" if DEVICE == "cuda" else "aot_eager", fullgraph=True, dynamic=True)
    for x in (tokens(), tokens()[:, :5].contiguous()):
        assert_close_gradients(gradients(module, x), gradients(original, x))


class AddLoss(torch.autograd.Function):
    """Returns `x`, and trains `loss` on the side, as DeepSeek's blocks do."""

    @staticmethod
    def forward(ctx, x, loss, factor):
        ctx.factor = factor if loss.requires_grad else 0.0
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient, gradient.new_full((), ctx.factor), None


class WithSideLoss(WhereIndexAdd):
    add_loss = AddLoss.apply

    def forward(self, x):
        with torch.no_grad():
            scale = self.router.weight.norm()
        return self.add_loss(super().forward(x * scale), self.router(x).square().mean(), 50.0)


class FrozenRouter(WhereIndexAdd):
    def mix(self, x, ids, weights):
        return super().mix(x.detach(), ids, weights.detach() * weights)


class InferenceOnly(WhereIndexAdd):
    def forward(self, x):
        return x + self.routed(x)

    @torch.no_grad()
    def routed(self, x):
        return super().forward(x)


@pytest.mark.parametrize("block", [WithSideLoss, FrozenRouter, InferenceOnly])
def test_what_the_code_around_the_experts_does_to_gradients_is_kept(block):
    assert_trains_fused_and_same(*pair(block), tokens())


class HalfSlope(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: F.silu(x))
    backward = staticmethod(lambda ctx, gradient: gradient / 2)


def with_experts(function):
    class Block(WhereIndexAdd):
        def mix(self, x, ids, weights):
            out = torch.zeros_like(x)
            for e, expert in enumerate(self.experts):
                token, slot = torch.where(ids == e)
                out.index_add_(0, token, expert.c(function(expert, x, token)) * weights[token, slot, None])
            return out

    return Block


class StraightThrough(DenseMasked):
    def forward(self, x):
        x = x.reshape(-1, 32)
        soft = self.router(x).softmax(-1)
        hard = torch.zeros_like(soft).scatter(1, soft.topk(2).indices, 1.0)
        gates = hard + (soft - soft.detach())
        return sum(gates[:, e, None] * expert(x) for e, expert in enumerate(self.experts))


@pytest.mark.parametrize(
    ("block", "reason"),
    [
        (with_experts(lambda e, x, t: F.silu(e.a(x[t])) * e.b(x[t]).detach()), "stops a gradient"),
        (with_experts(lambda e, x, t: F.silu(e.a(x[t])) * e.b(x.data[t])), "stops a gradient"),
        (with_experts(lambda e, x, t: F.silu(e.a(x[t])) * F.linear(x[t], e.b.weight.detach())), "stops a gradient"),
        (with_experts(lambda e, x, t: torch.no_grad()(F.silu)(e.a(x[t])) * e.b(x[t])), "stops a gradient"),
        (with_experts(lambda e, x, t: HalfSlope.apply(e.a(x[t])) * e.b(x[t])), "`HalfSlope` has a backward of its own"),
        (with_experts(lambda e, x, t: (F.relu if x.requires_grad else F.silu)(e.a(x[t]))), "asks whether"),
        (StraightThrough, "experts that were not chosen"),
    ],
)
def test_a_block_whose_gradients_would_differ_trains_as_it_was(block, reason):
    (module, original), x = pair(block), tokens()
    assert_fused_and_same(module, original, x)
    with pytest.warns(UserWarning, match=f"needs gradients, and .*{reason}"):
        assert_close_gradients(gradients(module, x), gradients(original, x))


def test_a_backward_hook_on_an_expert_fires():
    (module, _), fired = pair(WhereIndexAdd), []
    hook = module.experts[3].register_full_backward_hook(lambda *_: fired.append(1))
    with pytest.warns(UserWarning, match="has hooks"):
        gradients(module, tokens())
    hook.remove()
    with no_fallback():
        gradients(module, tokens())
    assert fired == [1]


def test_tied_experts_add_up_their_gradients():
    module = WhereIndexAdd().to(DEVICE)
    module.experts[5].a.weight = module.experts[2].a.weight
    original = copy.deepcopy(module)
    moe_compiler.rewrite(module, strict=True)
    assert_trains_fused_and_same(module, original, tokens())


def test_anomaly_detection_finds_nothing_in_dropped_slots():
    layer = Layer(Case(), DEVICE)
    x, ids, weights = layer.inputs(33)
    with pytest.warns(UserWarning, match="Anomaly"), torch.autograd.detect_anomaly():
        layer.check_gradients(x, ids.masked_fill(ids < 4, -1), weights)
