"""One way to call a module or a function: its arguments, without their activations' values, and the modes in force."""

from __future__ import annotations

import functools
import inspect
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from moe_compiler.lowering.decline import Decline
from moe_compiler.lowering.paths import Path
from moe_compiler.lowering.size_expressions import Axes, Expression, TokenCount, apply

CONSTANTS = (type(None), bool, int, float, str, torch.dtype, torch.device)
SMALL_WIDTH = 128  # a floating argument no wider than this may hold routing weights, so it gets values

Growth = tuple[Axes, ...]  # for each size of a value; empty if none of them grows


@dataclass(frozen=True)
class Held:
    """An argument that is the block's module, or something that it holds."""

    path: Path


def parameter_names(forward: Callable[..., Any]) -> tuple[str, ...]:
    """The parameters after the first that may be passed by position."""
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    return tuple(p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))


def bind(
    names: Sequence[str], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], tuple[str, ...]]:
    """All values, and the keywords of the last ones. Calls that mean the same give the same."""
    if not kwargs:
        return args, ()
    rest = dict(kwargs)
    for name in names[len(args) :]:
        if name not in rest:
            break
        args = (*args, rest.pop(name))
    keywords = tuple(sorted(rest))
    return (*args, *[rest[name] for name in keywords]), keywords


def autocast_of(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def sizes_of(value: Any) -> tuple[int, ...]:
    """A tensor's shape, an integer alone, or a tuple of integers; for anything else, none."""
    if isinstance(value, torch.Tensor):
        return tuple(value.shape)
    sizes = tuple(value) if type(value) in (tuple, torch.Size) else (value,)
    return sizes if all(type(size) is int for size in sizes) else ()


def _laid_out_like(tensor: torch.Tensor, sizes: Sequence[int]) -> torch.Tensor:
    """A tensor without values, whose axes have the same order in memory."""
    order = list(range(len(sizes)))
    if tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_contiguous() and all(tensor.stride()):
        order.sort(key=tensor.stride, reverse=True)
    return torch.empty_permuted(sizes, order, dtype=tensor.dtype, device="meta")


def without_activations(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_floating_point():
        return _laid_out_like(tensor, tensor.shape)
    return torch.zeros_like(tensor, device="cpu") if tensor.is_meta else tensor.to("cpu", copy=True)


@dataclass(frozen=True, eq=False)
class Example:
    values: tuple[Any, ...]
    keywords: tuple[str, ...]
    device: torch.device
    counts: tuple[int, ...]  # the sizes of the token axes
    growth: tuple[Growth, ...]  # for each value
    main_index: int | None  # which value holds the tokens
    grad: bool = False
    autocast: torch.dtype | None = None
    inference: bool = False
    function: Callable[..., Any] | None = None  # what takes the values, if not the module's forward
    is_graph: bool = False  # another tracer's graph: its sizes may be fixed, and its numbers are inputs like tensors

    @staticmethod
    def of(values: tuple[Any, ...], keywords: tuple[str, ...], device: torch.device, grad: bool = False) -> Example:
        """A call of a forward. Its tokens are taken to be the first floating tensor with an axis for them."""
        floats = (
            n for n, v in enumerate(values) if isinstance(v, torch.Tensor) and v.is_floating_point() and v.dim() > 1
        )
        main = next(floats, None)
        counts = () if main is None else tuple(values[main].shape[:-1])
        growth = tuple(guess_growth(value, counts) for value in values)
        return (
            Example(values, keywords, device, counts, growth, main).map_tensors(without_activations).now(device, grad)
        )

    def now(self, device: torch.device, grad: bool) -> Example:
        """Under the modes that are in force. Models on the meta device are analysed as if on the CPU."""
        device = torch.device("cpu") if device.type == "meta" else device
        modes: Any = {"autocast": autocast_of(device), "inference": torch.is_inference_mode_enabled()}
        return replace(self, device=device, grad=grad, **modes)

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [value for value in self.values if isinstance(value, torch.Tensor)]

    @property
    def main(self) -> int:
        if self.main_index is None:
            raise Decline("none of its arguments is a floating-point tensor of shape [..., tokens, hidden]")
        return self.main_index

    @property
    def tokens(self) -> int:
        return math.prod(self.counts)

    @property
    def visible_axes(self) -> list[Axes]:
        """List the products of token axes that the arguments' sizes show."""
        return list(dict.fromkeys(axes for growth in self.growth for axes in growth if axes))

    @property
    def token_count(self) -> Expression:
        """Express the number of tokens in the sizes of the argument that holds them."""
        counts: list[Expression] = [TokenCount(axes) for axes in self.growth[self.main] if axes]
        return functools.reduce(functools.partial(apply, operator.mul), counts) if counts else 1

    @property
    def sees_sequences(self) -> bool:
        """Tell whether any size shows the batch apart from the length."""
        return any(len(axes) < len(self.counts) for axes in self.visible_axes)

    def is_traced(self, index: int) -> bool:
        value = self.values[index]
        is_number = bool(self.growth[index]) or (self.is_graph and type(value) in (int, float))
        return isinstance(value, torch.Tensor) or is_number

    def call_arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        split = len(self.values) - len(self.keywords)
        return self.values[:split], dict(zip(self.keywords, self.values[split:], strict=True))

    def map_tensors(self, function: Callable[[torch.Tensor], torch.Tensor]) -> Example:
        return replace(self, values=tuple(function(v) if isinstance(v, torch.Tensor) else v for v in self.values))

    def factors(self, index: int) -> list[tuple[int, Axes]]:
        """Each size of a value, as a constant times the product of some token axes."""
        sizes = sizes_of(self.values[index])
        growth = self.growth[index] or [()] * len(sizes)
        return [(size // _product(self.counts, axes), axes) for size, axes in zip(sizes, growth, strict=True)]

    def resized(self, batch: int, length: int) -> Example:
        """The same call for `batch` sequences of `length` tokens."""
        return self.with_counts(self.shape_of(batch, length))

    def shape_of(self, batch: int, length: int) -> tuple[int, ...]:
        """Return the sizes of the token axes for `batch` sequences of `length` tokens."""
        rank = len(self.counts)
        return (batch * length,) if rank == 1 else (batch, *[1] * (rank - 2), length)

    def with_counts(self, counts: tuple[int, ...]) -> Example:
        return self._filled([self.factors(index) for index in range(len(self.values))], counts)

    def _filled(self, factors: list[list[tuple[int, Axes]]], counts: tuple[int, ...]) -> Example:
        """With each value that grows made anew at these sizes. Integers repeat the given ones."""
        generator = torch.Generator().manual_seed(0)

        def make(index: int, value: Any) -> Any:
            sizes = [factor * _product(counts, axes) for factor, axes in factors[index]]
            if not self.growth[index] or not isinstance(value, torch.Tensor):
                return value if not self.growth[index] else sizes[0] if type(value) is int else type(value)(sizes)
            if not value.is_floating_point():
                given = value.flatten() if value.numel() else torch.arange(sizes[-1], device="cpu").to(value.dtype)
                return given[torch.arange(math.prod(sizes), device="cpu") % len(given)].reshape(sizes)
            if index == self.main or math.prod(factor for factor, _ in factors[index]) > SMALL_WIDTH:
                return _laid_out_like(value, sizes)
            return (0.1 + torch.rand(sizes, generator=generator, device="cpu")).to(value.dtype)

        return replace(self, values=tuple(make(*each) for each in enumerate(self.values)), counts=counts)

    def refitted(self, values: tuple[Any, ...], keywords: tuple[str, ...]) -> Example | None:
        """This example with another call's values, whose sizes are taken to grow alike. None if they cannot."""
        if keywords != self.keywords or len(values) != len(self.values):
            return None
        products: dict[Axes, int] = {}
        for index, value in enumerate(values):
            is_alike = isinstance(value, torch.Tensor) == isinstance(self.values[index], torch.Tensor)
            if self.growth[index] and not (is_alike and len(sizes_of(value)) == len(self.growth[index])):
                return None
            for size, (factor, axes) in zip(sizes_of(value), self.factors(index), strict=False):
                if factor == 1 and axes:
                    products.setdefault(axes, size)
        products[()] = 1

        def factors(index: int) -> list[tuple[int, Axes]]:
            pairs = zip(sizes_of(values[index]), self.factors(index), strict=True) if self.growth[index] else ()
            return [(size // products[axes] if products.get(axes) else old, axes) for size, (old, axes) in pairs]

        counts = [1] * len(self.counts)
        for axes in sorted(filter(None, products), key=len):  # what a product leaves open goes to its last open axis
            if unknown := [axis for axis in axes if len(axes) == 1 or (axis,) not in products]:
                counts[unknown[-1]] *= max(products[axes] // _product(counts, axes), 1)
        if len(products) == 1:
            counts[-1] = max(math.prod(sizes_of(values[self.main])[:-1]), 1)
        example = replace(self, values=values).map_tensors(without_activations)
        return example._filled(list(map(factors, range(len(values)))), tuple(counts))


def _product(counts: Sequence[int], axes: Axes) -> int:
    return math.prod(counts[axis] for axis in axes)


def guess_growth(value: Any, counts: tuple[int, ...]) -> Growth:
    if not isinstance(value, torch.Tensor) or not counts or not value.dim():
        return ()
    if value.shape[: len(counts)] == counts:
        leading: list[Axes] = [(axis,) for axis in range(len(counts))]
    elif value.shape[0] in (math.prod(counts), counts[0]):
        leading = [tuple(range(len(counts))) if value.shape[0] == math.prod(counts) else (0,)]
    else:
        return ()
    return (*leading, *[()] * (value.dim() - len(leading)))
