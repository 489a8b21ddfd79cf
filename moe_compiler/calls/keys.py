"""Describes a call of a block: the key under which its analysis is recorded, and the example that is traced."""

from __future__ import annotations

import math
import operator
from collections.abc import Hashable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from ..lowering.example import CONSTANTS, Example, autocast_of
from ..lowering.guards import STORE
from ..lowering.peft import holds_adapters
from ..lowering.privates import is_autocasting, is_transformed
from ..runtime.torch_state import is_capturing

STATE = "_moe_compiler_state"  # the attribute of a rewritten block that holds its `State`

Values = tuple[Any, ...]
Keywords = tuple[str, ...]
Sketch = tuple[tuple[Any, ...], ...]
Shapes = tuple[tuple[int | None, ...], ...]  # of a call's arguments, with None for a size that a graph leaves open

# What an analysis does: find the expert loop, fuse the router too, make a plan for a known loop's new inputs, or
# explain why a call reached no known loop.
Analysis = Literal["loop", "router", "plan", "miss"]


class CallKey(NamedTuple):
    """Stands for all the calls for which one analysis has the same outcome."""

    analysis: Analysis
    training: bool
    grad: bool
    has_store: bool
    keywords: Keywords
    ranks: tuple[int | type, ...]  # the type, for an argument that is no tensor
    detail: Hashable  # what else this analysis depends on


def key_of(
    analysis: Analysis, module: nn.Module, values: Values, keywords: Keywords, detail: Hashable = None
) -> CallKey:
    """Return the key of an analysis for a call with these arguments, in the present modes.

    For the router's analysis, the detail is the tokens' dtype and kind of device, and autocast's dtype.
    """
    ranks: tuple[int | type, ...] = ()
    for value in values:
        ranks += (value.ndim if isinstance(value, Tensor) else type(value),)
    if analysis == "router" and values and isinstance(x := values[0], Tensor):
        detail = x.dtype, x.is_cuda, is_autocasting() and autocast_of(x.device)
    has_store = STORE in module._modules
    fields = analysis, module.training, torch.is_grad_enabled(), has_store, keywords, ranks, detail
    return tuple.__new__(CallKey, fields)  # each call of a block comes here, and the constructor is twice as slow


def kind_of(module: nn.Module, example: Example) -> Hashable:
    """Return a key for the kind of a call: its dtypes, device and modes, and which layers have adapters.

    Calls of different kinds need different plans. Unlike a setting, such as a temperature, a kind has few values.
    """
    dtypes = tuple(tensor.dtype for tensor in example.tensors), frozenset(each.dtype for each in module.parameters())
    wrapped = frozenset(name for name, each in module.named_modules() if holds_adapters(each))
    return dtypes, wrapped, example.device, example.grad, example.autocast, module.training, STORE in module._modules


def example_of(values: Values, keywords: Keywords) -> Example | None:
    """Return a record of a forward's arguments, device and grad mode for tracing, or None if the call has no tokens."""
    tensors = [value for value in values if isinstance(value, Tensor)]
    example = Example.of(values, keywords, tensors[0].device, torch.is_grad_enabled())
    return example if example.main_index is not None and example.tokens else None


def why_not_now(values: Values) -> str:
    """Return why a call with these arguments cannot be analysed right now, or "" if it can."""
    first = next((value for value in values if isinstance(value, Tensor)), None)
    is_plain = type(first) in (Tensor, nn.Parameter) and not is_transformed() and not torch.jit.is_tracing()
    if first is None or not is_plain:
        return "it has no plan for these arguments, and can make one only from plain tensors"
    if is_capturing(first):
        return "it has no plan for these arguments, and cannot make one while a CUDA graph is captured"
    return ""


def sketch(values: Values) -> Sketch:
    """Describe a forward's arguments by constants, without making Dynamo specialise on the sizes that count tokens.

    A tensor becomes (dtype, device, number of token axes, trailing sizes). Any other value becomes a tuple of itself,
    or of None if it is no constant.
    """
    sketches: list[tuple[Any, ...]] = []
    for value in values:
        if isinstance(value, Tensor):
            counts_tokens = value.dim() < 2 or (not value.is_floating_point() and value.dim() < values[0].dim())
            tail = () if counts_tokens else (operator.index(value.shape[-1]),)
            sketches.append((value.dtype, value.device, value.dim() - len(tail), tail))
        else:
            sketches.append((value if isinstance(value, CONSTANTS) else None,))
    return tuple(sketches)


def one_token(sketches: Sketch) -> Values:
    """Return made-up arguments for a call of one token, from the result of `sketch`."""

    def blank(dtype: torch.dtype, device: torch.device, token_axes: int, tail: tuple[int, ...]) -> Tensor:
        row = torch.arange(tail[0], device=device).to(dtype) if tail else torch.zeros((), dtype=dtype, device=device)
        return row.repeat(*[1] * (token_axes + len(tail))) if token_axes else row

    return tuple(blank(*each) if len(each) > 1 else each[0] for each in sketches)


def static_shapes(values: Values) -> Shapes:
    """Return the sizes of a traced call's arguments, without making Dynamo specialise on any."""
    from torch.fx.experimental.symbolic_shapes import has_static_value  # slow to import, but Dynamo has done so

    shapes = (value.shape if isinstance(value, Tensor) else () for value in values)
    return tuple(tuple(operator.index(size) if has_static_value(size) else None for size in each) for each in shapes)


def with_whole_lists(values: Values, shapes: Shapes) -> Values:
    """Return the arguments of `one_token`, with its real length for each vector of ids that does not count tokens.

    Such a vector may list the experts of the whole batch. `shapes` are the real call's.
    """
    counts = {*shapes[0][:-1], math.prod(size or 1 for size in shapes[0][:-1])} if shapes else set()

    def restored(value: Any, shape: tuple[int | None, ...]) -> Any:
        is_vector = len(shape) == 1 and value.dtype in (torch.int32, torch.int64)
        if is_vector and shape[0] and shape[0] not in counts:
            return torch.arange(shape[0], dtype=value.dtype, device=value.device)
        return value

    return tuple(map(restored, values, shapes))


def blank_like(values: Values, shapes: Shapes, open_size: int) -> Values:
    """Return arguments like `values`, but with zeros in these shapes, and `open_size` for each size that is None.

    The tensors are expanded from one element, so that they take no memory on the device.
    """

    def blank(value: Tensor, shape: tuple[int | None, ...]) -> Tensor:
        return value.new_zeros(()).expand([open_size if size is None else size for size in shape])

    return tuple(blank(*each) if isinstance(each[0], Tensor) else each[0] for each in zip(values, shapes, strict=True))
