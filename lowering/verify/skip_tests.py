"""Makes probes that show which pairs a loop counts when it tests whether to skip an expert.

That test may apply only some of the loop's mask, threshold and capacity, or rules of its own. It then changes gradients
from None to zeros, or even results, but only if all of an expert's pairs are alike. Random probes seldom have that.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from moe_compiler.lowering.capture.recorder import Override
from moe_compiler.lowering.detect.region import tensor
from moe_compiler.lowering.ir.selection import Comparison, Form, passes
from moe_compiler.lowering.replace.fusion import Fusion
from moe_compiler.lowering.verify import limits
from moe_compiler.lowering.verify.drops import DropFinder
from moe_compiler.lowering.verify.probes import Probe, Routings, in_turn


def around_skip_test(
    routings: Routings,
    finder: DropFinder,
    fusion: Fusion,
    constants: set[int],
    usual_flag: int | None,
    least_tokens: int,
) -> Iterator[Probe]:
    """Yield test routings in which an expert's pairs all fail in the same way, while other pairs pass or fail too.

    `constants` are those that the code compares integers with. `usual_flag` is the mask's value for a kept token, or
    None if there is no mask. A routing of fewer than `least_tokens` would be repeated.
    """
    region, tests, top_k = finder.runs[0].region, finder.weight_tests, routings.top_k
    if region.layout.form in (Form.LISTS, Form.CAPACITY_BUFFERS):
        return
    first, last = torch.arange(top_k), torch.arange(routings.experts - top_k, routings.experts)
    alike = Probe("tokens that are all alike", 1, torch.cat([first[:-1], last[-1:]]).repeat(2, 1))
    if (flags := limits.flags_of(region)) and (dtype := tensor(flags).dtype) != torch.bool:
        for flag in sorted(set(limits.flag_values(dtype, flags is region.ids, constants)) - {0, 1}):
            yield replace(alike, description=f"flags of {flag}", flags=limits.Filling(flag), is_usual=False)
    if usual_flag is not None:
        halves = torch.stack([first, last]).repeat_interleave(max(least_tokens, 2), 0)
        yield Probe("a mask that drops all of an expert's tokens", 1, halves, flags=in_turn([0, 1]))
    if not (region.weights and tests):
        return
    values = limits.neighbours(tests, dtype := tensor(region.weights).dtype)
    for value in values if len(tests) > 1 else ():
        yield replace(alike, description=f"routing weights that are all {value:g}", weights=in_turn([value]))
    bad, good = _failing_weight(tests, dtype, fusion), limits.passing(tests)[0]
    for columns in ([bad, good], [good, bad]):
        yield replace(alike, description="a threshold that drops some slots", weights=_by_column(columns))
    if usual_flag is not None:
        masked = replace(alike, description="a mask together with a threshold")
        yield replace(masked, weights=in_turn([bad]), flags=limits.Filling(1 - usual_flag))
        yield replace(masked, weights=in_turn([bad, good]), flags=in_turn([usual_flag, 1 - usual_flag]))


def behind_dropped_pairs(finder: DropFinder, fusion: Fusion, usual_flag: int | None) -> Iterator[Probe]:
    """Yield test routings that overfill an expert, whose first tokens fail the mask, the threshold, or both.

    They show whether the loop's test gives places to pairs that are dropped, and how many. `usual_flag` is as above.
    """
    region, tests, drops = finder.runs[0].region, finder.weight_tests, fusion.drops
    if not drops.limit or region.layout.form is Form.LISTS:
        return
    runs = [run for run in finder.runs if run.has_usual_ids and limits.overfilled(run, fusion)]
    if not (alike := [run for run in runs if (run.lifted.ids == run.lifted.ids[0]).all()]):
        return
    capacities = {run: run.capacity(drops.limit) or 0 for run in alike}
    with_room = [run for run in alike if 0 < capacities[run] < run.region.tokens - 2]  # on both sides of the capacity
    full = min(with_room or alike, key=lambda run: run.region.tokens)
    tokens, capacity = full.region.tokens, capacities[full]
    probe = Probe("dropped pairs ahead of kept ones", full.sequences, full.lifted.ids)

    def failing(count: int, bad: float, good: float) -> Override:
        return in_turn([bad] * count + [good] * (tokens - count))

    if usual_flag is not None:
        yield (masked := replace(probe, flags=failing(tokens - 1, 1 - usual_flag, usual_flag)))
    if not (region.weights and tests):
        return
    bad, good = _failing_weight(tests, tensor(region.weights).dtype, fusion), limits.passing(tests)[0]
    if usual_flag is not None:
        yield replace(masked, weights=failing(tokens - 1, bad, good))
    for count in sorted({tokens - 1, *([capacity - 1, capacity] if drops.is_late else [])}):
        if 0 < count < tokens:
            yield replace(probe, weights=failing(count, bad, good))


def _failing_weight(tests: Sequence[Comparison], dtype: torch.dtype, fusion: Fusion) -> float:
    """Return the largest routing weight that fails the block's threshold, and as many other tests as it can."""
    values = torch.tensor(limits.neighbours(tests, dtype), dtype=dtype)
    for test in filter(None, [fusion.drops.weight_test, *tests]):
        failed = values[~passes(values, *test.arguments)]
        values = failed if len(failed) else values
    return float(values.max())


def _by_column(values: Sequence[float]) -> Override:
    """Return a function that fills each row of a tensor in place with `values`, each in an equal run of columns."""

    def force(tensor: torch.Tensor) -> None:
        in_turn(values)(row := tensor.new_empty(tensor.shape[-1:]))
        tensor.copy_(row)

    return force
