"""Turn a benchmark's rows into a CSV file, and into the Markdown tables of the docs."""

from __future__ import annotations

import csv
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any

Row = dict[str, Any]
Cell = tuple[str, int, str]  # shape, tokens and routing


def markdown_row(row: list[str]) -> str:
    return f"| {' | '.join(row)} |"


def markdown(rows: list[list[str]]) -> str:
    return "\n".join(markdown_row(row) for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]])


def write_csv(path: Path, rows: Iterable[Row], columns: list[str]) -> list[Row]:
    """Each row as it comes, so that an interrupted run keeps what it has."""
    written = []
    with path.open("w", newline="", buffering=1) as file:
        table = csv.DictWriter(file, ["shape", "tokens", "peer", *columns], lineterminator="\n")
        table.writeheader()
        for row in rows:
            table.writerow({key: round(value, 4) if isinstance(value, float) else value for key, value in row.items()})
            written.append(row)
    return written


def ratios(
    rows: list[Row], subject: str, rivals: Sequence[str], column: str = "device_us"
) -> dict[Cell, tuple[float, float]]:
    """For each case: the best rival's figure over the subject's, and the subject's."""
    figures: dict[Cell, dict[str, float]] = defaultdict(dict)
    for row in rows:
        if row.get(column):
            figures[row["shape"], int(row["tokens"]), row.get("routing", "uniform")][row["peer"]] = float(row[column])
    return {
        cell: (min(by_peer[peer] for peer in rivals) / by_peer[subject], by_peer[subject])
        for cell, by_peer in figures.items()
        if {subject, *rivals} <= by_peer.keys()
    }


def speedups(rows: list[Row], subject: str, rivals: Sequence[str], column: str = "device_us") -> str:
    if not (cells := ratios(rows, subject, rivals, column)):
        return "No case has a figure both for it and for its rivals."
    shapes, unit = list(dict.fromkeys(shape for shape, *_ in cells)), "MiB" if column == "peak_mib" else "us"
    table = [["Tokens", *shapes, "Geometric mean"]]
    for routing, tokens in sorted({(routing, tokens) for _, tokens, routing in cells}):
        line = [cells.get((shape, tokens, routing)) for shape in shapes]
        shown = [f"{cell[0]:.2f}x ({cell[1]:,.0f} {unit})" if cell else "" for cell in line]
        label = f"{tokens:,}" + f", {routing}" * (routing != "uniform")
        table.append([label, *shown, f"**{geometric_mean(cell[0] for cell in line if cell):.2f}x**"])
    all_ratios = [ratio for ratio, _ in cells.values()]
    return f"{markdown(table)}\n\nGeometric mean {geometric_mean(all_ratios):.2f}x; lowest cell {min(all_ratios):.2f}x."
