"""Checks whether the custom backward of an activation, or of a grouped linear layer, is the derivative of its forward.

If it is, the fused block can use its own derivative instead.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import sympy
import torch
from torch import nn
from torch.fx import Node

from moe_compiler.lowering.capture import capture
from moe_compiler.lowering.capture.library import home_of
from moe_compiler.lowering.capture.trace import Call, Place, Trace, facts, query, tensor_of
from moe_compiler.lowering.decline import Decline, declining
from moe_compiler.lowering.detect.dataflow import is_float
from moe_compiler.lowering.detect.region import Region, tensor
from moe_compiler.lowering.example import CONSTANTS, Example, without_activations
from moe_compiler.lowering.guards import check_guardable
from moe_compiler.lowering.ir import pointwise
from moe_compiler.lowering.lift import pointwise_terms
from moe_compiler.lowering.paths import Origin
from moe_compiler.lowering.verify import linear_backwards

TOLERANCE = 1e-6  # such code often has constants of seven or eight digits
_POINTS = 4096


def true_derivatives(module: nn.Module, example: Example, region: Region) -> set[type]:
    """Return the autograd functions in a traced expert loop whose backward is the derivative of their forward.

    The attributes and globals that those backwards read are added to what is checked before each fused call.
    """
    calls: dict[Any, Call] = {}
    for call in (each for each in region.inlined if each.function and each.marker):
        assert call.marker
        given = [*call.marker.args, call.result]
        is_plain = not call.marker.kwargs and all(isinstance(each, (Node, *CONSTANTS)) for each in given)
        kind = [_kind_of(each) for each in given]
        is_checkable = is_plain and isinstance(call.result, Node) and _is_inside(call, region)
        calls.setdefault((call.function, _is_pointwise(call), *kind) if is_checkable else (call.function,), call)
    failed = {key[0] for key, call in calls.items() if len(key) == 1 or not _is_true(module, example, region, call)}
    return {key[0] for key in calls} - failed


def _kind_of(argument: Any) -> Any:
    value = tensor_of(argument) if isinstance(argument, Node) else None
    return argument if value is None else (value.dtype, value.dim())


def _is_pointwise(call: Call) -> bool:
    """Tell whether the arguments and the result of a traced call of an autograd function all have one shape."""
    assert call.marker
    nodes = [each for each in (*call.marker.args, call.result) if isinstance(each, Node)]
    return len({getattr(tensor_of(node), "shape", None) for node in nodes}) == 1


def _is_inside(call: Call, region: Region) -> bool:
    """Tell whether a call makes none of the fused op's inputs, and does nothing with its result.

    The plan would keep such nodes, which were recorded without gradients.
    """
    later = (node for node in region.trace.graph.nodes if facts(node).index > facts(region.out).index)
    return not any(is_float(node) and call in facts(node).call.chain for node in (*region.edges, *later))


class _Context:
    """Stands in for the `ctx` argument of an autograd function."""

    def __init__(self, needs: Sequence[bool]) -> None:
        self.needs_input_grad = tuple(needs)

    def save_for_backward(self, *tensors: Any) -> None:
        self.saved_tensors = tensors

    def mark_dirty(self, *tensors: Any) -> None: ...


def _both_ways(function: Any, gradient: torch.Tensor, *args: Any) -> tuple[Any, ...]:
    """Run an autograd function's forward and backward.

    Returns its result without gradients (as the block's analysis saw it), its result when a backward follows, and then
    the gradients of its tensor arguments.
    """

    def forward(context: _Context) -> Any:
        if not hasattr(function, "setup_context"):
            return function.forward(context, *args)
        function.setup_context(context, args, result := function.forward(*args))
        return result

    plain = forward(_Context([False] * len(args))).clone()
    result = forward(
        context := _Context([torch.is_tensor(each) and each.dtype.is_floating_point for each in args])
    ).clone()
    gradients = function.backward(context, gradient.clone())
    gradients = gradients if isinstance(gradients, tuple) else (gradients,)
    gradients = gradients[: len(args)]  # those of optional arguments may follow
    return plain, result, *(each for each, needs in zip(gradients, context.needs_input_grad, strict=True) if needs)


def _is_true(module: nn.Module, example: Example, region: Region, call: Call) -> bool:
    """Tell whether a custom autograd function's backward is the derivative of its forward, for one traced call.

    If so, the attributes and globals that it reads are added to what is checked before each fused call.
    """
    assert call.marker

    def blank(each: Any) -> Any:
        return torch.empty(2, 3, dtype=tensor(each).dtype, device="meta") if isinstance(each, Node) else each

    with suppress(Decline), declining(Decline):
        if not _is_pointwise(call):
            return _is_true_of_groups(module, example, region, call)
        trace = capture(module, _call_of(call, example, [blank(each) for each in (call.result, *call.marker.args)]))
        if any(facts(node).escapes for node in trace.graph.nodes):
            return False
        (gradient, *inputs), (plain, result, *gradients) = pointwise_terms(trace)
        if plain == result and _agree(result, inputs, gradient, gradients):
            _add_to_guard(module, example, region, call, trace)
            return True
    return False


def _call_of(call: Call, example: Example, values: Sequence[Any]) -> Example:
    """Return a call of `_both_ways` for an autograd function, with the result's gradient and the arguments."""
    growth = ((),) * (1 + len(values))
    given = Example((call.function, *values), (), example.device, (2,), growth, 1, False, example.autocast)
    return dataclasses.replace(given, function=_both_ways)


def _is_true_of_groups(module: nn.Module, example: Example, region: Region, call: Call) -> bool:
    """Do what `_is_true` does for a function that takes rows that are grouped by expert, and their counts."""
    assert call.marker
    given = [tensor(each) if isinstance(each, Node) else each for each in (call.result, *call.marker.args)]
    calls = [_call_of(call, example, values) for values in linear_backwards.small_calls(given)]
    traces = [capture(module, each.map_tensors(without_activations)) for each in calls]
    linear_backwards.check_multilinear(traces)
    if not calls or not all(linear_backwards.agrees(module, each) for each in calls):
        return False
    for small, trace in zip(calls, traces, strict=True):  # the code must take the same path in the block's own dtypes
        values = [
            each.to(own.dtype) if torch.is_tensor(own) else each
            for each, own in zip(small.values[1:], given, strict=True)
        ]
        if _places(capture(module, _call_of(call, example, values).map_tensors(without_activations))) != _places(trace):
            return False
    for trace in traces:
        _add_to_guard(module, example, region, call, trace)
    return True


def _places(trace: Trace) -> list[Place]:
    return [facts(node).place for node in trace.graph.nodes]


def _agree(result: sympy.Expr, inputs: list[sympy.Symbol], gradient: sympy.Symbol, gradients: list[sympy.Expr]) -> bool:
    """Tell whether the expressions in `gradients` numerically match autograd's gradients of `result`.

    The sample points have all magnitudes, and lie at and around each constant, where a subgradient or a clip may be.
    """
    constants = {float(each) for term in (result, *gradients) for each in term.atoms(sympy.Number)}
    marks = [each * factor for each in constants for factor in (1, 0.999, 1.001, 2)]
    sizes = torch.cat([torch.logspace(-8, 8, 65), torch.linspace(0, 8, 129)]).double()
    sizes = torch.cat([sizes, torch.tensor(marks, dtype=torch.float64)])
    generator, choices = torch.Generator().manual_seed(0), torch.cat([sizes, -sizes])
    points = {
        each: choices[torch.randint(len(choices), (_POINTS,), generator=generator)] for each in [gradient, *inputs]
    }
    with torch.enable_grad():
        leaves = [points[each].requires_grad_() for each in inputs]
        wanted = torch.autograd.grad(
            pointwise.evaluator(result)(points), leaves, points[gradient], materialize_grads=True
        )
    for want, term in zip(wanted, gradients, strict=True):
        got = torch.as_tensor(pointwise.evaluator(term)(points)).detach()
        scale = want.abs() + points[gradient].abs() * (
            1 + sum(leaf.detach().abs() for leaf in leaves) * (len(leaves) > 1)
        )
        if ((got - want).abs() > TOLERANCE * scale)[
            want.isfinite() & got.isfinite()
        ].any() or got.isfinite().double().mean() < 0.5:
            return False
    return True


def _add_to_guard(module: nn.Module, example: Example, region: Region, call: Call, trace: Trace) -> None:
    """Add the attributes and globals that a custom backward reads to what is checked before each fused call.

    Raises `Decline` if the backward has side effects, or reads anything that cannot be checked.
    """
    seen, nodes = trace.seen, trace.graph.nodes
    asks = any(node.target is query and node.args[1] not in ("dtype", "device") for node in nodes)
    asks_for_mode = any(not home_of(each.function).startswith("torch.distributed") for each in seen.questions)
    if seen.effects or seen.changes or asks_for_mode or trace.calls or asks:
        raise Decline("its backward does more than compute")
    before = region.trace.seen.reads
    own = {
        read: line
        for read, line in seen.reads.items()
        if not isinstance(o := read.path[0], Origin) or (o.argument is None and o.value is not _both_ways)
    }
    region.trace.seen.reads = before | {read._replace(by=call): line for read, line in own.items()}
    try:
        check_guardable(module, dataclasses.replace(example, grad=False), region)
    except Decline:
        region.trace.seen.reads = before
        raise
    region.trace.seen.questions += [each._replace(by=call) for each in seen.questions]
