"""Describes how a tensor holds tokens if it is not `[..., features]`: as images, series or flattened sequences do."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Arrangement:
    """An arrangement says how to view a tensor as `[..., features]`, with any axis of sequences first.

    At most one field is set. With none, the tensor has that shape already, and the arrangement is false.
    """

    order: tuple[int, ...] = ()  # of its axes in that view, such as (0, 2, 3, 1) for images with channels first
    width: int = 0  # its last axis holds several tokens end to end, each of this many features
    features: tuple[int, ...] = ()  # the sizes of its last axes, which together hold one token's features

    def __bool__(self) -> bool:
        return any(self.arguments)

    @property
    def arguments(self) -> tuple[tuple[int, ...], int, tuple[int, ...]]:
        return self.order, self.width, self.features

    def fits(self, tensor: Tensor) -> bool:
        """Tell whether a tensor can be viewed in this arrangement, without a copy."""
        if self.features:
            count = len(self.features)
            is_shaped = tensor.dim() > count and tensor.shape[-count:] == self.features
            return is_shaped and is_dense(tensor.shape[-count:], tensor.stride()[-count:])
        if self.width:
            return tensor.dim() > 0 and tensor.shape[-1] % self.width == 0 < tensor.shape[-1]
        return tensor.dim() == len(self.order) if self.order else tensor.dim() > 0

    def of(self, tensor: Tensor) -> Tensor:
        """Return the view of a tensor as `[..., features]`."""
        return as_tokens(tensor, *self.arguments)


def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Tell whether consecutive axes can be flattened into one without a copy."""
    axes = [(size, stride) for size, stride in zip(shape, strides, strict=True) if size > 1]
    return all(outer == size * inner for (_, outer), (size, inner) in itertools.pairwise(axes))


# These are called by a plan's graph.


def as_tokens(tensor: Tensor, order: tuple[int, ...], width: int, features: tuple[int, ...]) -> Tensor:
    """Return a tensor as `[..., features]`, given the fields of its `Arrangement`."""
    if order:
        return tensor.permute(order)
    if width:
        return tensor.unflatten(-1, (-1, width))
    return tensor.flatten(-len(features)) if features else tensor


def from_tokens(tokens: Tensor, order: tuple[int, ...], width: int, features: tuple[int, ...]) -> Tensor:
    """Undo `as_tokens`."""
    if order:
        return tokens.permute([order.index(axis) for axis in range(len(order))])
    if width:
        return tokens.flatten(-2)
    return tokens.unflatten(-1, features) if features else tokens
