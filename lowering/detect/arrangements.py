"""This module guesses how an expert loop's input and result hold their tokens, if not as `[*token axes, features]`."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator

import torch
from torch.fx import Node

from moe_compiler.lowering.capture.contractions import Contraction
from moe_compiler.lowering.capture.trace import facts
from moe_compiler.lowering.detect.dataflow import Dataflow, is_float
from moe_compiler.lowering.detect.region import tensor
from moe_compiler.lowering.ir.arrangement import Arrangement

MAX_ARRANGEMENTS = 4


def depths_of(matmuls: Iterable[Node]) -> set[int]:
    """Return the sizes of the reduction axes (K) of traced matmuls."""
    sizes = set()
    for op in (op for node in matmuls for op in facts(node).ops if isinstance(op.target, Contraction)):
        for term, factor in zip(op.target.inputs, op.args, strict=True):
            axes = zip(term, factor.tensor.shape, strict=True)
            sizes |= {size for letter, size in axes if letter not in op.target.output}
    return sizes


def of_inputs(flow: Dataflow, matmuls: list[Node], batch: int) -> list[tuple[Arrangement, int]]:
    """List each way in which a tensor that reaches the experts may hold tokens, with the number of those tokens.

    `matmuls` are the experts' own, and `batch` is the number of sequences. The latest tensor's ways come first.
    """
    first_layer = flow.earliest(matmuls)
    depths, bits = depths_of(first_layer), flow.bits(matmuls)
    nodes = (node for node in reversed(flow.nodes) if is_float(node) and not facts(node).ragged)
    nodes = (node for node in nodes if flow.any_of(node, flow.dynamic) and not flow.any_of(node, bits))
    values = [tensor(node) for node in nodes if any(flow.feeds(node, each) for each in first_layer)]
    found = ((each, each.of(value).shape) for value in values for each in _ways(value, depths))
    fitting = ((each, shape[:-1].numel()) for each, shape in found if shape[0] in (batch, 1) and shape[-1] in depths)
    return list(dict.fromkeys(fitting))[:MAX_ARRANGEMENTS]


def _ways(value: torch.Tensor, widths: set[int]) -> Iterator[Arrangement]:
    rank = value.dim()
    for last, first in itertools.product(reversed(range(rank)), range(2 if rank > 1 else 0)):
        if first != last:
            order = (first, *(axis for axis in range(rank) if axis not in (first, last)), last)
            yield Arrangement(order if order != tuple(range(rank)) else ())
    flat = [Arrangement(width=width) for width in sorted(widths) if rank > 1 and value.shape[-1] > width > 1]
    yield from (each for each in [*flat, *_merging(value)] if each.fits(value))


def _merging(value: torch.Tensor) -> list[Arrangement]:
    return [Arrangement(features=tuple(value.shape[start:])) for start in range(1, value.dim() - 1)]


def of_result(value: torch.Tensor, given: Arrangement, shape: torch.Size) -> Arrangement | None:
    """Return how a tensor may hold one result for each token, or None if it cannot.

    The tokens come in the arrangement `given`, in which their token axes have the sizes `shape`.
    """
    options = [Arrangement(given.order), Arrangement(), *_merging(value)]
    if value.dim() == len(shape) > 1 and value.shape[:-1] == shape[:-1] and not value.shape[-1] % shape[-1]:
        options.append(Arrangement(width=value.shape[-1] // shape[-1]))
    fitting = (each for each in options if value.dim() > 1 and each.fits(value))
    return next((each for each in fitting if each.of(value).shape[:-1].numel() == shape.numel()), None)
