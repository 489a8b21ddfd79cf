"""Trains experts that all tokens run through, in eager mode, as dense matmuls and the kernels between them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..lowering.ir import pointwise
from ..lowering.ir.block import BlockSpec
from ..lowering.ir.operands import dtype_name
from ..lowering.schedule import dense
from ..lowering.schedule.dense_steps import Linear, linears
from ..lowering.schedule.program import Needs, Program
from ..lowering.schedule.target import Target
from ..runtime.loader import Kernels, has_kernels
from ..runtime.matrices import part_of
from ..runtime.portable import without_autocast
from ..runtime.torch_state import bare_apply, outside_graph
from .higher_order import is_higher_order, replayed_gradients


@functools.lru_cache(maxsize=1024)
def dense_experts(spec: str, device: torch.device) -> DenseExperts | None:
    """Return the object that runs any top-k of a block's experts on all tokens, or None if their layout forbids it."""
    block = BlockSpec.parse(spec)
    return DenseExperts(block, device) if dense.can_train_dense(block) else None


class DenseExperts:
    """Runs a block's experts where expert `e` is in slot `e` of every token.

    In all methods, `weights` are the routing weights, and `tensors` has each operand's tensor for each slot.
    """

    def __init__(self, spec: BlockSpec, device: torch.device) -> None:
        self.spec, self._device = replace(spec, experts=spec.top_k), device
        self._layers, self._casts = linears(spec), any(each.dtype != spec.dtype for each in spec.operands)
        places = self.spec.group(range(self.spec.tensor_count))
        self._first_matrices = [place for layer in self._layers[:-1] for place in places[layer.weight.operand]]
        self._short_tokens = dense.most_tokens_of_short_step(spec)
        self._kernels = Kernels(f"dense_k{spec.top_k}_h{spec.hidden}_i{spec.inner}_{dtype_name(spec.dtype)}", device)

    def trains_first_layer(self, tensors: Sequence[Tensor]) -> bool:
        """Tell whether a gate or up matrix needs a gradient. If none does, `train` would save more than a loop does."""
        return any(tensors[place].requires_grad for place in self._first_matrices)

    def train(self, x: Tensor, weights: Tensor, tensors: Sequence[Tensor]) -> Tensor:
        """Return each token's weighted sum, attached to autograd's graph. `x` and `weights` are saved as they are."""
        if self._casts:
            tensors = [each.to(self.spec.dtype) for each in tensors]
        inputs = x, weights, *tensors
        if has_kernels(self.spec.dtype, self._device):
            return _apply(self, *inputs)
        if self.spec.recomputes:
            return checkpoint(self.in_torch_ops, *inputs, use_reentrant=False, preserve_rng_state=False)
        return self.in_torch_ops(*inputs)

    def forward(self, x: Tensor, weights: Tensor, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Launch the forward, and return its result and then the pre-activations. Autocast alters none of its ops."""
        is_short = x.shape[0] <= self._short_tokens
        return self._kernels(self._forward_program, (is_short,), x.contiguous(), weights.contiguous(), *tensors)

    @without_autocast
    def backward(self, d_out: Tensor, saved: Sequence[Tensor], needs: tuple[bool, ...]) -> Sequence[Tensor | None]:
        """Launch the backward, and return the gradients of the inputs that `needs` flags.

        `saved` are the tokens, the routing weights, any pre-activations, and the experts' tensors.
        """
        (x, weights, *others), d_out = saved, d_out.to(self.spec.dtype).contiguous()
        options = x.shape[0] <= self._short_tokens, *needs
        return self._kernels(self._backward_program, options, d_out, x.contiguous(), weights.contiguous(), *others)

    @without_autocast
    def in_torch_ops(self, x: Tensor, weights: Tensor, *tensors: Tensor) -> Tensor:
        """Compute the same result with ops that autograd can differentiate: for a CPU, and for second derivatives."""
        spec, groups, total = self.spec, self.spec.group(tensors), None
        *first, down = self._layers

        def project(layer: Linear, slot: int, rows: Tensor) -> Tensor:
            matrix = _as_matrix(groups[layer.weight.operand][slot], layer)
            return F.linear(rows, matrix, groups[layer.bias.operand][slot].view(-1) if layer.bias else None)

        for slot, weight in enumerate(weights.split(1, 1)):
            pre: dict[str, Tensor] = {}
            for layer in first:
                both = project(layer, slot, x)
                parts = (both[:, ::2], both[:, 1::2]) if layer.is_interleaved else both.chunk(len(layer.names), 1)
                pre.update(zip(layer.names, parts, strict=True))
            h = pointwise.evaluator(spec.activation)({symbol: pre[symbol.name] for symbol in spec.branches})
            y = project(down, slot, (h * weight if spec.weight_at == "inner" else h).to(spec.dtype))
            y = (y * weight if spec.weight_at == "output" else y).to(torch.promote_types(spec.dtype, torch.float32))
            total = y if total is None else total + y
        assert total is not None
        return (total if spec.scale == 1 else total * spec.scale).to(spec.out_dtype)

    def _forward_program(self, target: Target, is_short: bool) -> Program:
        return dense.forward_program(self.spec, target, is_short)

    def _backward_program(self, target: Target, is_short: bool, *needs: bool) -> Program:
        for_x, for_weights, *for_tensors = needs
        operands = tuple(index for index, flags in self.spec.group(for_tensors).items() if any(flags))
        return dense.backward_program(self.spec, target, is_short, Needs(for_x, for_weights, operands))


def _as_matrix(tensor: Tensor, layer: Linear) -> Tensor:
    """Return a layer's weights as `[outputs, inputs]`. The backward of `view` copies nothing, unlike `as_strided`'s."""
    if not tensor.is_contiguous():
        return part_of([tensor], layer.weight, 0, layer.outputs, layer.inputs)
    return tensor.view(-1, layer.inputs) if layer.weight.in_stride == 1 else tensor.view(-1, layer.outputs).T


class _Dense(torch.autograd.Function):
    """The autograd node of a call. It saves its inputs and, unless the spec recomputes them, the pre-activations."""

    @staticmethod
    def forward(ctx: Any, experts: DenseExperts, x: Tensor, weights: Tensor, *tensors: Tensor) -> Tensor:
        out, *pre = experts.forward(x, weights, tensors)
        ctx.experts = experts
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, weights, *(() if experts.spec.recomputes else pre), *tensors)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None) -> tuple[Tensor | None, ...]:
        if d_out is None:
            return (None,) * len(ctx.needs_input_grad)
        saved, needs = ctx.saved_tensors, ctx.needs_input_grad[1:]
        if is_higher_order(d_out):
            inputs = *saved[:2], *saved[2 - len(needs) :]
            return None, *replayed_gradients(ctx.experts.in_torch_ops, d_out, inputs, needs)
        if torch.compiler.is_compiling():  # compiled autograd cannot trace a launch
            return None, *outside_graph(ctx.experts.backward, d_out, saved, needs)
        return None, *ctx.experts.backward(d_out, saved, needs)


_apply = bare_apply(_Dense)
