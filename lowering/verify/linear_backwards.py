"""Checks whether the custom backward of a grouped linear layer is the derivative of its forward.

Both are traced first, and must consist of matmuls, sums and copies of whole groups of rows, with no limit or branch on
a size. Such code is the same polynomial at every size, so random values then show whether the derivative is right.
"""

from __future__ import annotations

import dataclasses
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node, map_arg
from torch.overrides import TorchFunctionMode

from moe_compiler.lowering.capture import prepare_call
from moe_compiler.lowering.capture.contractions import Contraction
from moe_compiler.lowering.capture.fake import leaves
from moe_compiler.lowering.capture.sandbox import Listener, Sandbox
from moe_compiler.lowering.capture.trace import Trace, escape, facts
from moe_compiler.lowering.decline import Decline
from moe_compiler.lowering.detect.dataflow import is_float
from moe_compiler.lowering.detect.region import tensor
from moe_compiler.lowering.example import Example
from moe_compiler.lowering.ir.grouping import groupings_of
from moe_compiler.lowering.paths import Path

_MULTILINEAR = {"add", "cat", "clone", "copy", "cumsum", "local_scalar_dense", "stack", "sum", "zero"}
_TESTS = (operator.eq, operator.ne, operator.gt)
_WIDTHS = (3, 5, 7, 11, 13)  # stand for the layer's numbers of features
_STEP, _TOLERANCE = 2**-10, 1e-9


def small_calls(given: Sequence[Any]) -> Iterator[tuple[Any, ...]]:
    """Yield values like a grouped linear layer's result and arguments, in float64, with few features and rows.

    In the first every expert has rows, and in the others every second one is idle. Nothing is yielded unless the
    arguments have one vector of counts or offsets for the result's rows, and no other integers.
    """
    rows, tensors = len(given[0]), leaves(given, Tensor)
    vectors = [each for each in tensors if not each.is_floating_point()]
    if len(vectors) != 1 or not (groupings := groupings_of(vectors[0], rows)):
        return
    grouping, random = groupings[0], torch.Generator().manual_seed(0)
    experts = torch.arange(grouping.experts(vectors[0]))
    features = sorted({size for each in tensors if each is not vectors[0] for size in each.shape[1:]})
    if len(features) > len(_WIDTHS):
        return
    widths = dict(zip(features, _WIDTHS, strict=False))

    def small(value: Any, counts: Tensor) -> Any:
        if value is vectors[0]:
            return grouping.of_counts(counts).to(value.dtype)
        if not isinstance(value, Tensor):
            return value
        first = int(counts.sum()) if len(value) == rows else len(value)
        return torch.randn(first, *(widths[size] for size in value.shape[1:]), generator=random, dtype=torch.float64)

    for counts in (14 + experts % 3, 19 * (experts % 2), 17 * (1 - experts % 2)):
        yield tuple(small(value, counts) for value in given)


def check_multilinear(traces: Sequence[Trace]) -> None:
    """Raise `Decline` unless traces of the `small_calls` only multiply matrices, add and copy, alike at every size."""
    outcomes: dict[Hashable, dict[bool, Node]] = defaultdict(dict)  # of the tests of counts, by their sites
    for trace in traces:
        rows = len(tensor(trace.inputs[0]))
        (vector,) = (tensor(node) for node in trace.inputs if not is_float(node))
        counts = set(groupings_of(vector, rows)[0].counts_in(vector).tolist())
        for node in trace.graph.nodes:
            about = facts(node)
            names = {op.target.__name__.partition(".")[0].strip("_") for op in about.ops if _is_arithmetic(op)}
            is_uniform = _is_uniform(node, rows) and (node.target not in _TESTS or _tests_no_size(node, counts))
            if about.path or not names <= _MULTILINEAR or not _keeps_whole_groups(node, rows) or not is_uniform:
                raise Decline("its backward is not the same sum of matmuls at every size", about.source)
            if node.target in _TESTS and about.from_values and 0 in leaves(node.args, int):
                outcomes[about.place.site][about.value] = node
    for (node,) in (each.values() for each in outcomes.values() if len(each) == 1):
        raise Decline("its backward has a branch on counts that no trace has taken", facts(node).source)


def _tests_no_size(test: Node, counts: set[int]) -> bool:
    """Tell whether a comparison is of a number with zero, of two widths, of a group's two ends, or of equal totals.

    Any other, as of a count with a width or with another count, may come out differently at other sizes.
    """
    operands: Any = map_arg(test.args, lambda each: facts(each).value)
    low, high = sorted(operands)
    is_with_zero = 0 in leaves(test.args, int)
    return is_with_zero or high <= max(_WIDTHS) or high - low in counts or (low == high and low not in counts)


def _is_arithmetic(op: Any) -> bool:
    return not isinstance(op.target, Contraction) and not (op.traits.is_factory and not op.is_random)


def _keeps_whole_groups(node: Node, rows: int) -> bool:
    """Tell whether a node takes parts of tensors only by counts, or by an expert's index."""
    is_by_counts = set(leaves((node.args, node.kwargs), int)) <= {0}
    indices = node.args[1:2] if node.target in (operator.getitem, operator.setitem) else ()
    if any(isinstance(each, slice) and each != slice(None) for index in indices for each in _items(index)):
        return is_by_counts  # torch records no call for a slice that cuts nothing
    is_of_expert = (view.target.__name__.startswith("select") and view.args[1] == 0 for view in facts(node).views)
    return all(is_of_expert) and all(len(view.args[0].tensor) != rows for view in facts(node).views)


def _items(index: Any) -> Sequence[Any]:
    return index if isinstance(index, tuple) else (index,)


def _is_uniform(node: Node, rows: int) -> bool:
    """Tell whether a node does nothing with a number of rows but to read it, add it to another, or test it for zero."""
    about = facts(node)
    if not isinstance(about.value, (int, float)) or node.op != "call_function" or about.is_item:
        return not about.escapes
    if node.target is escape:
        source = facts(node.all_input_nodes[0])
        return not about.ops and not source.from_values and source.value != rows
    return node.target in (*_TESTS, operator.add, operator.sub) and set(leaves(node.args, (int, float))) <= {0}


def agrees(module: nn.Module, call: Example) -> bool:
    """Tell whether the gradients that a call of `_both_ways` returns match differences of its results.

    The call's values are the autograd function, the result's gradient, and the function's arguments.
    """
    function, gradient, *arguments = call.values
    floats = [index for index, each in enumerate(arguments) if isinstance(each, Tensor) and each.is_floating_point()]

    def run(values: Sequence[Any]) -> Sequence[Tensor]:
        own = dataclasses.replace(call, values=(function, gradient, *values)).map_tensors(Tensor.clone)
        with _Poisoning():
            return prepare_call(module, own, Sandbox(_NoTensors(), call.inference), lambda value: value)()

    plain, result, *gradients = run(arguments)
    random = torch.Generator().manual_seed(1)
    for index, got in zip(floats, gradients, strict=True):
        step = _STEP * torch.randn(arguments[index].shape, generator=random, dtype=torch.float64)
        moved = ([*arguments[:index], arguments[index] + each, *arguments[index + 1 :]] for each in (step, -step))
        above, below = (run(each)[1] for each in moved)
        terms = gradient * (above - below) / 2
        if got.shape != step.shape or not abs((got * step).sum() - terms.sum()) <= _TOLERANCE * terms.abs().sum():
            return False
    return torch.equal(plain, result)


class _NoTensors(Listener):
    def tensor(self, tensor: Tensor, path: Path) -> Tensor:
        return torch.empty_like(tensor, device="meta")  # the traces have shown that none is used


class _Poisoning(TorchFunctionMode):
    """Fills uninitialised tensors with NaN, so that a part that is never written shows."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        is_blank = "empty" in getattr(function, "__name__", "") and isinstance(result, Tensor)
        return result.fill_(torch.nan) if is_blank and result.is_floating_point() else result
