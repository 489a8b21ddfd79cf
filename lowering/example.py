"""One way to call a module: its arguments, without their activations' values, and the modes in force."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from moe_compiler.lowering.decline import Decline

CONSTANTS = (type(None), bool, int, float, str, torch.dtype, torch.device)
SMALL_WIDTH = 128  # a floating argument no wider than this may hold routing weights, so it gets values


def parameter_names(forward: Callable[..., Any]) -> tuple[str, ...]:
    """The parameters after `self` that may be passed by position."""
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    return tuple(p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))


def bind(
    names: Sequence[str], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], tuple[str, ...]]:
    """All values, and the keywords of the last ones. Calls that mean the same give the same."""
    if not kwargs:
        return args, ()
    rest = dict(kwargs)
    for name in names[len(args) :]:
        if name not in rest:
            break
        args = (*args, rest.pop(name))
    keywords = tuple(sorted(rest))
    return (*args, *[rest[name] for name in keywords]), keywords


def autocast_of(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


@dataclass(frozen=True, eq=False)
class Example:
    values: tuple[Any, ...]
    keywords: tuple[str, ...]
    device: torch.device
    grad: bool = False
    autocast: torch.dtype | None = None
    is_graph: bool = (
        False  # another tracer's graph: its sizes may be fixed, and its numbers are inputs like its tensors
    )

    @staticmethod
    def of(values: tuple[Any, ...], keywords: tuple[str, ...], device: torch.device, grad: bool = False) -> Example:
        """Under the autocast that is in force. Models on the meta device are analysed as if on the CPU."""
        device = torch.device("cpu") if device.type == "meta" else device

        def without_activations(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.is_floating_point():
                return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            return torch.zeros_like(tensor, device="cpu") if tensor.is_meta else tensor.to("cpu", copy=True)

        return Example(values, keywords, device, grad, autocast_of(device)).map_tensors(without_activations)

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [value for value in self.values if isinstance(value, torch.Tensor)]

    @property
    def main(self) -> int:
        """Which value holds the tokens: the first floating tensor with an axis for them."""
        for index, value in enumerate(self.values):
            if isinstance(value, torch.Tensor) and value.is_floating_point() and value.dim() >= 2:
                return index
        raise Decline("none of its arguments is a floating-point tensor of shape [..., tokens, hidden]")

    @property
    def token_shape(self) -> tuple[int, ...]:
        return tuple(self.values[self.main].shape[:-1])

    @property
    def tokens(self) -> int:
        return math.prod(self.token_shape)

    def is_traced(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) or (self.is_graph and type(value) in (int, float))

    def call_arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        split = len(self.values) - len(self.keywords)
        return self.values[:split], dict(zip(self.keywords, self.values[split:], strict=True))

    def map_tensors(self, function: Callable[[torch.Tensor], torch.Tensor]) -> Example:
        return replace(self, values=tuple(function(v) if isinstance(v, torch.Tensor) else v for v in self.values))

    def token_axes(self, tensor: torch.Tensor) -> int:
        """How many leading axes of an argument count tokens, or sequences."""
        shape = self.token_shape
        if tensor.shape[: len(shape)] == shape:
            return len(shape)
        return int(tensor.dim() > 0 and tensor.shape[0] in (self.tokens, shape[0]))

    def blank(self, device: torch.device) -> Example:
        """One token on a real device, with arbitrary values: enough for a guard."""
        return self.resized(1, 1).map_tensors(lambda tensor: torch.zeros_like(tensor, device=device))

    def resized(self, batch: int, length: int) -> Example:
        """The same call for `batch` sequences of `length` tokens. Integers repeat the given ones."""
        rank, main = len(self.token_shape), self.values[self.main]
        shape = (batch * length,) if rank == 1 else (batch, *[1] * (rank - 2), length)
        generator = torch.Generator().manual_seed(0)

        def resize(tensor: torch.Tensor) -> torch.Tensor:
            axes = self.token_axes(tensor)
            if not axes:
                return tensor
            leading = shape if axes == rank else (batch * length if tensor.shape[0] == self.tokens else batch,)
            size = (*leading, *tensor.shape[axes:])
            if not tensor.is_floating_point():
                rows = tensor.flatten(0, axes - 1)
                return rows[torch.arange(math.prod(leading), device="cpu") % len(rows)].reshape(size)
            if tensor is main or math.prod(tensor.shape[axes:]) > SMALL_WIDTH:
                return torch.empty(size, dtype=tensor.dtype, device="meta")
            return (0.1 + torch.rand(size, generator=generator, device="cpu")).to(tensor.dtype)

        return self.map_tensors(resize)
