"""Converts a block's quantised weights, in a checkpoint or in a loaded model, to those of a `QuantizedWeights`."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..lowering.ir import formats
from ..lowering.ir.block import BlockSpec
from ..lowering.ir.formats import BLOCK, Format
from ..lowering.ir.matmuls import Matmul
from ..lowering.ir.operands import View
from ..quantization.coded import Coded, joined, matmuls_of
from .readers import Reader


class ProjectionRows(NamedTuple):
    """The location of one projection of one expert: a quantised weight's reader, and the output features within it."""

    reader: Reader
    expert: int | None  # the matrix's index, if the reader's weight is a stack
    chosen: slice


class Axes(NamedTuple):
    """The orientation and the position of a projection within one of the model's own weight tensors."""

    is_transposed: bool
    outputs: int  # all output features that the tensor holds for one expert
    chosen: slice  # the projection's own output features


def axes_of(spec: BlockSpec, matmul: Matmul, view: View, name: str) -> Axes:
    """Return a weight tensor's orientation, its number of output features, and the slice of them that is a projection.

    `view` is the projection: gate, up or down. Raises `ValueError` unless the tensor, `name`, is one matrix for each
    expert.
    """
    operand = spec.operands[view.operand]
    is_transposed = view.in_stride != operand.strides[-1]
    (outputs, inputs), (unit, _) = (
        each[-2:][:: -1 if is_transposed else 1] for each in (operand.shape, operand.strides)
    )
    experts = () if operand.per_expert else (spec.experts,)
    is_in_rows = not (view.offset % unit or view.out_stride % unit) and view.offset // unit < outputs
    if operand.shape[:-2] != experts or inputs != matmul.size_k or not is_in_rows:
        raise ValueError(f"{name} is not one matrix for each expert, so its quantised form cannot be read")
    first, step = view.offset // unit, view.out_stride // unit
    return Axes(is_transposed, outputs, slice(first, first + step * (matmul.width - 1) + 1, step))


def rows_in(reader: Reader, expert: int | None, shape: Sequence[int], chosen: slice = slice(None)) -> ProjectionRows:
    """Return a record that locates one expert's projection as the output features `chosen` of a quantised weight.

    Raises `ValueError` unless that weight, which `reader` reads, has `shape`.
    """
    if reader.shape != tuple(shape):
        raise ValueError(f"{reader.key} stands for a weight of shape {list(reader.shape)}; expected {list(shape)}")
    return ProjectionRows(reader, expert, slice(*chosen.indices(shape[-2])))


def rows_of_block(
    spec: BlockSpec, names: Sequence[str], readers: Mapping[str, Reader]
) -> dict[str, list[ProjectionRows]]:
    """Locate each projection of each expert, in quantised weights that have the shapes of the block's own tensors.

    `names` has a name for each of the spec's tensors, and `readers` has a reader for each weight among them.
    """
    rows = {}
    for _, matmul in matmuls_of(spec):
        for name, projection in matmul.projections:
            group = spec.group(names)[projection.weight.operand]
            axes = axes_of(spec, matmul, projection.weight, group[0])
            shape, experts = (axes.outputs, matmul.size_k), range(spec.experts)
            if spec.operands[projection.weight.operand].per_expert:
                rows[name] = [rows_in(readers[each], None, shape, axes.chosen) for each in group]
            else:
                rows[name] = [rows_in(readers[group[0]], each, (spec.experts, *shape), axes.chosen) for each in experts]
    return rows


class PackedExperts:
    """A block's quantised expert weights in another library's layout, with the one format that can hold them all.

    The constructor reads no weights, and raises `ValueError` if there is no such format.
    """

    def __init__(self, spec: BlockSpec, rows: dict[str, list[ProjectionRows]]) -> None:
        """Choose one quantised format that holds all of a block's checkpoint weights, or raise `ValueError`.

        `rows` gives, by projection name and then by expert, the weight and the slice of its outputs to read.
        """
        self._spec, self._rows = spec, rows
        readers = [each.reader for projection in rows.values() for each in projection]
        first = readers[0]
        for reader in readers:
            if not reader.fits_kernels:
                raise ValueError(f"{reader.key} has {reader.misfit}, which is not supported in the experts")
            if reader.form.storage != first.form.storage or bool(reader.form.group) != bool(first.form.group):
                raise ValueError(f"{reader.key} is {reader.form.label}, and {first.key} is {first.form.label}")
        self.form = replace(first.form, group=math.gcd(*(reader.form.group for reader in readers)))
        if self.form.storage.scale_rows > 1 and not self._keeps_blocks():
            self.form = Format(formats.FP8_GROUP.name, BLOCK)

    def _keeps_blocks(self) -> bool:
        """Tell whether a checkpoint's 128 x 128 scale blocks stay aligned when gate and up are joined into `w13`."""
        rows, inner = self._rows, self._spec.inner
        for gate, up in zip(rows.get("gate", ()), rows["up"], strict=False):
            is_one_matrix = gate.reader is up.reader and (gate.chosen.start, up.chosen.start) == (0, inner)
            if not is_one_matrix and (inner % BLOCK or gate.chosen.start % BLOCK or up.chosen.start % BLOCK):
                return False
        firsts = [*rows.get("gate", rows["up"]), *rows["down"]]
        if any(each.chosen.start % BLOCK for each in firsts):
            return False
        return all(each.chosen.step == 1 for projection in rows.values() for each in projection)

    @torch.no_grad()
    def read(self, device: torch.device) -> dict[str, Tensor]:
        """Read a block's quantised weights and scales onto a device, and return them stacked over the experts, by name.

        The names are `w13`, `w2` and those of their scales. Biases are not read.
        """
        result: dict[str, Tensor] = {}
        for suffix, matmul in matmuls_of(self._spec):
            for expert in range(self._spec.experts):
                for kind, part in self._matrix(matmul, expert, device).stored(self.form).items():
                    if (name := f"w{suffix}{kind}") not in result:
                        result[name] = part.new_empty((self._spec.experts, *part.shape))
                    if part.dtype != result[name].dtype:  # so that no expert's scales are rounded
                        result[name] = result[name].float()
                    result[name][expert] = part
        return result

    def _matrix(self, matmul: Matmul, expert: int, device: torch.device) -> Coded:
        @functools.cache
        def read(reader: Reader, index: int | None) -> Coded:
            return reader.read(index, device).regrouped(reader.form.group, self.form.group)

        parts = [self._rows[name][expert] for name, _ in matmul.projections]
        return joined([read(each.reader, each.expert).rows(each.chosen) for each in parts])
