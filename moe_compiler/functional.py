"""`fused_experts`: the kernels without the rewrite, for people who build their own layer."""

from __future__ import annotations

import functools
import operator

import torch

from .lowering import pointwise
from .lowering.spec import FLOAT_DTYPES, MAX_EXPERTS, MAX_TOP_K, BlockSpec, Operand, Projection, View
from .ops import run_experts
from .torch_state import constant_when_compiling

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu")


def fused_experts(
    x: torch.Tensor,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    w13: torch.Tensor,
    w2: torch.Tensor,
    *,
    activation: str = "silu",
    b13: torch.Tensor | None = None,
    b2: torch.Tensor | None = None,
) -> torch.Tensor:
    """For each token, the weighted sum of `w2[e] @ (activation(gate) * up)` over its experts `e`.

    Args:
        x: `[T, H]` tokens.
        topk_ids: `[T, K]` integers. An id outside `[0, E)`, such as -1 or E, adds exactly zero.
        topk_weights: `[T, K]` routing weights, of any floating dtype.
        w13: `[E, 2 * I, H]`, gate rows first, with any strides.
        w2: `[E, H, I]`, with any strides.
        activation: "silu", "gelu", "gelu_tanh" or "relu", applied to the gate.
        b13, b2: optional biases, `[E, 2 * I]` and `[E, H]`.

    Returns `[T, H]` in the dtype of `x`. There is no backward, so a call that needs gradients raises.
    """
    parameters = {"w13": w13, "w2": w2} | {name: b for name, b in (("b13", b13), ("b2", b2)) if b is not None}
    _check_tensors({"x": x, "topk_ids": topk_ids, "topk_weights": topk_weights} | parameters)
    _check_parameters(x, parameters)
    if not 1 <= topk_ids.shape[1] <= MAX_TOP_K:
        raise ValueError(f"topk_ids: expected 1 to {MAX_TOP_K} experts for each token, got {topk_ids.shape[1]}")
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation: expected one of {', '.join(ACTIVATIONS)}, got {activation!r}")
    # `operator.index` makes torch.compile specialise on sizes that are compiled into the kernels.
    layouts = tuple(
        (name, tuple(map(operator.index, tensor.shape)), tuple(map(operator.index, tensor.stride())))
        for name, tensor in parameters.items()
    )
    spec = _spec_text(layouts, operator.index(topk_ids.shape[1]), x.dtype, activation)
    return run_experts(x, topk_ids, topk_weights, list(parameters.values()), spec)


def _check_tensors(tensors: dict[str, torch.Tensor]) -> None:
    for name, tensor in tensors.items():
        dimensions = 3 if name in ("w13", "w2") else 2
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{name}: expected a tensor, got {type(tensor).__name__}")
        if tensor.dim() != dimensions:
            raise ValueError(f"{name}: expected {dimensions} dimensions, got shape {list(tensor.shape)}")
        if tensor.requires_grad and torch.is_grad_enabled():
            raise RuntimeError(f"{name} requires a gradient, and fused_experts has no backward: use torch.no_grad()")


def _check_parameters(x: torch.Tensor, parameters: dict[str, torch.Tensor]) -> None:
    if x.dtype not in FLOAT_DTYPES:
        raise TypeError(f"x: expected one of the dtypes {', '.join(map(str, FLOAT_DTYPES))}, got {x.dtype}")
    experts, rows, hidden = parameters["w13"].shape
    if rows % 2 or 0 in (experts, rows, hidden):
        raise ValueError(f"w13: expected shape [E, 2 * I, H] with no size 0, got {[experts, rows, hidden]}")
    if experts > MAX_EXPERTS:
        raise ValueError(f"w13: expected at most {MAX_EXPERTS} experts, got {experts}")
    shapes = {"w2": (experts, hidden, rows // 2), "b13": (experts, rows), "b2": (experts, hidden)}
    for name, tensor in parameters.items():
        if name in shapes and tensor.shape != shapes[name]:
            raise ValueError(f"{name}: expected shape {list(shapes[name])} to match w13, got {list(tensor.shape)}")
        if tensor.dtype != x.dtype:
            raise TypeError(f"{name}: expected dtype {x.dtype}, like x, got {tensor.dtype}")
        if tensor.device != x.device:
            raise ValueError(f"{name}: expected a tensor on {x.device}, like x, got one on {tensor.device}")
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) and type(x) is torch.Tensor:
            raise TypeError(f"{name}: expected a plain tensor, got a {type(tensor).__name__}")


Layouts = tuple[tuple[str, tuple[int, ...], tuple[int, ...]], ...]  # name, shape and strides of each parameter


@constant_when_compiling
def _spec_text(layouts: Layouts, top_k: int, dtype: torch.dtype, activation: str) -> str:
    return _spec(layouts, top_k, dtype, activation).text


@functools.lru_cache(maxsize=256)
def _spec(layouts: Layouts, top_k: int, dtype: torch.dtype, activation: str) -> BlockSpec:
    experts, hidden, inner = layouts[1][1]

    def view(wanted: str, first_row: int) -> View | None:
        for index, (name, _, strides) in enumerate(layouts):
            if name == wanted:
                return View(index, first_row * strides[1], *strides)
        return None

    def projection(suffix: str, first_row: int = 0) -> Projection:
        weight = view(f"w{suffix}", first_row)
        assert weight
        return Projection(weight, view(f"b{suffix}", first_row))

    return BlockSpec(
        experts=experts,
        top_k=top_k,
        hidden=hidden,
        inner=inner,
        out_features=hidden,
        dtype=dtype,
        out_dtype=dtype,
        operands=tuple(Operand(shape, strides, dtype) for _, shape, strides in layouts),
        gate=projection("13"),
        up=projection("13", inner),
        down=projection("2"),
        activation=pointwise.call(activation, pointwise.GATE) * pointwise.UP,
    )
