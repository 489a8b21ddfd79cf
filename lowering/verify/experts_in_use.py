"""Finds where a loop counts its busy or idle experts, so that a rule for one such number can be probed.

That number does not grow with the tokens, so the account's other claims pass it by. It shows as a value that is the
same in any two probes with the same experts in use, and that the probe with every expert in use does not have.
"""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import CodeType
from typing import Any

from moe_compiler.lowering.capture import trace as targets
from moe_compiler.lowering.capture.library import is_user_file
from moe_compiler.lowering.capture.trace import Facts, facts
from moe_compiler.lowering.decline import Decline, SourceLine
from moe_compiler.lowering.detect.region import Region
from moe_compiler.lowering.verify.bounds import Bound, Kind
from moe_compiler.lowering.verify.drops import ProbeRun

FEW_EXPERTS = 8  # up to so many, each number in use is probed even if the loop is not seen to count them
MAX_COUNTED_EXPERTS = 64  # the time to probe each number grows with the square of this
_COUNTING_METHODS = ("count", "__len__")
_REASON = f"it counts the experts in use, and each number of them is probed only up to {MAX_COUNTED_EXPERTS} experts"

Number = tuple[Hashable, float, SourceLine | None]  # what identifies it in all traces, its value and its line


def in_use(run: ProbeRun, experts: int) -> frozenset[int]:
    """Return the experts that some token of a probe has chosen."""
    return frozenset(each for each in run.lifted.ids.unique().tolist() if 0 <= each < experts)


def is_seen_by_python(region: Region) -> bool:
    """Tell whether a traced loop hands Python a value, a size or a sequence that depends on the routing."""
    return any(about.from_values or (about.ragged and about.is_item) for about in _inlined(region))


def find_counting(
    runs: Sequence[ProbeRun], experts: int, bounds_of: Callable[[ProbeRun], list[Bound]]
) -> Decline | None:
    """Return a `Decline` with the line at which a loop counts the experts in use, or None if it is not seen to.

    The first of `runs` has every expert in use. Among the others, some must differ only in their numbers of tokens.
    """
    values: dict[Hashable, dict[ProbeRun, set[float]]] = defaultdict(lambda: defaultdict(set))
    lines: dict[Hashable, SourceLine | None] = {}
    for run in runs:
        for key, value, line in (*_traced_numbers(run.region, bounds_of(run)), *_plain_numbers(run.region)):
            values[key][run].add(value)
            lines[key] = line
    busy = {run: in_use(run, experts) for run in runs}
    for bound in (bound for run in runs for bound in bounds_of(run) if bound.largest > experts + 2):
        values.pop(bound.site, None)  # the account takes so large a number to grow with the tokens
    for key, by_run in values.items():
        by_experts: dict[frozenset[int], set[float]] = {}
        if any(by_experts.setdefault(busy[run], seen) != seen for run, seen in by_run.items()):
            continue  # it follows the tokens
        if (usual := by_run.get(runs[0])) is None and len({*map(frozenset, by_run.values())}) == 1:
            continue  # it is a constant, in code that only idle experts reach
        for chosen, seen in by_experts.items():
            if seen.difference(usual or (), {0}, chosen, (each + 1 for each in chosen)):  # nor is it an id, or its end
                return Decline(_REASON, lines[key])
    calls = (line for code in _codes_of(runs[0].region) for line in _counting_calls(code))
    line = (
        next(itertools.chain(calls, _counters_in_helpers(runs[0].region)), None)
        if is_seen_by_python(runs[0].region)
        else None
    )
    return line and Decline(_REASON, line)


def _traced_numbers(region: Region, bounds: Sequence[Bound]) -> Iterator[Number]:
    """Yield the single integers that a traced loop uses, other than to test them for zero or to loop up to them."""
    codes = {id(code): code for code in _codes_of(region)}
    for bound in bounds:
        about = facts(bound.node)
        is_one_item = bound.is_axis and isinstance(bound.role, tuple) and bound.role[1] == "index"
        if bound.elements != 1 or is_one_item or bound.role == "items":
            continue
        is_for_zero = bound.first_beyond(bound.value) <= 1 if bound.kind is Kind.COMPARISON else bound.value == 0
        if bound.kind in (Kind.COMPARISON, Kind.EQUALITY) and is_for_zero and not (bound.is_routed or bound.number):
            continue
        if bound.node.target is targets.escape and about.place.site:
            frame = about.place.site[-1]
            if frame.code in codes and _is_looped_over(codes[frame.code], frame.span):
                continue
        yield bound.site, bound.largest, about.source


def _plain_numbers(region: Region) -> Iterator[Number]:
    """Yield the untracked numbers of a loop's Python code: its lengths and sums, and its variables' last values."""
    seen, codes = region.trace.seen, _codes_of(region)
    for tally in seen.tallies:
        if tally.by in region.inlined and not _only_loops_or_tests(tally.code, tally.span):
            yield (tally.code, tally.span), tally.value, SourceLine(tally.code.co_filename, tally.line)
    for code, name, value in seen.variables:
        if code in codes and not _only_tells_if_any(code, name) and (line := _line_of_use(code, name)):
            yield (code, name), value, SourceLine(code.co_filename, line)


def _inlined(region: Region) -> Iterator[Facts]:
    """Yield the facts of each node that the replaced code makes, even one that only sets the length of a loop."""
    return (about for about in map(facts, region.trace.graph.nodes) if about.call in region.inlined)


def _codes_of(region: Region) -> set[CodeType]:
    """Return the code of the user's functions that a traced loop runs through."""
    sites = {id(site): site for site in (about.place.site for about in _inlined(region))}
    wanted = {frame.code for site in sites.values() for frame in site}
    return {code for code in region.trace.seen.codes if id(code) in wanted and is_user_file(code.co_filename)}


@functools.lru_cache(maxsize=256)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(code) if each.opname not in ("PRECALL", "EXTENDED_ARG", "TO_BOOL")]


def _after(code: CodeType, span: Any) -> list[dis.Instruction]:
    """Return the instructions that follow the call at `span`, which is a position, or on Python 3.10 an offset."""
    instructions = _instructions(code)
    for index, each in enumerate(instructions):
        if each.opname.startswith("CALL") and getattr(each, "positions", each.offset) == span:
            return instructions[index + 1 :]
    return []


@functools.lru_cache(maxsize=256)
def _is_looped_over(code: CodeType, span: Any) -> bool:
    return any(each.opname == "GET_ITER" for each in _after(code, span)[:1])


@functools.lru_cache(maxsize=256)
def _only_loops_or_tests(code: CodeType, span: Any) -> bool:
    """Tell whether the result of a call is only tested for zero, or looped to, as in `for i in range(len(hit))`."""
    if len(following := _after(code, span)) < 2:
        return False
    first, second = following[:2]
    if first.opname.startswith("CALL"):
        loaded = [each.argval for each in _instructions(code)[: -len(following)] if each.opname == "LOAD_GLOBAL"]
        return second.opname == "GET_ITER" and loaded[-2:] == ["range", "len"]
    return _tests_for_zero(first, second)


def _tests_for_zero(first: dis.Instruction, second: dis.Instruction) -> bool:
    """Tell whether two instructions only test the number before them for zero."""
    return first.opname.startswith(("POP_JUMP", "UNARY_NOT")) or (_loads(first, 0) and second.opname == "COMPARE_OP")


def _adds_one(first: dis.Instruction, second: dis.Instruction) -> bool:
    return _loads(first, 1) and (second.opname == "INPLACE_ADD" or second.argrepr == "+=")


def _loads(instruction: dis.Instruction, number: int) -> bool:
    return instruction.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and instruction.argval == number


@functools.lru_cache(maxsize=1024)
def _only_tells_if_any(code: CodeType, name: str) -> bool:
    """Tell whether a local variable starts at 0, grows only by `+= 1`, and is only tested for zero."""
    steps = _instructions(code)
    uses = {index for index, each in enumerate(steps) if _names(each, name)}
    for index in sorted(uses):
        step, following = steps[index], steps[index + 1 : index + 4]
        if step.opname.startswith("STORE_FAST") and step.argval == name and _loads(steps[index - 1], 0):
            uses.remove(index)
        elif step.opname.startswith("LOAD_FAST") and step.argval == name and len(following) == 3:
            one, addition, store = following
            if _adds_one(one, addition) and store.argval == name:
                uses -= {index, index + 3}
            elif _tests_for_zero(*following[:2]):
                uses.remove(index)
    return not uses and name not in inspect.getargs(code).args


@functools.lru_cache(maxsize=1024)
def _line_of_use(code: CodeType, name: str) -> int | None:
    """Return the last line that reads a variable, or None if only the loops whose index it is read it.

    Inside its loop, an index takes all of its values in the probe with every expert in use.
    """
    instructions, bodies = _instructions(code), []
    for index, each in enumerate(instructions):
        if each.opname == "FOR_ITER":
            for target in instructions[index + 1 :]:
                if not target.opname.startswith(("STORE_", "UNPACK_")):
                    break
                if _names(target, name):
                    bodies.append(range(each.offset, each.argval))
    reads = [each.offset for each in instructions if "LOAD_" in each.opname and _names(each, name)]
    reads = [offset for offset in reads if not any(offset in body for body in bodies)]
    return _line_at(code, reads[-1]) if reads else None


def _names(instruction: dis.Instruction, name: str) -> bool:
    """Tell whether an instruction reads or writes a variable. Since Python 3.13, one may name two."""
    names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
    return instruction.opcode in (*dis.haslocal, *dis.hasfree) and name in names


def _counting_calls(code: CodeType) -> Iterator[SourceLine]:
    """Yield the lines with a call such as `counts.count(0)`, or a `match` on a length, which no trace holds."""
    for each in _instructions(code):
        is_method = each.opname == "LOAD_METHOD" or (each.opname == "LOAD_ATTR" and "NULL" in each.argrepr)
        if (is_method and each.argval in _COUNTING_METHODS) or each.opname == "GET_LEN":
            yield SourceLine(code.co_filename, _line_at(code, each.offset))


def _counters_in_helpers(region: Region) -> Iterator[SourceLine]:
    """Yield the lines with a `+= 1` in the user's functions that make no node, and whose variables are not seen."""
    seen = region.trace.seen
    for code in (function.__code__ for function in seen.functions.values()):
        if code not in seen.codes and is_user_file(code.co_filename):
            steps = (first for first, second in itertools.pairwise(_instructions(code)) if _adds_one(first, second))
            yield from (SourceLine(code.co_filename, _line_at(code, step.offset)) for step in steps)


def _line_at(code: CodeType, offset: int) -> int:
    return next((line for start, stop, line in code.co_lines() if line and start <= offset < stop), code.co_firstlineno)
