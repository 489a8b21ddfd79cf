"""Rewrite a small MoE model that is written the plain way, and compare its result and time with the original's."""

import statistics
import time

import torch
import torch.nn.functional as F
from torch import nn

import moe_compiler


class Expert(nn.Module):
    def __init__(self, hidden: int, inner: int) -> None:
        super().__init__()
        self.gate = nn.Linear(hidden, inner, bias=False)
        self.up = nn.Linear(hidden, inner, bias=False)
        self.down = nn.Linear(inner, hidden, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class MoE(nn.Module):
    def __init__(self, hidden: int, inner: int, experts: int, top_k: int) -> None:
        super().__init__()
        self.top_k = top_k
        self.router = nn.Linear(hidden, experts, bias=False)
        self.experts = nn.ModuleList(Expert(hidden, inner) for _ in range(experts))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        tokens = x.flatten(0, -2)
        weights, ids = self.router(tokens).softmax(-1).topk(self.top_k)
        out = torch.zeros_like(tokens)
        for index, expert in enumerate(self.experts):
            token, slot = torch.where(ids == index)
            out.index_add_(0, token, expert(tokens[token]) * weights[token, slot, None])
        return out.view_as(x)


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
    device, dtype, hidden, tokens = ("cuda", torch.bfloat16, 2048, 1024) if on_gpu else ("cpu", torch.float32, 256, 64)
    torch.manual_seed(0)
    with torch.device(device):
        model = nn.Sequential(nn.LayerNorm(hidden), MoE(hidden, hidden // 2, experts=64, top_k=8)).to(dtype).eval()
        x = torch.randn(1, tokens, hidden, dtype=dtype)
    expected, before = model(x).float(), milliseconds(model, x)

    print(moe_compiler.rewrite(model))

    error, after = (model(x) - expected).norm() / expected.norm(), milliseconds(model, x)
    print(f"\n{tokens} tokens on {torch.cuda.get_device_name() if on_gpu else 'the CPU'}")
    print(f"relative error  {error:.1e}\noriginal        {before:.2f} ms\nrewritten       {after:.2f} ms")


if __name__ == "__main__":
    main()
