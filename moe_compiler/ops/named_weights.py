"""Specs for weights that are passed by name, as to `fused_experts` and in a store, worked out once for each layout."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Mapping

import torch
from torch import Tensor

from ..lowering.guards.layouts import KnownLayouts
from ..lowering.ir.block import BlockSpec
from ..lowering.ir.operands import Operand
from ..lowering.privates import is_observed
from ..runtime.torch_state import constant_when_compiling

Layouts = tuple[tuple[str, tuple[int, ...], tuple[int, ...], torch.dtype], ...]  # each tensor's name comes first


def _layouts_of(tensors: Mapping[str, Tensor]) -> Layouts:
    """`operator.index` makes torch.compile specialise on these sizes, which are compiled into the kernels."""
    return tuple(
        (name, tuple(map(operator.index, each.shape)), tuple(map(operator.index, each.stride())), each.dtype)
        for name, each in tensors.items()
    )


def as_cached_text(build: Callable[..., BlockSpec]) -> Callable[..., str]:
    """Turn `build(operands by name, *options)` into a function from `tensors by name, *options` to the spec's text."""
    known = KnownLayouts[str]()

    @functools.lru_cache(maxsize=256)
    def cached(layouts: Layouts, *options: Hashable) -> str:
        return build({name: Operand(shape, strides, dtype) for name, shape, strides, dtype in layouts}, *options).text

    @constant_when_compiling
    def constant(layouts: Layouts, *options: Hashable) -> str:
        return cached(layouts, *options)

    def text(tensors: Mapping[str, Tensor], *options: Hashable) -> str:
        if is_observed():
            return constant(_layouts_of(tensors), *options)
        values, key = tuple(tensors.values()), (options, *tensors)
        if (found := known.get(values, key)) is None:
            known.add(values, key, found := cached(_layouts_of(tensors), *options))
        return found

    return text
