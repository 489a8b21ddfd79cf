"""Time forward plus backward of the expert part of a layer against its peers: `python -m benchmarks.training`.

The method is in docs/performance.md. Exits with 1 if a gradient is wrong.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
import triton
from torch import Tensor

from benchmarks import table
from benchmarks.inputs import SHAPES, Inputs, error, make_calls, make_weights, reference
from benchmarks.peers import PEERS, Layer
from benchmarks.timing import environment, peak_mib, queued_us, wall_us

TOKENS = 8192
SONIC_WORKERS = 12


def step(layer: Layer, parameters: list[Any], d_out: Tensor, x: Tensor, ids: Tensor, weights: Tensor) -> list[Tensor]:
    out = layer(x, ids, weights)
    return [out.detach(), *torch.autograd.grad(out, [x, weights, *parameters], d_out)]


def trainable(peer: str, calls: list[Inputs]) -> list[Inputs]:
    return [
        (x.detach().requires_grad_(), ids, weights.detach().requires_grad_())
        for x, ids, weights in PEERS[peer].native(calls)
    ]


def compile_ahead(peer: str, shape: str, worker: int) -> None:
    """In a process of its own. SonicMoE's kernels serve all shapes, so its workers share out its tuner's candidates."""
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    experts, tokens = (8, 256) if worker >= len(SHAPES) else (0, TOKENS)
    layer = PEERS[peer].build(*(parameters := make_weights(shape, experts)))
    if peer == "sonic":

        def share(prune: Callable[[Any], list[Any]], arguments: Any) -> list[Any]:
            return (candidates := prune(arguments))[worker % len(candidates) :: SONIC_WORKERS]

        triton.testing.do_bench = lambda run, **_: (run(), [1.0] * 3)[1]
        modules = [module for name, module in list(sys.modules.items()) if name.startswith(("sonicmoe", "quack"))]
        for tuner in {
            each for module in modules for each in vars(module).values() if type(each).__name__ == "Autotuner"
        }:
            tuner.prune_configs = partial(share, tuner.prune_configs)
    call = trainable(peer, make_calls(shape, tokens, experts=experts))[0]
    step(layer, parameters, torch.randn_like(call[0]), *call)


def run(peers: list[str]) -> Iterator[dict[str, Any]]:
    for shape in SHAPES if peers else ():
        parameters, calls = make_weights(shape), make_calls(shape, TOKENS)
        d_out, (x, ids, weights) = torch.randn_like(calls[0][0]), calls[0]
        x, weights, *wide = (tensor.detach().float().requires_grad_() for tensor in (x, weights, *parameters))
        want = step(partial(reference, *wide), wide, d_out.float(), x, ids, weights)
        del wide
        torch.compiler.reset()
        trains = {peer: partial(step, PEERS[peer].build(*parameters), parameters, d_out) for peer in peers}
        own, rows = {peer: trainable(peer, calls) for peer in peers}, {}
        for peer, train in trains.items():
            train(*own[peer][0])  # tunes
            rows[peer] = {"shape": shape, "tokens": TOKENS, "peer": peer, "device_us": 0.0, "wall_us": 0.0}
            rows[peer]["rel_err"] = max(map(error, train(*own[peer][0]), want))
            rows[peer]["peak_mib"] = peak_mib(train, own[peer][0])
        for peer in (turns := [*peers, *reversed(peers)] * 2):  # the card's clock depends on what ran before
            time.sleep(0.1)
            rows[peer]["wall_us"] += wall_us(trains[peer], own[peer][:1], 0.1) / turns.count(peer)
            rows[peer]["device_us"] += queued_us(trains[peer], own[peer], 0.1) / turns.count(peer)
        yield from rows.values()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--csv", type=Path, default=Path("training.csv"))
    parser.add_argument(
        "--rivals", nargs="+", choices=["sonic", "hf-compiled", "hf-grouped"], default=["sonic", "hf-compiled"]
    )
    args = parser.parse_args()
    if not torch.cuda.device_count():
        parser.error("this benchmark needs a GPU")
    peers, shapes = [args.rivals[0], "ours", *args.rivals[1:]], list(SHAPES)
    jobs = [
        (peer, shapes[n % len(shapes)], n)
        for peer in peers
        for n in range(SONIC_WORKERS if peer == "sonic" else len(shapes))
    ]
    with multiprocessing.get_context("spawn").Pool(min(multiprocessing.cpu_count(), 16), maxtasksperchild=1) as pool:
        for result in [pool.apply_async(compile_ahead, job) for job in jobs]:
            result.wait()  # one that fails, as for lack of memory, is compiled later

    do_bench = triton.testing.do_bench  # SonicMoE tunes with it; this shortens that
    triton.testing.do_bench = lambda run, **options: do_bench(run, **options | {"warmup": 2, "rep": 10})
    rows = table.write_csv(
        args.csv, chain(run(peers[:2]), run(peers[2:])), ["device_us", "wall_us", "peak_mib", "rel_err"]
    )
    print(environment())
    for column in ("device_us", "wall_us", "peak_mib"):
        for rivals in {tuple(args.rivals[:1]), tuple(args.rivals)} if column == "wall_us" else [args.rivals[:1]]:
            print(f"\n{column}: {' and '.join(rivals)} over ours\n\n{table.speedups(rows, 'ours', rivals, column)}")
    if wrong := [row for row in rows if row["rel_err"] > 1e-2]:
        print(f"\nThese are wrong: {wrong}")
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main())
