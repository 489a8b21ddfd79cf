"""Runs one differentiable call of a block's experts.

In eager mode the call is one autograd node, which runs the stages directly, without torch's dispatcher.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..lowering.ir.pairs import SortedPairs
from ..runtime.compiled import CompiledExperts, Stage
from ..runtime.runner import ForwardResult, Tensors
from ..runtime.torch_state import bare_apply, free_saved_tensors, is_watched
from . import stages
from .snapshots import snapshot, snapshot_of_tokens
from .stages import Gradients, Saved, any_require_gradients, backward_reads_ids, backward_reads_tokens
from .weights import prepare_weights, with_plain_copies


class TrainingCall:
    """One differentiable call of a block's experts on the tokens `x`.

    Call `run`, or its two halves `launch` and `record`. To add to the pre-activations, call `up` and then `down`.
    """

    def __init__(self, experts: CompiledExperts, x: Tensor, tensors: Tensors) -> None:
        self._x, (self._experts, self._tensors, self._originals) = x, prepare_weights(experts, tensors, x)
        self._result: ForwardResult | None = None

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
        self._result = self._experts.training_runner(weights.numel()).forward(self._x, ids, weights, self._tensors)

    def record(self, ids: Tensor, weights: Tensor) -> Tensor:
        """Attach the experts' output, which `launch` has already computed, to autograd's graph, and return it."""
        if self._recomputes(weights):
            return _apply_recomputed(self, *self._inputs_to_recompute_from(ids, weights), *self._tensors)
        x = self._take_snapshots(ids, weights)
        return _apply_whole(self, x, self.weights, *self._tensors)[0]

    def up(self, ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Run the op `up`, and return the pre-activations and the activations. The sorted pairs go to `self.pairs`."""
        x, stage = self._take_snapshots(ids, weights), self._experts.up
        tensors = stage.select(self._tensors)
        pre, h, *pairs = stages.up(x, self._ids, self._weights_for(stage), tensors, self._experts.text)
        self.pairs = SortedPairs(*pairs)
        return pre, h

    def down(self, pre: Tensor, h: Tensor) -> Tensor:
        """Run the op `down` on the activations `h`, and return each token's weighted sum. `pre` gets the gradient."""
        stage = self._experts.down
        weights, tensors = self._weights_for(stage), stage.select(self._tensors)
        return stages.down(pre, h, self._ids, weights, list(self.pairs), tensors, self._experts.text)

    def _recomputes(self, weights: Tensor) -> bool:
        """Tell whether to save only the inputs, and recompute the pre-activations in the backward.

        That is so if the spec asks for it, or if no gradient passes through the pre-activations, in which case the
        original loop does not keep them either.
        """
        spec = self._experts.spec
        if spec.recomputes:
            return True
        if self._x.requires_grad or (weights.requires_grad and spec.weight_at == "input"):
            return False
        return not any_require_gradients(self._experts.up.select(self._tensors))

    def _inputs_to_recompute_from(self, ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return snapshot_of_tokens(self._x, weights), snapshot(ids), snapshot(weights)

    def _tensors_to_save(self, ctx: Any) -> Tensors:
        """Return the experts' tensors for `save_for_backward`, and note their spec on `ctx`.

        Contiguous copies are not saved: `_load` makes them again from the originals.
        """
        ctx.experts, (ctx.uncopied, tensors) = self._experts, self._originals or (None, self._tensors)
        return tensors

    def _take_snapshots(self, ids: Tensor, weights: Tensor) -> Tensor:
        """Copy the inputs that the backward reads, in case the caller changes them. Return the tokens to use."""
        spec, up = self._experts.spec, self._experts.up
        self._keeps_ids = backward_reads_ids(spec, weights)
        self._ids, self.weights = snapshot(ids) if self._keeps_ids else ids, snapshot(weights)
        trains_input_weights = spec.weight_at == "input" and self.weights.requires_grad
        self._keeps_tokens = backward_reads_tokens(up, trains_input_weights, up.select(self._tensors))
        return snapshot_of_tokens(self._x, weights) if self._keeps_tokens else self._x

    def _weights_for(self, stage: Stage) -> Tensor:
        """Return the routing weights for a stage, detached unless it is the stage that computes their gradient."""
        owner = self._experts.up if self._experts.spec.weight_at == "input" else self._experts.down
        return self.weights if stage is owner else self.weights.detach()


class _Whole(torch.autograd.Function):
    """The autograd node of a call whose kernels have been launched already.

    It returns the pre-activations as a second result, which only a second derivative needs.
    """

    @staticmethod
    def forward(ctx: Any, call: TrainingCall, x: Tensor, weights: Tensor, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        result = call._result
        assert result
        ctx.set_materialize_grads(False)
        Saved(
            weights,
            call._tensors_to_save(ctx),
            x=x if call._keeps_tokens else None,
            ids=call._ids if call._keeps_ids else None,
            pre=result.pre,
            pairs=result.pairs,
            up_lora=result.up_lora,
            down_lora=result.down_lora,
        ).save(ctx)
        return result.out, result.pre

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_pre: Tensor | None) -> tuple[Tensor | None, ...]:
        _, for_x, for_weights, *for_tensors = ctx.needs_input_grad
        gradients = _backward(ctx, _load(ctx), d_out, d_pre, for_x, for_weights, for_tensors)
        return None, gradients.rows, gradients.routing, *gradients.tensors


class _Recomputed(torch.autograd.Function):
    """The autograd node of a call that saves only its inputs. Its backward reruns the sort and the first matmul."""

    @staticmethod
    def forward(ctx: Any, call: TrainingCall, x: Tensor, ids: Tensor, weights: Tensor, *tensors: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        Saved(weights, call._tensors_to_save(ctx), x=x, ids=ids).save(ctx)
        return call._result.out if call._result else call.down(*call.up(ids, weights))

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None) -> tuple[Tensor | None, ...]:
        if d_out is None:
            return (None,) * len(ctx.needs_input_grad)
        _, for_x, _, for_weights, *for_tensors = ctx.needs_input_grad
        saved = _load(ctx)
        stages.recompute_up(ctx.experts, d_out, saved)
        gradients = _backward(ctx, saved, d_out, None, for_x, for_weights, for_tensors)
        return None, gradients.rows, None, gradients.routing, *gradients.tensors


_apply_whole, _apply_recomputed = bare_apply(_Whole), bare_apply(_Recomputed)


def _load(ctx: Any) -> Saved:
    """Return what an autograd node saved, with any contiguous copies of the weights made again from the originals."""
    saved = Saved.load(ctx)
    if ctx.uncopied:
        with torch.enable_grad():  # a second or batched derivative differentiates with respect to the copies
            _, saved.tensors = with_plain_copies(ctx.uncopied, saved.tensors)
    return saved


def _backward(
    ctx: Any,
    saved: Saved,
    d_out: Tensor | None,
    d_pre: Tensor | None,
    for_x: bool,
    for_weights: bool,
    for_tensors: Sequence[bool],
) -> Gradients:
    """Go back through both layers, and return the gradients of the flagged tokens, routing weights and tensors.

    The pre-activations are freed between the layers, so that the first layer's gradients can reuse their memory.
    """
    experts: CompiledExperts = ctx.experts
    up, down, weighs_input = experts.up, experts.down, experts.spec.weight_at == "input"
    up_needs = up.needs(for_x, for_weights and weighs_input, up.select(for_tensors))
    down_needs = down.needs(any(up_needs), for_weights and not weighs_input, down.select(for_tensors))
    second = Gradients(None, None, [None] * len(down.places))
    if d_out is not None:
        second = stages.down_gradients(experts, d_out, down_needs, saved, down.select(saved.tensors))
    if second.rows is not None:
        d_pre = second.rows if d_pre is None else second.rows + d_pre
    saved.pre = None
    free_saved_tensors(ctx)
    first = stages.up_gradients(experts, d_pre if down_needs.rows else None, up_needs, saved, up.select(saved.tensors))
    by_place = dict(zip(up.places + down.places, first.tensors + second.tensors, strict=True))
    d_weights = first.routing if weighs_input else second.routing
    return Gradients(first.rows, d_weights, list(map(by_place.get, range(len(saved.tensors)))))
