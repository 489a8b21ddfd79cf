"""Holds the functions that execute eagerly while Dynamo traces a block, so that plans can be made in a full graph.

They take and return only constants, and so cause no graph break under `fullgraph=True`. A `State` is passed by its key,
and a result is returned as the name of an attribute of `State.shelf`.
"""

from __future__ import annotations

import operator
import types
from typing import Any

import torch

from ..lowering.capture.forwards import is_ours
from ..lowering.decline import Unexamined
from ..lowering.example import CONSTANTS, Example
from ..runtime.torch_state import constant_when_compiling
from .router_fusion import prepare_router_fusion
from .state import Keywords, Values, example_of, kind_of, states

Sketch = tuple[tuple[Any, ...], ...]


def sketch(values: Values) -> Sketch:
    """Describe a forward's arguments by constants, without making Dynamo specialise on the sizes that count tokens.

    A tensor becomes (dtype, device, number of token axes, trailing sizes). Any other value becomes a tuple of itself,
    or of None if it is no constant.
    """
    sketches: list[tuple[Any, ...]] = []
    for value in values:
        if isinstance(value, torch.Tensor):
            counts_tokens = value.dim() < 2 or (not value.is_floating_point() and value.dim() < values[0].dim())
            tail = () if counts_tokens else (operator.index(value.shape[-1]),)
            sketches.append((value.dtype, value.device, value.dim() - len(tail), tail))
        else:
            sketches.append((value if isinstance(value, CONSTANTS) else None,))
    return tuple(sketches)


def one_token(values: Values, keywords: Keywords) -> Example | None:
    """Return an example call like the given one but with a single made-up token, or None if it has no token tensor."""
    return example_of(_blanks(sketch(values)), keywords)


def _blanks(sketches: Sketch) -> Values:
    """Return made-up arguments for a one-token call, from each tensor's dtype, device, token axes and trailing sizes.

    An argument that is described by a tuple of one constant becomes that constant.
    """

    def blank(dtype: torch.dtype, device: torch.device, token_axes: int, tail: tuple[int, ...]) -> torch.Tensor:
        row = torch.arange(tail[0], device=device).to(dtype) if tail else torch.zeros((), dtype=dtype, device=device)
        return row.repeat(*[1] * (token_axes + len(tail))) if token_axes else row

    return tuple(blank(*each) if len(each) > 1 else each[0] for each in sketches)


@constant_when_compiling
def prepare(key: str, sketches: Sketch, keywords: Keywords, holder: str | None, wants_router_fusion: bool) -> None:
    """Analyse a block and build its fused code for a call that Dynamo is tracing, using a made-up one-token call.

    `sketches` describe the real arguments. If `holder` names a child, that child has the experts, and only code that
    fuses the router with them is built here.
    """
    state, values = states[key], _blanks(sketches)
    module = next(iter(state.members.values()), None)
    if module is None or not any(map(torch.is_tensor, values)) or (example := example_of(values, keywords)) is None:
        return
    if wants_router_fusion:
        prepare_router_fusion(state, module, values, keywords)
    if not holder:
        kind = kind_of(module, values, keywords, example.grad)
        decline = None if kind in state.outline.kinds else state.discover(module, example)
        state.last_example = example
        if (reason := state.outline.kinds[kind]) and not isinstance(decline, Unexamined):
            note_graph(key, type(module).__name__, reason)


@constant_when_compiling
def shelve_patched(key: str, function: types.FunctionType) -> str:
    """Store a function's fused-loop patch, or None, in an attribute for Dynamo to read, and return its name.

    A function that has not been seen before is first searched for expert loops.
    """
    state = states[key]
    if (module := next(iter(state.members.values()), None)) is not None and not is_ours(function):
        state.learn_function(module, function)
    return state.shelve(state.outline.patched_functions[function] if state.outline.knows(function) else None)


@constant_when_compiling
def shelve_plans(key: str, number: int) -> str:
    """Store the numbered expert loop's fused replacements in an attribute for Dynamo to read, and return its name."""
    return states[key].shelve(states[key].outline.run(number).plans)


@constant_when_compiling
def replan(key: str, number: int) -> tuple[str, str]:
    """Analyse a class's blocks again on the last example call, when torch.compile finds no fused code that fits.

    Every distinct block is tried, since Dynamo does not say which it is tracing. Return the name of the attribute of
    `state.shelf` that lists the fused versions of expert loop `number`, and the message to show if still none fits.
    """
    state, reason = states[key], "no plan fits this block and these inputs, and none can be made during compilation"
    for member in state.distinct_members() if state.last_example else ():
        if state.last_example and (decline := state.discover(member, state.last_example)):
            reason = decline.described
    return state.shelve(state.outline.run(number).plans), reason


@constant_when_compiling
def note_graph(key: str, class_name: str, reason: str) -> None:
    """Record for `status` that torch.compile traced a block: fused if `reason` is empty, and otherwise unfused.

    If `class_name` is given, also warn that the block runs its original forward, or raise in strict mode.
    """
    states[key].compiled.add(reason)
    if class_name:
        states[key].announce(class_name, reason)
