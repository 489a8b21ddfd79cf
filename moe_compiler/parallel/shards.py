"""Cut a block's tensors down to some experts and a part of the inner width, and say where each piece came from."""

from __future__ import annotations

import functools
import math
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..lowering.ir.block import BlockSpec
from ..lowering.ir.formats import BLOCK, Format
from ..lowering.ir.matmuls import Panel, bias_segments, down_matmul, segments, up_matmul
from ..lowering.ir.operands import Operand, Projection, View
from ..lowering.ir.stacked import row_axis
from ..runtime.matrices import part_of

# The name of an empty parameter that gets a gradient in every step. A rank whose experts are all idle has no other, and
# it is through a shard's gradient that clipping and GradScaler reach the collectives that all ranks must join.
EMPTY = "empty"


class Piece(NamedTuple):
    """A slice of one expert in a rank's local tensor, with its position in the unsharded tensor.

    `local` names the local tensor, and `place` indexes the slice in it. `key` is the unsharded tensor's state-dict key,
    and `corner` has the slice's offsets there.
    """

    local: str
    place: tuple[Any, ...]
    key: str
    corner: torch.Size
    axes: tuple[int | None, ...]  # for each unsharded axis, the slice's own axis, or None if it has length 1 there

    def box(self, local: Tensor) -> Tensor:
        """Return a view of this slice of a rank's parameter, with its axes arranged as in the unsharded weight."""
        run = local[self.place]
        shape, strides = (
            [1 if axis is None else each[axis] for axis in self.axes] for each in (run.shape, run.stride())
        )
        return run.as_strided(shape, strides)


def listed_name(name: str, slot: int) -> str:
    """Return the name of one local expert's parameter, where it has its own in place of a row of the stack `name`."""
    return f"{name}_{slot}"


def sources_by_expert(spec: BlockSpec) -> dict[str, int]:
    """Return the local tensors whose originals are a tensor for each expert, with the index of the first of those."""
    places = spec.group(range(spec.tensor_count))
    operands = {name: segment.view.operand for name, segment, *_ in _float_tensors(spec, True)}
    return {name: places[index][0] for name, index in operands.items() if spec.operands[index].per_expert}


def _locate(run: Tensor, whole: Tensor) -> tuple[torch.Size, tuple[int | None, ...]]:
    """Return the offsets of the view `run` within `whole`, and for each axis of `whole`, the view's axis along it."""
    corner, axes, rest = [0] * whole.dim(), list[int | None]([None] * whole.dim()), int(run.storage_offset())
    own = {stride: axis for axis, stride in enumerate(run.stride()) if run.shape[axis] > 1}
    for stride, axis in sorted(
        ((n, axis) for axis, n in enumerate(whole.stride()) if whole.shape[axis] > 1), reverse=True
    ):
        corner[axis], rest = divmod(rest, stride)
        if stride in own and corner[axis] + run.shape[own[stride]] <= whole.shape[axis]:
            axes[axis] = own.pop(stride)
    if own:
        raise ValueError("an expert's matrix does not lie along the axes of the tensor that holds it")
    return torch.Size(corner), tuple(axes)


@dataclass(frozen=True)
class _Part:
    """The recipe for one local tensor: from each expert's unsharded matrix or vector, take `runs` along `axis`.

    `wholes` has each expert's state-dict key and unsharded view, and `runs` are ranges of indices.
    """

    name: str
    wholes: list[tuple[str, Tensor]]
    axis: int
    runs: list[range]


@dataclass(frozen=True)
class Share:
    """The experts, and the range of their inner width, that one rank holds."""

    experts: tuple[int, ...]
    inner: range
    has_last_bias: bool  # of the ranks that split the inner width, only one adds the down projection's bias


def inner_unit(spec: BlockSpec, form: Format | None, ranks: int) -> int:
    """Return the number at whose multiples the experts' inner width may be split between ranks.

    It keeps blocks of scales whole or, in formats without those, keeps rows aligned for wide loads where it can.
    """
    if form and form.storage.needs_whole_blocks:
        return math.lcm(BLOCK, form.group or 1)
    return next(unit for unit in (64, 8, 1) if spec.inner >= 4 * unit * ranks or unit == 1)


def cut(
    spec: BlockSpec,
    wholes: dict[str, Tensor],
    names: Sequence[str],
    form: Format | None,
    share: Share,
    listed: Container[str] = (),
) -> tuple[dict[str, tuple[tuple[int, ...], torch.dtype]], list[Piece]]:
    """Work out a rank's local tensors: return each one's shape and dtype by name, and the slices that fill them.

    `wholes` are the block's unsharded tensors by state-dict key, on the meta device. A local tensor stacks the rank's
    experts, unless its name is in `listed`: each expert then gets a tensor of its own.
    """
    layouts, pieces = {}, []
    for part in _quantized_parts(spec, wholes, form, share) if form else _float_parts(spec, wholes, names, share):
        like, runs = part.wholes[0][1], [run for run in part.runs if run]
        shape = [sum(map(len, runs)) if axis == part.axis else size for axis, size in enumerate(like.shape)]
        if part.name not in listed:
            layouts[part.name] = (len(share.experts), *shape), like.dtype
        for slot, expert in enumerate(share.experts):
            name, row = (listed_name(part.name, slot), ()) if part.name in listed else (part.name, (slot,))
            layouts.setdefault(name, (tuple(shape), like.dtype))
            (key, whole), start = part.wholes[expert], 0
            for run in runs:
                index = (*row, *[slice(None)] * part.axis, slice(start, start := start + len(run)))
                where = _locate(whole.narrow(part.axis, run.start, len(run)), wholes[key])
                pieces.append(Piece(name, index, key, *where))
    return layouts, pieces


def _runs(inner: range, width: int, copies: int, unit: int = 1) -> list[range]:
    """Return the index ranges of a rank's part of the experts' inner width, `inner`, along one axis of a weight.

    The axis holds that width `copies` times in a row, as for gate and up. Each entry stands for `unit` features.
    """
    return [range((n * width + inner.start) // unit, -(-(n * width + inner.stop) // unit)) for n in range(copies)]


def _float_tensors(spec: BlockSpec, has_last_bias: bool) -> list[tuple[str, Panel, bool, bool]]:
    """List the weight and bias tensors that a rank holds for its share of unquantised experts.

    Each is (name, its part of the matmul's weights, whether it is of the first layer, whether it is a matrix).
    """
    up, down = up_matmul(spec), down_matmul(spec)
    tensors = [(each.name, each, matmul is up, True) for matmul in (up, down) for each in segments(matmul)]
    matmuls = (up, down) if has_last_bias else (up,)
    return tensors + [(f"{each.name}_bias", each, m is up, False) for m in matmuls for each in bias_segments(m)]


def _float_parts(spec: BlockSpec, wholes: dict[str, Tensor], names: Sequence[str], share: Share) -> list[_Part]:
    parts, keys, inner = [], spec.group(names), share.inner
    for name, segment, is_first, is_matrix in _float_tensors(spec, share.has_last_bias):
        shape = (len(segment.names) * spec.inner, spec.hidden) if is_first else (spec.out_features, spec.inner)
        own = keys[segment.view.operand]
        group = [wholes[key] for key in own]
        views = [
            (own[e % len(own)], part_of(group, segment.view, e, *shape[: 1 + is_matrix])) for e in range(spec.experts)
        ]
        if not is_first:
            parts.append(_Part(name, views, int(is_matrix), [inner if is_matrix else range(spec.out_features)]))
        elif segment.pairing == "interleaved":
            parts.append(_Part(name, views, 0, [range(2 * inner.start, 2 * inner.stop)]))
        else:
            parts.append(_Part(name, views, 0, _runs(inner, spec.inner, len(segment.names))))
    return parts


def _quantized_parts(spec: BlockSpec, wholes: dict[str, Tensor], form: Format, share: Share) -> list[_Part]:
    first = functools.partial(_runs, share.inner, spec.inner, len(spec.branches))
    second, storage = functools.partial(_runs, share.inner, spec.inner, 1), form.storage
    cuts: dict[str, tuple[int, list[range]] | None] = {
        "w13": (row_axis(form, is_scale=False), first()),
        "w13_scale": (row_axis(form, is_scale=True), first(storage.scale_rows)),
        "b13": (0, first()),
        "w2": (0, second(BLOCK)) if storage.is_packed else (1, second()),
        "w2_scale": (storage.scale_axes.index("groups"), second(form.group)) if form.group else None,
    }
    cuts |= {"w13_zero": cuts["w13_scale"], "w2_zero": cuts["w2_scale"], "w13_global_scale": cuts["b13"]}
    parts = []
    for key, whole in wholes.items():
        name = key.rpartition(".")[2]
        # Without a cut, padding and blocks that gate and up share stay as they are.
        axis, runs = (len(share.inner) < spec.inner and cuts.get(name)) or (0, [range(whole.shape[1])])
        if name in ("w2_scale", "w2_zero") and storage.is_packed and form.group and share.inner.stop == spec.inner:
            runs = [range(runs[0].start, whole.shape[1])]
        if name != "b2" or share.has_last_bias:
            parts.append(_Part(name, [(key, each) for each in whole.unbind()], axis, runs))
    return parts


def over_local_tensors(spec: BlockSpec, operands: dict[str, Operand], share: Share) -> BlockSpec:
    """Return the spec of one rank's share of an unquantised block, over the tensors that `operands` describes."""
    local = replace(spec, experts=len(share.experts), inner=len(share.inner))
    views: dict[tuple[str, bool], View] = {}
    for name, segment, is_first, is_matrix in _float_tensors(spec, share.has_last_bias):
        operand = operands[name]
        expert_stride, row, *rest = (0, *operand.strides) if operand.per_expert else operand.strides
        for index, projection in enumerate(segment.names):
            offset, step = (index, 2) if segment.pairing == "interleaved" else (index * local.inner * is_first, 1)
            views[projection, is_matrix] = View(
                list(operands).index(name), offset * row, expert_stride, step * row, *rest
            )
    projections: Any = {name: Projection(views[name, True], views.get((name, False))) for name, _ in views}
    return replace(local, operands=tuple(operands.values()), **projections)
