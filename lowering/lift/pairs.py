"""This module reads the (token, expert) pairs of one trace off a region's inputs, whatever form they have."""

from __future__ import annotations

import torch

from moe_compiler.lowering.detect.region import Region, tensor
from moe_compiler.lowering.ir import grouping, selection
from moe_compiler.lowering.ir.selection import Form
from moe_compiler.lowering.lift.field import along


def ids_of(region: Region) -> torch.Tensor:
    """Return the expert ids that a traced expert loop (region) was given, as `[tokens, slots]`.

    Where the choice is a table of flags, a slot that is not chosen gets the id after the last expert's.
    """
    values, form = tensor(region.ids), region.layout.form
    if form.has_ids:
        shared_rows = region.choice_count if form.is_shared else None
        return _by_token(region, [region.values(each).long() for each in region.edges.ids], shared_rows)
    if form is Form.CAPACITY_BUFFERS:
        return selection.capacity_buffer_ids(torch.empty(*values.shape[:-1], 0), *region.layout.axes).long()
    if form is Form.GROUPED:
        return grouping.ids_of_rows(values, region.layout.axes[0], torch.empty(region.tokens, 0))
    if form is Form.LISTS:
        return selection.tabulated(values, None, torch.empty(region.tokens), region.layout.axes).long()
    table = values.reshape(region.tokens, -1)
    if form is Form.LAST:
        return selection.last_flagged(table).long()
    ids = torch.arange(table.shape[1]).expand(table.shape)
    return ids if form is Form.GATES else torch.where(table != 0, ids, table.shape[1])


def for_slots(region: Region, values: list[torch.Tensor], ids: torch.Tensor) -> torch.Tensor:
    """Rearrange values that have the shapes of the region's routing weights as `[tokens, slots]`, to match `ids`."""
    layout = region.layout
    shared_rows = len(values[0]) if layout.has_weights_by_sequence else region.choice_count
    table = _by_token(region, values, shared_rows if layout.shares_weights else None)
    return in_slots(table, ids, region.dense and not layout.form.has_slot_for_each_expert)


def columns_for_slots(region: Region, ids: torch.Tensor) -> torch.Tensor:
    """Return, as `[tokens, slots]`, the index of each slot's routing weight among its token's, or -1 if unweighted."""
    return for_slots(region, columns_of(region), ids) if region.weights else torch.full_like(ids, -1)


def _by_token(region: Region, parts: list[torch.Tensor], shared_rows: int | None) -> torch.Tensor:
    """Return values as `[tokens, columns]`. If whole sequences or the batch share them, they have `shared_rows`."""
    layout, values = region.layout, parts[0]
    if shared_rows is not None:
        return selection.for_each_token(values.reshape(shared_rows, -1), torch.empty(region.tokens, 0))
    if layout.form is Form.LISTS and layout.weights == "slot":
        return selection.tabulated(tensor(region.ids), values, torch.empty(region.tokens), layout.axes)
    return torch.cat([part.reshape(region.tokens, -1) for part in parts], 1)


def in_slots(table: torch.Tensor, ids: torch.Tensor, is_by_expert: bool) -> torch.Tensor:
    """Return each slot's entry of a per-token table, as `[tokens, slots]`.

    The table has a column for each expert if `is_by_expert`, and otherwise one for each slot or one for all slots.
    """
    return selection.at_ids(table, ids, False) if is_by_expert else table.expand(ids.shape)


def columns_of(region: Region) -> list[torch.Tensor]:
    """Return an integer for each routing weight that tells it from its token's other weights, such as its slot.

    There is one result for each of the expert loop's tensors of routing weights, with that tensor's shape.
    """
    weights, layout = tensor(region.edges.weights[0]), region.layout
    if layout.shares_weights:
        return [torch.arange(weights.numel()).view(weights.shape)]
    if layout.form is Form.LISTS and layout.weights == "slot":
        return [torch.from_numpy(along(layout.axes[1], weights.shape)).expand(weights.shape)]
    columns = torch.arange(weights.numel() // region.tokens).repeat(region.tokens)
    return [slot + columns.view(region.values(each).shape) for slot, each in enumerate(region.edges.weights)]


def owners_of(region: Region, weights: torch.Tensor) -> torch.Tensor:
    """Return the token of each routing weight, counted from one. Zero marks a weight that several tokens share."""
    layout = region.layout
    if layout.shares_weights:
        return torch.zeros(weights.shape, dtype=torch.long)
    if layout.form is Form.LISTS and layout.weights == "slot":
        lists = tensor(region.ids).movedim(layout.axes, (-2, -1))
        groups = lists.shape[:-2].numel()
        firsts = torch.arange(groups).view(*lists.shape[:-2], 1, 1) * (region.tokens // groups)
        return (1 + firsts + lists).movedim((-2, -1), layout.axes)
    return 1 + torch.arange(region.tokens).repeat_interleave(weights.numel() // region.tokens).view(weights.shape)
