"""Quantise and dequantise weight matrices with PyTorch's own ops.

The layouts here are the ones that checkpoints of quantised models store: see docs/quantisation.md.
"""

from __future__ import annotations

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from ..lowering.ir.formats import BLOCK, FORMATS, Format, WeightFormat
from ..lowering.ir.sizes import ceil_div
from ..lowering.ir.stacked import row_axis

MAX_GROUP = 2**30  # kernels divide by the group size in 32 bits
_FOR_ZEROS = 1e-30  # stands for the largest weight of a group of zeros, whose scale must not be 0
_SCALE_CODES = {"e8m0": torch.float8_e8m0fnu, "e4m3": torch.float8_e4m3fn}


def make_format(name: object, group_size: object, activations: object, power_of_two_scales: object) -> Format:
    """Return the `Format` for the options of the public `quantize`. Raise ValueError if they are invalid."""
    if name not in (names := roundable()):
        raise ValueError(f"format: expected one of {', '.join(names)}, got {name!r}")
    return with_options(name, group_size, activations, power_of_two_scales)


def roundable() -> list[str]:
    """Return the names of the formats that `quantize` can produce. The others come only from checkpoints."""
    return [name for name, storage in FORMATS.items() if storage.can_round]


def with_options(name: object, group_size: object, activations: object, power_of_two_scales: object) -> Format:
    """Return the `Format` with this name and these options. Raise ValueError if they are invalid.

    Unlike `make_format`, this also accepts the formats that come only from checkpoints.
    """
    if not isinstance(name, str) or name not in FORMATS:
        raise ValueError(f"format: expected one of {', '.join(FORMATS)}, got {name!r}")
    storage = FORMATS[name]
    group, step, allowed = storage.group, storage.group_step, storage.activations
    if group_size is not None:
        if not step:
            raise ValueError(f"group_size: only {_having('group_step')} has one to choose, and the format is {name}")
        whole_row = "or -1 for one scale in each row"
        if type(group_size) is not int or not (group_size == -1 or (group_size > 0 and group_size % step == 0)):
            raise ValueError(f"group_size: expected a multiple of {step}, {whole_row}, got {group_size!r}")
        if (group := max(group_size, 0)) > MAX_GROUP:
            raise ValueError(f"group_size: expected at most {MAX_GROUP:,}, {whole_row}, got {group:,}")
    if activations is not None and activations not in allowed:
        raise ValueError(f"activations: expected {' or '.join(map(repr, allowed))} for {name}, got {activations!r}")
    if power_of_two_scales and not storage.allows_power_of_two:
        raise ValueError(
            f"power_of_two_scales: only {_having('allows_power_of_two')} has them, and the format is {name}"
        )
    quantizes_tokens = (activations or allowed[0]) != "float"
    return Format(name, group, quantizes_tokens, bool(power_of_two_scales), keeps_float_tokens=activations == "float")


def _having(fact: str) -> str:
    """Return the names of the formats that `quantize` produces and whose attribute `fact` is true, joined by "or"."""
    return " or ".join(name for name in roundable() if getattr(FORMATS[name], fact))


def values_shape(form: Format, width: int, depth: int) -> tuple[int, ...]:
    """Return the shape in which the codes of a quantised `[width, depth]` matrix are stored.

    In a packed format, all rows' words for one block of K lie together, since memory is slow to deliver scattered
    64-byte pieces.
    """
    return (form.padded(depth) // BLOCK, width, form.storage.words) if form.storage.is_packed else (width, depth)


def scales_shape(form: Format, width: int, depth: int) -> tuple[int, ...]:
    """Return the shape in which the scales of a quantised `[width, depth]` matrix are stored."""
    sizes = {"rows": ceil_div(width, form.storage.scale_rows), "groups": form.groups(depth)}
    return tuple(sizes[axis] for axis in form.storage.scale_axes)


def scales_dtype(form: Format, dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which a format stores its scales, for a model whose dtype is `dtype`."""
    if form.storage.scale_code:
        return torch.uint8
    return dtype if form.storage.has_16_bit_scales and dtype.itemsize == 2 else torch.float32


def layouts(form: Format, width: int, depth: int, dtype: torch.dtype) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    """Return the shape and dtype of each tensor that stores one quantised matrix, keyed by the suffix of its name."""
    storage, shape = form.storage, scales_shape(form, width, depth)
    result = {"": (values_shape(form, width, depth), storage.dtype), "_scale": (shape, scales_dtype(form, dtype))}
    result |= {"_zero": (shape, torch.int8)} if storage.has_zeros else {}
    return result | ({"_global_scale": ((width,), torch.float32)} if storage.has_global_scales else {})


def group_within(form: Format, columns: int) -> int:
    """Return how many of a row's `columns` share a scale: the format's group size, but at most the whole row."""
    return min(form.group or columns, columns)


def quantize(matrix: Tensor, form: Format) -> tuple[Tensor, Tensor]:
    """Quantise an `[outputs, inputs]` matrix by rounding to nearest.

    Return its codes and scales, as they are stored.
    """
    (width, depth), groups, storage = matrix.shape, form.groups(matrix.shape[1]), form.storage
    columns, dtype = form.padded(depth), scales_dtype(form, matrix.dtype)
    group, row_blocks = group_within(form, columns), ceil_div(width, storage.scale_rows)
    padded = F.pad(matrix.float(), (0, groups * group - depth, 0, row_blocks * storage.scale_rows - width))
    blocks = padded.reshape(row_blocks, storage.scale_rows, groups, group)
    if storage.fits_scales:
        scales = _without_underflow(_fitted_scales(blocks, storage), dtype)
    elif storage.scale_code:
        scales = _powers_of_two(blocks, storage)
    else:
        largest = blocks.abs().amax((1, 3), keepdim=True)
        scales = (largest.where(largest != 0, _FOR_ZEROS) / storage.largest).clamp(min=torch.finfo(torch.float32).tiny)
        scales = (torch.exp2(scales.log2().ceil()) if form.power_of_two else scales).to(dtype)
    steps = blocks / scale_values(scales, storage)
    values = _encoded(steps.nan_to_num_(0).view(padded.shape)[:width, :columns], storage)
    scales = scales.view(row_blocks, groups)
    return values, (scales.T if row_axis(form, is_scale=True) else scales).reshape(
        scales_shape(form, width, depth)
    ).contiguous()


def _fitted_scales(blocks: Tensor, storage: WeightFormat) -> Tensor:
    """Return a scale for each group of weights, fitted by least squares.

    The codes for the fit come from mapping the weight of the largest magnitude to the negative end of the range, which
    has one more step than the positive end.
    """
    largest = blocks.gather(3, blocks.abs().argmax(3, keepdim=True))
    steps = (blocks * (storage.least / largest)).nan_to_num_(0).round_().clamp_(storage.least, storage.largest)
    return (blocks * steps).sum(3, keepdim=True) / steps.square().sum(3, keepdim=True).clamp(min=1)


def _without_underflow(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert scales to a dtype. A scale that is too small for it, but not zero, becomes its smallest subnormal."""
    least = torch.finfo(dtype).smallest_normal * torch.finfo(dtype).eps
    return scales.where(scales.abs() >= least, scales.sign() * least).to(dtype)


def _powers_of_two(blocks: Tensor, storage: WeightFormat) -> Tensor:
    """Return a power-of-two scale for each group of weights, as an E8M0 byte.

    The scale clips the group's largest weight by less than one step. A group that is not finite gets NaN.
    """
    largest = blocks.abs().amax((1, 3), keepdim=True)
    exponents = (largest / (storage.largest + 1)).log2().ceil().clamp(-127, 127)
    return torch.where(largest.isfinite(), exponents + 127, 255).to(torch.uint8)


def scale_values(scales: Tensor, storage: WeightFormat) -> Tensor:
    """Return stored scales as floats, decoding them if the format stores them as bytes."""
    return scales.view(_SCALE_CODES[storage.scale_code]).float() if storage.scale_code else scales


def stored_scales(scales: Tensor, storage: WeightFormat) -> Tensor:
    """Return float scales as the format stores them, rounded to the nearest byte code if it uses those."""
    return scales.to(_SCALE_CODES[storage.scale_code]).view(torch.uint8) if storage.scale_code else scales


def _encoded(values: Tensor, storage: WeightFormat) -> Tensor:
    """Round scaled weights to the format's nearest values, and return the stored words. May overwrite `values`."""
    if storage.table:
        order = sorted(range(len(storage.table)), key=storage.table.__getitem__)  # a GPU's sort may swap the two zeros
        rising, codes = values.new_tensor(sorted(storage.table)), torch.tensor(order, device=values.device)
        return pack(codes[torch.bucketize(values.contiguous(), (rising[1:] + rising[:-1]) / 2)], storage)
    values = (values if storage.dtype.is_floating_point else values.round_()).clamp_(storage.least, storage.largest)
    return pack(values - storage.least, storage) if storage.is_packed else values.to(storage.dtype).contiguous()


def _decoded(codes: Tensor, storage: WeightFormat, dtype: torch.dtype) -> Tensor:
    """Return the unscaled values of unpacked codes, in `dtype`."""
    if storage.table:
        return codes.new_tensor(storage.table, dtype=dtype).index_select(0, codes.int().flatten()).view(codes.shape)
    if storage.dtype == torch.float8_e4m3fn:  # move the bits into fp16's: ten times quicker on a CPU than torch's way
        return (codes.view(torch.int8).short() << 7 & ~0x4000).view(torch.float16).to(dtype).mul_(256)
    return codes.to(dtype).add_(storage.least) if storage.is_packed else codes.to(dtype)


def pack(codes: Tensor, storage: WeightFormat) -> Tensor:
    """Pack `[outputs, inputs]` codes into the stored layout, which is `[inputs // BLOCK, outputs, words]`."""
    runs = codes.to(storage.dtype).unflatten(-1, (-1, storage.per_word, storage.words)).unbind(-2)
    words = functools.reduce(Tensor.bitwise_or, (run << storage.bits * index for index, run in enumerate(runs)))
    return words.transpose(-2, -3).contiguous()


def unpack(words: Tensor, storage: WeightFormat) -> Tensor:
    """Return the `[outputs, inputs]` codes in packed words. This is the inverse of `pack`."""
    runs = [words.transpose(-2, -3) >> storage.bits * run & 2**storage.bits - 1 for run in range(storage.per_word)]
    return torch.stack(runs, -2).flatten(-3)


def dequantize(
    values: Tensor, scales: Tensor, form: Format, depth: int, dtype: torch.dtype, *extras: Tensor | None
) -> Tensor:
    """Dequantise one stored matrix, and return it as `[outputs, inputs]` in `dtype`.

    `scales` has the shape `[blocks of rows, groups]`. `extras` are the zero points and the global scales, as for
    `weights_of`.
    """
    storage = form.storage
    codes = unpack(values, storage) if storage.is_packed else values
    scales = scales.repeat_interleave(storage.scale_rows, 0)[: len(codes)]
    return weights_of(storage, form.group, dtype, codes, scales, *extras)[:, :depth].to(dtype)


def weights_of(
    storage: WeightFormat,
    group: int,
    dtype: torch.dtype,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    global_scales: Tensor | None = None,
) -> Tensor:
    """Dequantise unpacked `[outputs, inputs]` codes, and return the weights in fp32, or in `dtype` if that is wider.

    The scales, zero points and global scales each have a row for each output feature.
    """
    wide, columns = torch.promote_types(dtype, torch.float32), codes.shape[1]
    matrix, group = _decoded(codes, storage, wide), min(group or columns, columns)
    blocks = (F.pad(matrix, (0, -columns % group)) if columns % group else matrix).unflatten(1, (-1, group))
    scales = scale_values(scales, storage).to(wide)
    blocks = blocks if zeros is None else blocks.sub_(zeros[..., None])
    scales = scales if global_scales is None else scales * global_scales
    return blocks.mul_(scales[..., None]).flatten(1)[:, :columns]
