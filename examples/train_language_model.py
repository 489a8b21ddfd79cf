"""Train a small MoE language model for 200 steps, as it is written and after `rewrite`, and compare the losses."""

import copy
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from blocks import MoE
from torch import nn

import moe_compiler

STEPS, BATCH, LENGTH, WIDTH = 200, 8, 32, 64


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.moe = nn.Sequential(nn.RMSNorm(WIDTH), MoE(WIDTH, inner=96, experts=8, top_k=2))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + F.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1), is_causal=True)
        return x + self.moe(x)


class LanguageModel(nn.Module):
    """Predicts the next byte."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.positions = nn.Embedding(256, WIDTH), nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.layers = nn.Sequential(Layer(), Layer(), nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        return self.layers(self.embedding(text) + self.positions)


def train(model: nn.Module, batches: torch.Tensor) -> torch.Tensor:
    optimiser, losses = torch.optim.AdamW(model.parameters(), lr=3e-3), []
    for batch in batches:
        loss = F.cross_entropy(model(batch[:, :-1]).mT, batch[:, 1:])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.detach())
    return torch.stack(losses)


def main() -> None:
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        text = torch.tensor(list(topics["specialnames"].encode()))  # a chapter of Python's manual
        batches = text.unfold(0, LENGTH + 1, 1)[torch.randint(len(text) - LENGTH, (STEPS, BATCH))]
        original = LanguageModel()
    fused = copy.deepcopy(original)

    print(moe_compiler.rewrite(fused, strict=True))

    expected, losses = train(original, batches), train(fused, batches)
    print("\nstep  original  fused")
    for step in [*range(0, STEPS, 25), STEPS - 1]:
        print(f"{step + 1:4}  {expected[step]:8.4f}  {losses[step]:.4f}")
    print(f"largest difference {(losses - expected).abs().max():.1e}")


if __name__ == "__main__":
    main()
