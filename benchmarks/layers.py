"""Time the expert part of a bf16 SwiGLU MoE layer against its peers: `python -m benchmarks.layers`.

The method is in docs/performance.md. Exits with 1 if a result is wrong or missing.
"""

from __future__ import annotations

import argparse
import csv
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from benchmarks.peers import PEERS, Layer, Peer
from benchmarks.table import summarise
from benchmarks.timing import graph_us, wall_us

SHAPES = {  # hidden, inner, experts, top_k
    "mixtral": (4096, 14336, 8, 2),
    "qwen3-30b": (2048, 768, 128, 8),
    "olmoe": (2048, 1024, 64, 8),
    "dsv2-lite": (2048, 1408, 64, 6),
    "gpt-oss-20b": (2880, 2880, 32, 4),
    "dsv3-tp8": (7168, 256, 256, 8),
}
MAX_ERROR = 1e-2  # relative L2 against fp32
COLUMNS = ["shape", "tokens", "peer", "device_us", "wall_us", "rel_err"]

Inputs = tuple[Tensor, Tensor, Tensor]


def make_weights(shape: str) -> list[torch.nn.Parameter]:
    hidden, inner, experts, _ = SHAPES[shape]
    torch.manual_seed(0)
    sizes = [(experts, 2 * inner, hidden), (experts, hidden, inner)]
    return [
        torch.nn.Parameter(torch.empty(s, device="cuda", dtype=torch.bfloat16).normal_(std=s[2] ** -0.5)) for s in sizes
    ]


def make_calls(shape: str, tokens: int, peer: Peer) -> list[Inputs]:
    """Several routings, so that the weights come from HBM and not from L2."""
    hidden, _, experts, top_k = SHAPES[shape]
    torch.manual_seed(tokens)
    calls = []
    for _ in range(16 if tokens <= 16 else 8 if tokens <= 256 else 2):
        x = torch.randn(tokens, hidden, device="cuda", dtype=torch.bfloat16)
        logits, ids = torch.randn(tokens, experts, device="cuda").topk(top_k)
        calls.append((x, ids.to(peer.dtypes[0]), logits.softmax(-1).bfloat16().to(peer.dtypes[1])))
    return calls


def reference(w13: Tensor, w2: Tensor, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in range(len(w2)):
        token, slot = torch.where(ids == expert)
        gate, up = F.linear(x[token].float(), w13[expert].float()).chunk(2, -1)
        out.index_add_(0, token, F.linear(F.silu(gate) * up, w2[expert].float()) * weights[token, slot, None].float())
    return out


def measure(peer: Peer, layer: Layer, weights: list[Any], calls: list[Inputs]) -> dict[str, float]:
    outs, row = [layer(*calls[-1])], {}
    want = reference(*weights, *calls[-1])
    if peer.graphs:
        time.sleep(0.1)  # every timing starts from a rested card
        device_us, replayed = graph_us(layer, calls)
        row["device_us"] = round(device_us, 1)
        outs.append(replayed)
    time.sleep(0.1)
    row["wall_us"] = round(wall_us(layer, calls), 1)
    if peer.exact:
        errors = [((out - want).norm() / want.norm()).nan_to_num(float("inf")).item() for out in outs]
        row["rel_err"] = round(max(errors), 4)
    return row


@torch.no_grad()
def work(args: argparse.Namespace) -> None:
    """In a process of its own, print a JSON row for each case of one peer; or only fill the compile caches."""
    peer = PEERS[args.peers[0]]
    for shape in args.shapes:
        weights = make_weights(shape)
        layer = peer.build(*weights)
        for tokens in sorted(args.tokens, reverse=True):
            calls = make_calls(shape, tokens, peer)
            if args.worker == "compile":
                layer(*calls[0])
                torch.cuda.empty_cache()
            else:
                row = {"shape": shape, "tokens": tokens, "peer": args.peers[0]} | measure(peer, layer, weights, calls)
                print(json.dumps(row), flush=True)


def spawn(args: argparse.Namespace, job: str, peer: str, shapes: list[str]) -> list[dict[str, Any]]:
    command = [sys.executable, "-m", "benchmarks.layers", "--worker", job, "--peers", peer, "--shapes", *shapes]
    environment = os.environ | {"PEERS_SITE": str(args.site.resolve())}
    done = subprocess.run(
        [*command, "--tokens", *map(str, args.tokens)], env=environment, stdout=subprocess.PIPE, text=True
    )
    return [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]


def drive(args: argparse.Namespace) -> int:
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 12)) as pool:
        for peer in (peer for peer in args.peers if peer.startswith(("ours", "vllm", "ogs"))):
            for shape in args.shapes:
                pool.submit(spawn, args, "compile", peer, [shape])
    rows = [row for peer in args.peers for row in spawn(args, "time", peer, args.shapes)]
    with args.csv.open("w", newline="") as file:
        table = csv.DictWriter(file, COLUMNS, lineterminator="\n")
        table.writeheader()
        table.writerows(rows)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}\n")
    wrong = [row for row in rows if row.get("rel_err", 0) > MAX_ERROR]
    missing = len(args.peers) * len(args.shapes) * len(args.tokens) - len(rows)
    print(summarise([row for row in rows if row not in wrong]))
    if wrong or missing:
        print(f"\n{missing} results are missing, and these are wrong: {wrong}")
    return int(bool(wrong or missing))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--site", type=Path, default=Path(".peers/site"), help="what fetch_peers.sh unpacked")
    parser.add_argument("--csv", type=Path, default=Path("layers.csv"))
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=["ours", "vllm-tuned", "ogs-3.5.1"])
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 16, 256, 4096, 16384])
    parser.add_argument("--worker", choices=["compile", "time"], help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    if args.worker:
        work(args)
        return 0
    if any(peer.startswith(("vllm", "ogs")) for peer in args.peers) and not args.site.is_dir():
        parser.error(f"{args.site} is missing: run benchmarks/fetch_peers.sh")
    return drive(args)


if __name__ == "__main__":
    sys.exit(main())
