"""The block spec: all that a back end knows about a block's experts.

For token `t` and each of its slots `k`, with `e = ids[t, k]`:

    out[t] += scale * down[e](activation(gate[e](x[t]), up[e](x[t])))

and the routing weight `weights[t, k]` multiplies the value that `weight_at` names.
"""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import sympy
import torch

from moe_compiler.lowering import pointwise

FORMAT_VERSION = 1
MAX_EXPERTS = 4096
MAX_TOP_K = 128
FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)

WeightAt = Literal["input", "inner", "output"]
Item = TypeVar("Item")


@dataclass(frozen=True)
class Operand:
    """A tensor that holds weights for all experts, or one such tensor for each expert."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    per_expert: bool = False

    @classmethod
    def of(cls, tensor: torch.Tensor, per_expert: bool = False) -> Operand:
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, per_expert)


@dataclass(frozen=True)
class View:
    """Where a matrix or a bias lies in an operand, in elements.

    Entry `[o, i]` of expert `e` is at `offset + e * expert_stride + o * out_stride + i * in_stride`.
    """

    operand: int
    offset: int
    expert_stride: int
    out_stride: int
    in_stride: int = 0


@dataclass(frozen=True)
class Projection:
    weight: View
    bias: View | None = None


@dataclass(frozen=True)
class BlockSpec:
    experts: int
    top_k: int
    hidden: int
    inner: int
    out_features: int
    dtype: torch.dtype  # of the tokens and the matmuls; weights of another dtype are converted as they are read
    out_dtype: torch.dtype
    operands: tuple[Operand, ...]
    gate: Projection | None
    up: Projection
    down: Projection
    activation: sympy.Expr  # in `pointwise.GATE` and `pointwise.UP`
    weight_at: WeightAt = "output"
    scale: float = 1.0

    @property
    def branches(self) -> dict[sympy.Symbol, Projection]:
        """The projections that feed the activation."""
        return {pointwise.GATE: self.gate, pointwise.UP: self.up} if self.gate else {pointwise.UP: self.up}

    def group(self, flat: Sequence[Item]) -> list[Sequence[Item]]:
        """Split the flat list of weight tensors that the op takes into one list for each operand."""
        groups, start = [], 0
        for operand in self.operands:
            end = start + (self.experts if operand.per_expert else 1)
            groups.append(flat[start:end])
            start = end
        return groups

    @property
    def tensor_count(self) -> int:
        return sum(self.experts if operand.per_expert else 1 for operand in self.operands)

    @functools.cached_property
    def text(self) -> str:
        """The spec as JSON: the op's last argument, and so part of every exported graph."""
        fields = dataclasses.asdict(dataclasses.replace(self, activation=pointwise.encode(self.activation)))
        return json.dumps({"version": FORMAT_VERSION, **fields}, default=dtype_name, separators=(",", ":"))

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def parse(text: str) -> BlockSpec:
        try:
            fields = json.loads(text)
            if (version := fields.pop("version")) != FORMAT_VERSION:
                raise ValueError(f"it has format version {version}, and this release reads {FORMAT_VERSION}")
            return _checked(_from_json(fields))
        except (ValueError, KeyError, TypeError, AttributeError, IndexError) as error:
            raise ValueError(f"spec: not a block spec: {error}") from None


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements of storage a strided tensor stretches over."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _checked(spec: BlockSpec) -> BlockSpec:
    """Kernels trust the spec, so no view may reach outside its tensor."""
    if not (1 <= spec.experts <= MAX_EXPERTS and 1 <= spec.top_k <= MAX_TOP_K):
        raise ValueError(f"the limits are {MAX_EXPERTS} experts and {MAX_TOP_K} for each token")
    layers = [(up, spec.inner, spec.hidden) for up in spec.branches.values()] + [
        (spec.down, spec.out_features, spec.inner)
    ]
    for projection, width, depth in layers:
        for view in filter(None, (projection.weight, projection.bias)):
            operand = spec.operands[view.operand]
            last = view.offset + span(
                (spec.experts, width, depth), (view.expert_stride, view.out_stride, view.in_stride)
            )
            if (
                min(dataclasses.astuple(view)) < 0
                or min(width, depth) < 1
                or last > span(operand.shape, operand.strides)
            ):
                raise ValueError(f"{view} lies outside {operand}")
    return spec


def _from_json(fields: dict[str, Any]) -> BlockSpec:
    dtypes = {dtype_name(dtype): dtype for dtype in FLOAT_DTYPES}

    # Every number goes through int() or float(): a spec may come from a file, and is printed into code.
    def view(data: dict[str, Any]) -> View:
        return View(**{name: int(value) for name, value in data.items()})

    def projection(data: dict[str, Any]) -> Projection:
        return Projection(view(data["weight"]), data["bias"] and view(data["bias"]))

    def operand(data: dict[str, Any]) -> Operand:
        shape, strides = tuple(map(int, data["shape"])), tuple(map(int, data["strides"]))
        return Operand(shape, strides, dtypes[data["dtype"]], bool(data["per_expert"]))

    if fields["weight_at"] not in ("input", "inner", "output"):
        raise ValueError(f"unknown weight_at {fields['weight_at']!r}")
    return BlockSpec(
        **{name: int(fields[name]) for name in ("experts", "top_k", "hidden", "inner", "out_features")},
        dtype=dtypes[fields["dtype"]],
        out_dtype=dtypes[fields["out_dtype"]],
        operands=tuple(map(operand, fields["operands"])),
        gate=projection(fields["gate"]) if fields["gate"] else None,
        up=projection(fields["up"]),
        down=projection(fields["down"]),
        activation=pointwise.decode(fields["activation"]),
        weight_at=fields["weight_at"],
        scale=float(fields["scale"]),
    )
