"""Turn the rows of `benchmarks.layers` into the Markdown tables of docs/performance.md."""

from __future__ import annotations

from collections import defaultdict
from statistics import geometric_mean
from typing import Any


def markdown(rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]])


def summarise(rows: list[dict[str, Any]]) -> str:
    times: dict[tuple[str, int], dict[str, float]] = defaultdict(dict)
    for row in rows:
        if row.get("device_us"):
            times[row["shape"], row["tokens"]][row["peer"]] = row["device_us"]
    speedups = {}
    for cell, by_peer in times.items():
        rivals = [time for peer, time in by_peer.items() if peer not in ("ours", "bmm")]
        if rivals and "ours" in by_peer:
            speedups[cell] = min(rivals) / by_peer["ours"]
    if not speedups:
        return "No case has a device time both for ours and for a peer."

    shapes, counts = list(dict.fromkeys(shape for shape, _ in speedups)), sorted({tokens for _, tokens in speedups})
    table = [["Tokens", *shapes, "Geometric mean"]]
    for tokens in counts:
        cells = [(shape, tokens) for shape in shapes]
        shown = [f"{speedups[cell]:.2f}x ({times[cell]['ours']:,.0f} us)" if cell in speedups else "" for cell in cells]
        table.append([f"{tokens:,}", *shown, f"**{geometric_mean(speedups[c] for c in cells if c in speedups):.2f}x**"])
    overall = f"Geometric mean {geometric_mean(speedups.values()):.2f}x; lowest cell {min(speedups.values()):.2f}x."
    return f"{markdown(table)}\n\n{overall}"
