"""Defines the report that `rewrite` and `explain` return."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from . import migrations


@dataclass(frozen=True)
class FusedBlock:
    """A report's entry for an MoE block that fuses: its path in the model, its sizes and its activation."""

    path: str  # as in `model.get_submodule`; empty for the model itself
    experts: int
    top_k: int
    hidden: int
    inner: int
    dtype: str
    activation: str
    eval_only: bool  # in training mode it runs the original forward, as with dropout in the experts
    format: str | None  # the weight format, if the experts are quantised
    bytes: int = field(compare=False)  # the total size of the experts' weights
    training_only: bool = False  # in eval mode it runs the original forward

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(migrations.with_format_and_bytes(state))


@dataclass(frozen=True)
class DeclinedBlock:
    """A report's entry for an MoE block that is left as it is, with the reason and the user's line that caused it."""

    path: str
    reason: str
    source: str | None  # "file:line: code"


@dataclass(frozen=True)
class WaitingBlock:
    """A report's entry for an MoE block whose inputs could not be made up, and which is analysed at its first call."""

    path: str


Block = TypeVar("Block", FusedBlock, DeclinedBlock, WaitingBlock)
WAITS = "waits for its first call, since its inputs could not be made up; pass example_inputs to analyse it now"


@dataclass(frozen=True, repr=False)
class Report:
    """The MoE blocks of a model that fuse, are declined, or wait for their first call. It prints as a table."""

    fused: list[FusedBlock]
    declined: list[DeclinedBlock]
    waiting: list[WaitingBlock] = field(default_factory=list)
    lacked_inputs = False  # some module could not be run on made-up inputs

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(migrations.with_waiting_blocks(state))

    def __repr__(self) -> str:
        return self.table(with_sizes=any(block.format for block in self.fused))

    def table(self, with_sizes: bool) -> str:
        """Format the report as text. `with_sizes` adds each block's weight format and bytes, and the total bytes."""
        total = len(self.fused) + len(self.declined) + len(self.waiting)
        if not total:
            hint = " If the model has one, pass example_inputs." if self.lacked_inputs else ""
            return "No MoE block found." + hint
        lines = [f"{len(self.fused)} of {total} MoE block{'s' if total > 1 else ''} fused"]
        if self.waiting:
            lines[0] += f", {len(self.waiting)} waiting"
        rows = [
            (
                paths,
                *map(str, (b.experts, b.top_k, b.hidden, b.inner, b.dtype)),
                *([b.format or "-", in_units(b.bytes)] if with_sizes else []),
                b.activation + (" (eval only)" if b.eval_only else " (training only)" if b.training_only else ""),
            )
            for paths, b in folded(self.fused)
        ]
        if rows:
            sizes = ["format", "bytes"] if with_sizes else []
            rows.insert(0, ("block", "experts", "top-k", "hidden", "inner", "dtype", *sizes, "activation"))
            widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
            lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
            if with_sizes:
                lines.append(f"the experts take {in_units(sum(block.bytes for block in self.fused))}")
        for paths, block in folded(self.declined):
            lines.append(f"{paths} declined: {block.reason}")
            if block.source:
                lines.append(f"    {block.source}")
        lines += [f"{paths} {WAITS}" for paths, _ in folded(self.waiting)]
        return "\n".join(lines)


class NotFusedError(RuntimeError):
    """Raised by `rewrite(strict=True)`, and by a fallback under `MOE_COMPILER_STRICT=1`. `report` says why."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report


def folded(blocks: list[Block]) -> list[tuple[str, Block]]:
    """Merge blocks that differ only in a layer number, and return (path pattern, block) for each group.

    A pattern looks like `layers.{0-23}.mlp`.
    """
    groups: dict[tuple[str, str, Block], list[int]] = defaultdict(list)
    for block in blocks:
        match = re.fullmatch(r"((?:.*?\.)??)(0|[1-9][0-9]*)(\..*|)", block.path)
        before, number, after = match.groups() if match else (block.path or "(model)", None, "")
        groups[before, after, replace(block, path="")] += [int(number)] if number else []
    return [
        (_printable(before + _ranges(numbers) + after), block) for (before, after, block), numbers in groups.items()
    ]


def in_units(count: int) -> str:
    """Format a number of bytes in decimal units, such as `1.50 GB`."""
    unit = min((len(str(count)) - 1) // 3, 4)
    return f"{count / 1000**unit:.{2 if unit else 0}f} {('B', 'kB', 'MB', 'GB', 'TB')[unit]}"


def _ranges(numbers: list[int]) -> str:
    """Format layer numbers as ranges, such as `{0-3,7}`. A single number gets no braces."""
    starts, ends = ([n for n in sorted(numbers) if n + step not in numbers] for step in (-1, 1))
    text = ",".join(str(start) if start == end else f"{start}-{end}" for start, end in zip(starts, ends, strict=True))
    return f"{{{text}}}" if len(numbers) > 1 else text


def _printable(text: str) -> str:
    return text if text.isprintable() else repr(text)
