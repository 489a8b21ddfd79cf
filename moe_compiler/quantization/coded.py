"""The unpacked form of a quantised matrix, through which weights pass between our layout and other libraries'."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..lowering.ir.block import BlockSpec
from ..lowering.ir.formats import BLOCK, FORMATS, Format
from ..lowering.ir.matmuls import Matmul, down_matmul, up_matmul
from ..lowering.ir.sizes import ceil_div
from ..lowering.ir.stacked import row_axis
from ..runtime import rounding


class Coded(NamedTuple):
    """One quantised matrix, as unpacked codes with their scales and any zero points.

    Every tensor has a row for each output feature, so rows can be chosen and joined freely.
    """

    codes: Tensor  # [outputs, inputs]
    scales: Tensor  # [outputs, groups]
    zeros: Tensor | None = None  # [outputs, groups]
    global_scales: Tensor | None = None  # [outputs, 1]

    def rows(self, chosen: slice | Tensor) -> Coded:
        """Return the matrix made of the chosen output features."""
        return Coded(*(None if part is None else part[chosen] for part in self))  # type: ignore[arg-type]

    def regrouped(self, group: int, shorter: int) -> Coded:
        """Return the same weights with their groups of `group` inputs split into groups of `shorter`, a divisor."""
        if group == shorter:
            return self
        chosen = torch.arange(0, self.codes.shape[1], shorter, device=self.codes.device) // group
        return self._replace(scales=self.scales[:, chosen], zeros=None if self.zeros is None else self.zeros[:, chosen])

    def weights(self, form: Format, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return the dequantised matrix, `[outputs, inputs]`."""
        return rounding.weights_of(form.storage, form.group, dtype, *self).to(dtype)

    def stored(self, form: Format) -> dict[str, Tensor]:
        """Return the matrix's tensors in the layout of `QuantizedWeights`, by the suffix of each tensor's name.

        Rows that share a scale in that layout must have equal scales here.
        """
        (width, depth), storage = self.codes.shape, form.storage

        def laid_out(grouped: Tensor, padding: float = 0) -> Tensor:
            padded = F.pad(grouped[:: storage.scale_rows], (0, form.groups(depth) - grouped.shape[1]), value=padding)
            return (padded.T if row_axis(form, True) else padded).reshape(rounding.scales_shape(form, width, depth))

        values, (code, scale) = self.codes, _padding(storage.name)
        if storage.is_packed:
            values = rounding.pack(F.pad(values, (0, form.padded(depth) - depth), value=code), storage)
        result = {"": values, "_scale": laid_out(self.scales, scale)}
        result |= {} if self.zeros is None else {"_zero": laid_out(self.zeros)}
        return result | ({} if self.global_scales is None else {"_global_scale": self.global_scales[:, 0]})


@functools.cache
def _padding(name: str) -> tuple[int, float]:
    """Return the code and the scale that `quantize` gives the padding in a format, so that a reload has its bits."""
    if not (storage := FORMATS[name]).is_packed or not storage.can_round:
        return 0, 0
    values, scales = rounding.quantize(torch.zeros(1, BLOCK, device="cpu"), Format(name, storage.group))
    return int(rounding.unpack(values, storage)[0, 0]), scales[0, 0].item()


def matmuls_of(spec: BlockSpec) -> list[tuple[str, Matmul]]:
    """Return descriptions of an expert's two matmuls, as `[("13", gate and up), ("2", down)]`, for `w13` and `w2`."""
    return [("13", up_matmul(spec)), ("2", down_matmul(spec))]


def joined(parts: Sequence[Coded]) -> Coded:
    """Concatenate quantised matrices along their output features."""
    columns = zip(*parts, strict=True)
    return parts[0] if len(parts) == 1 else Coded(*(None if each[0] is None else torch.cat(each) for each in columns))  # type: ignore[arg-type]


def each_expert(tensors: Mapping[str, Tensor], name: str, form: Format, depth: int) -> Iterator[Coded]:
    """Yield each expert's unpacked matrix from a weight container's tensors. This is the inverse of `Coded.stored`.

    `name` is "w13" or "w2", and `depth` is the number of input features (K) without padding.
    """
    storage, groups = form.storage, ceil_div(depth, form.group or depth)
    for expert, values in enumerate(tensors[name]):
        codes = rounding.unpack(values, storage)[:, :depth].to(torch.uint8) if storage.is_packed else values
        parts: list[Tensor | None] = []
        for key in (f"{name}_scale", f"{name}_zero"):
            if (part := tensors.get(key)) is not None:
                part = part[expert].T if row_axis(form, True) else part[expert].reshape(part.shape[1], -1)
                part = part.repeat_interleave(storage.scale_rows, 0)[: len(codes), :groups]
            parts.append(part)
        factors = tensors.get(f"{name}_global_scale")
        scales, zeros = parts
        assert scales is not None
        yield Coded(codes, scales, zeros, None if factors is None else factors[expert, :, None])


def random_stack(
    name: str, form: Format, sizes: tuple[int, int, int], dtype: torch.dtype, device: torch.device | str
) -> dict[str, Tensor]:
    """Return random quantised tensors for weights of `sizes`, `[E, outputs, inputs]`, by name, for timing.

    The weights are scaled so that outputs have roughly the magnitude of their inputs.
    """
    (experts, width, depth), storage, result = sizes, form.storage, {}
    layouts = rounding.layouts(form, width, depth, dtype)
    values, scales, *extras = (
        torch.empty(experts, *shape, dtype=kind, device=device) for shape, kind in layouts.values()
    )
    size = 1.0 if storage.dtype.is_floating_point else storage.largest / 2
    for matrix in values:
        if storage.dtype.is_floating_point:
            matrix.copy_(torch.randn(matrix.shape, device=device))
        else:
            matrix.random_(torch.iinfo(matrix.dtype).min + 1, None)
    factor = depth**-0.5 / size
    spread = (torch.rand(scales.shape[1:], device=device) + 0.5) * (1 if storage.has_global_scales else factor)
    scales.copy_(rounding.stored_scales(spread, storage))
    for extra in extras:
        extra.fill_(factor) if storage.has_global_scales else extra.random_(-2, 2)
    for suffix, tensor in zip(layouts, (values, scales, *extras), strict=True):
        result[name + suffix] = tensor
    return result
