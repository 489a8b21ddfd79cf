"""What LoRA adds to the training step of a frozen block, on the device: `python -m benchmarks.lora`."""

from __future__ import annotations

import statistics
from collections.abc import Callable

import torch
from torch import nn

import moe_compiler
from benchmarks import timing
from benchmarks.table import markdown
from benchmarks.workloads import HIDDEN, Listed, filled, first, stacked, with_lora

TOKENS = 8192
TURNS = 3


def step_of(block: nn.Module) -> Callable[[], object]:
    moe_compiler.rewrite(block, strict=True)
    x = torch.randn(1, TOKENS, HIDDEN, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    leaves, d_out = [x, *(each for each in block.parameters() if each.requires_grad)], torch.randn_like(x)

    def step() -> object:
        return torch.autograd.grad(first(block(x)), leaves, d_out)

    step()
    return step


def main() -> None:
    matrices = ["experts.gate_up_proj", "experts.down_proj"]
    blocks = {
        "Frozen": filled(stacked).requires_grad_(False),
        "LoRA, stacked": with_lora(filled(stacked), target_modules=[], target_parameters=matrices),
        "Frozen, list": filled(Listed).requires_grad_(False),
        "LoRA, list": with_lora(filled(Listed), target_modules=["w1", "w2", "w3"]),
        "LoRA, list, dropout": with_lora(filled(Listed), target_modules=["w1", "w2", "w3"], lora_dropout=0.05),
    }
    steps = [step_of(block.train()) for block in blocks.values()]
    turns = [[timing.queued_us(step, [()]) for step in steps] for _ in range(TURNS)]
    times = [statistics.median(each) for each in zip(*turns, strict=True)]
    peaks = [timing.peak_mib(step, ()) for step in steps]
    table = [["Block", "Device time", "Over frozen", "Peak memory", "Over frozen"]]
    for name, us, mib in zip(blocks, times, peaks, strict=True):
        table.append([name, f"{us:,.0f} us", f"{us / times[0]:.2f}", f"{mib:,.0f} MiB", f"{mib / peaks[0]:.2f}"])
    print(f"Rank 16, {TOKENS:,} tokens, {timing.environment()}\n\n{markdown(table)}")


if __name__ == "__main__":
    main()
