"""Rewrite a small MoE model that is written the plain way, and compare its result and time with the original's."""

import statistics
import time

import torch
from blocks import MoE
from torch import nn

import moe_compiler


def milliseconds(model: nn.Module, x: torch.Tensor) -> float:
    times = []
    for _ in range(11):
        start = time.perf_counter()
        model(x).flatten()[0].item()  # waits for the device
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times)


@torch.no_grad()
def main() -> None:
    on_gpu = torch.cuda.is_available()
    device, dtype, hidden, tokens = ("cuda", torch.bfloat16, 2048, 1024) if on_gpu else ("cpu", torch.float32, 512, 16)
    torch.manual_seed(0)
    with torch.device(device):
        model = nn.Sequential(nn.LayerNorm(hidden), MoE(hidden, hidden // 2, experts=64, top_k=8)).to(dtype).eval()
        x = torch.randn(1, tokens, hidden, dtype=dtype)
    expected, before = model(x).float(), milliseconds(model, x)

    print(moe_compiler.rewrite(model))

    error, after = (model(x) - expected).norm() / expected.norm(), milliseconds(model, x)
    print(f"\n{tokens} tokens on {torch.cuda.get_device_name() if on_gpu else 'the CPU'}")
    print(f"relative error  {error:.1e}\noriginal        {before:.2f} ms\nrewritten       {after:.2f} ms")
    print(f"speed           {before / after:.1f}x")
    print(f"The block's kernels are generated {'Triton' if on_gpu else 'C++'}, which `moe-compiler dump` writes out.")


if __name__ == "__main__":
    main()
