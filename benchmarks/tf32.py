"""Measure the error and the device time of qwen3-30b's experts in TF32: `python -m benchmarks.tf32`."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial

import torch

from benchmarks.inputs import error, make_calls, make_weights, reference
from benchmarks.table import markdown
from benchmarks.timing import environment, queued_us
from moe_compiler import fused_experts

SHAPE = "qwen3-30b"


def device_us(work: Callable[..., object], tokens: int, trains: bool = False) -> float:
    """Return the device time of one call of `work` on fp32 inputs."""
    calls = make_calls(SHAPE, tokens)
    return queued_us(
        work, [(x.float().requires_grad_(trains), ids, w.float().requires_grad_(trains)) for x, ids, w in calls]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.parse_args()
    if not torch.cuda.device_count():
        parser.error("this benchmark needs a GPU")
    torch.set_float32_matmul_precision("high")
    # The values are drawn in fp32, since TF32 holds those of bf16 exactly.
    w13, w2 = (torch.randn_like(w, dtype=torch.float32) * w.shape[2] ** -0.5 for w in make_weights(SHAPE))
    layer = partial(fused_experts, w13=w13.requires_grad_(), w2=w2.requires_grad_())

    def step(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> None:
        torch.autograd.grad(layer(x, ids, weights), [x, weights, w13, w2], x.detach())

    with torch.no_grad():
        x, ids, weights = make_calls(SHAPE, 256)[0]
        inputs = torch.randn_like(x, dtype=torch.float32), ids, weights.float()
        got, want = layer(*inputs), reference(w13, w2, *inputs, dtype=torch.float64)
        table = [["Measure", "Value"], ["Relative error of the result", f"{error(got, want):.1e}"]]
        table.append(["Bias of the result", f"{(got * want).sum() / want.square().sum() - 1:.0e}"])
        table += [[f"Forward, {tokens:,} tokens", f"{device_us(layer, tokens):,.0f} us"] for tokens in (256, 8192)]
    table.append(["Forward and backward, 8,192 tokens", f"{device_us(step, 8192, trains=True) / 1e3:.1f} ms"])
    print(f"{environment()}\n\n{markdown(table)}")


if __name__ == "__main__":
    main()
