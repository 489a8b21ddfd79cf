import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import moe_compiler
from moe_compiler.lowering.ir.operands import Operand
from moe_compiler.lowering.ir.stacked import stacked_spec
from tests.corpus.idioms import DenseMasked, InterleavedClamped, LoopOverHit, WhereIndexAdd
from tests.support.cases import Case, Layer
from tests.support.helpers import (
    assert_close_gradients,
    assert_fused_and_same,
    assert_trains_fused_and_same,
    gradients,
    no_fallback,
    rewritten,
)

pytestmark = pytest.mark.usefixtures("shared_analyses")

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


def saved_shapes(layer, x, ids, weights):
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: shapes.append((t.dtype, *t.shape)) or t, lambda t: t):
        layer(x.requires_grad_(), ids, weights)
    return shapes


def test_only_the_tokens_and_the_pre_activations_are_saved_in_shapes_that_routing_cannot_change():
    layer = Layer(Case(), DEVICE)
    x, ids, weights = layer.inputs(33)
    assert (x.dtype, 33, 64) not in saved_shapes(layer, x, ids, weights)  # only the first matrices' gradient needs them
    layer.tensors[0].requires_grad_()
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


@pytest.mark.parametrize("trained", ["nothing", "experts", "up", "down"])
def test_a_residual_in_place_around_a_frozen_router(trained):
    x, results = tokens().requires_grad_(), []
    for block in pair(WhereIndexAdd if trained == "experts" else InterleavedClamped):
        for name, parameter in block.named_parameters():
            parameter.requires_grad_(name.startswith(trained))
        h = x.clone()
        with no_fallback():
            h += block(h)
        leaves = [x, *(parameter for parameter in block.parameters() if parameter.requires_grad)]
        results.append(dict(enumerate(torch.autograd.grad(h.square().sum(), leaves))))
    assert_close_gradients(*results)


def test_a_residual_in_place_with_routing_weights_that_are_a_leaf():
    layer = Layer(Case(dtype=torch.float32), DEVICE)
    x, ids, weights = layer.inputs(9)
    leaves = [each.requires_grad_() for each in (x, weights, *layer.tensors)]
    h = x.clone()
    h += moe_compiler.fused_experts(h, ids, weights, *layer.tensors)
    want = x + moe_compiler.fused_experts(x, ids, weights, *layer.tensors)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), leaves) for each in (h, want)))


class RoutesInFp64(WhereIndexAdd):
    def forward(self, x):
        rows = x.reshape(-1, 32)
        weights, ids = F.linear(rows.double(), self.router.weight.double()).softmax(-1).topk(2)
        return self.mix(rows, ids, weights.float()).reshape(x.shape)


def test_a_residual_in_place_around_a_router_that_trains_on_a_copy():
    module, original = (lambda h, block=block: h.add_(block(h)) for block in pair(RoutesInFp64))
    x = tokens().requires_grad_()
    with no_fallback():
        got, want = (torch.autograd.grad(step(x.clone()).square().sum(), x) for step in (module, original))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("normalise", "is_copied"),
    [
        (lambda logits: logits.softmax(-1), False),
        (lambda logits: logits.view(3, 3, 2).sigmoid().flatten(0, 1), False),
        (lambda logits: logits.softmax(-1).detach(), True),
        (lambda logits: logits.softmax(-1) * 2, True),
    ],
)
def test_routing_weights_are_copied_unless_their_own_backward_forbids_a_change(normalise, is_copied):
    layer = Layer(Case(dtype=torch.float32), DEVICE)
    x, ids, logits = layer.inputs(9)
    leaves = x.requires_grad_(), logits.requires_grad_()
    want = torch.autograd.grad(layer(x, ids, normalise(logits).clone()).sum(), leaves, allow_unused=True)
    out = layer(x, ids, weights := normalise(logits))
    saved = [each.data_ptr() for each in out.grad_fn.saved_tensors if each is not None]
    assert (weights.data_ptr() not in saved) == is_copied
    if is_copied:
        weights.zero_()
    torch.testing.assert_close(torch.autograd.grad(out.sum(), leaves, allow_unused=True), want)


@pytest.mark.parametrize("bias", [False, True])
def test_tokens_that_a_trained_router_saves_are_not_copied(bias):
    layer, router = Layer(Case(dtype=torch.float32), DEVICE), torch.nn.Linear(64, 8, bias, DEVICE)
    layer.tensors[0].requires_grad_()
    x = torch.randn(2, 9, 64, device=DEVICE)
    weights, ids = router(x).softmax(-1).flatten(0, 1).topk(2)
    out = layer(x.view(18, 64), ids, weights / weights.sum(1, keepdim=True))
    assert out.grad_fn.saved_tensors[0].data_ptr() == x.data_ptr()


OVERLAPS = {
    "experts": lambda weight: weight[:1].expand_as(weight),
    "sliding_experts": lambda weight: weight.as_strided(weight.shape, (7, *weight.stride()[1:])),
    "rows": lambda weight: weight[:, :1].expand_as(weight),
    "everything": lambda weight: weight.as_strided(weight.shape, (1, 1, 1)),
}


@pytest.mark.filterwarnings("ignore:moe-compiler copies")
@pytest.mark.parametrize("overlap", ["experts", "sliding_experts"])
def test_experts_that_overlap_each_get_their_own_gradient(overlap):
    module, original = InterleavedClamped().to(DEVICE), InterleavedClamped().to(DEVICE)
    original.load_state_dict(module.state_dict())
    for block in (module, original):
        block.up = torch.nn.Parameter(OVERLAPS[overlap](block.up.data))
    moe_compiler.rewrite(module, strict=True)
    assert_close_gradients(gradients(module, x := tokens()), gradients(original, x))


@pytest.mark.parametrize("overlap", OVERLAPS)
def test_each_entry_of_a_weight_that_overlaps_itself_gets_its_own_gradient(overlap):
    layer = Layer(Case(dtype=torch.float32), DEVICE)
    inputs, shared = layer.inputs(9), [OVERLAPS[overlap](each).requires_grad_() for each in layer.tensors]
    plain = [each.detach().contiguous().requires_grad_() for each in shared]
    with pytest.warns(UserWarning, match="overlaps itself"):
        got, want = (torch.autograd.grad(moe_compiler.fused_experts(*inputs, *w).sum(), w) for w in (shared, plain))
    torch.testing.assert_close(got, want)


@pytest.mark.filterwarnings("ignore:moe-compiler copies")
def test_the_op_refuses_to_guess_which_entry_of_an_expert_was_read():
    layer = Layer(Case(dtype=torch.float32), DEVICE)
    w13, w2 = layer.tensors[0], OVERLAPS["rows"](layer.tensors[1]).requires_grad_()
    layer.tensors = [w13, w2]
    layer.spec = stacked_spec(layer.spec, {"w13": Operand.of(w13), "w2": Operand.of(w2)})
    with pytest.raises(RuntimeError, match="gradients cannot be told apart"):
        layer(*layer.inputs(3))
