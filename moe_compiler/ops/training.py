"""One differentiable call of a block. In eager mode it is one autograd node, which runs the stages directly."""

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
    """Call `run`, or its halves `launch` and `record`. To add to the pre-activations, call `up` and `down`."""

    def __init__(self, x: Tensor, tensors: Sequence[Tensor], spec: str) -> None:
        block = BlockSpec.parse(spec)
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
            block, tensors = with_plain_copies(block, tensors)
        elif tensors[0].dtype != block.dtype and not is_watched(x):
            block, tensors = with_kept_copies(block, tensors, len(x))
        self._x, self._spec, self._block, self._tensors = x, block.text, block, tensors

    def run(self, ids: Tensor, weights: Tensor) -> Tensor:
        if is_watched(self._x):
            return self.down(*self.up(ids, weights))
        with torch.no_grad():
            self.launch(ids, weights)
        return self.record(ids, weights)

    def launch(self, ids: Tensor, weights: Tensor) -> None:
        """With gradients off. The kernels go first, so that they run while the host prepares the backward."""
        self._results = stages.stage_runner(self._spec, weights).forward(self._x, ids, weights, self._tensors)

    def record(self, ids: Tensor, weights: Tensor) -> Tensor:
        x = self._take_snapshots(ids, weights)
        return _apply_whole(self, x, self.weights, *self._tensors)[0]

    def up(self, ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        x, tensors = self._take_snapshots(ids, weights), self._tensors_of(0)
        pre, h, *pairs = stages.up(x, self._ids, self._weights_of(0), tensors, self._spec)
        self.pairs = SortedPairs(*pairs)
        return pre, h

    def down(self, pre: Tensor, h: Tensor) -> Tensor:
        return stages.down(pre, h, self._ids, self._weights_of(1), list(self.pairs), self._tensors_of(1), self._spec)

    def _take_snapshots(self, ids: Tensor, weights: Tensor) -> Tensor:
        """Of the inputs that the backward reads. Returns the tokens to go on with."""
        self._keeps_ids = backward_reads_ids(self._block, weights)
        self._ids, self.weights = snapshot(ids) if self._keeps_ids else ids, snapshot(weights)
        trains_input_weights = self._block.weight_at == "input" and self.weights.requires_grad
        self._keeps_tokens = backward_reads_tokens(self._spec, trains_input_weights, self._tensors_of(0))
        return snapshot_of_tokens(self._x, weights) if self._keeps_tokens else self._x

    def _tensors_of(self, stage: int) -> list[Tensor]:
        return [*map(self._tensors.__getitem__, _places_by_layer(self._spec)[stage])]

    def _weights_of(self, stage: int) -> Tensor:
        """One stage gives the routing weights all of their gradient."""
        return self.weights if (self._block.weight_at == "input") == (stage == 0) else self.weights.detach()


class _Whole(torch.autograd.Function):
    """Records a call that has run. Its second result, the pre-activations, is there for a second derivative."""

    @staticmethod
    def forward(ctx: Any, call: TrainingCall, x: Tensor, weights: Tensor, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        out, pre, *for_backward = call._results
        ctx.spec = call._spec
        ctx.set_materialize_grads(False)
        inputs = (x if call._keeps_tokens else None, call._ids if call._keeps_ids else None, weights)
        ctx.save_for_backward(*inputs, pre, *for_backward, *tensors)
        return out, pre

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_pre: Tensor | None) -> tuple[Tensor | None, ...]:
        x, ids, weights, pre, *saved = ctx.saved_tensors
        spec, pairs, kept, tensors = ctx.spec, saved[:4], saved[4:6], saved[6:]
        (first, second), (up, down) = _places_by_layer(spec), _wanted_by_layer(spec, ctx.needs_input_grad)
        up_plan, down_plan = [pairs if each is None else [*pairs, each] for each in kept]
        d_weights, d_second = None, list[Tensor | None]()
        if d_out is not None:
            own = [*map(tensors.__getitem__, second)]
            through, d_weights, d_second = stages.down_gradients(spec, d_out, down, pre, ids, weights, down_plan, own)
            d_pre = through if d_pre is None or through is None else through + d_pre
        del pre
        free_saved_tensors(ctx)  # so that the first layer's gradients can take the pre-activations' place
        d_pre, own = d_pre if down.rows else None, [*map(tensors.__getitem__, first)]
        d_x, d_input_weights, d_first = stages.up_gradients(spec, d_pre, up, x, weights, up_plan, own)
        d_tensors = dict(zip(first + second, d_first + d_second, strict=False))
        return None, d_x, d_input_weights if up.routing else d_weights, *map(d_tensors.get, range(len(tensors)))


_apply_whole = bare_apply(_Whole)


@functools.lru_cache(maxsize=1024)
def _places_by_layer(spec: str) -> list[list[int]]:
    """Where each layer's tensors lie among all."""
    block = BlockSpec.parse(spec)
    groups = block.group(range(block.tensor_count))
    return [[place for index in each.operands for place in groups[index]] for each in stages.matmuls(spec)]


@functools.lru_cache(maxsize=1024)
def _wanted_by_layer(spec: str, needs: tuple[bool, ...]) -> tuple[Wanted, Wanted]:
    """From the inputs of `_Whole` that need gradients."""
    (_, for_x, for_weights, *for_tensors), weighs_input = needs, BlockSpec.parse(spec).weight_at == "input"
    first, second = (tuple(for_tensors[place] for place in places) for places in _places_by_layer(spec))
    up = Wanted(for_x, for_weights and weighs_input, first)
    return up, Wanted(up.rows or up.routing or any(first), for_weights and not weighs_input, second)


@functools.lru_cache(maxsize=1024)
def _fills_operands(spec: str) -> bool:
    return fills_operands(BlockSpec.parse(spec))
