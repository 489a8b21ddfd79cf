"""Finds out how each module is called: from the user's example inputs, or by trying made-up ones."""

from __future__ import annotations

import functools
import inspect
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.fx import Node

from ..lowering import budget
from ..lowering.capture import capture_past_checks, collecting_rarely
from ..lowering.capture.fake import Fake, leaves
from ..lowering.capture.scalars import Scalar
from ..lowering.capture.skipped import Skipped
from ..lowering.capture.trace import tensor_of
from ..lowering.decline import CannotRun, Decline, Unexamined, declining
from ..lowering.example import CONSTANTS, Example, bind, guess_growth, parameter_names
from ..lowering.marks import original_forward
from ..lowering.paths import Path, listed_modules, resolve
from ..lowering.peft import is_adapter
from .replicas import as_before
from .structure import numbers_of_experts, takes_counts

BATCH, LENGTH = 3, 7
MAX_WIDTHS = 4


def example_for(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Example:
    """Return a record of a module call's arguments (an `Example`), to trace on the device of the module's weights."""
    values, keywords = bind(parameter_names(original_forward(type(module))), args, kwargs)
    return Example.of(values, keywords, largest_weight(module).device)


def observe(module: nn.Module, example: Example) -> tuple[dict[int, Example], Decline | None]:
    """Trace a call of the module on fake tensors, and record how the modules that could hold experts are called.

    Return the first non-empty call of each, by `id`, and the decline that ended the trace early, or None.
    """
    seen: dict[int, Example] = {}

    def observer(path: Path, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        child = resolve(module, path)
        if id(child) not in seen and could_hold_experts(child):
            given = [_outside_the_run(value) for value in (*args, *kwargs.values())]
            if all(tensor.numel() for tensor in leaves(given, torch.Tensor)):
                seen[id(child)] = example_for(
                    child, tuple(given[: len(args)]), dict(zip(kwargs, given[len(args) :], strict=True))
                )

    try:
        capture_past_checks(module, example, observer=observer)
    except Decline as decline:
        return seen, decline
    return seen, None


def with_likelier_growth(module: nn.Module, example: Example) -> Example:
    """Return the example call, with a better guess at which of its arguments' axes grow with the batch or the length.

    Shapes can mislead where two sizes are equal. So if the module fails on the resized call, other guesses are tried.
    """

    def runs(call: Example) -> bool:
        return observe(as_before(module), call.resized(BATCH, LENGTH))[1] is None

    others = list(_with_other_growth(example))
    with suppress(Decline), budget.one_block(), declining(Unexamined):
        if others and not runs(example):
            return next(filter(runs, others), example)
    return example


def _with_other_growth(example: Example) -> Iterator[Example]:
    """Yield the example with each other way in which its arguments, apart from the tokens, may scale."""
    all_axes = tuple(range(len(example.counts)))
    growth = tuple(((0,), *each[1:]) if each[:1] == (all_axes,) else each for each in example.growth)
    has_short_sequences = example.tokens == example.counts[0]  # a row for each then looks like one for each token
    if growth != example.growth and has_short_sequences and growth[example.main] == example.growth[example.main]:
        yield replace(example, growth=growth)
    for index, value in enumerate(example.values):
        if index == example.main or len(example.counts) != 2 or not isinstance(value, torch.Tensor):
            continue
        values, growths = list(example.values), list(example.growth)
        if value.shape == example.counts and value.is_floating_point():  # a condition as wide as a sequence is long
            growths[index] = (0,), ()
        elif example.tokens == 1 and value.dim() in (2, 4) and value.numel() == value.shape[-1] > 1:
            values[index] = value[..., :1]  # a mask, which the made-up call of a compiled block took for one wide row
            growths[index] = guess_growth(values[index], example.counts)
        else:
            continue
        yield replace(example, values=tuple(values), growth=tuple(growths))


def _outside_the_run(value: Any) -> Any:
    """Convert an argument that was seen during a trace into a value that can be used after the trace.

    Fake tensors and traced numbers are unwrapped, and constants are kept. Any other object belongs to the trace, and
    becomes None.
    """
    if isinstance(value, (Fake, Scalar)):
        return value.backing if isinstance(value, Fake) else value.value
    if type(value) in (tuple, list, torch.Size):
        return type(value)(map(_outside_the_run, value))
    if type(value) is dict:
        return {key: _outside_the_run(item) for key, item in value.items()}
    return value if isinstance(value, CONSTANTS) and not isinstance(value, Skipped) else None


def has_forward(module: nn.Module) -> bool:
    """Tell whether the module defines a Python forward, unlike a container or a scripted module."""
    return not isinstance(module, torch.jit.ScriptModule) and type(module).forward is not nn.Module.forward


def could_hold_experts(module: nn.Module) -> bool:
    """Tell whether a module has a forward, and at least two weight matrices or one stack of them."""
    if (
        type(module) is nn.Linear or not has_forward(module) or is_adapter(type(module))
    ):  # there are thousands of linear layers
        return False
    return sum(itertools.islice((matrix.dim() - 1 for matrix in _matrices(module)), 2)) >= 2


def _matrices(module: nn.Module) -> Iterator[torch.Tensor]:
    listed = (parameter for *_, each in listed_modules(module) for parameter in each.parameters())
    stored = itertools.chain(module.parameters(), module.buffers(), listed)
    return (tensor for tensor in stored if not nn.parameter.is_lazy(tensor) and tensor.dim() >= 2)


def largest_weight(module: nn.Module) -> torch.Tensor:
    """Return the module's largest floating weight matrix, whose dtype and device are taken to be the module's.

    If it has none, return an empty CPU tensor.
    """
    floating = (matrix for matrix in _matrices(module) if matrix.is_floating_point())
    return max(floating, key=torch.numel, default=torch.empty(0, device="cpu"))


@collecting_rarely()
def invent(module: nn.Module, parent: nn.Module | None) -> Example:
    """Make up an example call that the module accepts, by tracing guesses. Raises `CannotRun` if none works."""
    if parent and not is_near(parent, module):
        parent = None
    if parent and len(parameter_names(original_forward(type(module)))) > 1:
        for guess in _guesses(parent, None):  # only its caller knows how many experts a token gets
            seen, failure = observe(parent, guess)
            if id(module) in seen:
                with suppress(CannotRun):  # the parent may have passed on a guess that the module then refused
                    return _first_that_runs(module, [seen[id(module)]]) if failure else seen[id(module)]
                break
    return _first_that_runs(module, _guesses(module, parent))


@collecting_rarely()
def invent_conditioned(module: nn.Module, parent: nn.Module | None) -> Example:
    """Make up a call whose tokens come with one or two more floating tensors, as a diffusion model's blocks take.

    Each has a row for each token, or for each sequence. Raises `CannotRun` if no such call works.
    """
    dtype, widths = largest_weight(module).dtype, _widths(module)
    count = len(parameter_names(original_forward(type(module))))

    def guesses() -> Iterator[Example]:
        for others, width in itertools.product(range(1, min(count, 3)), widths[:2]):
            tokens = (BATCH, LENGTH, width)
            for shapes in itertools.product([tokens, *((BATCH, each) for each in widths)], repeat=others):
                values = tuple(torch.empty(shape, dtype=dtype, device="meta") for shape in (tokens, *shapes))
                if _accepts(module, len(values)):
                    yield example_for(module, values, {})

    return _first_that_runs(module, guesses())


def omits_tensors(module: nn.Module, example: Example) -> bool:
    """Tell whether a call leaves any of the forward's arguments as None, where a real call may pass a tensor."""
    args, kwargs = example.call_arguments()
    bound = inspect.signature(original_forward(type(module))).bind(module, *args, **kwargs)
    bound.apply_defaults()
    return any(value is None for value in bound.arguments.values())


def _first_that_runs(module: nn.Module, guesses: Iterable[Example]) -> Example:
    failure = CannotRun("no call could be made up for its arguments")
    refused_dtypes = []  # a model that takes token ids refuses each guess at its embedding
    for guess in guesses:
        if (dtypes := [getattr(value, "dtype", None) for value in guess.values]) in refused_dtypes:
            continue
        try:
            capture_past_checks(module, guess)
        except CannotRun as error:
            if error.is_about_dtypes:
                refused_dtypes.append(dtypes)
            if failure.source is None or (failure.may_be_inputs and not error.may_be_inputs):  # that one got further
                failure = error
            continue
        return guess
    raise failure


def _guesses(module: nn.Module, parent: nn.Module | None) -> Iterator[Example]:
    """Yield plausible calls of the module: tokens alone, or with ids and routing weights, counts, or a mask."""
    dtype, widths, accepts = largest_weight(module).dtype, _widths(module), functools.partial(_accepts, module)

    def guess(*values: Any) -> Example:
        return example_for(module, values, {})

    if takes_counts(module) and accepts(2):
        for experts, width in itertools.product(sorted(numbers_of_experts(module)), widths):
            counts = torch.arange(BATCH * LENGTH, device="cpu").remainder(experts).bincount(minlength=experts)
            yield guess(torch.empty(BATCH * LENGTH, width, dtype=dtype, device="meta"), counts)
        return
    shapes = [(BATCH, LENGTH), (BATCH * LENGTH,)]
    second = "".join(parameter_names(original_forward(type(module)))[1:2])  # this parameter's name orders the guesses
    for shape, width in itertools.product(shapes, widths if accepts(1) else ()):
        yield guess(torch.empty(*shape, width, dtype=dtype, device="meta"))
    for shape, width in itertools.product(shapes[::-1], widths if accepts(3) else ()):
        x = torch.empty(*shape, width, dtype=dtype, device="meta")
        top_k, weight_dtype = _routing_of_sibling(module, parent, x) or (2, x.dtype)
        ids, weights = (
            torch.arange(top_k, device="cpu").repeat(*shape, 1),
            x.new_empty(*shape, top_k, dtype=weight_dtype),
        )
        orders = [guess(x, ids, weights), guess(x, weights, ids)]
        yield from orders[:: -1 if re.search("weight|score|prob|gate", second) else 1]
    for shape, width in itertools.product(shapes, widths if accepts(2) else ()):
        x = torch.empty(*shape, width, dtype=dtype, device="meta")
        fill = int("mask" in second and "pad" not in second)  # so that no token is left out
        for kind in [torch.bool, torch.long] if "mask" in second else [torch.long]:
            yield guess(x, torch.full(shape, fill, dtype=kind, device="cpu"))
        yield guess(x, None)


def _widths(module: nn.Module) -> list[int]:
    """Return the sizes that the module's tokens are likeliest to have."""
    sizes = Counter(size for matrix in _matrices(module) for size in matrix.shape[-2:])
    return [width for width, _ in sizes.most_common(MAX_WIDTHS)]


def _accepts(module: nn.Module, count: int) -> bool:
    try:
        inspect.signature(original_forward(type(module))).bind(module, *[None] * count)
    except TypeError:
        return False
    return True


def _routing_of_sibling(module: nn.Module, parent: nn.Module | None, x: torch.Tensor) -> tuple[int, torch.dtype] | None:
    """Return the top-k and the routing weights' dtype of a sibling module that is a router, or None."""
    for sibling in parent.children() if parent else ():
        with suppress(Decline):
            if sibling is not module and any(parameter.dim() == 2 for parameter in sibling.parameters()):
                output = list(capture_past_checks(sibling, example_for(module, (x,), {})).graph.nodes)[-1]
                results = [tensor for tensor in map(tensor_of, leaves(output.args, Node)) if tensor is not None]
                for ids, weights in itertools.permutations(results, 2):
                    if not ids.is_floating_point() and weights.is_floating_point() and ids.shape == weights.shape:
                        return ids.shape[-1], weights.dtype
    return None


def is_near(outer: nn.Module, module: nn.Module) -> bool:
    """Tell whether an ancestor is small enough to trace, like the block or the layer around the module.

    A large model as a whole would take too long.
    """
    return _size(outer) <= 100 + 3 * _size(module)


def _size(module: nn.Module) -> int:
    return sum(1 for _ in module.modules())
