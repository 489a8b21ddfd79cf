"""Reads from the probes which tensors a loop leaves out of autograd's graph when an expert gets no token.

A loop that skips an idle expert leaves its gradients `None`. One that calls it on no rows, adds `0 * weight.sum()` or
stacks the weights gives zeros. Optimisers tell the two apart, so the fused block must too.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from moe_compiler.lowering.capture.fake import leaves, storage_of
from moe_compiler.lowering.capture.trace import facts, stored_tensor
from moe_compiler.lowering.decline import Decline
from moe_compiler.lowering.detect.dataflow import is_float
from moe_compiler.lowering.detect.region import tensor
from moe_compiler.lowering.ir import selection
from moe_compiler.lowering.ir.operands import Operand
from moe_compiler.lowering.ir.selection import Comparison, Form, Ranges
from moe_compiler.lowering.paths import Item, Path, dotted
from moe_compiler.lowering.replace.fusion import Drops, Fusion, Group, Skipping
from moe_compiler.lowering.verify.drops import MASK_TESTS, DropFinder, ProbeRun
from moe_compiler.lowering.verify.probes import Probe


class _History(NamedTuple):
    """Holds what one probe run's result depends on, as autograd would record it."""

    tensors: dict[Path, Node]  # each stored tensor, with a node that reads it
    layers: dict[Path, Node]  # each module that was called, with a node inside it
    storages: set[int]  # of all floating values


class _Seen(NamedTuple):
    """Holds one probe run, what its result depends on, and its ids after some pairs have been dropped."""

    run: ProbeRun
    history: _History
    ids: Any

    def busy(self, ranges: Ranges) -> set[int]:
        """Return those of the experts in `ranges` that have a token, numbered from zero."""
        return set(selection.renumbered(self.ids, ranges).unique().tolist()) - {-1}


def probes_with_idle_experts(
    finder: DropFinder, fusion: Fusion, top_k: int, are_distinct: bool
) -> Iterator[tuple[Probe, bool]]:
    """Yield test routings that leave each expert without tokens at least once, each with whether the loop must run it.

    `are_distinct` says that a token never chooses an expert twice.
    """
    form = finder.runs[0].region.layout.form
    if form in (Form.LISTS, Form.CAPACITY_BUFFERS):
        return
    everyone = [expert for start, stop in fusion.computing for expert in range(start, stop)]
    if len(spare := sorted(set(range(fusion.choices)) - set(everyone))) >= top_k:
        yield Probe("only ids that compute nothing", 2, torch.tensor([spare[:top_k]] * 6)), False
    elif not (form.has_ids and fusion.ids_in_range) and form is not Form.GROUPED:  # its counts are probed apart
        yield Probe("no expert in use", 2, torch.full((6, top_k), fusion.choices), is_usual=False), False
    if not _has_separate_tensors(fusion):
        return
    unseen = set(everyone).intersection(*(run.chosen(fusion).unique().tolist() for run in finder.runs))
    while unseen and fusion.choices > top_k:
        chosen = sorted(range(fusion.choices), key=unseen.__contains__)[:top_k]
        unseen &= set(chosen)
        yield Probe("other experts idle", 2, torch.tensor([chosen] * 6)), True
    if unseen and not are_distinct:  # there are as many slots as experts, so only repeats leave one idle
        for expert in everyone[:2]:
            yield Probe("one expert in every slot", 2, torch.full((6, top_k), expert)), False
    for group in fusion.groups if len(fusion.groups) > 1 else ():
        others = sorted(set(range(fusion.choices)) - {expert for each in group.ids for expert in range(*each)})
        if len(others) >= top_k or not are_distinct:
            yield Probe("a group of experts idle", 2, torch.tensor([(others * top_k)[:top_k]] * 6)), False


def _is_separate(operand: Operand, group: Group) -> bool:
    """Tell whether each expert of a group has a tensor of its own for an operand."""
    return operand.per_expert or group.spec.experts == 1


def _has_separate_tensors(fusion: Fusion) -> bool:
    """Tell whether some of a block's weights serve only some of its experts."""
    first, *others = fusion.groups
    return bool(others) or any(operand.per_expert for operand in first.spec.operands)


def find_skipping(finder: DropFinder, fusion: Fusion) -> tuple[Skipping | None, ...]:
    """Return, for each group, which tensors the loop leaves without a gradient (None, not zeros) for idle experts.

    The result is empty if there are no such tensors. Raises `Decline` if no rule fits all traces, and the block must
    then not train fused.
    """
    if not _has_separate_tensors(fusion) and not (fusion.ops.skip_idle and _may_leave_all_idle(finder, fusion)):
        return ()
    histories = [_history_of(run) for run in finder.runs]
    failures, with_dummy_calls = [], []
    for drops in _stages(fusion.drops, finder):
        kept = [_kept_at(drops, finder, run, fusion) for run in finder.runs]
        seen = [_Seen(*each) for each in zip(finder.runs, histories, kept, strict=True) if each[2] is not None]
        if not seen:
            continue
        try:
            rules = tuple(_skipping(seen, fusion, group, drops) for group in fusion.groups)
        except Decline as decline:
            failures.append(decline)
            continue
        if not any(rule and rule.kept_busy for rule in rules):
            return rules if any(rules) else ()
        with_dummy_calls.append(rules)  # those experts may just have been chosen, which a later stage would show
    if with_dummy_calls:
        return with_dummy_calls[0]
    raise failures[0]


def _may_leave_all_idle(finder: DropFinder, fusion: Fusion) -> bool:
    """Tell whether a call of a block may have tokens, but no pair for any expert."""
    if fusion.drops != Drops() or sum(stop - start for start, stop in fusion.computing) < fusion.choices:
        return True
    form = finder.runs[0].region.layout.form
    if form.has_ids:
        return not fusion.ids_in_range
    return form is not Form.GROUPED  # each sorted row has its expert


def _stages(drops: Drops, finder: DropFinder) -> list[Drops]:
    """List the subsets of a block's mask, weight threshold and capacity that may precede its test for an idle expert.

    The fullest comes first. The test may also compare the mask or the weights in a way of its own.
    """
    zeros = [Comparison("ne", 0)] if finder.runs[0].trusts_zeros else []
    weight_tests = [drops.weight_test, None, *zeros, *finder.weight_tests]
    mask_tests = [drops.mask_test, None, *(MASK_TESTS if drops.mask_test else ())]
    options = itertools.product(mask_tests, weight_tests, (drops.limit, None), (drops.is_late, False))
    stages = (
        replace(drops, mask_test=mask, weight_test=weight, limit=limit, is_late=is_late)
        for mask, weight, limit, is_late in options
    )
    return list(dict.fromkeys(stages))


def _kept_at(stage: Drops, finder: DropFinder, run: ProbeRun, fusion: Fusion) -> torch.Tensor | None:
    """Return a probe run's ids after the drops of `stage`, or None if they depend on values that are not known.

    A capacity that the run never computed has dropped nothing there.
    """
    is_computed = stage.limit is None or run.capacity(stage.limit) is not None
    return finder.kept(run, replace(fusion, drops=stage if is_computed else replace(stage, limit=None)))


def _skipping(seen: Sequence[_Seen], fusion: Fusion, group: Group, drops: Drops) -> Skipping | None:
    """Return which weights and inputs get no gradient when a group's experts have no tokens, or None if all get one."""
    histories, busy = [each.history for each in seen], [each.busy(group.ids) for each in seen]
    idle = [history for history, experts in zip(histories, busy, strict=True) if not experts]
    per_expert, shared, start = {}, {}, 0
    for index, operand in enumerate(group.spec.operands):
        if _is_separate(operand, group):
            per_expert[index, start] = group.tensors[start : start + group.spec.experts]
        else:
            shared[start] = index
        start += group.spec.experts if operand.per_expert else 1
    # A tensor that serves all experts is like the tensor of one expert, which is busy if any is.
    as_one = [(each.tensors, {0} if experts else set()) for each, experts in zip(histories, busy, strict=True)]
    unreached = [place for place in shared if _is_skipped([group.tensors[place]], as_one)]
    kept_busy = _kept_busy(list(per_expert.values()), idle) if len(fusion.groups) == 1 else ()
    busy = [experts or set(kept_busy) for experts in busy]

    starts, adapted = [], []
    for (index, start), paths in per_expert.items():
        if _is_skipped(paths, [(each.tensors, experts) for each, experts in zip(histories, busy, strict=True)]):
            starts.append(start)
        if all(Item("base_layer") in path for path in paths):  # LoRA runs if its layer does
            layers = [path[:-2] for path in paths]
            if _is_skipped(layers, [(each.layers, experts) for each, experts in zip(histories, busy, strict=True)]):
                adapted.append(index)
    adapted += [shared[place] for place in unreached]
    empty = [each for each in seen if not each.busy(fusion.computing)]
    edges = [each.run.region.edges for each in empty]

    def is_unused(nodes: Iterable[Node | None]) -> bool:
        storages = (storage_of(tensor(node)) for node in nodes if node)
        return bool(empty) and not any(storage in each.history.storages for storage in storages for each in empty)

    rule = Skipping(
        drops,
        tuple(starts),
        tuple(adapted),
        shared=tuple(unreached),
        tokens=is_unused(each.x for each in edges),
        weights=is_unused(node for each in edges for node in each.weights),
        others=tuple(map(is_unused, zip(*(each.run.region.extra_inputs for each in empty), strict=True))),
        kept_busy=kept_busy,
    )
    return rule if starts or adapted or rule.shared or rule.tokens or rule.weights else None


def _kept_busy(operands: Sequence[Sequence[Path]], idle: Sequence[_History]) -> tuple[int, ...]:
    """Return the experts that the loop runs to no effect when all are idle, so that its result has a history.

    `operands` has each expert's path for each operand, and `idle` the traces with no busy expert. The result is empty
    if the loop then runs all experts.
    """
    experts = list(zip(*operands, strict=True)) if idle else []
    running = [n for n, paths in enumerate(experts) if all(path in each.tensors for path in paths for each in idle)]
    return tuple(running) if len(running) < len(experts) else ()


def _is_skipped(paths: Sequence[Path], seen: Sequence[tuple[dict[Path, Node], set[int]]]) -> bool:
    """Tell whether the loop never uses an idle expert's tensor or module in `paths` (True), or always does (False).

    Raises `Decline` for anything in between.
    """
    used, skipped = dict[Path, Node](), dict[Path, None]()
    for reached, busy in seen:
        in_use = {paths[expert] for expert in busy}  # experts may be tied
        for path in paths:
            if path not in reached:
                skipped[path] = None
                if path in in_use:
                    line = next((facts(each[path]).source for each, _ in seen if path in each), None)
                    raise Decline(f"`{dotted(path)}` does not always get a gradient when its expert is chosen", line)
            elif path not in in_use:
                used.setdefault(path, reached[path])
    if used and skipped:
        path, reader = next(iter(used.items()))
        reason = f"gets a gradient while its expert is idle, but `{dotted(next(iter(skipped)))}` does not"
        if path in skipped:  # as when several ids lead to it
            reason = "gets a gradient or None by another rule than whether one id is chosen"
        raise Decline(f"`{dotted(path)}` {reason}", facts(reader).source)
    return bool(skipped)


def _history_of(run: ProbeRun) -> _History:
    """Collect the stored tensors, modules and floating values that a probe run's result depends on."""
    history = _History({}, {}, set())
    _follow(history, [run.region.out], 0)
    return history


def _follow(history: _History, results: list[Node], first_index: int) -> None:
    """Add to `history` the weights, modules and float storages that autograd would reach from the `results` nodes.

    Nodes before `first_index` in the trace are not followed.
    """
    visited, pending = set(results), list(results)
    while pending:
        about = facts(node := pending.pop())
        if is_float(node):
            history.storages.add(storage_of(tensor(node)))
        for call in about.call.chain:
            history.layers.setdefault(call.path, node)
        sources = about.reads
        if (recorded := about.repeats) and recorded.marker:
            _follow(history, leaves(recorded.result, Node), facts(recorded.marker).index)
            sources = node.all_input_nodes
        for source in sources:
            if source.target is stored_tensor:
                history.tensors.setdefault(facts(source).path or (), node)
            elif source not in visited and facts(source).index >= first_index and _carries_gradients(source):
                visited.add(source)
                pending.append(source)


def _carries_gradients(node: Node) -> bool:
    """Tell whether a node may carry a gradient: a floating value, a write or a tuple, but no integer, flag or size."""
    return is_float(node) or facts(node).value is None
