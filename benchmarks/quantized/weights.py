"""Quantise and pad weights for the peers, with no code of moe-compiler's."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.peers import (
    Layer,
)

FP8 = torch.float8_e4m3fn
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
# Takes a matrix [N, K], and returns its codes [N, K], its scales, and the values that those stand for.
Quantizer = Callable[[Tensor], tuple[Tensor, Tensor, Tensor]]


def int4(w: Tensor, group: int) -> tuple[Tensor, Tensor, Tensor]:
    """Round a matrix to int4. A code is the value plus 8, and the scales are bf16 [N, K / group]."""
    groups = w.float().unflatten(1, (-1, group))
    scales = (groups.abs().amax(2, keepdim=True) / 7).clamp(min=1e-8).bfloat16()
    values = (groups / scales).round().clamp(-8, 7)
    return (values + 8).to(torch.uint8).flatten(1), scales[..., 0], (values * scales).flatten(1)


def mxfp4(w: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Round a matrix to E2M1 codes. The scales are uint8 [N, K / 32], each an exponent plus 127."""
    groups, levels = w.float().unflatten(1, (-1, 32)), torch.tensor(E2M1, device=w.device)
    peak = groups.abs().amax(2, keepdim=True)
    peak = torch.where(peak > 0, peak, peak.max())  # padding must not widen the range of exponents
    exponents = ((peak / 6).view(torch.int32) + 0x7FFFFF) >> 23
    scales = (exponents << 23).view(torch.float32)
    steps = torch.bucketize(groups.abs() / scales, (levels[1:] + levels[:-1]) / 2)
    codes = (steps + 8 * ((groups < 0) & (steps > 0))).to(torch.uint8)
    return codes.flatten(1), exponents[..., 0].to(torch.uint8), (levels[steps] * groups.sign() * scales).flatten(1)


def fp8_block(w: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Round a matrix to e4m3 bytes. The scales are fp32 [N / 128, K / 128]."""
    blocks = w.float().view(len(w) // 128, 128, -1, 128)
    scales = blocks.abs().amax((1, 3), keepdim=True).clamp(min=1e-4) / 448
    values = (blocks / scales).clamp(-448, 448).to(FP8)
    return values.view(torch.uint8).view(w.shape), scales[:, 0, :, 0], (values.float() * scales).view(w.shape)


FORMATS: dict[str, Quantizer] = {
    "int4-g128": partial(int4, group=128),
    "int4-g32": partial(int4, group=32),
    "mxfp4": mxfp4,
    "fp8": fp8_block,
}


def nibbles(codes: Tensor) -> Tensor:
    """Pack two 4-bit codes into each byte, the first in the low half."""
    return (codes[..., 0::2] | codes[..., 1::2] << 4).contiguous()


def quantize(w: Tensor, form: str, pack: Callable[[Tensor], Tensor] = lambda codes: codes) -> tuple[Tensor, Tensor]:
    """Quantise each expert's matrix, and return the stacks of packed codes and of scales."""
    parts = ((pack(codes), scales) for codes, scales, _ in map(FORMATS[form], w))
    codes, scales = map(torch.stack, zip(*parts, strict=True))
    return codes, scales


def padded(build: Callable[[Tensor, Tensor], Layer], w13: Tensor, w2: Tensor, hidden_to: int, inner_to: int) -> Layer:
    """Build a layer whose sizes are padded with zeros. Only gpt-oss-20b needs it, and padding its tokens is timed."""
    w13, w2, (_, hidden, inner) = w13.detach(), w2.detach(), w2.shape
    wider, deeper = -hidden % hidden_to, -inner % inner_to
    if not wider and not deeper:
        return build(w13, w2)
    w13 = F.pad(w13.unflatten(1, (2, inner)), (0, wider, 0, deeper)).flatten(1, 2)
    wide_layer = build(w13, F.pad(w2, (0, deeper, 0, wider)))

    def layer(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return wide_layer(F.pad(x, (0, wider)) if wider else x, ids, weights)[:, :hidden]

    return layer


def round_in_place(w13: Tensor, w2: Tensor, form: str) -> None:
    """Round the weights to values that a format holds, so that a layer's error is its kernels' alone."""
    for matrix in (*w13.detach().unflatten(1, (2, -1)).flatten(0, 1), *w2.detach()):
        n, k = matrix.shape
        matrix.copy_(FORMATS[form](F.pad(matrix, (0, -k % 128, 0, -n % 128)))[2][:n, :k])
