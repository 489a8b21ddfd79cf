"""Example calls of a module or function: the arguments, without activations' values, and torch's active modes."""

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
from moe_compiler.lowering.ir.grouping import Grouping, evenly, groupings_of
from moe_compiler.lowering.paths import Path
from moe_compiler.lowering.size_expressions import Axes, Expression, TokenCount, apply

CONSTANTS = (type(None), bool, int, float, str, torch.dtype, torch.device)
SMALL_WIDTH = 128  # a floating argument no wider than this may hold routing weights, so it gets values

Growth = tuple[Axes, ...]  # for each size of a value, the token axes that it scales with; empty if none scales


@dataclass(frozen=True)
class Held:
    """A placeholder for an argument that is the block's module or something the module holds, named by its path."""

    path: Path


def parameter_names(forward: Callable[..., Any]) -> tuple[str, ...]:
    """Return the names of a function's parameters that may be passed by position, except the first (`self`)."""
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    return tuple(p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))


def bind(
    names: Sequence[str], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], tuple[str, ...]]:
    """Normalise a call's arguments into one tuple of values, and the keywords of the last of those values.

    `names` are the positional parameters. Equivalent calls give equal results: keyword arguments become positional
    where they can, and the rest are sorted.
    """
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
    """Return the dtype that autocast converts to on the device, or None if autocast is off there."""
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def sizes_of(value: Any) -> tuple[int, ...]:
    """Return the sizes that a value holds: a tensor's shape, a single integer, or a tuple of integers.

    Any other value gives an empty tuple.
    """
    if isinstance(value, torch.Tensor):
        return tuple(value.shape)
    sizes = tuple(value) if type(value) in (tuple, torch.Size) else (value,)
    return sizes if all(type(size) is int for size in sizes) else ()


def _laid_out_like(tensor: torch.Tensor, sizes: Sequence[int]) -> torch.Tensor:
    """Return a meta tensor of the given sizes, with the dtype of `tensor` and its order of axes in memory."""
    order = list(range(len(sizes)))
    if tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_contiguous() and all(tensor.stride()):
        order.sort(key=tensor.stride, reverse=True)
    return torch.empty_permuted(sizes, order, dtype=tensor.dtype, device="meta")


def without_activations(tensor: torch.Tensor) -> torch.Tensor:
    """Return a meta tensor in place of a floating-point tensor, and a CPU copy of any other tensor.

    An integer or boolean tensor on the meta device becomes zeros.
    """
    if tensor.is_floating_point():
        return _laid_out_like(tensor, tensor.shape)
    return torch.zeros_like(tensor, device="cpu") if tensor.is_meta else tensor.to("cpu", copy=True)


@dataclass(frozen=True, eq=False)
class Example:
    """One call of a module or function, which the analysis can replay at any number of tokens.

    It holds the arguments without the values of activations, how their sizes scale with the token axes (such as batch
    and length), and the grad, autocast and inference modes.
    """

    values: tuple[Any, ...]
    keywords: tuple[str, ...]  # the names of the last values, which are passed by keyword
    device: torch.device
    counts: tuple[int, ...]  # the sizes of the token axes
    growth: tuple[Growth, ...]  # for each value
    main_index: int | None  # which value holds the tokens
    grad: bool = False
    autocast: torch.dtype | None = None
    inference: bool = False
    function: Callable[..., Any] | None = None  # the function to call, if not the module's forward
    is_graph: bool = False  # a call of another tracer's graph, whose sizes may be fixed and whose numbers are traced
    logs: frozenset[int] = frozenset()  # the ids of the lists and dicts that the code is taken only to write to
    has_lists_by_sequence: bool = False  # a list as long as the batch has an item for each sequence, and grows with it
    has_fixed_vectors: bool = False  # a vector of integers is not counts or offsets, even if it adds up as they would

    @staticmethod
    def of(
        values: tuple[Any, ...],
        keywords: tuple[str, ...],
        device: torch.device,
        grad: bool = False,
        is_graph: bool = False,
    ) -> Example:
        """Return a record of one call of a forward, for tracing it again at any number of tokens.

        It holds the arguments, without floating-point values, and torch's current modes. The tokens are taken to be the
        first floating-point tensor with at least two dimensions.
        """
        floats = (
            n for n, v in enumerate(values) if isinstance(v, torch.Tensor) and v.is_floating_point() and v.dim() > 1
        )
        main = next(floats, None)
        counts = () if main is None else tuple(values[main].shape[:-1])
        if len(counts) == 1 and not is_graph:
            counts = _axes_of_a_mask(values, counts[0]) or counts
        growth = tuple(guess_growth(value, counts) for value in values)
        example = Example(values, keywords, device, counts, growth, main, is_graph=is_graph)
        return example.map_tensors(without_activations).now(device, grad)

    def with_token_axes(self, axes: Axes) -> Example:
        """Return a copy of the example in which the tokens' argument has these token axes, that of sequences first.

        Its other axes keep their sizes. That suits images with channels first, or series of a fixed length.
        """
        shape = self.values[self.main].shape
        counts = tuple(shape[axis] for axis in axes)

        def growth_of(value: Any, old: Growth) -> Growth:
            sizes = sizes_of(value) if isinstance(value, torch.Tensor) else ()
            if not old and guess_growth(value, self.counts):  # `with_fixed_vectors` has overruled the guess
                return ()
            for places in (axes, [sorted(axes).index(axis) for axis in axes]):  # with the features' axis, or without
                is_alike = len(sizes) == len(shape) if places is axes else len(sizes) == len(axes)
                if is_alike and tuple(sizes[place] for place in places) == counts:
                    return tuple((places.index(axis),) if axis in places else () for axis in range(len(sizes)))
            return guess_growth(value, counts)

        return replace(self, counts=counts, growth=tuple(map(growth_of, self.values, self.growth)))

    def with_fixed_vectors(self) -> Example | None:
        """Return a copy in which vectors of integers do not scale with the tokens, or None if none does so now.

        Such a vector may name the experts of the whole batch, and by chance be as long as the batch, or add up to it.
        """

        def is_vector(value: Any) -> bool:
            return isinstance(value, torch.Tensor) and value.dim() == 1 and value.dtype in (torch.int32, torch.int64)

        growth = tuple(() if is_vector(value) else each for value, each in zip(self.values, self.growth, strict=True))
        is_same = growth == self.growth and not any(map(self.groupings, range(len(self.values))))
        return None if is_same else replace(self, growth=growth, has_fixed_vectors=True)

    def now(self, device: torch.device, grad: bool) -> Example:
        """Return a copy of this example call for `device` and `grad`, with the current autocast and inference modes.

        Models on the meta device are analysed as if on the CPU.
        """
        device = torch.device("cpu") if device.type == "meta" else device
        modes: Any = {"autocast": autocast_of(device), "inference": torch.is_inference_mode_enabled()}
        return replace(self, device=device, grad=grad, **modes)

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [value for value in self.values if isinstance(value, torch.Tensor)]

    @property
    def main(self) -> int:
        """The index of the argument that holds the tokens. Raises `Decline` if there is none."""
        if self.main_index is None:
            raise Decline("none of its arguments is a floating-point tensor of shape [..., tokens, hidden]")
        return self.main_index

    @property
    def tokens(self) -> int:
        return math.prod(self.counts)

    @property
    def visible_axes(self) -> list[Axes]:
        """List each group of token axes, such as (batch,) or (batch, length), that an argument's size scales with."""
        return list(dict.fromkeys(axes for growth in self.growth for axes in growth if axes))

    @property
    def token_count(self) -> Expression:
        """The number of tokens, as an expression in the sizes of the argument that holds them."""
        counts: list[Expression] = [TokenCount(axes) for axes in self.growth[self.main] if axes]
        return functools.reduce(functools.partial(apply, operator.mul), counts) if counts else 1

    @property
    def sees_sequences(self) -> bool:
        """Tell whether any argument has a dimension that scales with only one of batch size and sequence length."""
        return any(len(axes) < len(self.counts) for axes in self.visible_axes)

    def is_traced(self, index: int) -> bool:
        """Tell whether the argument at `index` becomes an input of the traced graph, rather than a constant."""
        value = self.values[index]
        is_number = bool(self.growth[index]) or (self.is_graph and type(value) in (int, float))
        return isinstance(value, torch.Tensor) or is_number or bool(self.groupings(index))

    def is_as_long_as_the_batch(self, value: Any) -> bool:
        return type(value) in (list, tuple) and (len(value),) == self.counts[:1]

    def groupings(self, index: int) -> list[Grouping]:
        """List the ways in which the argument at `index` may divide flattened tokens among experts, as counts do."""
        is_possible = len(self.counts) == 1 and not (self.growth[index] or self.is_graph or self.has_fixed_vectors)
        return groupings_of(self.values[index], self.tokens) if is_possible else []

    def call_arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the `(args, kwargs)` with which to make this recorded call."""
        split = len(self.values) - len(self.keywords)
        return self.values[:split], dict(zip(self.keywords, self.values[split:], strict=True))

    def map_tensors(self, function: Callable[[torch.Tensor], torch.Tensor]) -> Example:
        return replace(self, values=tuple(function(v) if isinstance(v, torch.Tensor) else v for v in self.values))

    def factors(self, index: int) -> list[tuple[int, Axes]]:
        """Return (constant, token axes) for each size of the argument at `index`: the size is the product of them all.

        For example, `batch * length * 2` gives `(2, (0, 1))`, and a fixed size of 64 gives `(64, ())`.
        """
        sizes = sizes_of(self.values[index])
        growth = self.growth[index] or [()] * len(sizes)
        return [(size // _product(self.counts, axes), axes) for size, axes in zip(sizes, growth, strict=True)]

    def resized(self, batch: int, length: int) -> Example:
        """Return a copy of the example whose arguments are resized to `batch` sequences of `length` tokens."""
        return self.with_counts(self.shape_of(batch, length))

    def shape_of(self, batch: int, length: int) -> tuple[int, ...]:
        """Return the input's shape, without its hidden dimension, for `batch` sequences of `length` tokens.

        That is `(batch * length,)` if this call's tokens are flattened, and otherwise `(batch, 1, ..., length)`.
        """
        rank = len(self.counts)
        return (batch * length,) if rank == 1 else (batch, *[1] * (rank - 2), length)

    def with_counts(self, counts: tuple[int, ...]) -> Example:
        """Return a copy of the example whose arguments are resized so that the token axes have the sizes `counts`."""
        return self._filled([self.factors(index) for index in range(len(self.values))], counts)

    def _filled(self, factors: list[list[tuple[int, Axes]]], counts: tuple[int, ...]) -> Example:
        """Return a copy of the example in which each argument that scales with the tokens is rebuilt for `counts`.

        Integer tensors repeat their given values, and counts of each expert's rows add up again. Small floating-point
        tensors, which may be routing weights, get random values unless they hold zeros. The others become meta tensors.
        """
        generator = torch.Generator().manual_seed(0)

        def make(index: int, value: Any) -> Any:
            sizes = [factor * _product(counts, axes) for factor, axes in factors[index]]
            if self.has_lists_by_sequence and self.is_as_long_as_the_batch(value):
                return type(value)(value[n % len(value)] for n in range(counts[0]))
            if grouping := self.groupings(index):
                return evenly(value, grouping[0], counts[0])
            if not self.growth[index] or not isinstance(value, torch.Tensor):
                return value if not self.growth[index] else sizes[0] if type(value) is int else type(value)(sizes)
            if not value.is_floating_point():
                given = value.flatten() if value.numel() else torch.arange(sizes[-1], device="cpu").to(value.dtype)
                return given[torch.arange(math.prod(sizes), device="cpu") % len(given)].reshape(sizes)
            if index == self.main or math.prod(factor for factor, _ in factors[index]) > SMALL_WIDTH:
                return _laid_out_like(value, sizes)
            if not value.is_meta and not value.any():
                return value.new_zeros(sizes)
            return (0.1 + torch.rand(sizes, generator=generator, device="cpu")).to(value.dtype)

        return replace(self, values=tuple(make(*each) for each in enumerate(self.values)), counts=counts)

    def refitted(self, values: tuple[Any, ...], keywords: tuple[str, ...]) -> Example | None:
        """Return an example for another call's arguments, whose token counts are read from the same axes as this one's.

        Return None if the keywords, or the number, kinds or ranks of the arguments, rule that out.
        """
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
        # Where only a product of several axes is known, the last axis of unknown size takes the remaining factor.
        for axes in sorted(filter(None, products), key=len):
            if unknown := [axis for axis in axes if len(axes) == 1 or (axis,) not in products]:
                counts[unknown[-1]] *= max(products[axes] // _product(counts, axes), 1)
        if len(products) == 1:
            counts[-1] = max(math.prod(sizes_of(values[self.main])[:-1]), 1)
        for index, value in enumerate(values):  # the call's own counts may leave rows out, or fit several groupings
            own = self.values[index]
            if self.groupings(index) and type(value) is type(own) and sizes_of(value) == sizes_of(own):
                own = own.to(value.dtype) if isinstance(own, torch.Tensor) else own
                values = (*values[:index], own, *values[index + 1 :])
        example = replace(self, values=values).map_tensors(without_activations)
        return example._filled(list(map(factors, range(len(values)))), tuple(counts))


def _product(counts: Sequence[int], axes: Axes) -> int:
    return math.prod(counts[axis] for axis in axes)


def _axes_of_a_mask(values: Sequence[Any], tokens: int) -> tuple[int, ...]:
    """Return the shape of any `[batch, length]` flags or integers that come with flattened tokens, or else `()`."""
    shapes = (value.shape for value in values if isinstance(value, torch.Tensor) and not value.is_floating_point())
    return next((tuple(shape) for shape in shapes if len(shape) == 2 and shape[0] < shape.numel() == tokens), ())


def guess_growth(value: Any, counts: tuple[int, ...]) -> Growth:
    """Guess, for each dimension of a tensor, which token axes (such as batch and length) its size scales with.

    Its leading sizes are matched against `counts`, the sizes of those axes, unless it has an attention mask's shape.
    Return an empty tuple if none match.
    """
    if not isinstance(value, torch.Tensor) or not counts or not value.dim():
        return ()
    if len(counts) == 2 and tuple(value.shape) in [(counts[0], 1, rows, counts[1]) for rows in (1, counts[1])]:
        return (0,), (), (1,) if value.shape[2] == counts[1] > 1 else (), (1,)
    if value.shape[: len(counts)] == counts:
        leading: list[Axes] = [(axis,) for axis in range(len(counts))]
    elif value.shape[0] in (math.prod(counts), counts[0]):
        leading = [tuple(range(len(counts))) if value.shape[0] == math.prod(counts) else (0,)]
    else:
        return ()
    return (*leading, *[()] * (value.dim() - len(leading)))
