"""`torch.ops.moe_compiler.experts`: the one op that every fused block calls."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence

import torch

from .launch import Launcher, interpreting, why_no_kernels
from .lowering.spec import FLOAT_DTYPES, BlockSpec, Operand
from .portable import Portable
from .torch_state import is_observed

ID_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)

Runner = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, Sequence[torch.Tensor]], torch.Tensor]


def run_experts(
    x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, tensors: list[torch.Tensor], spec: str
) -> torch.Tensor:
    """The op, for callers that have checked `tensors` against the spec themselves.

    Skips the dispatcher unless something is watching: it costs more than the kernels of a decode step.
    """
    if torch.compiler.is_compiling() or type(x) is not torch.Tensor or x.is_meta or is_observed():
        return experts(x, ids, weights, tensors, spec)
    if torch.is_grad_enabled() and (x.requires_grad or weights.requires_grad):  # so that backward raises
        return experts(x, ids, weights, tensors, spec)
    _check_rows(x, ids, weights, BlockSpec.parse(spec))
    return _runner(spec, x.device, interpreting())(x, ids, weights, tensors)


@torch.library.custom_op("moe_compiler::experts", mutates_args=())
def experts(
    x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, tensors: list[torch.Tensor], spec: str
) -> torch.Tensor:
    _check(x, ids, weights, tensors, BlockSpec.parse(spec))
    return _runner(spec, x.device, interpreting())(x, ids, weights, tensors)


@experts.register_fake
def _shape_only(
    x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, tensors: list[torch.Tensor], spec: str
) -> torch.Tensor:
    block = BlockSpec.parse(spec)
    _check(x, ids, weights, tensors, block)
    return x.new_empty((x.shape[0], block.out_features), dtype=block.out_dtype)


def _no_backward(*_: object) -> None:
    raise RuntimeError("moe-compiler's fused experts have no backward: run this graph under torch.no_grad()")


experts.register_autograd(_no_backward)


@functools.lru_cache(maxsize=1024)
def _runner(spec: str, device: torch.device, interpreted: bool) -> Runner:
    block = BlockSpec.parse(spec)
    obstacle = why_no_kernels(block, device)
    if obstacle is None:
        return Launcher(block, device)
    if device.type != "cpu" or interpreted:
        warnings.warn(f"moe-compiler runs these experts with PyTorch's own ops: {obstacle}.", stacklevel=3)
    return Portable(block)


def _check(
    x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, tensors: Sequence[torch.Tensor], spec: BlockSpec
) -> None:
    _check_rows(x, ids, weights, spec)
    if len(tensors) != spec.tensor_count:
        raise ValueError(f"tensors: expected {spec.tensor_count} for this spec, got {len(tensors)}")
    for operand, group in zip(spec.operands, spec.group(tensors), strict=True):
        for tensor in group:
            if (found := Operand.of(tensor, operand.per_expert)) != operand or tensor.device != x.device:
                raise ValueError(f"tensors: expected {operand} on {x.device}, got {found} on {tensor.device}")


def _check_rows(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, spec: BlockSpec) -> None:
    shape = x.shape
    if len(shape) != 2 or shape[1] != spec.hidden:
        raise ValueError(f"x: expected shape [tokens, {spec.hidden}], got {list(shape)}")
    if x.dtype != spec.dtype:
        raise TypeError(f"x: expected dtype {spec.dtype}, got {x.dtype}")
    for name, tensor, dtypes in (("topk_ids", ids, ID_DTYPES), ("topk_weights", weights, FLOAT_DTYPES)):
        if tensor.shape != (shape[0], spec.top_k):
            raise ValueError(f"{name}: expected shape [{shape[0]}, {spec.top_k}], got {list(tensor.shape)}")
        if tensor.dtype not in dtypes:
            raise TypeError(f"{name}: expected one of the dtypes {', '.join(map(str, dtypes))}, got {tensor.dtype}")
        if tensor.device != x.device:
            raise ValueError(f"{name}: expected a tensor on {x.device}, like x, got one on {tensor.device}")
