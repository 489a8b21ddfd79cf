"""Time quantised MoE layers against other projects' kernels: `python -m benchmarks.quantized_layers [SUITE ...]`.

Each peer has a process of its own. Those of a suite compile at once, and then take the GPU in turn, so a suite on three
shapes needs most of 80 GB. The method is in docs/performance.md. Exits with 1 if a result is wrong or missing.
"""

from __future__ import annotations

import argparse
import multiprocessing
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton

from benchmarks import table
from benchmarks.inputs import ALL_SHAPES, Inputs, error, make_calls, make_weights, reference
from benchmarks.peers import VLLM_DTYPES, Layer, Peer, ours, site
from benchmarks.quantized.deepgemm import deepgemm_fp8, mega
from benchmarks.quantized.humming import humming
from benchmarks.quantized.marlin import marlin
from benchmarks.quantized.ogs import ogs_mxfp4
from benchmarks.quantized.weights import round_in_place
from benchmarks.timing import environment, graph_us, wall_us
from tests.support.cards import run_as

CHECKED_TOKENS = 256
# The largest relative errors on rounded weights: with bf16 activations, with fp8 activations, and for our 4-bit
# formats, since `quantize` rounds the weights again in its own way.
BF16_ERROR, FP8_ERROR, OUR_ERROR = 0.015, 0.08, 0.3
_OGS_DTYPES = (torch.int16, torch.bfloat16)


class QuantizedPeer(NamedTuple):
    form: str  # the format that the weights are rounded to first
    peer: Peer


def _ours(form: str, max_error: float, our_format: str, **options: Any) -> QuantizedPeer:
    return QuantizedPeer(form, Peer(partial(ours, form=our_format, **options), max_error=max_error))


def _theirs(build: Any, form: str, max_error: float, **options: Any) -> QuantizedPeer:
    return QuantizedPeer(form, Peer(partial(build, form, **options), VLLM_DTYPES, max_error))


PEERS = {  # `-a8`, `fp8` and `mega` mean fp8 activations
    "ours-int4-g32": _ours("int4-g32", OUR_ERROR, "int4", group_size=32),
    "ours-int4-g128": _ours("int4-g128", OUR_ERROR, "int4", group_size=128),
    "ours-mxfp4": _ours("mxfp4", OUR_ERROR, "mxfp4"),
    "ours-mxfp4-a8": _ours("mxfp4", OUR_ERROR, "mxfp4", activations="fp8"),
    "ours-fp8": _ours("fp8", FP8_ERROR, "fp8_block"),
    "ogs-mxfp4": QuantizedPeer("mxfp4", Peer(ogs_mxfp4, _OGS_DTYPES, BF16_ERROR)),
    "ogs-mxfp4-4warps": QuantizedPeer("mxfp4", Peer(partial(ogs_mxfp4, num_warps=4), _OGS_DTYPES, BF16_ERROR)),
    "deepgemm-fp8": QuantizedPeer("fp8", Peer(deepgemm_fp8, VLLM_DTYPES, FP8_ERROR)),
    "mega-fp8": _theirs(mega, "fp8", FP8_ERROR),
    "mega-mxfp4": _theirs(mega, "mxfp4", FP8_ERROR),
}
for _form in ("int4-g32", "int4-g128", "mxfp4"):
    PEERS[f"marlin-{_form}"] = _theirs(marlin, _form, BF16_ERROR)
    PEERS[f"humming-{_form}"] = _theirs(humming, _form, BF16_ERROR)
    PEERS[f"humming-{_form}-grouped"] = _theirs(humming, _form, BF16_ERROR, grouped=True)
for _name, _form in (("humming-mxfp4-a8", "mxfp4"), ("humming-fp8", "fp8")):
    PEERS[_name] = _theirs(humming, _form, FP8_ERROR, fp8_tokens=True)
    PEERS[f"{_name}-grouped"] = _theirs(humming, _form, FP8_ERROR, fp8_tokens=True, grouped=True)

SUITES = {  # each of ours is compared with the fastest of the others
    "4-bit": (
        *("ours-int4-g32", "ours-mxfp4"),
        *("marlin-int4-g32", "marlin-mxfp4", "humming-int4-g32", "humming-mxfp4", "ogs-mxfp4"),
    ),
    "mxfp4-a8": ("ours-mxfp4-a8", "humming-mxfp4-a8"),
    "fp8": ("ours-fp8", "humming-fp8", "deepgemm-fp8", "mega-fp8"),
}

Case = tuple[table.Row, Layer, list[Inputs]]


def compile_and_check(name: str, shape: str, counts: Sequence[int]) -> Iterator[Case]:
    """Build a peer's layer, and run it at each token count. Yield a row with its error, and what is to be timed."""
    form, peer = PEERS[name]
    round_in_place(*(weights := make_weights(shape)), form)
    layer = peer.build(*weights)
    for tokens in sorted(counts, reverse=True):
        calls = peer.native(make_calls(shape, tokens))
        got = layer(*calls[0])[:CHECKED_TOKENS]
        want = reference(*weights, *(tensor[:CHECKED_TOKENS] for tensor in calls[0]))
        row = {"shape": shape, "tokens": tokens, "peer": name, "triton": triton.__version__}
        yield row | {"rel_err": error(got, want)}, layer, calls


@torch.no_grad()
def run_peer(name: str, args: argparse.Namespace, ready: Any, go: Any, turn: Any, results: Any) -> None:
    """In a process of its own, compile a peer, wait for the others, and then time it alone."""
    if args.card and name.startswith("ours"):
        run_as(args.card)
    cases: list[Case] = []
    for shape in args.shapes:
        try:
            cases.extend(compile_and_check(name, shape, args.tokens))
        except Exception:
            print(f"{name} on {shape}: {traceback.format_exc(limit=-3)}", file=sys.stderr, flush=True)
        torch.cuda.empty_cache()
    ready.set()
    go.wait()
    with turn:
        for row, layer, calls in cases:
            time.sleep(0.1)  # every timing starts from a rested GPU
            results.put(row | {"device_us": graph_us(layer, calls), "wall_us": wall_us(layer, calls, 0.05)})
            torch.cuda.empty_cache()


def run_suite(names: Sequence[str], args: argparse.Namespace) -> Iterator[table.Row]:
    """Start a process for each peer, let them time themselves once all have compiled, and yield their rows."""
    context, deadline = multiprocessing.get_context("spawn"), time.monotonic() + args.timeout
    go, turn, results = context.Event(), context.Lock(), context.SimpleQueue()
    ready = {name: context.Event() for name in names}
    workers = {
        name: context.Process(target=run_peer, args=(name, args, ready[name], go, turn, results)) for name in ready
    }
    for name, worker in workers.items():
        first = [str(args.our_triton.resolve())] if args.our_triton and name.startswith("ours") else []
        with mock.patch.object(sys, "path", first + sys.path):  # a spawned process starts with its parent's path
            worker.start()
    for name, worker in workers.items():
        while worker.is_alive() and not ready[name].is_set() and time.monotonic() < deadline:
            time.sleep(0.2)
        if not ready[name].is_set():
            print(f"{name} is dropped: it crashed, or did not compile in time", file=sys.stderr, flush=True)
            worker.kill()
    go.set()
    while any(worker.is_alive() for worker in workers.values()) or not results.empty():
        if results.empty():
            time.sleep(0.1)
        else:
            yield results.get()


def report(suites: Sequence[Sequence[str]], rows: list[table.Row], cases_per_peer: int) -> bool:
    """Print our speed over the fastest rival in each suite. Return whether every result is there, and right."""
    wrong = [row for row in rows if row["rel_err"] > PEERS[row["peer"]].peer.max_error]
    right, missing = [row for row in rows if row not in wrong], cases_per_peer * sum(map(len, suites)) - len(rows)
    for names in suites:
        rivals = [name for name in names if not name.startswith("ours")]
        for subject in (name for name in names if rivals and name not in rivals):
            print(f"\n{subject} over {', '.join(rivals)}\n\n{table.speedups(right, subject, rivals)}")
    if wrong or missing:
        print(f"\n{missing} results are missing, and these are wrong: {wrong}")
    return not wrong and not missing


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)} (default: all)")
    parser.add_argument("--peers", nargs="+", choices=PEERS, metavar="PEER", help=f"a suite of {', '.join(PEERS)}")
    parser.add_argument("--shapes", nargs="+", choices=ALL_SHAPES, default=["qwen3-30b", "gpt-oss-20b", "dsv3-tp8"])
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 16, 256, 4096])
    parser.add_argument("--timeout", type=float, default=200, help="seconds in which a suite's peers must compile")
    parser.add_argument("--our-triton", type=Path, help="a folder with another release of Triton, for ours alone")
    parser.add_argument("--card", help="an older GPU, such as sm_89, whose kernels ours are to be")
    parser.add_argument("--csv", type=Path, default=Path("quantized_layers.csv"))
    args = parser.parse_args()
    if unknown := set(args.suites) - SUITES.keys():
        parser.error(f"there is no suite {unknown.pop()!r}")
    if not torch.cuda.device_count():
        parser.error("this benchmark needs a GPU")
    if args.our_triton and not (args.our_triton / "triton").is_dir():
        parser.error(f"there is no Triton in {args.our_triton}")
    suites = [args.peers] if args.peers else []
    suites += [SUITES[name] for name in args.suites or ([] if args.peers else SUITES)]
    if not (site() / "vllm-quant").is_dir() and not all(name.startswith("ours") for names in suites for name in names):
        parser.error(f"the peers are not in {site()}; run benchmarks/fetch_quantized_peers.sh")
    results = (row for names in suites for row in run_suite(names, args))
    rows = table.write_csv(args.csv, results, ["triton", "device_us", "wall_us", "rel_err"])
    print(environment())
    return int(not report(suites, rows, len(args.shapes) * len(args.tokens)))


if __name__ == "__main__":
    sys.exit(main())
