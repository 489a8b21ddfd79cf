"""Reads and writes a quantised or offloaded block's weights in their original layouts, an expert at a time."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..lowering.ir.block import BlockSpec
from ..lowering.ir.matmuls import segments
from ..lowering.ir.sizes import span
from ..runtime import scale_range
from ..runtime.matrices import Matrices
from ..stores import Store
from .coded import matmuls_of
from .requantize import rounded_rows


class Layout(NamedTuple):
    """Says where a tensor's entries lie in the memory that an original weight had, in elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @property
    def end(self) -> int:
        return self.offset + (0 if 0 in self.shape else span(self.shape, self.strides))


class Part(NamedTuple):
    """Locates one expert's matrix or bias for one projection (gate, up or down), within an original weight."""

    stored: str  # the container's tensor that holds it: "w13", "w2", "b13" or "b2"
    expert: int
    rows: range  # its output features in that tensor
    layout: Layout


class Original(NamedTuple):
    """Describes the layout of a tensor that quantising has removed, and the parts that it consists of."""

    layout: Layout
    parts: list[Part]


@functools.lru_cache(maxsize=64)
def originals_of(text: str, names: tuple[str, ...]) -> dict[str, Original]:
    """Describe each tensor that a container has replaced, by name. The arguments are its `spec` and its `names`."""
    spec, parts = BlockSpec.parse(text), defaultdict(list)
    groups = spec.group(names)
    for (suffix, matmul), expert in itertools.product(matmuls_of(spec), range(spec.experts)):
        for index, (_, projection) in enumerate(matmul.projections):
            rows = range(index * matmul.width, (index + 1) * matmul.width)
            for kind, view, rank in (("w", projection.weight, 2), ("b", projection.bias, 1)):
                if view:
                    shape, strides = (matmul.width, matmul.size_k)[:rank], (view.out_stride, view.in_stride)[:rank]
                    layout = Layout(shape, strides, view.offset + expert * view.expert_stride)
                    group = groups[view.operand]
                    parts[group[expert % len(group)]].append(Part(kind + suffix, expert, rows, layout))
    return {
        name: Original(Layout(spec.operands[index].shape, spec.operands[index].strides), parts[name])
        for index, group in groups.items()
        for name in group
    }


def is_partitioned(store: Store) -> bool:
    """Tell whether FSDP2 or ZeRO-3 has left this rank only a part of a container's tensors for now."""
    return any(type(each).__name__ == "DTensor" or not each.numel() for each in store.tensors.values())


def device_of(store: Store) -> torch.device:
    """Return the device on which a container's experts compute, which accelerate loads them to if it offloads them."""
    hook = vars(store).get("_hf_hook")
    for each in getattr(hook, "hooks", [hook]):
        if getattr(each, "offload", False) and each.execution_device is not None:
            return torch.device(each.execution_device)
    return store.device


def matrices_of(store: Store) -> Matrices:
    """Return a reader of the tensors that a quantised container has now, which dequantises to the container's dtype."""
    if is_partitioned(store):
        raise RuntimeError("FSDP or ZeRO-3 has sharded these quantised experts: gather them to use their weights")
    _, tensors, spec = store.weights()
    return Matrices(_in_dtype(spec, store.dtype), tensors)


@functools.lru_cache(maxsize=64)
def _in_dtype(text: str, dtype: torch.dtype) -> BlockSpec:
    return replace(BlockSpec.parse(text), dtype=dtype)


def _stored_rows(matrices: Matrices, stored: str, expert: int) -> Tensor:
    """Return one expert's dequantised matrix, or its bias, with the gate's rows before up's."""
    matmul = dict(matmuls_of(matrices.spec))[stored[1:]]
    if stored.startswith("b"):
        bias = matmul.projections[0][1].bias
        assert bias
        return matrices.read(bias, expert, len(matmul.projections) * matmul.width)
    (segment,) = segments(matmul)
    return matrices.dense(matmul, segment, expert)


def _plain_part(matrices: Matrices, part: Part) -> Tensor:
    """Return the view of a container's unquantised tensors that holds a part."""
    matmul = dict(matmuls_of(matrices.spec))[part.stored[1:]]
    _, projection = matmul.projections[part.rows.start // matmul.width]
    view = projection.bias if part.stored.startswith("b") else projection.weight
    assert view
    return matrices.read(view, part.expert, *part.layout.shape)


def _by_matrix(parts: Sequence[Part]) -> Iterator[tuple[str, int, list[Part]]]:
    for (stored, expert), group in itertools.groupby(parts, lambda part: (part.stored, part.expert)):
        yield stored, expert, list(group)


class Window:
    """Holds a dequantised copy of those parts of an original weight that a view of it touches.

    `values` is that view, as a plain tensor. A bias's is differentiable. Entries that no expert uses are 0.
    """

    def __init__(self, matrices: Matrices, parts: Sequence[Part], view: Layout, device: torch.device) -> None:
        start, end = view.offset, view.end
        self._matrices = matrices
        self._parts = [part for part in parts if part.layout.offset < end and start < part.layout.end]
        layouts = [view, *(part.layout for part in self._parts)]
        self._start = min(each.offset for each in layouts)
        size = max(each.end for each in layouts) - self._start
        self._memory = torch.zeros(size, dtype=matrices.spec.dtype, device=device)
        for stored, expert, group in () if device.type == "meta" else _by_matrix(self._parts):
            rows = _stored_rows(matrices, stored, expert) if matrices.spec.format else None
            for part in group:
                values = _plain_part(matrices, part) if rows is None else rows[part.rows.start : part.rows.stop]
                self._at(part.layout).copy_(values)
        self.values = self._at(view)

    def _at(self, layout: Layout) -> Tensor:
        return self._memory.as_strided(layout.shape, layout.strides, layout.offset - self._start)

    def write_back(self, store: Store) -> bool:
        """Round the parts that have been changed through `values` into the container. The others keep their codes.

        Return False if there were changes and rounding has undone them all. Raises `ValueError`, and writes nothing,
        if a weight is not finite.
        """
        if self._memory.is_meta:
            return True
        with store.writing(), torch.inference_mode():  # in which inference tensors can be written too
            updates = list(self._updates(store))
            is_kept = not updates or not all(_have_same_bits(*update) for update in updates)
            for target, rows in updates:
                target.copy_(rows)
        scale_range.forget()
        return is_kept

    def _updates(self, store: Store) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield (a view of one of the container's tensors, its new values) for the parts that have been changed."""
        tensors, form = store.stored(), store.form
        if form is None:
            for part in self._parts:
                if not _have_same_bits(old := _plain_part(self._matrices, part), self._at(part.layout)):
                    yield old, self._at(part.layout)
            return
        if any(tensors[name].untyped_storage() is not own.untyped_storage() for name, own in store.tensors.items()):
            raise RuntimeError("quantised experts cannot be changed while another library has offloaded or cast them")
        for stored, expert, group in _by_matrix(self._parts):
            matrix, changed = _stored_rows(self._matrices, stored, expert).clone(), list[range]()
            for part in group:
                old, new = matrix[part.rows.start : part.rows.stop], self._at(part.layout).to(matrix.device)
                if not torch.equal(old.to(new.dtype), new):
                    old.copy_(new)
                    changed.append(part.rows)
            if changed and stored.startswith("b"):
                yield tensors[stored][expert], matrix
            elif changed:
                own = {name.removeprefix(stored): it[expert] for name, it in tensors.items() if name.startswith(stored)}
                yield from rounded_rows(matrix, changed, own, form)


def _have_same_bits(old: Tensor, new: Tensor) -> bool:
    return torch.equal(*(each.to(old).flatten().contiguous().view(torch.uint8) for each in (old, new)))
