"""Defines the training ops of a block: `up` and `down`, split at the pre-activations, and the backward of each.

`Saved` lists what goes from a forward to its backward. Those shapes do not depend on the routing. The ops' schemas,
which exported graphs hold, call the four tensors of the sorted pairs `plan`. In a backward op, `plan` may have a fifth:
the product with lora_A that the forward kept.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..lowering import zero3
from ..lowering.ir.block import BlockSpec
from ..lowering.ir.pairs import SortedPairs, tiles_size
from ..lowering.schedule.program import Needs
from ..runtime.compiled import CompiledExperts, Stage, compiled_experts
from ..runtime.portable import Portable
from ..runtime.runner import Runner, Tensors
from ..runtime.torch_state import is_watched
from .cuda_graphs import keep_fallback_out_of_graphs
from .higher_order import is_higher_order, replayed_gradients

_requires_grad = operator.attrgetter("requires_grad")


@dataclass(slots=True)
class Saved:
    """The tensors that an autograd node keeps for its backward. Any that no gradient reads is None."""

    weights: Tensor  # the routing weights
    tensors: Tensors  # the experts' tensors: of both layers, or of the one that the node runs
    x: Tensor | None = None
    ids: Tensor | None = None
    pre: Tensor | None = None
    pairs: SortedPairs | None = None
    up_lora: Tensor | None = None
    down_lora: Tensor | None = None

    def save(self, ctx: Any) -> None:
        """Pass all the tensors to `ctx.save_for_backward`."""
        named = self.x, self.ids, self.weights, self.pre, self.up_lora, self.down_lora
        ctx.save_for_backward(*named, *(self.pairs or (None,) * 4), *self.tensors)

    @staticmethod
    def load(ctx: Any) -> Saved:
        """Return the record that `save` put on `ctx`."""
        x, ids, weights, pre, up_lora, down_lora, order, position, starts, tiles, *tensors = ctx.saved_tensors
        zero3.check_gathered(tensors)
        pairs = None if order is None else SortedPairs(order, position, starts, tiles)
        return Saved(weights, tensors, x, ids, pre, pairs, up_lora, down_lora)


class Gradients(NamedTuple):
    """The gradients of one stage's inputs, with None for those that are not needed."""

    rows: Tensor | None  # the tokens for `up`, and the pre-activations for `down`
    routing: Tensor | None  # the routing weights
    tensors: list[Tensor | None]


def any_require_gradients(tensors: Iterable[Tensor]) -> bool:
    """Tell whether any of the tensors requires a gradient."""
    return any(map(_requires_grad, tensors))


def backward_reads_tokens(up: Stage, trains_weights: bool, tensors: Tensors) -> bool:
    """Tell whether the tokens must be saved for the backward. `tensors` are the first layer's.

    Only two gradients read them: that of the first layer's matrices, and that of routing weights that are applied to
    the input, which `trains_weights` flags.
    """
    return trains_weights or any(any_require_gradients(tensors[up.slices[operand]]) for operand in up.matrices)


def backward_reads_ids(spec: BlockSpec, weights: Tensor) -> bool:
    """Tell whether the expert ids must be saved for the backward.

    Only the routing weights' gradient reads them, to find the down projection's bias that each weight multiplies.
    """
    return weights.requires_grad and spec.down.bias is not None and spec.weight_at == "output"


def recompute_up(experts: CompiledExperts, gradient: Tensor, saved: Saved) -> None:
    """Compute the pre-activations and the sorted pairs again, and put them into a record that has only the inputs."""
    weights = saved.weights if experts.spec.weight_at == "input" else saved.weights.detach()
    arguments = saved.x, saved.ids, weights, experts.up.select(saved.tensors), experts.text
    if is_higher_order(gradient):
        with torch.enable_grad():
            pre, _, *pairs = up(*arguments)
    else:
        run: Callable[..., Sequence[Tensor]] = up_again if is_watched(gradient) else _up_again
        pre, _, *pairs = run(gradient, *arguments)
    saved.pre, saved.pairs = pre, SortedPairs(*pairs)


def up_gradients(
    experts: CompiledExperts, d_pre: Tensor | None, needs: Needs, saved: Saved, tensors: Tensors
) -> Gradients:
    """Return the gradients of the tokens, the routing weights and the first layer's `tensors` that `needs` asks for.

    `d_pre` is the gradient of the pre-activations.
    """
    if d_pre is None:
        return Gradients(None, None, [None] * len(tensors))
    x, weights, pairs, hidden = saved.x, saved.weights, saved.pairs, experts.spec.hidden
    assert pairs
    if is_higher_order(d_pre):
        if x is None:  # the stage is linear in the tokens, so any will do
            x = weights.new_zeros((len(weights), hidden), dtype=d_pre.dtype, requires_grad=needs.rows)
        stage = functools.partial(Portable(experts.spec).to_pre_activations, pairs)
        return _replayed(stage, experts.up, d_pre, needs, x, weights, tensors)
    x = d_pre.new_empty((0, hidden)) if x is None else x
    if is_watched(d_pre):
        plan, bits = _as_plan(pairs, saved.up_lora), experts.up.to_bits(needs)
        results = up_backward(d_pre, x, weights, plan, list(tensors), experts.text, bits)
    else:
        runner = experts.training_runner(weights.numel())
        results = runner.up_backward(d_pre, x, weights, pairs, tensors, needs, saved.up_lora)
    return _by_input(experts.spec, experts.up, needs, results)


def down_gradients(experts: CompiledExperts, d_out: Tensor, needs: Needs, saved: Saved, tensors: Tensors) -> Gradients:
    """Return the gradients of the pre-activations, the routing weights and the second layer's `tensors`.

    Only those that `needs` asks for are computed. `d_out` is the gradient of the block's output.
    """
    pre, weights, pairs = saved.pre, saved.weights, saved.pairs
    assert pre is not None and pairs
    if is_higher_order(d_out):
        stage = functools.partial(Portable(experts.spec).from_pre_activations, pairs)
        return _replayed(stage, experts.down, d_out, needs, pre, weights, tensors)
    ids = pairs.order if saved.ids is None else saved.ids  # a placeholder: ids that were not saved are not read
    if is_watched(d_out):
        plan, bits = _as_plan(pairs, saved.down_lora), experts.down.to_bits(needs)
        results = down_backward(d_out, pre, ids, weights, plan, list(tensors), experts.text, bits)
    else:
        results = _run_down_backward(experts, d_out, pre, ids, weights, pairs, tensors, needs, saved.down_lora)
    return _by_input(experts.spec, experts.down, needs, results)


def _run_down_backward(
    experts: CompiledExperts,
    d_out: Tensor,
    pre: Tensor,
    ids: Tensor,
    weights: Tensor,
    pairs: SortedPairs,
    tensors: Tensors,
    needs: Needs,
    lora: Tensor | None = None,
) -> list[Tensor]:
    runner = experts.training_runner(weights.numel())
    gradients = runner.down_backward(d_out, pre, ids, weights, pairs, tensors, needs, lora)
    if needs.rows and torch.is_anomaly_enabled():  # anomaly mode would find NaNs in the unused, unwritten rows
        gradients[0].masked_fill_(torch.arange(len(pre), device=pre.device)[:, None] >= pairs.starts[-1], 0)
    return gradients


def _as_plan(pairs: SortedPairs, lora: Tensor | None) -> list[Tensor]:
    return list(pairs) if lora is None else [*pairs, lora]


def _by_input(spec: BlockSpec, stage: Stage, needs: Needs, results: Sequence[Tensor]) -> Gradients:
    """Assign a backward's results to the stage's inputs. Where each expert has its own tensor, unbind the stack."""
    remaining = iter(results)
    rows, routing = next(remaining) if needs.rows else None, next(remaining) if needs.routing else None
    tensors: list[Tensor | None] = [None] * len(stage.places)
    for operand, gradient in zip(needs.operands, remaining, strict=True):
        tensors[stage.slices[operand]] = gradient.unbind() if spec.operands[operand].per_expert else [gradient]
    return Gradients(rows, routing, tensors)


def _replayed(
    function: Callable[..., Tensor],
    stage: Stage,
    gradient: Tensor,
    needs: Needs,
    rows: Tensor,
    weights: Tensor,
    tensors: Tensors,
) -> Gradients:
    """Return a stage's gradients from autograd, by running `function`, the stage in PyTorch's own ops, again."""
    flags = [needs.rows, needs.routing]
    for operand, part in stage.slices.items():
        flags += [operand in needs.operands and tensor.requires_grad for tensor in tensors[part]]
    d_rows, d_weights, *d_tensors = replayed_gradients(function, gradient, (rows, weights, *tensors), flags)
    return Gradients(d_rows, d_weights, d_tensors)


# The ops. Their arguments' names and types are their schemas.


def _runner(spec: str, weights: Tensor) -> Runner:
    return compiled_experts(spec, weights.device).training_runner(weights.numel())


def _up(
    x: Tensor, ids: Tensor, weights: Tensor, tensors: list[Tensor], spec: str
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Sort the (token, expert) pairs and run the first layer. This implements the op `up`.

    Return the pre-activations, the activations `h`, and the four tensors of `SortedPairs`.
    """
    pre, h, pairs = _runner(spec, weights).up(x, ids, weights, tensors)
    return pre, h, *pairs


def _up_again(
    d_out: Tensor, x: Tensor, ids: Tensor, weights: Tensor, tensors: list[Tensor], spec: str
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Recompute the experts' first layer in a backward, and return its pre-activations, activations and sort tables.

    `d_out` is not read. It keeps a compiler from merging this call with the forward's.
    """
    return _up(x, ids, weights, tensors, spec)


def _down(
    pre: Tensor, h: Tensor, ids: Tensor, weights: Tensor, plan: list[Tensor], tensors: list[Tensor], spec: str
) -> Tensor:
    """Run the down projection on the activations `h`, and sum each token's results. This implements the op `down`.

    `pre` is not read. It is an argument because the gradient goes to it, and the backward recomputes `h` from it.
    """
    return _runner(spec, weights).down(h, weights, SortedPairs(*plan), tensors)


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
    experts, pairs = compiled_experts(spec, weights.device), SortedPairs(*plan[:4])
    wanted = experts.down.from_bits(needs)
    return _run_down_backward(experts, d_out, pre, ids, weights, pairs, tensors, wanted, *plan[4:])


def _up_backward(
    d_pre: Tensor, x: Tensor, weights: Tensor, plan: list[Tensor], tensors: list[Tensor], spec: str, needs: int
) -> list[Tensor]:
    pairs, wanted = SortedPairs(*plan[:4]), compiled_experts(spec, weights.device).up.from_bits(needs)
    return _runner(spec, weights).up_backward(d_pre, x, weights, pairs, tensors, wanted, *plan[4:])


def _fake_up(x: Tensor, ids: Tensor, weights: Tensor, tensors: list[Tensor], spec: str) -> tuple[Tensor, ...]:
    block, pairs = BlockSpec.parse(spec), ids.numel()
    rows = [x.new_empty((pairs, copies * block.inner)) for copies in (len(block.branches), 1)]
    sizes = (pairs, pairs, block.experts + 1, tiles_size(pairs, block.experts))
    return *rows, *(x.new_empty(size, dtype=torch.int32) for size in sizes)


def _fake_down(pre: Tensor, h: Tensor, ids: Tensor, weights: Tensor, plan: Any, tensors: Any, spec: str) -> Tensor:
    block = BlockSpec.parse(spec)
    return h.new_empty((ids.shape[0], block.out_features), dtype=block.out_dtype)


def _fake_up_backward(
    d_pre: Tensor, x: Tensor, weights: Tensor, plan: Any, tensors: Any, spec: str, needs: int
) -> list[Tensor]:
    experts = compiled_experts(spec, weights.device)
    shape = weights.shape[0], experts.spec.hidden  # the tokens may not have been saved
    return _empty_gradients(experts.spec, experts.up.from_bits(needs), x, shape, weights)


def _fake_down_backward(
    d_out: Tensor, pre: Tensor, ids: Tensor, weights: Tensor, plan: Any, tensors: Any, spec: str, needs: int
) -> list[Tensor]:
    experts = compiled_experts(spec, weights.device)
    return _empty_gradients(experts.spec, experts.down.from_bits(needs), pre, pre.shape, weights)


def _empty_gradients(
    spec: BlockSpec, needs: Needs, rows: Tensor, shape: Sequence[int], weights: Tensor
) -> list[Tensor]:
    """Return empty tensors with the layouts of a backward op's results. `shape` is that of the rows' gradient."""
    gradients = [rows.new_empty(shape)] if needs.rows else []
    if needs.routing:
        gradients.append(weights.new_empty(weights.shape))
    layouts = [spec.operands[index].stacked(spec.experts) for index in needs.operands]
    return gradients + [rows.new_empty_strided(each.shape, each.strides, dtype=each.dtype) for each in layouts]


def _save_up(ctx: Any, inputs: Any, output: Any) -> None:
    (x, _, weights, tensors, spec), (_, h, *pairs) = inputs, output
    ctx.experts = compiled_experts(spec, weights.device)
    ctx.mark_non_differentiable(h, *pairs)
    ctx.set_materialize_grads(False)
    is_read = backward_reads_tokens(ctx.experts.up, weights.requires_grad, tensors)
    Saved(weights, tensors, x=x if is_read else None, pairs=SortedPairs(*pairs)).save(ctx)


def _differentiate_up(ctx: Any, d_pre: Tensor | None, *_: None) -> tuple[Any, ...]:
    for_x, _ids, for_weights, for_tensors, _spec = ctx.needs_input_grad
    needs, saved = ctx.experts.up.needs(for_x, for_weights, for_tensors), Saved.load(ctx)
    d_x, d_weights, d_tensors = up_gradients(ctx.experts, d_pre, needs, saved, saved.tensors)
    return d_x, None, d_weights, d_tensors, None


def _save_down(ctx: Any, inputs: Any, output: Any) -> None:
    pre, _, ids, weights, plan, tensors, spec = inputs
    ctx.experts = compiled_experts(spec, weights.device)
    is_read = backward_reads_ids(ctx.experts.spec, weights)
    Saved(weights, tensors, ids=ids if is_read else None, pre=pre, pairs=SortedPairs(*plan)).save(ctx)


def _differentiate_down(ctx: Any, d_out: Tensor) -> tuple[Any, ...]:
    for_pre, _, _, for_weights, _, for_tensors, _ = ctx.needs_input_grad
    needs, saved = ctx.experts.down.needs(for_pre, for_weights, for_tensors), Saved.load(ctx)
    d_pre, d_weights, d_tensors = down_gradients(ctx.experts, d_out, needs, saved, saved.tensors)
    return d_pre, None, None, d_weights, [None] * 4, d_tensors, None


up = torch.library.custom_op("moe_compiler::up", _up, mutates_args=())
down = torch.library.custom_op("moe_compiler::down", _down, mutates_args=())
up_again = torch.library.custom_op("moe_compiler::up_again", _up_again, mutates_args=())
up_backward = torch.library.custom_op("moe_compiler::up_backward", _up_backward, mutates_args=())
down_backward = torch.library.custom_op("moe_compiler::down_backward", _down_backward, mutates_args=())
up.register_fake(_fake_up)
down.register_fake(_fake_down)
up_again.register_fake(lambda d_out, *inputs: _fake_up(*inputs))
up_backward.register_fake(_fake_up_backward)
down_backward.register_fake(_fake_down_backward)
up.register_autograd(_differentiate_up, setup_context=_save_up)
down.register_autograd(_differentiate_down, setup_context=_save_down)
keep_fallback_out_of_graphs("up", "x")
keep_fallback_out_of_graphs("up_again", "x")
keep_fallback_out_of_graphs("down", "h")
keep_fallback_out_of_graphs("up_backward", "d_pre")
keep_fallback_out_of_graphs("down_backward", "pre")
