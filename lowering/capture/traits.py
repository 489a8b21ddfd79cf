"""Tells what kind of op an ATen overload is. The answers are cached, since schemas and tags are slow to read."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

aten = torch.ops.aten

FACTORIES = {
    *(aten.zeros, aten.zeros_like, aten.new_zeros, aten.ones, aten.ones_like, aten.new_ones),
    *(aten.full, aten.full_like, aten.new_full, aten.rand_like, aten.randn_like),
    *(aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided, aten.new_empty_strided),
}
_VALUE_SHAPED = {aten.nonzero, aten.masked_select, aten._unique2, aten.unique_dim, aten.unique_consecutive}
_NEED_VALUES = {*_VALUE_SHAPED, aten.bincount, aten._local_scalar_dense, aten.equal, aten.allclose}
_MATMULS = {aten.mm, aten.addmm, aten.bmm}
_SCATTERS = {"index_put", "index_put_impl", "index_add", "index_copy", "scatter", "scatter_add", "scatter_reduce"}
_GATHERS = {aten.index, aten.index_select, aten.gather}
_MASK_INDEXED = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_PARTIAL_VIEWS = {aten.slice, aten.select, aten.split}


@dataclass(frozen=True, eq=False)
class Traits:
    """Records what is true of every call of one op. The defaults are for a target that is no op, such as an einsum."""

    target: Any = None
    packet: Any = None  # the op with all of its overloads, such as `aten.add`
    written: tuple[tuple[int, str], ...] = ()  # the position and name of each argument that it changes in place
    has_effect: bool = False  # it may matter even if its result is unused
    is_random: bool = False
    is_factory: bool = False  # it reads no operand's values
    is_view: bool = False
    is_view_in_place: bool = False
    is_partial_view: bool = False  # it takes only part of an axis
    detaches: bool = False
    is_matmul: bool = False
    is_gather: bool = False
    is_scatter: bool = False
    takes_masks: bool = False  # as indices
    is_value_shaped: bool = False  # its result's shape always depends on values; `bincount` is not counted
    needs_values: bool = False  # it cannot run on the meta device


_NO_OP = Traits()
_known: dict[int, Traits] = {}  # by the op's id, which is quicker than its hash; each entry keeps its op alive


def traits_of(target: Any) -> Traits:
    """Return the traits of a logged op's target."""
    if (traits := _known.get(id(target))) is not None:
        return traits
    if not hasattr(target, "_schema"):
        return _NO_OP
    packet, schema = target.overloadpacket, target._schema
    formals = enumerate(schema.arguments)
    traits = _known[id(target)] = Traits(
        target,
        packet,
        written=tuple((n, formal.name) for n, formal in formals if formal.alias_info and formal.alias_info.is_write),
        has_effect=target.namespace != "aten" or not schema.returns,
        is_random=torch.Tag.nondeterministic_seeded in target.tags,
        is_factory=packet in FACTORIES,
        is_view=target.is_view or target is aten._unsafe_view.default,
        is_view_in_place=torch.Tag.inplace_view in target.tags,
        is_partial_view=packet in _PARTIAL_VIEWS,
        detaches=packet in (aten.detach, aten.detach_),
        is_matmul=packet in _MATMULS,
        is_gather=packet in _GATHERS,
        is_scatter=packet.__name__.strip("_") in _SCATTERS,
        takes_masks=packet in _MASK_INDEXED,
        is_value_shaped=packet in _VALUE_SHAPED or target is aten.repeat_interleave.Tensor,
        needs_values=packet in _NEED_VALUES,
    )
    return traits
