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
from torch import nn

import moe_compiler
from benchmarks.table import markdown
from moe_compiler.runtime.matrices import Matrices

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
    scale = groups.abs().amax(2, keepdim=True).clamp(min=1e-30) / (448 if activations == "fp8" else 127)
    steps = (groups / scale).to(torch.float8_e4m3fn).float() if activations == "fp8" else (groups / scale).round()
    return (steps * scale).flatten(1).to(rows.dtype)


def perplexity(model: Any, windows: torch.Tensor, activations: str) -> float:
    project = Matrices.project

    def with_rounding(matrices: Matrices, matmul: Any, rows: torch.Tensor, sizes: Any) -> Any:
        return project(matrices, matmul, rows if activations in ("", "float") else rounded(rows, activations), sizes)

    with mock.patch.object(Matrices, "project", with_rounding):
        losses = [F.cross_entropy(model(ids[None], use_cache=False).logits[0, :-1], ids[1:]) for ids in windows]
    return torch.stack(losses).mean().exp().item()


def loaded(form: str, activations: str) -> tuple[Any, list[Any]]:
    """The model, and its blocks of experts."""
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    report = moe_compiler.quantize(model, form, activations=activations) if form else moe_compiler.rewrite(model)
    return model, [model.get_submodule(block.path) for block in report.fused]


def sizes_and_times() -> tuple[dict[str, int], dict[str, float]]:
    """Bytes, and milliseconds for one token. The formats take turns, since a CPU's speed drifts."""
    config = transformers.AutoConfig.from_pretrained(MODEL)
    blocks = {form: nn.ModuleList(loaded(form, "float")[1]) for form in dict(FORMATS)}
    for parameter in blocks[""].parameters():
        parameter.data = parameter.data.clone()  # out of the mapped file, and into memory
    times: dict[str, list[float]] = {form: [] for form in blocks}
    for _ in range(30):
        weights, ids = torch.rand(1, config.num_local_experts).topk(config.num_experts_per_tok)
        call = (torch.randn(1, config.hidden_size).bfloat16(), ids, weights.bfloat16())
        for form, own in blocks.items():
            start = time.perf_counter()
            for block in own:
                block(*call)
            times[form].append(1e3 * (time.perf_counter() - start))
    sizes = {form: sum(parameter.nbytes for parameter in own.parameters()) for form, own in blocks.items()}
    return sizes, {form: statistics.median(own) for form, own in times.items()}


@torch.no_grad()
def main() -> None:
    text = "\n".join(topics[name] for name in ("execmodel", "objects", "exceptions", "formatstrings", "debugger"))
    ids = transformers.AutoTokenizer.from_pretrained(MODEL)(" ".join(text.split()), return_tensors="pt").input_ids[0]
    windows, (sizes, times), values = ids[: WINDOWS * LENGTH].view(WINDOWS, LENGTH), sizes_and_times(), []
    table = [["Format", "Activations", "Perplexity", "Bytes", "One token on the CPU"]]
    for form, activations in FORMATS:
        gc.collect()
        values.append(value := perplexity(loaded(form, activations)[0].float(), windows, activations))
        quality, size = f"{value:.3f} ({value / values[0] - 1:+.1%})", f"{sizes[form] / sizes['']:.3f}"
        speed = f"{times[''] / times[form]:.2f}x ({times[form]:.0f} ms)" if activations in ("", "float") else ""
        table.append([form or "bf16", activations, quality, size, speed])
    print(markdown(table))


if __name__ == "__main__":
    main()
