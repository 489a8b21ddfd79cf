"""Readers for other libraries' layouts of a quantised weight, one class for each layout.

A weight goes by the key that it has in a 16-bit checkpoint. It is one matrix, or a stack with one for each expert.
"""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from ..lowering.ir import formats
from ..lowering.ir.formats import BLOCK, Format
from ..lowering.ir.operands import FLOAT_DTYPES
from ..lowering.ir.sizes import ceil_div
from ..quantization.coded import Coded
from ..runtime import rounding
from .schemes import Scheme

E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
BYTES = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)
NF4_STATE = ".quant_state.bitsandbytes__nf4"
_LARGEST_E4M3 = 0x7E  # the bits of 448
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble that holds each of a word's eight outputs


class Entry(Protocol):
    """A tensor, or one that is still in its file."""

    @property
    def shape(self) -> torch.Size: ...
    @property
    def dtype(self) -> torch.dtype: ...
    def __getitem__(self, index: Any) -> Tensor: ...


Entries = Mapping[str, Entry]


def _bytes_of(words: Tensor) -> Tensor:
    """Unpack words into their bytes along the last axis, from each word's low bits up."""
    return words.flatten().contiguous().view(torch.uint8).view(*words.shape[:-1], -1)


def nibbles(words: Tensor) -> Tensor:
    """Unpack words into their 4-bit codes along the last axis, from each word's low bits up."""
    pairs = _bytes_of(words)
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)


class Reader:
    """The base class of readers, each of which turns one quantised weight into unpacked codes and scales.

    The constructor checks shapes and dtypes, and raises `ValueError` if they are wrong. The weight is read later.
    """

    form: Format
    shape: tuple[int, ...]  # of the dequantised weight: [outputs, inputs] or [experts, outputs, inputs]
    block_rows = 1  # outputs that share a scale
    misfit = "scales for too few inputs at a time"  # what the weight has, if it does not fit the kernels

    def __init__(self, entries: Entries, key: str, scheme: Scheme, transposed: bool = False) -> None:
        """Find and check the codes and scales of the checkpoint's quantised weight `key`, without reading their values.

        `transposed` says that the matrices are `[inputs, outputs]`, where the layout leaves that open.
        """
        self._entries, self.key, self._scheme, self._transposed = entries, key, scheme, transposed
        self._layer = key.removesuffix(".weight")
        self.keys: dict[str, str] = {}  # the key of each stored tensor, by role
        self._check()

    def _check(self) -> None:
        """Check a quantised weight's stored tensors, and record its format, shape and keys, or raise `ValueError`."""
        raise NotImplementedError

    def _decoded(self, parts: dict[str, Tensor]) -> Coded:
        """Return one matrix's unpacked codes and scales, given its stored tensors by role, such as "codes"."""
        raise NotImplementedError

    @property
    def fits_kernels(self) -> bool:
        """Tell whether the kernels can run this quantised weight as it is. If not, it can only be dequantised."""
        return True

    def read(self, expert: int | None, device: torch.device | str) -> Coded:
        """Read one matrix onto a device as unpacked codes and scales. `expert` picks the matrix from a stack."""
        return self._decoded(self._parts(expert, device))

    def weights(self, expert: int | None) -> Tensor:
        """Return one matrix dequantised, in fp32 on the CPU. `expert` picks the matrix from a stack."""
        return self.read(expert, "cpu").weights(self.form)

    def _parts(self, expert: int | None, device: torch.device | str) -> dict[str, Tensor]:
        parts = {}
        for role, key in self.keys.items():
            entry = self._entries[key]
            is_stacked = expert is not None and entry.shape[:1] == self.shape[:1]
            parts[role] = entry[expert if is_stacked else ...].to(device)
        return parts

    def _take(
        self, role: str, keys: str | Sequence[str], dtypes: Sequence[torch.dtype], *shapes: Sequence[int]
    ) -> torch.Size:
        """Record the first of `keys` in the checkpoint as this weight's `role`, such as "codes", and return its shape.

        Raises `ValueError` unless it exists, has one of `dtypes` and, if any are given, has one of `shapes`.
        """
        keys = [keys] if isinstance(keys, str) else keys
        if (key := next((key for key in keys if key in self._entries), None)) is None:
            raise ValueError(f"{keys[0]} is missing")
        entry, self.keys[role] = self._entries[key], key
        if entry.dtype not in dtypes:
            raise ValueError(f"{key} is {entry.dtype}; expected {' or '.join(map(str, dtypes))}")
        if shapes and tuple(entry.shape) not in map(tuple, shapes):
            raise ValueError(f"{key} has shape {list(entry.shape)}; expected {list(shapes[0])}")
        if role == "codes" and not shapes and (len(entry.shape) < 2 or 0 in entry.shape):
            raise ValueError(f"{key} has shape {list(entry.shape)}, which is no matrix")
        return entry.shape

    def _flipped(self, shape: Sequence[int]) -> torch.Size:
        """Return a shape with its last two sizes swapped if the stored matrices are transposed."""
        return torch.Size([*shape[:-2], shape[-1], shape[-2]] if self._transposed else shape)

    def _group(self, scales: str, groups: int) -> int:
        """Return the config's group size that splits the inputs into `groups` groups, or else 0 for a single group."""
        depth = self.shape[-1]
        sizes = [size for size in self._scheme.groups if size > 0 and ceil_div(depth, size) == groups]
        if not sizes and groups != 1:
            raise ValueError(f"{scales} has {groups} groups for {depth} inputs, which fits no group_size of the config")
        if len(set(sizes)) > 1 and groups != 1:
            raise ValueError(f"{scales} has {groups} groups for {depth} inputs, which fits each group_size of {sizes}")
        return sizes[0] if sizes else 0


class EightBits(Reader):
    """Reads e4m3 or int8 values with one scale for the matrix, for each output feature, or for each block."""

    def _check(self) -> None:
        values = self._take("codes", self.key, (E4M3, torch.int8))
        self.shape = tuple(self._flipped(values))
        self._check_scales(self._entries[self.key].dtype)

    def _check_scales(self, dtype: torch.dtype) -> None:
        names = [f"{self.key}_scale_inv", f"{self.key}_scale", f"{self._layer}.scale", f"{self.key}_weight_scale"]
        names = names if self._scheme.method == "fp8" else [names[1], names[0], *names[2:]]
        found = self._take("scales", names, (*FLOAT_DTYPES, torch.uint8, E8M0))
        *experts, width, depth = self.shape
        grid = tuple(found[len(experts) :])[:: -1 if self._transposed else 1]
        blocks = [*self._scheme.blocks, *((1, size) for size in self._scheme.groups if size > 0)]
        grids: dict[tuple[int, ...], tuple[int, int]]
        grids = {(ceil_div(width, rows), ceil_div(depth, group)): (rows, group) for rows, group in blocks}
        if self._scheme.form.group == 0 or self._scheme.method in ("compressed-tensors", "modelopt") or not grids:
            whole = {(width, 1): (1, 0), (width,): (1, 0), **dict.fromkeys([(), (1,), (1, 1)], (width, 0))}
            grids = grids | whole if self._scheme.form.group == 0 else whole | grids
        if grid not in grids or (math.prod(found) > 1 and list(found[: len(experts)]) != experts):
            wanted = [*experts, *next(iter(grids))]
            raise ValueError(f"{self.keys['scales']} has shape {list(found)}; expected {wanted}")
        self.block_rows, self.block_depth = grids[grid]
        tokens = self._scheme.form.quantizes_tokens
        if not self.block_depth:
            self.form = Format((formats.FP8_CHANNEL if dtype == E4M3 else formats.INT8).name, 0, tokens)
        elif dtype != E4M3:
            raise ValueError(f"{self.key} is int8 in groups, which is not supported")
        elif self.block_rows % BLOCK:
            self.form = Format(formats.FP8_GROUP.name, BLOCK)
        else:
            self.form = Format(formats.FP8_BLOCK.name, BLOCK, tokens, self._scheme.form.power_of_two)

    @property
    def fits_kernels(self) -> bool:
        return self.block_depth % BLOCK == 0 or self.shape[-1] <= self.block_depth

    def _decoded(self, parts: dict[str, Tensor]) -> Coded:
        codes, scales = self._oriented(parts)
        if self.block_depth:
            scales = scales[:, torch.arange(0, codes.shape[1], BLOCK, device=scales.device) // self.block_depth]
        return Coded(codes, scales)

    def weights(self, expert: int | None) -> Tensor:
        codes, scales = self._oriented(self._parts(expert, "cpu"))
        depth = codes.shape[1]
        return codes.float() * scales.repeat_interleave(min(self.block_depth or depth, depth), 1)[:, :depth]

    def _oriented(self, parts: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Return the codes as `[outputs, inputs]`, and the scales in fp32 with a row for each output feature."""
        codes, scales = parts["codes"], parts["scales"]
        scales = (scales.view(E8M0) if scales.dtype == torch.uint8 else scales).float()
        scales = 1 / scales if self._scheme.scales_divide else scales
        codes, scales = (codes.T, scales.t()) if self._transposed else (codes, scales)
        scales = scales.reshape(ceil_div(len(codes), self.block_rows), -1)
        return codes, scales[torch.arange(len(codes), device=scales.device) // self.block_rows]


def were_quantised_together(values: Tensor) -> bool:
    """Tell whether stacked gate and up were quantised as one matrix, judging by their e4m3 values.

    A scale takes its block's largest weight to 448. That must hold for blocks laid across both matrices, and fail for
    blocks laid on each by itself.
    """
    return _fill_their_range(values) and not all(map(_fill_their_range, values.chunk(2, 1)))


def _fill_their_range(values: Tensor) -> bool:
    """Tell whether each 128 x 128 block of stacked e4m3 values either reaches 448 in magnitude or is all zeros."""
    for rows in values.view(torch.uint8).split(BLOCK, 1):
        columns = (rows & 0x7F).amax(1)
        peaks = torch.stack([block.amax(1) for block in columns.split(BLOCK, 1)])
        if not ((peaks == _LARGEST_E4M3) | (peaks == 0)).all():
            return False
    return True


class E2M1(Reader):
    """Reads MXFP4 and NVFP4 weights, which have two codes in a byte, with the even input in the low nibble."""

    def _check(self) -> None:
        key = self.key
        values = self._take("codes", [f"{key}_packed", f"{key}_blocks", key], BYTES)
        in_blocks, is_modelopts_stack = self.keys["codes"] == f"{key}_blocks", f"{key}_weight_scale" in self._entries
        self._transposed &= is_modelopts_stack  # all other layouts are [outputs, inputs], whatever the model's is
        values = self._flipped(values)
        if in_blocks and (len(values) < 3 or values[-1] != 16):
            raise ValueError(f"{key}_blocks has shape {list(values)}; expected [..., outputs, inputs / 32, 16]")
        self.shape = (*values[:-2], 32 * values[-2]) if in_blocks else (*values[:-1], 2 * values[-1])
        names = [f"{key}_scales" if in_blocks else f"{key}_scale", f"{self._layer}.scale", f"{key}_scale_inv"]
        factors = [f"{key}_global_scale", f"{key}_scale_2"][:: -1 if self._scheme.method == "modelopt" else 1]
        if is_modelopts_stack:
            names, factors = [f"{key}_weight_scale"], [f"{key}_weight_scale_2"]
        has_e4m3 = getattr(self._entries.get(names[0]), "dtype", None) == E4M3
        storage = formats.NVFP4 if has_e4m3 or any(name in self._entries for name in factors) else formats.MXFP4
        self.form = Format(storage.name, storage.group)
        dtypes = (E4M3,) if storage.has_global_scales else (torch.uint8, E8M0)
        self._take("scales", names, dtypes, self._flipped((*self.shape[:-1], ceil_div(self.shape[-1], storage.group))))
        if storage.has_global_scales:
            self._take("global", factors, FLOAT_DTYPES, (1,), (), self.shape[:-2], (*self.shape[:-2], 1))

    def _decoded(self, parts: dict[str, Tensor]) -> Coded:
        codes, scales = (parts[role].T if self._transposed else parts[role] for role in ("codes", "scales"))
        codes, factors = nibbles(codes.flatten(1)), None
        if "global" in parts:  # compressed-tensors divides by it, and ModelOpt multiplies
            factor = parts["global"].float().reshape(1, 1)
            factors = (1 / factor if self.keys["global"].endswith("_global_scale") else factor).expand(len(codes), 1)
        return Coded(codes, scales.view(torch.uint8), None, factors)


class PackedIntegers(Reader):
    """Reads compressed-tensors' int4: eight inputs in a word of codes, and eight outputs in one of zero points."""

    def _check(self) -> None:
        key = self.key
        *experts, width, _ = self._take("codes", f"{key}_packed", (torch.int32,))
        self.shape = (*experts, width, depth := _inputs_of(self._entries, key))
        self._take("codes", f"{key}_packed", (torch.int32,), (*experts, width, ceil_div(depth, 8)))
        groups = (self._take("scales", f"{key}_scale", FLOAT_DTYPES) or (0,))[-1]
        self._take("scales", f"{key}_scale", FLOAT_DTYPES, (*experts, width, groups))
        has_zeros = f"{key}_zero_point" in self._entries or (self._scheme.form.storage.has_zeros and self._is_uniform)
        storage = formats.INT4_ASYMMETRIC if has_zeros else formats.INT4
        self.form = Format(storage.name, self._group(f"{key}_scale", groups))
        if has_zeros:
            self._take("zeros", f"{key}_zero_point", (torch.int32,), (*experts, ceil_div(width, 8), groups))

    @property
    def _is_uniform(self) -> bool:
        return len(self._scheme.groups) == 1

    def _decoded(self, parts: dict[str, Tensor]) -> Coded:
        codes = nibbles(parts["codes"])[:, : self.shape[-1]]
        zeros = nibbles(parts["zeros"].T).T[: len(codes)].to(torch.int8) - 8 if "zeros" in parts else None
        return Coded(codes, parts["scales"], zeros)


class PackedBytes(EightBits):
    """Reads compressed-tensors' packed int8, which has four inputs in each int32 word, each stored plus 128."""

    def _check(self) -> None:
        *rows, _ = self._take("codes", f"{self.key}_packed", (torch.int32,))
        self.shape, self._transposed = (*rows, _inputs_of(self._entries, self.key)), False
        self._check_scales(torch.int8)

    def _oriented(self, parts: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        codes = (parts["codes"].contiguous().view(torch.uint8) ^ 0x80).view(torch.int8)[:, : self.shape[-1]]
        return super()._oriented(parts | {"codes": codes})


def _inputs_of(entries: Entries, key: str) -> int:
    """Return a packed weight's number of input features, from the `_shape` tensor that compressed-tensors saves."""
    entry = entries.get(f"{key}_shape")
    if entry is None or entry.dtype.is_floating_point or not 0 < entry.shape.numel() < 2**16:
        raise ValueError(f"{key}_shape is missing, or does not hold the matrix's sizes")
    return int(entry[...].flatten()[-1])


class Gptq(Reader):
    """Reads GPTQ's int4 weights, and dequantises its int8 ones.

    int4 codes are `[inputs / 8, outputs]`, with eight inputs in a word. A word of zero points has eight outputs.
    """

    _bits, misfit = 4, "GPTQ codes with bits=8"

    def _check(self) -> None:
        *experts, words, width = self._take("codes", f"{self._layer}.qweight", (torch.int32,))
        widths, zeros = self._scheme.widths, self._take("zeros", f"{self._layer}.qzeros", (torch.int32,))
        self._bits = next((bits for bits in widths if zeros[-1:] == (ceil_div(width * bits, 32),)), widths[0])
        self.shape = (*experts, width, words * 32 // self._bits)
        self._check_groups()
        if f"{self._layer}.g_idx" in self._entries:
            self._take("order", f"{self._layer}.g_idx", (torch.int32, torch.int64), (*experts, self.shape[-1]))

    def _check_groups(self) -> None:
        (*experts, width, _), scales = self.shape, f"{self._layer}.scales"
        groups = (0, 0, *self._take("scales", scales, FLOAT_DTYPES))[-2]
        self._take("scales", scales, FLOAT_DTYPES, (*experts, groups, width))
        self.form = Format(self._scheme.form.name, self._group(scales, groups))
        words = ceil_div(width * self._bits, 32)
        self._take("zeros", f"{self._layer}.qzeros", (torch.int32,), (*experts, groups, words))

    @property
    def fits_kernels(self) -> bool:
        return self._bits == 4

    def _unpacked(self, parts: dict[str, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """Return the unsigned codes and zero points with a row for each output feature, and each input's group."""
        width, depth = self.shape[-2:]
        groups = torch.arange(depth, device=parts["codes"].device) // (self.form.group or depth)
        if "order" in parts and (parts["order"] != groups).any():
            raise ValueError(f"{self.keys['order']} reorders the inputs, as desc_act does, which is not supported")
        unpack, mask = nibbles if self._bits == 4 else _bytes_of, 2**self._bits - 1
        if self._scheme.zeros_borrow:
            ones = 0xFFFFFFFF // mask  # a word with 1 in each of its fields
            zeros = unpack((parts["zeros"].long() + self._scheme.zero_offset * ones).int())
        else:
            zeros = unpack(parts["zeros"]) + self._scheme.zero_offset & mask
        return unpack(parts["codes"].T), zeros.T[:width], groups

    def _decoded(self, parts: dict[str, Tensor]) -> Coded:
        codes, zeros, _ = self._unpacked(parts)
        zeros = zeros.to(torch.int8) - 8
        if not self.form.storage.has_zeros and zeros.any():
            raise ValueError(f"{self.keys['zeros']} has zero points other than 8, though the config says sym=True")
        return Coded(codes, parts["scales"].T, zeros if self.form.storage.has_zeros else None)

    def weights(self, expert: int | None) -> Tensor:
        if self._bits == 4:
            return super().weights(expert)
        codes, zeros, groups = self._unpacked(parts := self._parts(expert, "cpu"))
        return (codes.float() - zeros[:, groups]) * parts["scales"].T.float()[:, groups]


class Awq(Gptq):
    """Reads AWQ's int4 weights.

    The codes are `[inputs, outputs / 8]`, with eight outputs in a word, out of order. The zero points are packed alike.
    """

    def _check(self) -> None:
        *experts, depth, words = self._take("codes", f"{self._layer}.qweight", (torch.int32,))
        self.shape = (*experts, 8 * words, depth)
        self._check_groups()

    def _decoded(self, parts: dict[str, Tensor]) -> Coded:
        codes, zeros = (
            nibbles(parts[role]).unflatten(1, (-1, 8))[..., _AWQ_PLACES].flatten(1).T for role in ("codes", "zeros")
        )
        return Coded(codes, parts["scales"].T, zeros.to(torch.int8) - 8)


class Nf4(Reader):
    """Reads bitsandbytes' NF4: the flattened tensor, with each even element in a high nibble.

    The scales may be quantised too.
    """

    def _check(self) -> None:
        key = self.key
        self._take("state", key + NF4_STATE, (torch.uint8,))
        try:
            state = json.loads(bytes(self._entries[key + NF4_STATE][...].tolist()))
            self.shape, self._size = tuple(map(int, state["shape"])), int(state["blocksize"])
            self._nested_size, self._offset = (
                int(state.get("nested_blocksize", 0)),
                float(state.get("nested_offset", 0)),
            )
        except (ValueError, LookupError, TypeError) as error:
            raise ValueError(f"{key}{NF4_STATE} does not hold bitsandbytes' state: {error!r}") from None
        if len(self.shape) < 2 or min(*self.shape, self._size) < 1 or (self._transposed and len(self.shape) > 2):
            raise ValueError(f"{key} is NF4 in blocks that do not run along the inputs, which is not supported")
        count = math.prod(self.shape)
        blocks, itemsize = ceil_div(count, self._size), getattr(self._entries.get(key), "dtype", E4M3).itemsize
        words = ceil_div(count, 2 * itemsize)
        self._take("codes", key, (torch.uint8, *FLOAT_DTYPES), (words, 1), (words,))
        self._take("scales", f"{key}.absmax", (torch.uint8,) if self._nested_size else FLOAT_DTYPES, (blocks,))
        self._take("table", f"{key}.quant_map", FLOAT_DTYPES, (16,))
        if self._nested_size:
            self._take("outer", f"{key}.nested_absmax", FLOAT_DTYPES, (ceil_div(blocks, self._nested_size),))
            self._take("outer_table", f"{key}.nested_quant_map", FLOAT_DTYPES, (256,))
        self._step = math.gcd(self._size, self.shape[-1])  # blocks may run across rows
        self.form = Format(formats.NF4.name, self._step if self.fits_kernels else 0)

    @property
    def fits_kernels(self) -> bool:
        return self._step % formats.NF4.group_step == 0

    def read(self, expert: int | None, device: torch.device | str) -> Coded:
        entries, (width, depth) = {role: self._entries[key] for role, key in self.keys.items()}, self.shape[-2:]
        if not torch.allclose(
            entries["table"][...].float().cpu(), torch.tensor(formats.NF4.table, device="cpu"), 0, 1e-6
        ):
            raise ValueError(f"{self.keys['table']} is not NF4's table")
        first, in_word = (expert or 0) * width * depth, 2 * entries["codes"].dtype.itemsize
        words = entries["codes"][first // in_word : ceil_div(first + width * depth, in_word)].to(device)
        codes = nibbles(words.flatten()).view(-1, 2).flip(1).flatten()[first % in_word :][: width * depth]
        blocks = torch.arange(first, first + width * depth, self._step, device=device) // self._size
        start = first // self._size
        scales = entries["scales"][start : ceil_div(first + width * depth, self._size)].to(device)[blocks - start]
        if self._nested_size:
            table, outer = (entries[role][...].to(device).float() for role in ("outer_table", "outer"))
            scales = table[scales.long()] * outer[blocks // self._nested_size] + self._offset
        return Coded(codes.view(width, depth), scales.float().view(width, -1))

    def weights(self, expert: int | None) -> Tensor:
        codes, scales, *_ = self.read(expert, "cpu")
        return rounding.weights_of(formats.NF4, self._step, torch.float32, codes, scales)


def weight_key(key: str) -> str:
    """Return the 16-bit checkpoint's key for the weight whose codes lie under `key`. Other keys stay as they are."""
    if key.endswith(".qweight"):
        return key.removesuffix("qweight") + "weight"
    return key.removesuffix("_packed").removesuffix("_blocks")


def reader_for(entries: Entries, key: str, scheme: Scheme) -> type[Reader] | None:
    """Return the reader class for the layout of the weight `key`, or None if the weight is not quantised."""
    layer = key.removesuffix(".weight")
    if f"{layer}.qweight" in entries:
        if scheme.method not in ("gptq", "awq"):
            raise ValueError(f"{layer}.qweight does not belong in a {scheme.method} checkpoint")
        return Awq if scheme.method == "awq" else Gptq
    if (packed := entries.get(f"{key}_packed")) is not None and packed.dtype == torch.int32:
        depth = _inputs_of(entries, key)
        return PackedBytes if packed.shape[-1:] == (ceil_div(depth, 4),) != (ceil_div(depth, 8),) else PackedIntegers
    if packed is not None or f"{key}_blocks" in entries:
        return E2M1
    dtype = entries[key].dtype
    if (
        key + NF4_STATE in entries
        or f"{key}.absmax" in entries
        or (scheme.method, dtype) == ("bitsandbytes", torch.uint8)
    ):
        return Nf4
    if dtype in BYTES and (dtype != torch.int8 or scheme.method == "fp8"):
        return E2M1
    has_scales = key.endswith(("weight", "_proj")) and (f"{key}_scale" in entries or f"{key}_scale_inv" in entries)
    return EightBits if dtype.itemsize == 1 or has_scales else None
