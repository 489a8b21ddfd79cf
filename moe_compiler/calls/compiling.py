"""Holds the functions that execute eagerly while Dynamo traces a block, so that plans can be made in a full graph.

They take and return only constants, and so cause no graph break under `fullgraph=True`. A `State` is passed by its key,
and a result is returned as the name of an attribute of `State.shelf`.
"""

from __future__ import annotations

import types

from torch import nn

from ..lowering.decline import Unexamined
from ..lowering.marks import is_ours
from ..lowering.paths import resolve
from ..lowering.plan.block import Plan
from ..ops.one_choice import trains_dense
from ..runtime.torch_state import constant_when_compiling, may_break_graph
from .keys import Keywords, Shapes, Sketch, example_of, key_of, one_token, why_not_now, with_whole_lists
from .plans import hooked_layers
from .state import states


@constant_when_compiling
def prepare(key: str, sketches: Sketch, shapes: Shapes, keywords: Keywords, fuse_router: bool) -> None:
    """Analyse a block for a call that Dynamo is tracing, using a made-up call of one token.

    `sketches` and `shapes` describe the real arguments.
    """
    state, values = states[key], with_whole_lists(one_token(sketches), shapes)
    module = next(iter(state.members.values()), None)
    if module is None or why_not_now(values) or (example := example_of(values, keywords)) is None:
        return
    decline = state.plans.prepare(module, values, keywords, fuse_router)
    reason = state.plans.refusals.get(key_of("loop", module, values, keywords))
    if reason is not None:  # it is None if a child has the experts
        state.plans.last_example = example
    if reason == "":
        reason = state.plans.why_graph_misses(module, values, keywords, shapes)
    may_run_no_experts = isinstance(decline, Unexamined) and state.plans.outline.loops
    if reason and not may_run_no_experts and not state.plans.calls_a_block:
        note_graph(key, type(module).__name__, reason)


@constant_when_compiling
def shelve_patched(key: str, function: types.FunctionType) -> str:
    """Store a function's fused-loop patch, or None, in an attribute for Dynamo to read, and return its name.

    A function that has not been seen before is first searched for expert loops.
    """
    state = states[key]
    if (module := next(iter(state.members.values()), None)) is not None and not is_ours(function):
        state.plans.learn_function(module, function)
    outline = state.plans.outline
    return state.shelve(outline.patched_functions[function] if outline.knows(function) else None)


@constant_when_compiling
def shelve_plans(key: str, number: int) -> str:
    """Store the numbered expert loop's fused replacements in an attribute for Dynamo to read, and return its name."""
    return states[key].shelve(states[key].plans.outline.loop(number).plans)


@constant_when_compiling
def has_hooked_layers(key: str, number: int) -> bool:
    """Tell whether diffusers' hooks offload or cast the weights in the numbered expert loop of any of the blocks."""
    loop = states[key].plans.outline.loop(number)
    return any(hooked_layers(member, loop) for member in states[key].members.values())


@constant_when_compiling
def trains_between_graphs(key: str, number: int) -> bool:
    """Tell whether the numbered expert loop should run eagerly, at a graph break, in a call with gradients.

    That is so where the whole batch chooses a few experts. The user's loop breaks the graph too, and one graph would
    need the parameters of all experts. Only speed depends on the answer, so Dynamo need not guard it.
    """
    plans, members = states[key].plans.outline.loop(number).plain_plans, states[key].members.values()
    return any(trains_dense(member, plan) for plan in plans for member in members) and may_break_graph()


@constant_when_compiling
def trains_eagerly(key: str) -> bool:
    """Tell whether a block's whole forward should run eagerly, at a graph break, in a call with gradients.

    That is so if its loop would, and all its other parameters are fewer than one expert's. What is left to compile is
    then a router, whose own graph would cost the host more than it saves.
    """
    state = states[key]
    plans = [plan for loop in state.plans.outline.loops.values() for plan in loop.plain_plans]
    pairs = ((member, plan) for plan in plans for member in state.members.values())
    return any(trains_dense(*pair) and _has_little_else(*pair) for pair in pairs) and may_break_graph()


def _has_little_else(module: nn.Module, plan: Plan) -> bool:
    """Tell whether a block has fewer parameters outside its experts than in one of them."""
    experts = sum(resolve(module, path).numel() for path in plan.tensors)
    return sum(each.numel() for each in module.parameters()) - experts < experts / plan.spec.experts


@constant_when_compiling
def replan(key: str, number: int) -> tuple[str, str]:
    """Analyse a class's blocks again on the last example call, when torch.compile finds no fused code that fits.

    Every distinct block is tried, since Dynamo does not say which it is tracing. Return the name of the attribute of
    `state.shelf` that lists the fused versions of expert loop `number`, and the message to show if still none fits.
    """
    state, reason = states[key], "no plan fits this block and these inputs, and none can be made during compilation"
    for member in state.distinct_members():
        if (example := state.plans.last_example) and (decline := state.plans.find_loop(member, example)):
            reason = decline.described
    return state.shelve(state.plans.outline.loop(number).plans), reason


@constant_when_compiling
def note_graph(key: str, class_name: str, reason: str) -> None:
    """Record for `status` that torch.compile traced a block: fused if `reason` is empty, and otherwise unfused.

    If `class_name` is given, also warn that the block runs its original forward, or raise in strict mode.
    """
    states[key].compiled.add(reason)
    if class_name:
        states[key].announce(class_name, reason)
