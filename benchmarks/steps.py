"""The bandwidth of `permute` and `unpermute`, and the time of a first call: `python -m benchmarks.steps`."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time

import torch

import moe_compiler
from benchmarks.inputs import SHAPES, make_calls, make_weights
from benchmarks.table import markdown
from benchmarks.timing import environment, graph_us, wall_us

TOKENS = 16384


def bandwidths() -> str:
    """Each token and each row is moved once. A copy is timed outside a graph, where it is quicker."""
    source, destination = torch.randn(2, 2**28, device="cuda")
    copy = 2 * source.nbytes / wall_us(destination.copy_, [(source,)] * 16)
    table = [["Shape", "`permute`", "`unpermute`"]]
    for shape, (_, _, experts, top_k) in SHAPES.items():
        calls = make_calls(shape, TOKENS)
        back = [(*moe_compiler.permute(x, ids, experts)[:2], weights) for x, ids, weights in calls]
        times = [
            graph_us(lambda x, ids, _, experts=experts: moe_compiler.permute(x, ids, experts).rows, calls, 0.05),
            graph_us(moe_compiler.unpermute, back, 0.05),
        ]
        table.append([shape, *(f"{(1 + top_k) * calls[0][0].nbytes / us / copy:.0%} ({us:,.0f} us)" for us in times)])
    return f"A copy moves {copy / 1e6:.2f} TB/s.\n\n{markdown(table)}"


def first_calls() -> None:
    """In a process of its own: the first call of a rewritten layer, and then the first in another bucket."""
    from transformers.models.mixtral.modeling_mixtral import MixtralConfig, MixtralExperts

    hidden, inner, count, _ = SHAPES["qwen3-30b"]
    with torch.device("meta"):
        experts = MixtralExperts(MixtralConfig(hidden_size=hidden, intermediate_size=inner, num_local_experts=count))
    experts.gate_up_proj, experts.down_proj = make_weights("qwen3-30b")
    calls = [make_calls("qwen3-30b", tokens)[0] for tokens in (4096, 1)]
    moe_compiler.rewrite(experts, calls[1], strict=True)
    for call in calls:
        start = time.perf_counter()
        experts(*call).sum().item()
        print(f"{time.perf_counter() - start:.2f} s")


def main() -> None:
    print(f"{environment()}\n\n{bandwidths()}\n")
    table = [["Caches", "First call, of 4,096 tokens", "Then one token"]]
    with tempfile.TemporaryDirectory() as folder:
        caches = os.environ | {"MOE_COMPILER_CACHE": folder, "TRITON_CACHE_DIR": folder}
        for state in ("cold", "warm"):
            done = subprocess.run(
                [sys.executable, "-m", __spec__.name, "first"],
                env=caches,
                stdout=subprocess.PIPE,
                text=True,
                check=True,
            )
            table.append([state, *done.stdout.splitlines()])
    print(markdown(table))


if __name__ == "__main__":
    with torch.no_grad():
        first_calls() if sys.argv[1:] == ["first"] else main()
