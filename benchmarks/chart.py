"""Draw the docs' chart from the results of `benchmarks.layers`: `python -m benchmarks.chart layers.csv OUT.svg`."""

from __future__ import annotations

import argparse
import csv
from pathlib import Path
from statistics import geometric_mean

import matplotlib.pyplot as plt

from benchmarks.inputs import SHAPES
from benchmarks.table import ratios

RIVALS = ("vllm-tuned", "ogs-3.5.1")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", type=Path)
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    with args.csv.open() as file:
        cells = ratios([row for row in csv.DictReader(file) if row["routing"] == "uniform"], "ours", RIVALS)
    counts = sorted({tokens for _, tokens, _ in cells})

    plt.rcParams.update(
        {"svg.fonttype": "none", "svg.hashsalt": "", "axes.spines.top": False, "axes.spines.right": False}
    )
    figure, axes = plt.subplots(figsize=(8, 3.8), layout="constrained")
    for shape in SHAPES:
        own = [tokens for tokens in counts if (shape, tokens, "uniform") in cells]
        axes.plot(own, [cells[shape, tokens, "uniform"][0] for tokens in own], ".-", linewidth=0.8, label=shape)
    means = [geometric_mean(ratio for cell, (ratio, _) in cells.items() if cell[1] == tokens) for tokens in counts]
    axes.plot(counts, means, "k", linewidth=2.5, label="geometric mean")
    axes.axhline(1, color="grey", linestyle="--", linewidth=1)
    axes.set(xscale="log", xlabel="Tokens", ylabel="Speed over the faster peer")
    axes.set_xticks(counts, [f"{tokens:,}" for tokens in counts])
    axes.minorticks_off()
    axes.legend(ncols=2, frameon=False)
    figure.savefig(args.out, metadata={"Date": None})


if __name__ == "__main__":
    main()
