"""Provides `fused_experts`, which runs the generated kernels without a rewrite, for users who build their own layer."""

from __future__ import annotations

import math
import operator
import warnings
from typing import Any

import torch
from torch import Tensor

from .arguments import ID_DTYPES, check_count, check_tensor
from .lowering.ir import pointwise
from .lowering.ir.block import MAX_EXPERTS, MAX_TOP_K, BlockSpec
from .lowering.ir.formats import FORMATS, INT4, NF4, Format, WeightFormat, format_stored_as
from .lowering.ir.operands import FLOAT_DTYPES, Operand
from .lowering.ir.sizes import overlaps
from .lowering.ir.stacked import stacked_fields
from .ops.experts import run_experts
from .ops.named_weights import as_cached_text
from .runtime.rounding import layouts as stored_layouts
from .runtime.rounding import with_options

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu")


def fused_experts(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    w13: Tensor,
    w2: Tensor,
    *,
    activation: str = "silu",
    b13: Tensor | None = None,
    b2: Tensor | None = None,
    w13_scale: Tensor | None = None,
    w2_scale: Tensor | None = None,
    w13_zero: Tensor | None = None,
    w2_zero: Tensor | None = None,
    w13_global_scale: Tensor | None = None,
    w2_global_scale: Tensor | None = None,
    format: str | None = None,
    group_size: int | None = None,
    activations: str | None = None,
    power_of_two_scales: bool = False,
    apply_router_weight_on_input: bool = False,
    routed_scaling_factor: float | None = None,
    no_combine: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Return, for each token, the weighted sum of `w2[e] @ (activation(gate) * up)` over its experts `e`.

    Args:
        x: `[T, H]` tokens.
        topk_ids: `[T, K]` integers. An id outside `[0, E)`, such as -1 or E, adds exactly zero.
        topk_weights: `[T, K]` routing weights, of any floating dtype.
        w13: `[E, 2 * I, H]`, gate rows first, with any strides.
        w2: `[E, H, I]`, with any strides.
        activation: "silu", "gelu", "gelu_tanh" or "relu", applied to the gate.
        b13, b2: optional biases, `[E, 2 * I]` and `[E, H]`.
        w13_scale, w2_scale: the scales of quantised weights.
        w13_zero, w2_zero, w13_global_scale, w2_global_scale: zero points and global scales, for the formats that have
            them.
        format: the format of quantised weights. By default, "fp8_block", "int8" or "int4" is inferred from their
            dtype. It is required if they could be "nf4" as well.
        group_size, activations, power_of_two_scales: as for `quantize`.
        apply_router_weight_on_input: multiply the experts' inputs by the routing weights, instead of their results.
        routed_scaling_factor: multiplies the result.
        no_combine: return the weighted result of each (token, expert) pair, `[T, K, H]`, without summing.
        out: receives the result. It may be `x`.

    Returns `[T, H]` in the dtype of `x`. Differentiable, except with respect to quantised weights.
    """
    check_tensor("x", x, ("T", "H"), FLOAT_DTYPES)
    check_tensor("topk_ids", topk_ids, (x.shape[0], "K"), ID_DTYPES, x)
    check_count("topk_ids", top_k := operator.index(topk_ids.shape[1]), MAX_TOP_K, "experts for each token")
    check_tensor("topk_weights", topk_weights, topk_ids.shape, FLOAT_DTYPES, x)
    optional = {"b13": b13, "b2": b2, "w13_scale": w13_scale, "w2_scale": w2_scale}
    optional |= {"w13_zero": w13_zero, "w2_zero": w2_zero}
    optional |= {"w13_global_scale": w13_global_scale, "w2_global_scale": w2_global_scale}
    if format is not None and (not isinstance(format, str) or format not in FORMATS):
        raise ValueError(f"format: expected one of {', '.join(FORMATS)}, got {format!r}")
    parameters = {"w13": w13, "w2": w2} | {name: value for name, value in optional.items() if value is not None}
    dtypes = (*FLOAT_DTYPES, torch.uint8, *[each.dtype for each in FORMATS.values()])
    for name, tensor in parameters.items():
        storage = _storage(format, getattr(w13 if "_" in name else tensor, "dtype", None))
        check_tensor(name, tensor, "?" * _rank(name, storage), dtypes, x)
        if tensor.requires_grad and torch.is_grad_enabled() and not tensor.is_contiguous():
            parameters[name] = _without_overlap(name, tensor)
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation: expected one of {', '.join(ACTIVATIONS)}, got {activation!r}")
    scale = 1.0 if routed_scaling_factor is None else routed_scaling_factor
    if not isinstance(scale, (int, float)) or not math.isfinite(scale):
        raise ValueError(f"routed_scaling_factor: expected a finite number, got {scale!r}")
    options = (activation, bool(apply_router_weight_on_input), scale, format, group_size, activations)
    spec = _spec_text(parameters, 1 if no_combine else top_k, x.dtype, *options, power_of_two_scales)
    if out is not None:
        shape = (x.shape[0], top_k, x.shape[1]) if no_combine else (x.shape[0], x.shape[1])
        check_tensor("out", out, shape, [x.dtype], x)
    if not no_combine:
        return run_experts(x, topk_ids, topk_weights, list(parameters.values()), spec, out)
    pairs = (x.repeat_interleave(top_k, 0), topk_ids.reshape(-1, 1), topk_weights.reshape(-1, 1))
    result = run_experts(*pairs, list(parameters.values()), spec).unflatten(0, (x.shape[0], top_k))
    return result if out is None else out.copy_(result)


def _storage(name: str | None, dtype: torch.dtype | None) -> WeightFormat | None:
    """Return the named weight format, or else the one that the dtype implies. None means unquantised weights."""
    return FORMATS[name] if name else format_stored_as(dtype)


def _rank(name: str, storage: WeightFormat | None) -> int:
    """Return the number of dimensions that the named tensor argument of `fused_experts` must have."""
    if name.startswith("b") or name.endswith("_global_scale"):
        return 2
    if storage is None:
        return 3
    return 1 + len(storage.scale_axes) if "_" in name else 3 + storage.is_packed


def _could_be_nf4(operands: dict[str, Operand], form: Format, group_size: int | None, *depths: int) -> bool:
    """Tell whether weights that were taken for int4 have exactly the layout that nf4 has with the same options."""
    if form.storage is not INT4 or operands["w13_scale"].dtype != torch.float32:
        return False
    other = with_options(NF4.name, group_size, None, False)
    return all(other.groups(depth) == form.groups(depth) for depth in depths)


def _without_overlap(name: str, tensor: Tensor) -> Tensor:
    """Return the weight, or a contiguous copy if its elements share memory, so that each gets its own gradient."""
    if not overlaps(tuple(map(operator.index, tensor.shape)), tuple(map(operator.index, tensor.stride()))):
        return tensor
    if not torch.compiler.is_compiling():
        warnings.warn(f"moe-compiler copies these experts' weights on each step: {name} overlaps itself.", stacklevel=3)
    return tensor.contiguous()


@as_cached_text
def _spec_text(
    operands: dict[str, Operand],
    top_k: int,
    dtype: torch.dtype,
    activation: str,
    on_input: bool,
    scale: float,
    *options: Any,
) -> BlockSpec:
    """Check the layouts of the weights given to `fused_experts`, and build the spec that describes its experts.

    `options` are `format`, `group_size`, `activations` and `power_of_two_scales`. The decorator turns tensors into
    `Operand` layouts, and the spec into cached JSON text.
    """
    w13, hidden = operands["w13"], operands["w2"].shape[-2]
    experts, rows = w13.shape[0], w13.shape[-2]
    storage = _storage(options[0], w13.dtype)
    form, inner = with_options(storage.name, *options[1:]) if storage else None, rows // 2
    is_packed = storage is not None and storage.is_packed
    if rows % 2 or 0 in w13.shape:
        raise ValueError(f"w13: expected shape [E, 2 * I, H] with no size 0, got {list(w13.shape)}")
    if experts > MAX_EXPERTS:
        raise ValueError(f"w13: expected at most {MAX_EXPERTS} experts, got {experts}")
    if not form and (any(options) or any("_" in name for name in operands)):
        raise TypeError(f"w13: expected a quantised dtype to go with scales and their options, got {w13.dtype}")
    if not is_packed:
        hidden = w13.shape[2]

    wanted: dict[str, tuple[tuple[int, ...], torch.dtype]] = {}
    for weight, width, depth in (("w13", rows, hidden), ("w2", hidden, inner)):
        parts = stored_layouts(form, width, depth, dtype) if form else {"": ((width, depth), dtype)}
        wanted |= {weight + suffix: layout for suffix, layout in parts.items()}
    if form and (key := next((key for key in wanted if key not in operands), None)):
        kind = "zero points" if key.endswith("_zero") else "scales"
        raise TypeError(f"{key}: expected the {kind} of the {form.name} weights, got None")
    wanted |= {"b13": ((rows,), dtype), "b2": ((hidden,), dtype)}
    for key, operand in operands.items():
        if key not in wanted:
            raise TypeError(f"{key}: expected None, since {form and form.name} has none; pass `format`")
        shape, stored = wanted[key]
        hint = f". Without `format`, the weights are taken for {form.name}" if form and not options[0] else ""
        if operand.shape != (experts, *shape):
            raise ValueError(f"{key}: expected shape {[experts, *shape]} to match, got {list(operand.shape)}{hint}")
        if is_packed and key in ("w13", "w2") and operand.strides[-1] != 1:
            raise ValueError(f"{key}: expected the last axis to be contiguous, got strides {list(operand.strides)}")
        allowed = FLOAT_DTYPES[:3] if key in ("w13_scale", "w2_scale") and stored.is_floating_point else (stored,)
        if operand.dtype not in allowed:
            raise TypeError(f"{key}: expected dtype {' or '.join(map(str, allowed))}, got {operand.dtype}{hint}")
    if form and not options[0] and _could_be_nf4(operands, form, options[1], hidden, inner):
        raise ValueError('format: expected "int4" or "nf4", since these weights and scales fit both')

    return BlockSpec(
        experts, top_k, hidden=hidden, inner=inner, out_features=hidden, dtype=dtype, out_dtype=dtype,
        activation=pointwise.call(activation, pointwise.GATE) * pointwise.UP,
        weight_at="input" if on_input else "output",
        scale=float(scale),
        **stacked_fields(operands, inner, form),
    )  # fmt: skip
