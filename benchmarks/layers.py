"""Time the expert part of a bf16 SwiGLU MoE layer against its peers: `python -m benchmarks.layers [SUITE ...]`.

The method is in docs/performance.md. Exits with 1 if a result is wrong or missing.
"""

from __future__ import annotations

import argparse
import multiprocessing
import sys
import time
import traceback
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks import table
from benchmarks.inputs import SHAPES, Inputs, error, make_calls, make_weights, reference
from benchmarks.peers import PEERS, Layer
from benchmarks.timing import capture, environment, peak_mib, replay_us, sustained_us, wall_us

CHECKED_TOKENS = 256
SUSTAINED_TOKENS = 4096  # from here on, a layer holds the card at its power limit


class Suite(NamedTuple):
    """Each of `ours` is compared with the fastest of `rivals`."""

    ours: tuple[str, ...]
    rivals: tuple[str, ...]
    tokens: tuple[int, ...]
    routings: tuple[str, ...] = ("uniform",)
    shapes: tuple[str, ...] = tuple(SHAPES)


_FASTEST = ("vllm-tuned", "ogs-3.5.1")
SUITES = {
    "speed": Suite(("ours",), _FASTEST, (1, 16, 256, 4096, 16384)),
    "between": Suite(("ours",), _FASTEST, (2, 4, 8, 64, 1024, 65536)),
    "skew": Suite(("ours",), _FASTEST, (16, 256, 4096), ("zipf", "hot")),
    "cublas": Suite(("ours",), ("bmm",), (4096, 16384)),
    "many": Suite(("ours",), _FASTEST, (256, 4096, 16384), shapes=("qwen3-next",)),
    "list": Suite(("ours-list",), ("ours",), (1, 16, 256, 4096, 16384), shapes=tuple(SHAPES)[:5]),
    "quantised": Suite(
        ("ours-fp8", "ours-int8", "ours-int4", "ours-mxfp4", "ours-mxfp4-a8"), ("ours",), (1, 16, 256, 16384)
    ),
    "fp8": Suite(("ours-fp8",), ("vllm-fp8",), (1, 16, 256, 16384)),
    "share": Suite(("ours-share",), ("vllm-share",), (16, 256, 4096, 16384), shapes=("dsv3-ep8",)),
}

Cells = dict[str, dict[tuple[int, str], list[str]]]  # by shape, and by tokens and routing: the peers to time


@torch.no_grad()
def compile_ahead(shape: str, peer: str, counts: list[int]) -> None:
    """In a process of its own. Nothing that it times is kept: the processes share the card."""
    try:
        layer = PEERS[peer].build(*make_weights(shape))
        for tokens in counts:
            layer(*PEERS[peer].native(make_calls(shape, tokens))[0])
            torch.cuda.empty_cache()
    except Exception:
        traceback.print_exc(limit=-1)


def measure(layers: dict[str, Layer], weights: list[Any], calls: list[Inputs]) -> dict[str, dict[str, float]]:
    tokens = len(calls[0][0])
    some = slice(None, None, -(-tokens // CHECKED_TOKENS))
    want, rows = reference(*weights, *(tensor[some] for tensor in calls[-1])), {}
    own = {peer: PEERS[peer].native(calls) for peer in layers}  # the graphs read these
    graphs, results = zip(*(capture(layer, own[peer]) for peer, layer in layers.items()), strict=True)
    times = sustained_us(graphs) if tokens >= SUSTAINED_TOKENS else [rested_us(graph, tokens) for graph in graphs]
    for (peer, layer), microseconds, out in zip(layers.items(), times, results, strict=True):
        rows[peer] = {"device_us": microseconds / len(calls), "peak_mib": peak_mib(layer, own[peer][0])}
        rows[peer] |= {"rel_err": error(out[some], want)} if PEERS[peer].max_error else {}
        rows[peer] |= {"wall_us": wall_us(layer, own[peer], 0.1)} if tokens == 1 else {}
    return rows


def rested_us(graph: torch.cuda.CUDAGraph, tokens: int) -> float:
    time.sleep(0.1 if tokens > 64 else 0)
    return replay_us(graph, 0.15 if tokens > 256 else 0.03)


@torch.no_grad()
def run(cells: Cells) -> Iterator[dict[str, Any]]:
    for shape, cases in cells.items():
        weights, layers = make_weights(shape), {}
        time.sleep(0.5)  # the last shape's largest case has left the card at its power limit
        for (tokens, routing), peers in sorted(cases.items()):
            try:
                layers |= {peer: PEERS[peer].build(*weights) for peer in peers if peer not in layers}
                rows = measure({peer: layers[peer] for peer in peers}, weights, make_calls(shape, tokens, routing))
            except Exception:
                traceback.print_exc(limit=-3)
                continue
            for peer, row in rows.items():
                yield {"shape": shape, "tokens": tokens, "routing": routing, "peer": peer} | row


def compile_and_run(cells: Cells, csv: Path) -> list[table.Row]:
    jobs = defaultdict(set)
    for shape, cases in cells.items():
        for (tokens, _), peers in cases.items():
            for peer in (peer for peer in peers if peer != "bmm" and tokens <= 16384):
                jobs[shape, peer].add(tokens)
    jobs = dict(sorted(jobs.items(), key=lambda job: not job[0][1].endswith(("list", "ours"))))  # the longest first
    with multiprocessing.get_context("spawn").Pool(min(multiprocessing.cpu_count(), 16)) as pool:
        pool.starmap(compile_ahead, [(*job, sorted(counts)) for job, counts in jobs.items()], chunksize=1)

    return table.write_csv(csv, run(cells), ["routing", "device_us", "wall_us", "peak_mib", "rel_err"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)} (default: speed)")
    parser.add_argument("--csv", type=Path, default=Path("layers.csv"))
    parser.add_argument("--shapes", nargs="+", choices=SHAPES)
    args = parser.parse_args()
    if unknown := set(args.suites) - SUITES.keys():
        parser.error(f"there is no suite {unknown.pop()!r}")
    if not torch.cuda.device_count():
        parser.error("this benchmark needs a GPU")
    suites, cells = [SUITES[name] for name in args.suites or ["speed"]], Cells()
    for suite in suites:
        for shape in (shape for shape in suite.shapes if shape in (args.shapes or [shape])):
            for case in ((tokens, routing) for tokens in suite.tokens for routing in suite.routings):
                peers = cells.setdefault(shape, {}).setdefault(case, [])
                peers += [peer for peer in (*suite.ours, *suite.rivals) if peer not in peers]

    rows = compile_and_run(cells, args.csv)
    wrong = [row for row in rows if row.get("rel_err", 0) > (PEERS[row["peer"]].max_error or 0)]
    missing = sum(len(peers) for cases in cells.values() for peers in cases.values()) - len(rows)
    print(environment())
    for suite in suites:
        own = [
            row
            for row in rows
            if row not in wrong and row["tokens"] in suite.tokens and row["routing"] in suite.routings
        ]
        for subject in suite.ours:
            print(f"\n{subject} over {' and '.join(suite.rivals)}\n\n{table.speedups(own, subject, suite.rivals)}")
    if wrong or missing:
        print(f"\n{missing} results are missing, and these are wrong: {wrong}")
    return int(bool(wrong or missing))


if __name__ == "__main__":
    sys.exit(main())
