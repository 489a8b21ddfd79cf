"""Time one block on the CPU, by the wall clock: `python -m benchmarks.cpu [floats] [formats] [training] [first]`.

The block has 32 experts, top 8, hidden 1,024 and inner 512. It runs on torch's default number of threads.
"""

from __future__ import annotations

import argparse
import copy
import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import moe_compiler
from benchmarks.table import markdown
from moe_compiler.lowering.ir.formats import FORMATS, Format
from moe_compiler.quantization.store import QuantizedWeights
from moe_compiler.runtime.compiled import compiled_experts
from moe_compiler.runtime.cpu_libraries import instruction_set
from tests.corpus.idioms import LoopOverHit, Stacked

HIDDEN, INNER, EXPERTS, TOP_K = 1024, 512, 32, 8
FOOTPRINT = 2**28  # each contender goes round copies of this many bytes, so that its weights come from DRAM

Rows = Iterator[list[str]]


class StackedLoop(Stacked):
    """The layout and the loop of transformers 5."""

    def make_experts(self, hidden: int, inner: int) -> None:
        self.up = nn.Parameter(torch.randn(self.n, 2 * inner, hidden) / hidden**0.5)
        self.down = nn.Parameter(torch.randn(self.n, hidden, inner) / inner**0.5)

    def times(self, rows: Tensor, matrix: Tensor) -> Tensor:
        return F.linear(rows, matrix)

    def mix(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        out = torch.zeros_like(x)
        for expert in ids.unique():
            token, slot = torch.where(ids == expert)
            gate, up = self.times(x[token], self.up[expert]).chunk(2, -1)
            out.index_add_(0, token, self.times(F.silu(gate) * up, self.down[expert]) * weights[token, slot, None])
        return out


class TransposedLoop(StackedLoop):
    """Matrices of [inputs, outputs], as in Llama 4 and GPT-OSS."""

    def make_experts(self, hidden: int, inner: int) -> None:
        super().make_experts(hidden, inner)
        self.up, self.down = (nn.Parameter(each.mT.contiguous()) for each in (self.up, self.down))

    def times(self, rows: Tensor, matrix: Tensor) -> Tensor:
        return rows @ matrix


BLOCKS = {"`ModuleList`": LoopOverHit, "stacked": StackedLoop, "transposed": TransposedLoop}


def new_block(kind: type[nn.Module], dtype: torch.dtype) -> nn.Module:
    return kind(HIDDEN, INNER, EXPERTS, TOP_K).to(dtype).eval().requires_grad_(False)


def quantized(block: nn.Module, form: str) -> nn.Module:
    """A quantised copy. NVFP4 comes only from checkpoints, so it gets MXFP4's codes with scales of its own kind."""
    moe_compiler.quantize(block := copy.deepcopy(block), "mxfp4" if form == "nvfp4" else form)
    if form == "nvfp4":
        old, tensors = block.fused_weights, block.fused_weights.stored()
        for name in ("w13", "w2"):
            scales = torch.exp2(tensors[f"{name}_scale"].float() - 119).repeat_interleave(2, 1)
            tensors[f"{name}_scale"] = scales.to(torch.float8_e4m3fn).view(torch.uint8)
            tensors[f"{name}_global_scale"] = torch.full_like(scales[:, 0], 2**-8)
        new = QuantizedWeights(old.spec, old.names, old.dtype, Format(form, FORMATS[form].group), tensors)
        block.fused_weights = new.eval()
    return block


def copies_of(block: nn.Module) -> list[nn.Module]:
    size = sum(each.nbytes for each in block.parameters())
    return [block, *(copy.deepcopy(block) for _ in range(FOOTPRINT // size))]


def race(
    contenders: list[list[nn.Module]], tokens: int, dtype: torch.dtype, step: Callable | None = None
) -> list[float]:
    """Median milliseconds. The contenders take turns, so that all see the same machine. First calls are not counted."""
    inputs = itertools.cycle(torch.randn(max(2, 101 // tokens), 1, tokens, HIDDEN, dtype=dtype))
    times: list[list[float]] = [[] for _ in contenders]
    while len(times[0]) < 4 or sum(sum(own[1:]) for own in times) < 0.4 * len(times):
        for copies, own in zip(contenders, times, strict=True):
            copies, start = copies[: 1 if tokens > 64 else None], time.perf_counter()
            for block in copies:
                step(block, next(inputs)) if step else block(next(inputs))
            own.append((time.perf_counter() - start) / len(copies))
    return [1e3 * statistics.median(own[1:]) for own in times]


def floats(counts: list[int]) -> Rows:
    """Our speed over the loop's, and our time."""
    for (name, kind), dtype in itertools.product(BLOCKS.items(), (torch.float32, torch.bfloat16, torch.float16)):
        if kind is StackedLoop or dtype != torch.float16:
            moe_compiler.rewrite(fused := copy.deepcopy(original := new_block(kind, dtype)), strict=True)
            contenders = [copies_of(original), copies_of(fused)]
            results = [race(contenders, tokens, dtype) for tokens in counts]
            label = f"{name}, {str(dtype).removeprefix('torch.')}"
            yield [label, *(f"{before / after:.2f}x ({after:.1f} ms)" for before, after in results)]


def formats(counts: list[int]) -> Rows:
    """Each format's time, and its ratio to that of the integers with as many bits. The model is in bf16."""
    block = new_block(StackedLoop, torch.bfloat16)
    for names in (["int4", "mxfp4", "nf4", "nvfp4"], ["int8", "fp8_block"]):
        contenders = [copies_of(quantized(block, name)) for name in names]
        results = [race(contenders, tokens, torch.bfloat16) for tokens in counts]
        for index, name in enumerate(names):
            yield [name, *(f"{own[index]:.2f} ms ({own[index] / own[0]:.2f})" for own in results)]


def training(counts: list[int]) -> Rows:
    """Forward and backward to the tokens through frozen experts: our speed over the plain loop's, and our time."""

    def step(block: nn.Module, x: Tensor) -> None:
        with torch.enable_grad():
            block(x.detach().requires_grad_()).sum().backward()

    for dtype in (torch.float32, torch.bfloat16):
        original, names = new_block(StackedLoop, dtype).train(), ["int4", "nf4"]
        contenders = [[original], *([quantized(original, name)] for name in names)]
        results = [race(contenders, tokens, dtype, step) for tokens in counts]
        for index, name in enumerate(names, 1):
            label = f"{name}, {str(dtype).removeprefix('torch.')}"
            yield [label, *(f"{own[0] / own[index]:.2f}x ({own[index]:.1f} ms)" for own in results)]


def first(counts: list[int]) -> Rows:
    """Seconds for a first call with an empty cache, which compiles the kernels."""
    original = new_block(StackedLoop, torch.bfloat16)
    moe_compiler.rewrite(fused := copy.deepcopy(original), strict=True)
    blocks = {"bf16": fused} | {name: quantized(original, name) for name in ("int4", "nf4", "fp8_block")}
    for (name, block), trains in [*zip(blocks.items(), itertools.repeat(False)), (("int4", blocks["int4"]), True)]:
        cells = []
        for tokens in counts:
            compiled_experts.cache_clear()
            with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, MOE_COMPILER_CACHE=folder):
                x, start = torch.randn(1, tokens, HIDDEN, dtype=torch.bfloat16), time.perf_counter()
                with torch.set_grad_enabled(trains):
                    block(x.requires_grad_(trains))
                cells.append(f"{time.perf_counter() - start:.1f} s")
        yield [name + ", with gradients" * trains, *cells]


TABLES = {each.__name__: each for each in (floats, formats, training, first)}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(TABLES)}; by default all")
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 16, 512])
    options = parser.parse_args()
    if unknown := set(options.tables) - set(TABLES):
        parser.error(f"no such table: {', '.join(unknown)}")
    print(f"torch {torch.__version__}, {instruction_set().name}, {torch.get_num_threads()} threads")
    for name in options.tables or TABLES:
        head = ["Experts", *(f"{tokens:,} token{'s' * (tokens > 1)}" for tokens in options.tokens)]
        print(f"\n{TABLES[name].__doc__}\n\n{markdown([head, *TABLES[name](options.tokens)])}", flush=True)


if __name__ == "__main__":
    main()
