"""Run a block's experts on generated kernels."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..lowering.ir.block import BlockSpec
from ..lowering.ir.matmuls import down_matmul, up_matmul
from ..lowering.ir.operands import dtype_name
from ..lowering.ir.pairs import SortedPairs
from ..lowering.ir.sizes import ceil_div
from ..lowering.schedule import block_programs as programs
from ..lowering.schedule.choose import Grouped, Schedule, choose_forward, choose_training, token_buckets
from ..lowering.schedule.program import Needs, Program
from ..lowering.schedule.target import Target
from . import tuned
from .binding import Binding
from .loader import Kernels, for_tma, uses_tf32
from .repeats import CachedLaunch
from .scale_range import ScaleCheck

Tensors = Sequence[Tensor]
Stage = tuple[Any, ...]  # a function from `block_programs`, followed by its further arguments
MAX_BINDINGS = 1024  # a model needs up to three for each layer, and more if its weights move


class Launcher:
    """Runs one spec's experts, forward and backward, with generated kernels on one device.

    `portable.Portable` has the same methods for the two passes. In all of them, `weights` are the routing weights, and
    `tensors` is the flat list of the experts' tensors: of both layers, or of the one that the method runs.
    """

    def __init__(self, spec: BlockSpec, device: torch.device) -> None:
        self.spec, self.device = spec, device
        self._first, self._second = tuple(up_matmul(spec).operands), tuple(down_matmul(spec).operands)
        self._buckets = token_buckets(spec)
        sizes = f"e{spec.experts}_k{spec.top_k}_h{spec.hidden}_i{spec.inner}"
        self.kernels = Kernels(f"moe_{sizes}_{dtype_name(spec.dtype)}", device)
        self._bindings: dict[Hashable, Binding] = {}
        self._scale_check, self._in_fp8 = ScaleCheck(spec), dict[int, list[str]]()

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor, tensors: Tensors, out: Tensor | None = None) -> Tensor:
        """Return the weighted sum of each token's experts, for inference. Write it to `out` if that is given.

        A call with more tokens than the largest bucket is split into chunks.
        """
        tokens, limit = x.shape[0], self._buckets[-1]
        rows = x.contiguous(), ids.contiguous(), weights.contiguous()
        bucket = bisect.bisect_left(self._buckets, min(tokens, limit))
        aligned, operands = self._operands_for(bucket)(tensors)
        options = bucket, aligned, uses_tf32(self.spec.dtype)
        if 0 < tokens <= limit:
            return self.kernels(self._forward_program, options, *rows, *operands, *(() if out is None else (out,)))
        out = x.new_empty((tokens, self.spec.out_features), dtype=self.spec.out_dtype) if out is None else out
        chunk = min(ceil_div(tokens, 16 * ceil_div(tokens, limit)) * 16, limit) if tokens else 1  # even sizes, aligned
        for start in range(0, tokens, chunk):
            *inputs, result = (tensor[start : start + chunk] for tensor in (*rows, out))
            self.kernels(self._forward_program, options, *inputs, *operands, result)
        return out

    def bound(self, x: Tensor, ids: Tensor, weights: Tensor, tensors: Tensors) -> CachedLaunch | None:
        """Return the compiled inference function for tensors like these, for later calls to run directly, or None.

        There is none before it has run, for float32 (whose kernels depend on the TF32 setting), or for a call that is
        empty or must be split into chunks.
        """
        if self.spec.dtype == torch.float32 or not 0 < x.shape[0] <= self._buckets[-1]:
            return None
        options = bisect.bisect_left(self._buckets, x.shape[0]), True, False
        bound = self.kernels.bound(self._forward_program, options, x, ids, weights, *self.operands(tensors)[1])
        return bound and bound._replace(operands=self._operands_for(options[0]))

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor, tensors: Tensors) -> Sequence[Any]:
        """Run both layers for training, as `up` and `down` would, in one generated function.

        Return the output, the pre-activations, the tensors of `SortedPairs`, and for each layer LoRA's first product or
        None. A layer's backward may be given that product as `kept`.
        """
        return self._train((programs.training_program,), None, tensors, weights, x, ids, weights)

    def up(self, x: Tensor, ids: Tensor, weights: Tensor, tensors: Tensors) -> Tensors:
        """Sort the tokens by expert and run the gate and up projections and the activation, for training.

        Return the pre-activations, the activations and the index tensors of the sort.
        """
        return self._train((programs.up_program,), self._first, tensors, weights, x, ids, weights)

    def down(self, h: Tensor, weights: Tensor, pairs: SortedPairs, tensors: Tensors) -> Tensor:
        """Run the second layer on the sorted activations `h`, and return the sum over each token's experts."""
        return self._train((programs.down_program,), self._second, tensors, weights, for_tma(h), weights, *pairs)

    def down_backward(
        self,
        d_out: Tensor,
        pre: Tensor,
        ids: Tensor,
        weights: Tensor,
        pairs: SortedPairs,
        tensors: Tensors,
        needs: Needs,
        *kept: Tensor,
    ) -> list[Tensor]:
        """Go back through the second layer and the activation, and return the gradients that `needs` asks for.

        Their order is: the pre-activations, the routing weights, and the layer's operands.
        """
        d_out = d_out if d_out.dtype is self.spec.dtype else d_out.to(self.spec.dtype)
        rows = d_out, for_tma(pre), ids, weights, *pairs, *kept
        return self._train((programs.down_backward_program, needs, bool(kept)), self._second, tensors, weights, *rows)

    def up_backward(
        self,
        d_pre: Tensor,
        x: Tensor,
        weights: Tensor,
        pairs: SortedPairs,
        tensors: Tensors,
        needs: Needs,
        *kept: Tensor,
    ) -> list[Tensor]:
        """Go back through the first layer, and return the gradients that `needs` asks for.

        Their order is: the tokens, the routing weights, and the layer's operands.
        """
        rows = for_tma(d_pre), x, weights, *pairs, *kept
        return self._train((programs.up_backward_program, needs, bool(kept)), self._first, tensors, weights, *rows)

    def operands(self, tensors: Tensors, indices: tuple[int, ...] | None = None) -> tuple[bool, Tensors]:
        """Return whether the experts' tensors are all 16-byte aligned, and the kernel arguments that stand for them.

        `indices` are the operands that `tensors` belong to, by default all.
        """
        key = indices, tuple(map(Tensor.data_ptr, tensors))
        if (binding := self._bindings.get(key)) is None:
            if len(self._bindings) >= MAX_BINDINGS:
                self._bindings.clear()
            binding = self._bindings[key] = Binding(self.spec, *key, self.device)
        return binding.aligned, binding.arguments(tensors)

    def _operands_for(self, bucket: int) -> Callable[[Tensors], tuple[bool, Tensors]]:
        """Return the function that turns the experts' tensors into kernel arguments, for inference at a range of sizes.

        `bucket` is the index of that range of token counts. If it runs quantised grouped matmuls, which alone limit the
        range of the scales, the function also checks the scales.
        """
        if not self.spec.format or (bucket == 0 and not any(self.spec.terms)):
            return self.operands
        if (in_fp8 := self._in_fp8.get(bucket)) is None:
            schedule = self._schedule(self.kernels.target, bucket, aligned=True, tf32=False)
            assert isinstance(schedule, Grouped)
            in_fp8 = self._in_fp8[bucket] = schedule.matmuls_dequantized_to_fp8()
        return functools.partial(self._operands_with_checked_scales, in_fp8)

    def _operands_with_checked_scales(self, in_fp8: list[str], tensors: Tensors) -> tuple[bool, Tensors]:
        """Return whether the kernels for aligned weights may run, and the kernel arguments for the experts' tensors.

        Extreme quantisation scales count as unaligned, since the kernels for unaligned weights scale each weight in
        fp32, and so can take any scale.
        """
        aligned, operands = self.operands(tensors)
        return aligned and self._scale_check.fits(tensors, in_fp8), operands

    def _train(
        self, stage: Stage, layer: tuple[int, ...] | None, tensors: Tensors, weights: Tensor, *rows: Tensor
    ) -> Any:
        """Run the generated kernels for one part of a training forward or backward, and return their results.

        `rows` are the inputs other than the experts' `tensors`. `layer` has the indices of the expert parameters that
        this part reads, or is None for all.
        """
        (aligned, operands), bucket = self.operands(tensors, layer), bisect.bisect_left(self._buckets, weights.shape[0])
        options = bucket, aligned, uses_tf32(self.spec.dtype), *stage
        return self.kernels(self._training_program, options, *map(Tensor.contiguous, rows), *operands)

    def _schedule(self, target: Target, bucket: int, aligned: bool, tf32: bool) -> Schedule:
        """Return the choice of inference kernels and tile sizes for the range of token counts with index `bucket`.

        Tile sizes that the tuner has stored replace the defaults.
        """
        default = choose_forward(self.spec, target, self._buckets[bucket], aligned=aligned, tf32=tf32)
        return tuned.lookup(self.spec, self.device, target, default)

    def _forward_program(self, target: Target, bucket: int, aligned: bool, tf32: bool) -> Program:
        return programs.forward_program(self.spec, self._schedule(target, bucket, aligned, tf32))

    def _training_program(self, target: Target, bucket: int, aligned: bool, tf32: bool, *stage: Any) -> Program:
        least_tokens, (write, *needs) = [0, *self._buckets][bucket] + 1, stage
        return write(self.spec, choose_training(self.spec, target, least_tokens, aligned=aligned, tf32=tf32), *needs)
