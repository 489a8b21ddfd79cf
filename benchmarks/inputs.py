"""The layers that are timed, their inputs, and what they should give."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

SHAPES = {  # hidden, inner, experts, top_k
    "mixtral": (4096, 14336, 8, 2),
    "qwen3-30b": (2048, 768, 128, 8),
    "olmoe": (2048, 1024, 64, 8),
    "dsv2-lite": (2048, 1408, 64, 6),
    "gpt-oss-20b": (2880, 2880, 32, 4),
    "dsv3-tp8": (7168, 256, 256, 8),
}
RANKS = 8
ALL_SHAPES = SHAPES | {
    "dsv3-ep8": (7168, 2048, 256 // RANKS, 8),  # one rank's share: ids go up to 256
    "qwen3-next": (2048, 512, 512, 10),
    "glm-4.5-air": (4096, 1408, 128, 8),
}

Inputs = tuple[Tensor, Tensor, Tensor]


def make_weights(shape: str, experts: int = 0) -> list[torch.nn.Parameter]:
    hidden, inner, all_experts, _ = ALL_SHAPES[shape]
    torch.manual_seed(0)
    sizes = [(experts or all_experts, 2 * inner, hidden), (experts or all_experts, hidden, inner)]
    return [
        torch.nn.Parameter(torch.empty(s, device="cuda", dtype=torch.bfloat16).normal_(std=s[2] ** -0.5)) for s in sizes
    ]


def make_calls(shape: str, tokens: int, routing: str = "uniform", experts: int = 0) -> list[Inputs]:
    """Several routings, so that the weights come from HBM and not from L2.

    `zipf`: an expert's popularity is one over its rank. `hot`: every token picks one expert, and the rest at random.
    """
    hidden, _, all_experts, top_k = ALL_SHAPES[shape]
    experts, calls = experts or all_experts * (RANKS if shape == "dsv3-ep8" else 1), []
    torch.manual_seed(tokens)
    for _ in range(16 if tokens <= 16 else 8 if tokens <= 256 else 2 if tokens <= 16384 else 1):
        x = torch.randn(tokens, hidden, device="cuda", dtype=torch.bfloat16)
        logits, rank = torch.randn(tokens, experts, device="cuda"), torch.randperm(experts, device="cuda")
        scores = {
            "uniform": logits,
            "zipf": -(torch.empty_like(logits).exponential_() * (1 + rank)),
            "hot": logits + 100 * (rank == 0),
        }
        ids = scores[routing].topk(top_k).indices
        calls.append((x, ids, logits.gather(1, ids).softmax(-1).bfloat16()))
    return calls


def reference(
    w13: Tensor, w2: Tensor, x: Tensor, ids: Tensor, weights: Tensor, dtype: torch.dtype = torch.float32
) -> Tensor:
    """Compute the layer with plain PyTorch, in `dtype`."""
    out, firsts, seconds = torch.zeros_like(x, dtype=dtype), w13.unbind(), w2.unbind()
    for expert in ids[ids < len(w2)].unique().tolist():
        token, slot = torch.where(ids == expert)
        gate, up = F.linear(x[token].to(dtype), firsts[expert].to(dtype)).chunk(2, -1)
        out.index_add_(
            0, token, F.linear(F.silu(gate) * up, seconds[expert].to(dtype)) * weights[token, slot, None].to(dtype)
        )
    return out


def error(got: Tensor, want: Tensor) -> float:
    return ((got.float() - want).norm() / want.norm().clamp(min=1e-30)).nan_to_num(float("inf")).item()
