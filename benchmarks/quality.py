"""Perplexity and size of Granite's experts in each format: `python -m benchmarks.quality [MODEL] [--cpu FORMAT...]`.

The method is in docs/quantisation.md. `--cpu` instead shows what the CPU kernels' rounding of activations changes.
Needs about 8 GiB and no GPU.
"""

from __future__ import annotations

import argparse
import gc
from collections.abc import Iterator
from pydoc_data.topics import topics
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
import transformers

import moe_compiler
from benchmarks.table import markdown
from moe_compiler.runtime import compiled
from moe_compiler.runtime.matrices import Matrices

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
    """As the GPU's 8-bit kernels round them."""
    groups = rows.float().unflatten(1, (-1, 128))
    scale = groups.abs().amax(2, keepdim=True).clamp(min=1e-30) / (448 if activations == "fp8" else 127)
    steps = (groups / scale).to(torch.float8_e4m3fn).float() if activations == "fp8" else (groups / scale).round()
    return (steps * scale).flatten(1).to(rows.dtype)


def perplexity(model: Any, windows: torch.Tensor) -> float:
    losses = [F.cross_entropy(model(ids[None], use_cache=False).logits[0, :-1], ids[1:]) for ids in windows]
    return torch.stack(losses).mean().exp().item()


def loaded(name: str, form: str, activations: str | None = None) -> tuple[Any, list[Any]]:
    """The model, and its blocks of experts."""
    gc.collect()
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    report = moe_compiler.quantize(model, form, activations=activations) if form else moe_compiler.rewrite(model)
    return model, [model.get_submodule(block.path) for block in report.fused]


def as_on_a_gpu(name: str, windows: torch.Tensor) -> Iterator[list[str]]:
    """The experts run on PyTorch's own ops in fp32, where the GPU's rounding can be put before each matmul."""
    project, values, sizes = Matrices.project, [], []
    yield ["Format", "Activations", "Perplexity", "Bytes"]
    for form, activations in FORMATS:

        def with_rounding(
            matrices: Matrices, matmul: Any, rows: torch.Tensor, groups: Any, to: str = activations
        ) -> Any:
            return project(matrices, matmul, rows if to in ("", "float") else rounded(rows, to), groups)

        model, blocks = loaded(name, form, activations)
        sizes.append(sum(parameter.nbytes for block in blocks for parameter in block.parameters()))
        with (
            mock.patch.object(Matrices, "project", with_rounding),
            mock.patch.object(compiled, "has_reader", return_value=False),
        ):
            values.append(value := perplexity(model.float(), windows))
        yield [
            form or "bf16",
            activations,
            f"{value:.3f} ({value / values[0] - 1:+.1%})",
            f"{sizes[-1] / sizes[0]:.3f}",
        ]
        del model, blocks


def on_cpu_kernels(name: str, windows: torch.Tensor, forms: list[str]) -> Iterator[list[str]]:
    """The experts run in bf16, and the rest of the model in fp32, so that its rounding does not hide the change."""
    yield ["Format", "Activations in bf16", "Rounded to 8 bits"]
    for form in forms:
        model, blocks = loaded(name, form)
        model.float()
        for block in blocks:
            block.bfloat16()
            block.register_forward_pre_hook(lambda _, inputs: tuple(map(narrowed, inputs)))
            block.register_forward_hook(lambda _, inputs, result: result.float())
        values = []
        for is_exact in (True, False):
            for block in blocks:
                block.fused_weights.train(is_exact)  # training mode never rounds
            values.append(perplexity(model, windows))
        yield [form, f"{values[0]:.3f}", f"{values[1]:.3f} ({values[1] / values[0] - 1:+.2%})"]
        del model, blocks


def narrowed(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.bfloat16() if tensor.is_floating_point() else tensor


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--cpu", nargs="+", metavar="FORMAT")
    options = parser.parse_args()
    text = "\n".join(topics[name] for name in ("execmodel", "objects", "exceptions", "formatstrings", "debugger"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    ids = tokenizer(" ".join(text.split()), return_tensors="pt").input_ids[0]
    windows = ids[: WINDOWS * LENGTH].view(WINDOWS, LENGTH)
    rows = on_cpu_kernels(options.model, windows, options.cpu) if options.cpu else as_on_a_gpu(options.model, windows)
    print(markdown(list(rows)))


if __name__ == "__main__":
    main()
