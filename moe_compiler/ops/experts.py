"""Defines `torch.ops.moe_compiler.experts`, the fused op that runs a block's experts from its spec."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from ..arguments import ID_DTYPES
from ..lowering.guards.layouts import KnownLayouts
from ..lowering.ir.block import BlockSpec
from ..lowering.ir.operands import FLOAT_DTYPES, Operand
from ..runtime.compiled import CompiledExperts, compiled_experts
from ..runtime.torch_state import below_autograd, is_watched
from ..runtime.typed_bytes import holds_bytes_of
from .chunks import in_chunks
from .cuda_graphs import keep_fallback_out_of_graphs
from .recompute import checkpointed, needs_compiled_checkpoint
from .training import TrainingCall

_library = torch.library.Library("moe_compiler", "FRAGMENT")
_library.define(
    "experts(Tensor x, Tensor ids, Tensor weights, Tensor[] tensors, str spec) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides),
)
experts = torch.ops.moe_compiler.experts.default
_passed = KnownLayouts[bool]()  # a compiled graph has the op check its weights, which may be hundreds, in every call


class Weights(Protocol):
    """Expert weights that run the experts themselves: a weight container, or tensors with LoRA adapters."""

    def run(self, x: Tensor, ids: Tensor, weights: Tensor, spec: str) -> Tensor: ...


def run_experts(
    x: Tensor, ids: Tensor, weights: Tensor, tensors: list[Tensor] | Weights, spec: str, out: Tensor | None = None
) -> Tensor:
    """Run the experts that a spec describes, and return each token's weighted sum, in `out` if that is given.

    This equals the op `experts`, for callers that have checked `tensors` against the spec themselves. It skips torch's
    dispatcher, which costs more than the kernels of a decode step, unless a compiler, a tracer, a mode or a tensor
    subclass must see the op.
    """
    if not isinstance(tensors, list):
        return tensors.run(x, ids, weights, spec)
    trains = need_gradients(x, weights, tensors)
    if trains and out is None and needs_compiled_checkpoint(spec):
        return checkpointed(lambda *rows: experts(*rows, tensors, spec), x, ids, weights, [], is_random=False)
    if is_watched(x) or (out is not None and (trains or not _is_writable(out))):
        result = experts(x, ids, weights, tensors, spec)
        return result if out is None else out.copy_(result)
    compiled = compiled_experts(spec, x.device)
    check_rows(x, ids, weights, compiled.spec)
    if trains:
        return _for_training(compiled, x, ids, weights, tensors)
    if out is not None:
        torch.autograd.graph.increment_version(out)
    return compiled.runner.infer(x, ids, weights, tensors, out)


def need_gradients(x: Tensor, weights: Tensor, tensors: Sequence[Tensor]) -> bool:
    """Tell whether grad mode is on and the tokens, the routing weights or any of `tensors` require a gradient."""
    return torch.is_grad_enabled() and (
        x.requires_grad or weights.requires_grad or any(tensor.requires_grad for tensor in tensors)
    )


def _for_training(compiled: CompiledExperts, x: Tensor, ids: Tensor, weights: Tensor, tensors: list[Tensor]) -> Tensor:
    return in_chunks(lambda x, *routing: TrainingCall(compiled, x, tensors).run(*routing), x, ids, weights)


def _is_writable(out: Tensor) -> bool:
    return out.is_contiguous() and not out.requires_grad


def _run(x: Tensor, ids: Tensor, weights: Tensor, tensors: list[Tensor], spec: str) -> Tensor:
    compiled = compiled_experts(spec, x.device)
    _check(x, ids, weights, tensors, compiled.spec)
    return compiled.runner.infer(x, ids, weights, tensors)


def _run_with_autograd(x: Tensor, ids: Tensor, weights: Tensor, tensors: list[Tensor], spec: str) -> Tensor:
    if need_gradients(x, weights, tensors):
        compiled = compiled_experts(spec, x.device)
        _check(x, ids, weights, tensors, compiled.spec)
        return _for_training(compiled, x, ids, weights, tensors)
    with below_autograd():
        return experts(x, ids, weights, tensors, spec)


def _shape_only(x: Tensor, ids: Tensor, weights: Tensor, tensors: list[Tensor], spec: str) -> Tensor:
    block = BlockSpec.parse(spec)
    _check(x, ids, weights, tensors, block)
    return x.new_empty((x.shape[0], block.out_features), dtype=block.out_dtype)


def _no_backward(*_: object) -> None:
    raise RuntimeError("this block stops gradients inside its experts, so its fused form has no backward")


experts_without_backward = torch.library.custom_op("moe_compiler::experts_without_backward", _run, mutates_args=())
experts_without_backward.register_fake(_shape_only)
experts_without_backward.register_autograd(_no_backward)
_library.impl("experts", _run, "CompositeExplicitAutograd")
_library.impl("experts", _run_with_autograd, "Autograd")
torch.library.register_fake(experts, _shape_only, lib=_library)
keep_fallback_out_of_graphs("experts", "x")
keep_fallback_out_of_graphs("experts_without_backward", "x")


def _check(x: Tensor, ids: Tensor, weights: Tensor, tensors: Sequence[Tensor], spec: BlockSpec) -> None:
    check_rows(x, ids, weights, spec)
    if len(tensors) != spec.tensor_count:
        raise ValueError(f"tensors: expected {spec.tensor_count} for this spec, got {len(tensors)}")
    if _passed.get(tensors, key := (spec.text, x.device)):
        return
    keys = len(spec.routed_operands) if spec.offloaded else 0  # operands for which a layer's key stands
    for operand, group in list(zip(spec.operands, spec.group(tensors).values(), strict=True))[keys:]:
        for tensor in group:
            found = Operand.of(tensor, operand.per_expert)
            if not (found == operand or (spec.format and holds_bytes_of(tensor, operand))) or tensor.device != x.device:
                raise ValueError(f"tensors: expected {operand} on {x.device}, got {found} on {tensor.device}")
    _passed.add(tensors, key, True)


def check_rows(x: Tensor, ids: Tensor, weights: Tensor, spec: BlockSpec) -> None:
    """Raise unless the tokens, ids and routing weights match the spec's shapes and dtypes, and share a device."""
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
