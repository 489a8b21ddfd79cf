"""Draw LoRA's dropout masks with PyTorch's own ops, exactly as the kernels do. `ir/low_rank.py` specifies them."""

from __future__ import annotations

import torch
from torch import Tensor

_WORD = 0xFFFFFFFF
_ROUNDS = 10
_MULTIPLIERS, _KEY_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)  # Philox4x32's


def draws(seed: Tensor, rows: range, features: int, term: int, layer: int) -> Tensor:
    """Return the random 16-bit numbers, as `[rows, features]`, that decide which features a LoRA adapter drops."""
    counter = torch.arange(-(-features // 32) * 4, device=seed.device).view(-1, 4)
    row = torch.arange(rows.start, rows.stop, device=seed.device)[:, None, None]
    words = torch.stack(philox(seed, counter, row, term, layer), 2)
    return torch.stack([words & 0xFFFF, words >> 16], -1).flatten(1)[:, :features]


def philox(seed: Tensor, *counter: Tensor | int) -> list[Tensor]:
    """Return the four 32-bit words that Philox4x32-10 gives for a seed and a counter of four words.

    Each word is held in an int64, whose products keep their low 64 bits.
    """
    words = list(torch.broadcast_tensors(*(each + torch.zeros_like(seed) for each in counter)))
    for step in range(_ROUNDS):
        low_key, high_key = seed + step * _KEY_STEPS[0], (seed >> 32) + step * _KEY_STEPS[1]
        first, second = words[0] * _MULTIPLIERS[0], words[2] * _MULTIPLIERS[1]
        mixed = (second >> 32) ^ words[1] ^ low_key, second, (first >> 32) ^ words[3] ^ high_key, first
        words = [each & _WORD for each in mixed]
    return words
