"""Rebuilds another library's quantised weights from a weight container, with the bits that they had.

The container keeps a record of what it does not hold itself: sizes and dtypes, and bitsandbytes' tables and quantised
scales. A record is a dict of plain values and tensors on the CPU, so it is copied and pickled, but never cast.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..lowering.ir.block import BlockSpec
from ..lowering.ir.formats import BLOCK, Format
from ..quantization.coded import Coded, each_expert, matmuls_of
from ..stores import Store
from .experts import axes_of
from .readers import E8M0, NF4_STATE, Reader
from .writers import paired

Record = dict[str, Any]
_STATE = NF4_STATE.removeprefix(".")


def record_of(owner: Any, key: str, reader: Reader) -> Record:
    """Return a record of all that is needed to rebuild a module's quantised weight from our codes and scales."""
    weight = owner._parameters[key]
    record = {"shape": tuple(weight.shape), "dtype": weight.dtype, "requires_grad": weight.requires_grad}
    if isinstance(owner, nn.Linear):
        state = weight.quant_state.as_dict(packed=True)
        if not weight.quant_state.nested:
            del state["absmax"]
        return record | {"state": {name: tensor.to("cpu", copy=True) for name, tensor in state.items()}}
    scales = owner._parameters[f"{key}_scale_inv"]
    block = getattr(reader, "block_rows", 1), getattr(reader, "block_depth", 0)
    if (static := owner._parameters.get(f"{key}_activation_scale")) is not None:
        record["static_scales"] = static.detach().to("cpu", copy=True)
    return record | {"scales_shape": tuple(scales.shape), "scales_dtype": scales.dtype, "block": block}


def matrices_by_name(store: Store, stored: dict[str, Tensor]) -> Iterator[tuple[str, Iterator[Coded]]]:
    """Yield the name of each original weight, with its quantised matrices: one, or one for each expert."""
    spec, form = BlockSpec.parse(store.spec), store.form
    assert form
    for suffix, matmul in matmuls_of(spec):
        for operand in dict.fromkeys(projection.weight.operand for _, projection in matmul.projections):
            names, places = spec.group(store.names)[operand], dict[int, int]()
            for index, (_, projection) in enumerate(matmul.projections):
                if projection.weight.operand == operand:
                    axes = axes_of(spec, matmul, projection.weight, names[0])
                    places |= {row: index * matmul.width + n for n, row in enumerate(range(axes.outputs)[axes.chosen])}
            if len(places) != axes.outputs:
                raise ValueError(f"{names[0]} had rows that its experts do not use")
            order = torch.tensor([places[row] for row in range(axes.outputs)], device="cpu")
            matrices = (each.rows(order) for each in each_expert(stored, f"w{suffix}", form, matmul.size_k))
            if spec.operands[operand].per_expert:
                yield from ((name, iter([matrix])) for name, matrix in zip(names, matrices, strict=True))
            else:
                yield names[0], matrices


def fp8_tensors(record: Record, matrices: Iterator[Coded]) -> tuple[Tensor, Tensor]:
    """Return a stack of weights and its scales, as transformers' `FP8Experts` holds them.

    Raises `ValueError` if the scales have changed, and no longer fit its blocks or its dtype.
    """
    (rows, depth), dtype = record["block"], record["scales_dtype"]
    all_codes, all_scales = [], []
    for codes, scales, *_ in matrices:
        if codes.dtype == torch.uint8:  # MXFP4, whose scales are bytes
            codes, grid = paired(codes), scales.contiguous()
        else:
            step = max(depth // BLOCK, 1)
            grid = scales[::rows, ::step].to(E8M0 if dtype.itemsize == 1 else dtype).contiguous()
            spread = grid.float().repeat_interleave(rows, 0).repeat_interleave(step, 1)
            if not _are_equal(spread[: len(scales), : scales.shape[1]], scales):
                raise ValueError(f"its scales no longer fit blocks of {rows} outputs in {dtype}")
        all_codes.append(codes.view(record["dtype"]))
        all_scales.append(grid.view(dtype))
    return torch.stack(all_codes).view(record["shape"]), torch.stack(all_scales).view(record["scales_shape"])


def static_scales(record: Record, present: Tensor) -> Tensor:
    """Return the static scales that stayed in an `FP8Experts`, as they were before any cast of the model."""
    recorded: Tensor = record["static_scales"].to(present.device)
    return recorded if _are_equal(recorded.to(present.dtype), present) else present.detach()


def nf4_tensors(record: Record, matrix: Coded, form: Format) -> tuple[Tensor, dict[str, Tensor]]:
    """Return a weight's packed codes and its state, as bitsandbytes' `Params4bit.from_prequantized` takes them.

    Scales that were quantised themselves come back so, unless they have changed. Raises `ValueError` if they have
    changed and no longer fit its blocks.
    """
    state, scales = dict(record["state"]), matrix.scales.flatten()
    settings = json.loads(bytes(state[_STATE].tolist()))
    step = settings["blocksize"] // form.group
    absmax = scales[::step].contiguous()
    if not _are_equal(absmax.repeat_interleave(step)[: len(scales)], scales):
        raise ValueError(f"its scales no longer fit blocks of {settings['blocksize']} weights")
    if "absmax" not in state or not _stand_for(state, settings, absmax):
        plain = {name: value for name, value in settings.items() if not name.startswith("nested")}
        text = torch.tensor(list(json.dumps(plain).encode()), dtype=torch.uint8, device="cpu")
        state = {"absmax": absmax, "quant_map": state["quant_map"], _STATE: text}
    codes = paired(matrix.codes.reshape(-1, 2).flip(1)).flatten()
    return codes.view(record["dtype"]).view(record["shape"]), state


def _stand_for(state: dict[str, Tensor], settings: Record, scales: Tensor) -> bool:
    """Tell whether bitsandbytes' quantised scales, in its `state`, stand for these plain ones."""
    codes, table, outer = (state[name].to(scales.device) for name in ("absmax", "nested_quant_map", "nested_absmax"))
    factors = outer.float().repeat_interleave(settings["nested_blocksize"])[: len(codes)]
    return _are_equal(table.float()[codes.long()] * factors + float(settings["nested_offset"]), scales)


def _are_equal(one: Tensor, other: Tensor) -> bool:
    return one.is_meta or torch.allclose(one, other, rtol=0, atol=0, equal_nan=True)
