"""Where an activation has a kink, its slope is the one that the installed torch gives."""

import itertools

import pytest
import sympy
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from moe_compiler.lowering.ir import pointwise, subgradients
from moe_compiler.lowering.ir.derivatives import derivative
from moe_compiler.lowering.ir.pointwise import GATE, UP
from moe_compiler.lowering.lift.formulas import FORMULAS, formula_of

aten = torch.ops.aten
STEPS = torch.arange(-4.0, 5.0, dtype=torch.float64)


def assert_slopes_are_torchs(formula, function):
    """At each pair of whole numbers: by our derivative, which kernels use, and by autograd, which LoRA uses."""
    gate, up = (each.clone().requires_grad_() for each in torch.cartesian_prod(STEPS, STEPS).T)
    values, formula = {GATE: gate, UP: up}, pointwise.from_json(pointwise.to_json(formula))
    ours, theirs = pointwise.evaluator(formula)(values) + 0 * up, function(gate, up)
    theirs = theirs[0] if isinstance(theirs, tuple) else theirs
    torch.testing.assert_close(ours, theirs)
    want = torch.autograd.grad(theirs.sum(), (gate, up), materialize_grads=True)
    for symbol, slope in zip((GATE, UP), want, strict=True):
        got = pointwise.evaluator(derivative(formula, symbol))(values)
        torch.testing.assert_close(got + torch.zeros_like(slope), slope)
    return torch.autograd.grad(ours.sum(), (gate, up), materialize_grads=True), want


def check(op, *arguments):
    """A symbol stands for a tensor of values, and a tensor is a constant."""

    def term(value):
        return value if value is None or isinstance(value, sympy.Expr) else pointwise.number(float(value))

    def function(gate, up):
        return op(*({GATE: gate, UP: up}[each] if isinstance(each, sympy.Expr) else each for each in arguments))

    formula = formula_of(op.overloadpacket.__name__, op)(*map(term, arguments))
    torch.testing.assert_close(*assert_slopes_are_torchs(formula, function))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *((name, ()) for name in ["abs", "relu", "sign", "hardtanh", "hardsigmoid", "hardswish", "leaky_relu"]),
        *((name, ()) for name in ["elu", "celu", "softplus", "mish", "log_sigmoid_forward"]),
        ("hardtanh", (0, 3)),
        ("leaky_relu", (-0.5,)),
        ("elu", (2.0, 3.0, 0.5)),
        ("celu", (2.0,)),
        ("softplus", (2.0, 4.0)),
        ("threshold", (1.0, 0.5)),
        *(("clamp", bounds) for bounds in [(-1, 3), (1, None), (None, 1), (1, 1), (2, -1)]),
        ("clamp_min", (1,)),
        ("clamp_max", (1,)),
    ],
)
def test_ops_with_numbers(name, arguments):
    check(getattr(aten, name).default, UP, *arguments)


ONE = torch.ones((), dtype=torch.float64)
PAIRS = {"values": (GATE, UP), "constant_second": (UP, ONE), "constant_first": (ONE, UP)}


@pytest.mark.parametrize("pair", PAIRS)
@pytest.mark.parametrize(
    "op",
    [aten.maximum.default, aten.minimum.default, aten.clamp.Tensor, aten.clamp_min.Tensor, aten.clamp_max.Tensor],
    ids=str,
)
def test_ops_of_two_tensors(op, pair):
    check(op, *PAIRS[pair])


def test_a_clamp_between_two_tensors():
    check(aten.clamp.Tensor, UP, -ONE, 2 * ONE)
    formula = formula_of("clamp", aten.clamp.Tensor)(UP, GATE - 1, GATE + 2)
    torch.testing.assert_close(*assert_slopes_are_torchs(formula, lambda gate, up: up.clamp(gate - 1, gate + 2)))


@pytest.mark.parametrize("exponent", [0.5, 1.5, 1.7, 2, 0.3])
def test_a_power_of_a_relu_has_no_slope_where_the_relu_has_none(exponent):
    formula = FORMULAS["pow"](FORMULAS["relu"](UP), pointwise.number(exponent))
    torch.testing.assert_close(*assert_slopes_are_torchs(formula, lambda gate, up: up.relu() ** exponent))


def test_a_power_has_its_slope_at_zero():
    formula = FORMULAS["pow"](UP + 4, pointwise.number(1.7))
    assert_slopes_are_torchs(formula, lambda gate, up: (up + 4) ** 1.7)


def test_torch_is_asked_outside_the_callers_modes():
    class Refusing(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            raise AssertionError(op)

    questions = list(itertools.product(("min", "max"), (False, True)))
    want = [subgradients.slope_at_bound(*question) for question in questions]
    subgradients.slope_at_bound.cache_clear()
    with torch.inference_mode(), torch.device("meta"), Refusing():
        assert [subgradients.slope_at_bound(*question) for question in questions] == want
