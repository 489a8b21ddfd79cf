"""Builds specs for weights that are passed by name, as in `fused_experts` and weight containers, once per layout."""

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

Layouts = tuple[tuple[str, tuple[int, ...], tuple[int, ...], torch.dtype], ...]  # name, shape, strides, dtype


def _layouts_of(tensors: Mapping[str, Tensor]) -> Layouts:
    """Return the name, shape, strides and dtype of each tensor, as plain constants.

    `operator.index` makes torch.compile specialise on these sizes, which are compiled into the kernels.
    """
    return tuple(
        (name, tuple(map(operator.index, each.shape)), tuple(map(operator.index, each.stride())), each.dtype)
        for name, each in tensors.items()
    )


def as_cached_text(build: Callable[..., BlockSpec]) -> Callable[..., str]:
    """Turn a function that builds a spec into one that returns the spec's JSON text, cached by layouts and options.

    `build` takes `Operand` layouts by name, and then options. The returned function takes tensors in place of the
    layouts.
    """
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
