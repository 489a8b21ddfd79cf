"""Defines the training ops of a block: `up` and `down`, split at the pre-activations, and the backward of each.

Saved between forward and backward are the pre-activations, the sorted (token, expert) pairs and, if a gradient needs
them, the tokens. Their shapes do not depend on the routing. The ops' schemas, which exported graphs hold, call the four
tensors of the sorted pairs `plan`. In a backward op, `plan` may have a fifth: the product with lora_A that the forward
kept. Stage 0 is `up`, and stage 1 is `down`.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..lowering.ir.block import BlockSpec
from ..lowering.ir.matmuls import Matmul, down_matmul, up_matmul
from ..lowering.ir.pairs import SortedPairs, tiles_size
from ..lowering.schedule.choose import check_unchunked
from ..lowering.schedule.program import Needs
from ..runtime.launch import Launcher
from ..runtime.portable import Portable
from ..runtime.runners import runner
from ..runtime.torch_state import is_watched
from .cuda_graphs import keep_fallback_out_of_graphs
from .higher_order import is_higher_order, replayed_gradients

Tensors = Sequence[Tensor]
Gradients = tuple[Tensor | None, Tensor | None, list[Tensor | None]]  # of the rows, the routing weights and the tensors
_requires_grad = operator.attrgetter("requires_grad")


class Wanted(NamedTuple):
    """Says which of a stage's inputs need gradients."""

    rows: bool  # the tokens for `up`, and the pre-activations for `down`
    routing: bool  # the routing weights
    tensors: tuple[bool, ...]


@functools.lru_cache(maxsize=1024)
def matmuls(spec: str) -> tuple[Matmul, Matmul]:
    """Return descriptions of an expert's two matmuls, gate with up and then down, from a block's JSON spec."""
    return up_matmul(BlockSpec.parse(spec)), down_matmul(BlockSpec.parse(spec))


def backward_reads_tokens(spec: str, trains_weights: bool, tensors: Tensors) -> bool:
    """Tell whether the tokens must be saved for the backward. `tensors` are the first layer's.

    Only two gradients read them: that of the first layer's matrices, and that of routing weights that are applied to
    the input, which `trains_weights` flags.
    """
    return trains_weights or any_require_gradients(map(tensors.__getitem__, _first_matrices(spec)))


@functools.lru_cache(maxsize=1024)
def _first_matrices(spec: str) -> list[int]:
    """Return the indices of the matrices, LoRA's included, among the first layer's tensors.

    Those tensors also include biases and scales.
    """
    block, matmul = BlockSpec.parse(spec), matmuls(spec)[0]
    places = block.group(range(block.tensor_count), matmul.operands)
    operands = {view.operand for view in (*(each.weight for _, each in matmul.projections), *matmul.factors)}
    return [place for index in operands for place in places[index]]


def any_require_gradients(tensors: Iterable[Tensor]) -> bool:
    return any(map(_requires_grad, tensors))


def backward_reads_ids(spec: BlockSpec, weights: Tensor) -> bool:
    """Tell whether the expert ids must be saved for the backward.

    Only the routing weights' gradient reads them, to find the down projection's bias that each weight multiplies.
    """
    return weights.requires_grad and spec.down.bias is not None and spec.weight_at == "output"


def stage_runner(spec: str, weights: Tensor) -> Launcher | Portable:
    """Return the object that runs a block's training matmuls on the routing weights' device, by kernels or torch ops.

    A call with no tokens gets PyTorch's own ops. Raises if there are too many (token, expert) pairs to sort at once.
    """
    check_unchunked(weights.numel())
    return runner(spec, weights.device) if weights.numel() else Portable(BlockSpec.parse(spec))


def _up(
    x: Tensor, ids: Tensor, weights: Tensor, tensors: list[Tensor], spec: str
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Sort the (token, expert) pairs and run the first layer. This implements the op `up`.

    Return the pre-activations, the activations `h`, and the four tensors of `SortedPairs`.
    """
    pre, h, order, position, starts, tiles = stage_runner(spec, weights).up(x, ids, weights, tensors)
    return pre, h, order, position, starts, tiles


def _up_again(
    d_out: Tensor, x: Tensor, ids: Tensor, weights: Tensor, tensors: list[Tensor], spec: str
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Recompute the experts' first layer in a backward, and return its pre-activations, activations and sort tables.

    `d_out` is not read. It keeps a compiler from merging this call with the forward's.
    """
    return _up(x, ids, weights, tensors, spec)


def recompute_up(
    spec: str, gradient: Tensor, x: Tensor, ids: Tensor, weights: Tensor, tensors: list[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    """Return the pre-activations and the sorted pairs, for the backward of a call that did not keep them."""
    if is_higher_order(gradient):
        with torch.enable_grad():
            pre, _, *pairs = up(x, ids, weights, tensors, spec)
    else:
        pre, _, *pairs = (up_again if is_watched(gradient) else _up_again)(gradient, x, ids, weights, tensors, spec)
    return pre, pairs


def _up_shapes(x: Tensor, ids: Tensor, weights: Tensor, tensors: list[Tensor], spec: str) -> tuple[Tensor, ...]:
    block, pairs = BlockSpec.parse(spec), ids.numel()
    rows = [x.new_empty((pairs, copies * block.inner)) for copies in (len(block.branches), 1)]
    sizes = (pairs, pairs, block.experts + 1, tiles_size(pairs, block.experts))
    return *rows, *(x.new_empty(size, dtype=torch.int32) for size in sizes)


def _down(
    pre: Tensor, h: Tensor, ids: Tensor, weights: Tensor, plan: list[Tensor], tensors: list[Tensor], spec: str
) -> Tensor:
    """Run the down projection on the activations `h`, and sum each token's results. This implements the op `down`.

    `pre` is not read. It is an argument because the gradient goes to it, and the backward recomputes `h` from it.
    """
    return stage_runner(spec, weights).down(h, weights, SortedPairs(*plan), tensors)


def _down_shape(pre: Tensor, h: Tensor, ids: Tensor, weights: Tensor, plan: Any, tensors: Any, spec: str) -> Tensor:
    block = BlockSpec.parse(spec)
    return h.new_empty((ids.shape[0], block.out_features), dtype=block.out_dtype)


def _down_backward(
    d_out: Tensor,
    pre: Tensor,
    ids: Tensor,
    weights: Tensor,
    plan: list[Tensor],
    tensors: list[Tensor],
    spec: str,
    needs: int,
) -> list[Tensor]:
    pairs, wanted = SortedPairs._make(plan[:4]), _needs(needs, spec, 1)
    gradients = stage_runner(spec, weights).down_backward(d_out, pre, ids, weights, pairs, tensors, wanted, *plan[4:])
    if wanted.rows and torch.is_anomaly_enabled():  # anomaly mode would find NaNs in the unused, unwritten rows
        gradients[0].masked_fill_(torch.arange(len(pre), device=pre.device)[:, None] >= pairs.starts[-1], 0)
    return gradients


def _up_backward(
    d_pre: Tensor, x: Tensor, weights: Tensor, plan: list[Tensor], tensors: list[Tensor], spec: str, needs: int
) -> list[Tensor]:
    pairs, wanted = SortedPairs._make(plan[:4]), _needs(needs, spec, 0)
    return stage_runner(spec, weights).up_backward(d_pre, x, weights, pairs, tensors, wanted, *plan[4:])


@functools.lru_cache(maxsize=1024)
def _needs(bits: int, spec: str, stage: int) -> Needs:
    """Decode a bit mask into the gradients that the backward of the up or the down matmul must compute.

    From the lowest bit: the matmul's input, the routing weights, and each of its weight tensors.
    """
    matmul = matmuls(spec)[stage]
    return Needs(
        bool(bits & 1), bool(bits & 2), tuple(n for bit, n in enumerate(matmul.operands, 2) if bits >> bit & 1)
    )


def _gradient_shapes(stage: int, rows: Tensor, weights: Tensor, spec: str, bits: int) -> list[Tensor]:
    """Return empty tensors with the layouts of a backward op's results, as its fake implementation."""
    block, needs = BlockSpec.parse(spec), _needs(bits, spec, stage)
    layouts = [block.operands[index].stacked(block.experts) for index in needs.operands]
    shape = rows.shape if stage else (weights.shape[0], block.hidden)  # the tokens may not have been saved
    like = [rows.new_empty(shape)] if needs.rows else []
    if needs.routing:
        like.append(weights.new_empty(weights.shape))
    return like + [rows.new_empty_strided(each.shape, each.strides, dtype=each.dtype) for each in layouts]


def _gradients(spec: str, stage: int, wanted: Wanted, op: Callable[..., list[Tensor]], *inputs: Any) -> Gradients:
    """Call a stage's backward op, and return the gradient of each of the stage's inputs, or None if not wanted."""
    bits, places = _places(spec, stage, wanted)
    gradients: list[Any] = [None] * (2 + len(wanted.tensors))
    for place, result in zip(places, op(*inputs, spec, bits), strict=True):
        gradients[place] = result if type(place) is int else result.unbind()
    return gradients[0], gradients[1], gradients[2:]


@functools.lru_cache(maxsize=1024)
def _places(spec: str, stage: int, wanted: Wanted) -> tuple[int, list[int | slice]]:
    """Return a bit mask of the gradients wanted from an expert matmul's backward, and the input index for each.

    Inputs are numbered as activations, routing weights, weight tensors. Where each expert has its own tensor, their
    stacked gradient gets a slice of indices.
    """
    block, flags = BlockSpec.parse(spec), (wanted.rows, wanted.routing, *wanted.tensors)
    places: list[int | slice] = [0, 1]
    for index, group in block.group(range(2, len(flags)), matmuls(spec)[stage].operands).items():
        places.append(slice(group[0], group[-1] + 1) if block.operands[index].per_expert else group[0])
    asked = [bit for bit, place in enumerate(places) if (flags[place] if isinstance(place, int) else any(flags[place]))]
    return sum(1 << bit for bit in asked), [places[bit] for bit in asked]


def up_gradients(
    spec: str,
    d_pre: Tensor | None,
    wanted: Wanted,
    x: Tensor | None,
    weights: Tensor,
    plan: list[Tensor],
    tensors: list[Tensor],
) -> Gradients:
    """Return the wanted gradients of the tokens, routing weights and first-layer tensors.

    `d_pre` is the gradient of the pre-activations. `x` is None if the tokens were not saved.
    """
    if d_pre is None:
        return None, None, [None] * len(wanted.tensors)
    if is_higher_order(d_pre):
        block = BlockSpec.parse(spec)
        if x is None:  # the stage is linear in the tokens, so any will do
            x = weights.new_zeros((len(weights), block.hidden), dtype=d_pre.dtype, requires_grad=wanted.rows)
        stage = functools.partial(Portable(block).to_pre_activations, SortedPairs._make(plan[:4]))
        return _replayed(stage, d_pre, wanted, x, weights, *tensors)
    run = up_backward if is_watched(d_pre) else _up_backward
    x = d_pre.new_empty((0, BlockSpec.parse(spec).hidden)) if x is None else x
    return _gradients(spec, 0, wanted, run, d_pre, x, weights, plan, tensors)


def down_gradients(
    spec: str,
    d_out: Tensor,
    wanted: Wanted,
    pre: Tensor,
    ids: Tensor | None,
    weights: Tensor,
    plan: list[Tensor],
    tensors: list[Tensor],
) -> Gradients:
    """Return the wanted gradients of the pre-activations, routing weights and second-layer tensors, given `d_out`.

    `ids` is None if the expert ids were not saved.
    """
    if is_higher_order(d_out):
        stage = functools.partial(Portable(BlockSpec.parse(spec)).from_pre_activations, SortedPairs._make(plan[:4]))
        return _replayed(stage, d_out, wanted, pre, weights, *tensors)
    run = down_backward if is_watched(d_out) else _down_backward
    ids = plan[0] if ids is None else ids  # a placeholder: if the ids were not saved, the op does not read them
    return _gradients(spec, 1, wanted, run, d_out, pre, ids, weights, plan, tensors)


def _replayed(stage: Callable[..., Tensor], gradient: Tensor, wanted: Wanted, *inputs: Tensor) -> Gradients:
    d_rows, d_weights, *d_tensors = replayed_gradients(stage, gradient, inputs, [*wanted[:2], *wanted.tensors])
    return d_rows, d_weights, d_tensors


def _save_up(ctx: Any, inputs: Any, output: Any) -> None:
    x, _, weights, tensors, ctx.spec = inputs
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    is_read = backward_reads_tokens(ctx.spec, weights.requires_grad, tensors)
    ctx.save_for_backward(x if is_read else None, weights, *output[2:], *tensors)


def _differentiate_up(ctx: Any, d_pre: Tensor | None, *_: None) -> tuple[Any, ...]:
    for_x, _ids, for_weights, for_tensors, _spec = ctx.needs_input_grad
    wanted, (x, weights, *rest) = Wanted(for_x, for_weights, tuple(for_tensors)), ctx.saved_tensors
    d_x, d_weights, d_tensors = up_gradients(ctx.spec, d_pre, wanted, x, weights, rest[:4], rest[4:])
    return d_x, None, d_weights, d_tensors, None


def _save_down(ctx: Any, inputs: Any, output: Any) -> None:
    pre, _, ids, weights, plan, tensors, ctx.spec = inputs
    is_read = backward_reads_ids(BlockSpec.parse(ctx.spec), weights)
    ctx.save_for_backward(pre, ids if is_read else None, weights, *plan, *tensors)


def _differentiate_down(ctx: Any, d_out: Tensor) -> tuple[Any, ...]:
    for_pre, _, _, for_weights, _, for_tensors, _ = ctx.needs_input_grad
    wanted, (pre, ids, weights, *rest) = Wanted(for_pre, for_weights, tuple(for_tensors)), ctx.saved_tensors
    d_pre, d_weights, d_tensors = down_gradients(ctx.spec, d_out, wanted, pre, ids, weights, rest[:4], rest[4:])
    return d_pre, None, None, d_weights, [None] * 4, d_tensors, None


up = torch.library.custom_op("moe_compiler::up", _up, mutates_args=())
down = torch.library.custom_op("moe_compiler::down", _down, mutates_args=())
up.register_fake(_up_shapes)
down.register_fake(_down_shape)
up.register_autograd(_differentiate_up, setup_context=_save_up)
down.register_autograd(_differentiate_down, setup_context=_save_down)
up_again = torch.library.custom_op("moe_compiler::up_again", _up_again, mutates_args=())
up_again.register_fake(lambda d_out, *inputs: _up_shapes(*inputs))
up_backward = torch.library.custom_op("moe_compiler::up_backward", _up_backward, mutates_args=())
down_backward = torch.library.custom_op("moe_compiler::down_backward", _down_backward, mutates_args=())
up_backward.register_fake(lambda d_pre, x, weights, plan, tensors, *rest: _gradient_shapes(0, x, weights, *rest))
down_backward.register_fake(lambda d, pre, ids, weights, plan, tensors, *rest: _gradient_shapes(1, pre, weights, *rest))
keep_fallback_out_of_graphs("up", "x")
keep_fallback_out_of_graphs("up_again", "x")
keep_fallback_out_of_graphs("down", "h")
keep_fallback_out_of_graphs("up_backward", "d_pre")
keep_fallback_out_of_graphs("down_backward", "pre")
