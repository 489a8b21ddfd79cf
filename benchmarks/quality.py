"""Perplexity, size and CPU speed of Granite's experts in each format: `python -m benchmarks.quality [MODEL]`.

The method is in docs/quantisation.md. Needs about 8 GiB and no GPU.
"""

from __future__ import annotations

import gc
import statistics
import sys
import time
from pydoc_data.topics import topics
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
import transformers

import moe_compiler
from benchmarks.table import markdown
from moe_compiler.matrices import Matrices

MODEL = sys.argv[1] if sys.argv[1:] else "ibm-granite/granite-3.1-1b-a400m-instruct"
WINDOWS, LENGTH = 4, 1024
FORMATS = [
    ("", ""),
    ("fp8_block", "float"),
    ("fp8_block", "fp8"),
    ("int8", "float"),
    ("int8", "int8"),
    ("int4", "float"),
]


def rounded(rows: torch.Tensor, activations: str) -> torch.Tensor:
    """As the GPU's 8-bit kernels round them: a CPU uses the weights alone."""
    groups = rows.float().unflatten(1, (-1, 128))
    scale = groups.abs().amax(2, keepdim=True).clamp(min=1e-10) / (448 if activations == "fp8" else 127)
    steps = (groups / scale).to(torch.float8_e4m3fn).float() if activations == "fp8" else (groups / scale).round()
    return (steps * scale).flatten(1).to(rows.dtype)


def perplexity(model: Any, windows: torch.Tensor, activations: str) -> float:
    project = Matrices.project

    def with_rounding(matrices: Matrices, matmul: Any, rows: torch.Tensor, sizes: Any) -> Any:
        return project(matrices, matmul, rows if activations in ("", "float") else rounded(rows, activations), sizes)

    with mock.patch.object(Matrices, "project", with_rounding):
        losses = [F.cross_entropy(model(ids[None], use_cache=False).logits[0, :-1], ids[1:]) for ids in windows]
    return torch.stack(losses).mean().exp().item()


def one_token_ms(blocks: list[Any], hidden: int, experts: int, top_k: int) -> float:
    times = []
    for _ in range(12):
        weights, ids = torch.rand(1, experts).topk(top_k)
        call, start = (torch.randn(1, hidden).bfloat16(), ids, weights.bfloat16()), time.perf_counter()
        for block in blocks:
            block(*call)
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times[2:])


@torch.no_grad()
def main() -> None:
    text = "\n".join(topics[name] for name in ("execmodel", "objects", "exceptions", "formatstrings", "debugger"))
    ids = transformers.AutoTokenizer.from_pretrained(MODEL)(" ".join(text.split()), return_tensors="pt").input_ids[0]
    windows, rows = ids[: WINDOWS * LENGTH].view(WINDOWS, LENGTH), []
    for form, activations in FORMATS:
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
        report = moe_compiler.quantize(model, form, activations=activations) if form else moe_compiler.rewrite(model)
        blocks, first = [model.get_submodule(block.path) for block in report.fused], report.fused[0]
        for parameter in model.parameters():
            parameter.data = parameter.data.clone()  # out of the mapped file, and into memory
        size = sum(parameter.nbytes for block in blocks for parameter in block.parameters())
        speed = one_token_ms(blocks, first.hidden, first.experts, first.top_k)
        rows.append((form or "bf16", activations, perplexity(model.float(), windows, activations), size, speed))
        del model, blocks
        gc.collect()
    table, (*_, base, base_size, base_speed) = (
        [["Format", "Activations", "Perplexity", "Bytes", "One token on the CPU"]],
        rows[0],
    )
    for form, activations, value, size, speed in rows:
        cells = [
            f"{value:.3f} ({value / base - 1:+.1%})",
            f"{size / base_size:.3f}",
            f"{base_speed / speed:.2f}x ({speed:.0f} ms)",
        ]
        table.append([form, activations, *cells])
    print(markdown(table))


if __name__ == "__main__":
    main()
