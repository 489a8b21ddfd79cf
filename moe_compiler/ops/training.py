"""Runs one differentiable call of a block's experts.

In eager mode the call is one autograd node, which runs the stages directly, without torch's dispatcher.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..lowering.ir.block import BlockSpec
from ..lowering.ir.matmuls import fills_operands
from ..lowering.ir.pairs import SortedPairs
from ..runtime.torch_state import bare_apply, free_saved_tensors, is_watched
from . import stages
from .kept_copies import with_kept_copies
from .plain_copies import with_plain_copies
from .snapshots import snapshot, snapshot_of_tokens
from .stages import Wanted, any_require_gradients, backward_reads_ids, backward_reads_tokens


class TrainingCall:
    """One differentiable call of a block's experts on the tokens `x`.

    Call `run`, or its two halves `launch` and `record`. To add to the pre-activations, call `up` and then `down`.
    """

    def __init__(self, x: Tensor, tensors: Sequence[Tensor], spec: str) -> None:
        block = BlockSpec.parse(spec)
        self._originals: tuple[str, Sequence[Tensor]] | None = None  # set if the kernels read contiguous copies
        self._results: Sequence[Any] = ()
        if block.shared:
            raise RuntimeError("a block that was fused with its shared expert has no backward")
        if block.format:
            groups = block.group(tensors)
            views = [view for each in block.projections for view in (each.weight, *each.scaling)]
            if any(tensor.requires_grad for view in views for tensor in groups[view.operand]):
                raise RuntimeError(
                    f"{block.format.name} weights have no gradient: freeze them, or train them unquantised"
                )
        elif not _fills_operands(spec) and any_require_gradients(tensors):
            self._originals = spec, tensors
            block, tensors = with_plain_copies(block, tensors)
        elif tensors[0].dtype != block.dtype and not block.recomputes and not is_watched(x):
            block, tensors = with_kept_copies(block, tensors, len(x))
        self._x, self._spec, self._block, self._tensors = x, block.text, block, tensors

    def run(self, ids: Tensor, weights: Tensor) -> Tensor:
        """Run the experts, and return each token's weighted sum, attached to autograd's graph."""
        if is_watched(self._x):
            if not self._recomputes(weights):
                return self.down(*self.up(ids, weights))
            return _Recomputed.apply(self, *self._inputs_to_recompute_from(ids, weights), *self._tensors)
        with torch.no_grad():
            self.launch(ids, weights)
        return self.record(ids, weights)

    def launch(self, ids: Tensor, weights: Tensor) -> None:
        """Launch the experts' forward kernels for training, and keep their results on this object.

        Call this with grad mode off, and then `record` to attach them to autograd's graph. The kernels go first, so
        that they run while the host prepares the backward.
        """
        self._results = stages.stage_runner(self._spec, weights).forward(self._x, ids, weights, self._tensors)

    def record(self, ids: Tensor, weights: Tensor) -> Tensor:
        """Attach the experts' output, which `launch` has already computed, to autograd's graph, and return it."""
        if self._recomputes(weights):
            return _apply_recomputed(self, *self._inputs_to_recompute_from(ids, weights), *self._tensors)
        x = self._take_snapshots(ids, weights)
        return _apply_whole(self, x, self.weights, *self._tensors)[0]

    def up(self, ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Run the op `up`, and return the pre-activations and the activations. The sorted pairs go to `self.pairs`."""
        x, tensors = self._take_snapshots(ids, weights), self._tensors_of(0)
        pre, h, *pairs = stages.up(x, self._ids, self._weights_of(0), tensors, self._spec)
        self.pairs = SortedPairs(*pairs)
        return pre, h

    def down(self, pre: Tensor, h: Tensor) -> Tensor:
        """Run the op `down` on the activations `h`, and return each token's weighted sum. `pre` gets the gradient."""
        return stages.down(pre, h, self._ids, self._weights_of(1), list(self.pairs), self._tensors_of(1), self._spec)

    def _recomputes(self, weights: Tensor) -> bool:
        """Tell whether to save only the inputs, and recompute the pre-activations in the backward.

        That is so if the spec asks for it, or if no gradient passes through the pre-activations, in which case the
        original loop does not keep them either.
        """
        if self._block.recomputes:
            return True
        if self._x.requires_grad or (weights.requires_grad and self._block.weight_at == "input"):
            return False
        return not any_require_gradients(map(self._tensors.__getitem__, _places_by_layer(self._spec)[0]))

    def _inputs_to_recompute_from(self, ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return snapshot_of_tokens(self._x, weights), snapshot(ids), snapshot(weights)

    def _weights_to_save(self, ctx: Any) -> Sequence[Tensor]:
        """Return the experts' tensors for `save_for_backward`, and note their spec on `ctx`.

        Contiguous copies are not saved: the backward makes them again from the originals.
        """
        ctx.spec, (ctx.copied_spec, tensors) = self._spec, self._originals or (None, self._tensors)
        return tensors

    def _take_snapshots(self, ids: Tensor, weights: Tensor) -> Tensor:
        """Copy the inputs that the backward reads, in case the caller changes them. Return the tokens to use."""
        self._keeps_ids = backward_reads_ids(self._block, weights)
        self._ids, self.weights = snapshot(ids) if self._keeps_ids else ids, snapshot(weights)
        trains_input_weights = self._block.weight_at == "input" and self.weights.requires_grad
        self._keeps_tokens = backward_reads_tokens(self._spec, trains_input_weights, self._tensors_of(0))
        return snapshot_of_tokens(self._x, weights) if self._keeps_tokens else self._x

    def _tensors_of(self, stage: int) -> list[Tensor]:
        return [*map(self._tensors.__getitem__, _places_by_layer(self._spec)[stage])]

    def _weights_of(self, stage: int) -> Tensor:
        """Return the routing weights for a stage, detached unless it is the stage that computes their gradient."""
        return self.weights if (self._block.weight_at == "input") == (stage == 0) else self.weights.detach()


class _Whole(torch.autograd.Function):
    """The autograd node of a call whose kernels have been launched already.

    It returns the pre-activations as a second result, which only a second derivative needs.
    """

    @staticmethod
    def forward(ctx: Any, call: TrainingCall, x: Tensor, weights: Tensor, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        out, pre, *for_backward = call._results
        ctx.set_materialize_grads(False)
        inputs = (x if call._keeps_tokens else None, call._ids if call._keeps_ids else None, weights)
        ctx.save_for_backward(*inputs, pre, *for_backward, *call._weights_to_save(ctx))
        return out, pre

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_pre: Tensor | None) -> tuple[Tensor | None, ...]:
        x, ids, weights, *saved = ctx.saved_tensors
        pre, pairs, kept, tensors = saved[:1], saved[1:5], saved[5:7], _saved_weights(ctx, saved[7:])
        del saved
        plans = [pairs if each is None else [*pairs, each] for each in kept]
        return None, *_backward(ctx, ctx.needs_input_grad[1:], d_out, d_pre, x, ids, weights, pre, plans, tensors)


class _Recomputed(torch.autograd.Function):
    """The autograd node of a call that saves only its inputs. Its backward reruns the sort and the first matmul."""

    @staticmethod
    def forward(ctx: Any, call: TrainingCall, x: Tensor, ids: Tensor, weights: Tensor, *tensors: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, ids, weights, *call._weights_to_save(ctx))
        return call._results[0] if call._results else call.down(*call.up(ids, weights))

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None) -> tuple[Tensor | None, ...]:
        if d_out is None:
            return (None,) * len(ctx.needs_input_grad)
        (x, ids, weights, *saved), (_, for_x, _, *for_rest) = ctx.saved_tensors, ctx.needs_input_grad
        tensors = _saved_weights(ctx, saved)
        first = [*map(tensors.__getitem__, _places_by_layer(ctx.spec)[0])]
        own = weights if BlockSpec.parse(ctx.spec).weight_at == "input" else weights.detach()
        *pre, pairs = stages.recompute_up(ctx.spec, d_out, x, ids, own, first)
        d_x, *rest = _backward(ctx, (for_x, *for_rest), d_out, None, x, ids, weights, pre, [pairs, pairs], tensors)
        return None, d_x, None, *rest


_apply_whole, _apply_recomputed = bare_apply(_Whole), bare_apply(_Recomputed)


def _saved_weights(ctx: Any, saved: Sequence[Tensor]) -> Sequence[Tensor]:
    """Return the expert weights for the backward kernels, remaking any contiguous copies from the saved originals."""
    if not ctx.copied_spec:
        return saved
    with torch.enable_grad():  # a second or batched derivative differentiates with respect to the copies
        return with_plain_copies(BlockSpec.parse(ctx.copied_spec), saved)[1]


def _backward(
    ctx: Any,
    needs: tuple[bool, ...],
    d_out: Tensor | None,
    d_pre: Tensor | None,
    x: Tensor | None,
    ids: Tensor | None,
    weights: Tensor,
    pre: list[Tensor],
    plans: list[list[Tensor]],
    tensors: Sequence[Tensor],
) -> tuple[Tensor | None, ...]:
    """Return the gradients of the tokens, the routing weights and the tensors, for those that `needs` flags.

    `pre` holds the pre-activations and is emptied, so that the first layer's gradients can reuse their memory.
    """
    spec, (up_plan, down_plan) = ctx.spec, plans
    (first, second), (up, down) = _places_by_layer(spec), _wanted_by_layer(spec, needs)
    d_weights, d_second = None, list[Tensor | None]()
    if d_out is not None:
        own = [*map(tensors.__getitem__, second)]
        through, d_weights, d_second = stages.down_gradients(spec, d_out, down, pre[0], ids, weights, down_plan, own)
        d_pre = through if d_pre is None or through is None else through + d_pre
    pre.clear()
    free_saved_tensors(ctx)
    d_pre, own = d_pre if down.rows else None, [*map(tensors.__getitem__, first)]
    d_x, d_input_weights, d_first = stages.up_gradients(spec, d_pre, up, x, weights, up_plan, own)
    d_tensors = dict(zip(first + second, d_first + d_second, strict=False))
    return d_x, d_input_weights if up.routing else d_weights, *map(d_tensors.get, range(len(tensors)))


@functools.lru_cache(maxsize=1024)
def _places_by_layer(spec: str) -> list[list[int]]:
    """Return the indices of the first layer's tensors, and of the second layer's, among all the spec's tensors."""
    block = BlockSpec.parse(spec)
    groups = block.group(range(block.tensor_count))
    return [[place for index in each.operands for place in groups[index]] for each in stages.matmuls(spec)]


@functools.lru_cache(maxsize=1024)
def _wanted_by_layer(spec: str, needs: tuple[bool, ...]) -> tuple[Wanted, Wanted]:
    """Split by layer the flags that say whether the tokens, the routing weights and each tensor need gradients."""
    (for_x, for_weights, *for_tensors), weighs_input = needs, BlockSpec.parse(spec).weight_at == "input"
    first, second = (tuple(for_tensors[place] for place in places) for places in _places_by_layer(spec))
    up = Wanted(for_x, for_weights and weighs_input, first)
    return up, Wanted(up.rows or up.routing or any(first), for_weights and not weighs_input, second)


@functools.lru_cache(maxsize=1024)
def _fills_operands(spec: str) -> bool:
    return fills_operands(BlockSpec.parse(spec))
