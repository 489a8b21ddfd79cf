"""Defines `Launcher`, the back end that runs a block's experts on generated Triton kernels."""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from ..lowering.ir.block import BlockSpec
from ..lowering.ir.matmuls import down_matmul, up_matmul
from ..lowering.ir.operands import dtype_name
from ..lowering.ir.pairs import SortedPairs
from ..lowering.ir.sizes import ceil_div
from ..lowering.schedule import block_programs as programs
from ..lowering.schedule import dense
from ..lowering.schedule.choose import Grouped, Schedule, choose_forward, choose_training, token_buckets
from ..lowering.schedule.program import Needs, Program
from ..lowering.schedule.target import TMA_ALIGNMENT, Target
from . import tuned
from .loader import Kernels, for_tma, uses_tf32
from .offsets import Binding
from .runner import ForwardResult, Run, Tensors, UpResult
from .scale_range import ScaleCheck
from .typed_bytes import TypedByAddress, typed

MAX_BINDINGS = 1024  # a model needs up to three for each layer, and more if its weights move


class Launcher:
    """A `Runner` that launches generated kernels. `Runner` documents its methods.

    Token counts fall into ranges, called buckets, and each bucket has kernels of its own.
    """

    def __init__(self, spec: BlockSpec, device: torch.device) -> None:
        self.spec, self.device = spec, device
        self._first, self._second = tuple(up_matmul(spec).operands), tuple(down_matmul(spec).operands)
        self._buckets = token_buckets(spec)
        sizes = f"e{spec.experts}_k{spec.top_k}_h{spec.hidden}_i{spec.inner}"
        self.kernels = Kernels(f"moe_{sizes}_{dtype_name(spec.dtype)}", device)
        self._has_lists = any(operand.per_expert for operand in spec.operands)
        self._bindings: dict[Hashable, Binding] = {}
        self._typed = TypedByAddress(spec, device) if spec.format else None
        # Only the quantised grouped matmuls without LoRA limit the scales' range. The first bucket has none.
        self._checks_scales_from = 1 if spec.format and not any(spec.terms) else len(self._buckets)
        self._scale_check, self._in_fp8 = ScaleCheck(spec, device), dict[int, list[str]]()

    def infer(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        tensors: Tensors,
        out: Tensor | None = None,
        originals: Tensors | None = None,
    ) -> Tensor:
        """Do as `Runner.infer` says. If `tensors` are passing copies, the scales are checked in their `originals`."""
        if self.runs_dense(ids):
            return self.infer_dense(x, ids, weights, tensors, out)
        tokens, limit = x.shape[0], self._buckets[-1]
        bucket = bisect.bisect_left(self._buckets, min(tokens, limit))
        aligned, operands = self.operands(tensors)
        if aligned and bucket >= self._checks_scales_from:
            aligned = self._scales_fit(bucket, originals or tensors)
        options = bucket, aligned, self.spec.dtype is torch.float32 and uses_tf32(torch.float32)
        rows = x.contiguous(), ids.contiguous(), weights.contiguous()
        if 0 < tokens <= limit:
            return self.kernels(self._forward_program, options, *rows, *operands, *(() if out is None else (out,)))
        out = x.new_empty((tokens, self.spec.out_features), dtype=self.spec.out_dtype) if out is None else out
        chunk = min(ceil_div(tokens, 16 * ceil_div(tokens, limit)) * 16, limit) if tokens else 1  # even sizes, aligned
        for start in range(0, tokens, chunk):
            *inputs, result = (tensor[start : start + chunk] for tensor in (*rows, out))
            self.kernels(self._forward_program, options, *inputs, *operands, result)
        return out

    def runs_dense(self, ids: Tensor) -> bool:
        """Tell whether `ids` are one row that is expanded to all tokens, and `infer_dense` suits the call."""
        return ids.stride() == (0, 1) and ids.shape[0] in self._dense_tokens

    def infer_dense(
        self, x: Tensor, ids: Tensor, weights: Tensor, tensors: Tensors, out: Tensor | None = None, wraps: bool = False
    ) -> Tensor:
        """Do as `infer` does, with no sort, if `runs_dense(ids)`. With `wraps`, negative ids count from the end."""
        aligned, operands = self.operands(tensors)
        arguments = x.contiguous(), ids, weights.contiguous(), *operands, *(() if out is None else (out,))
        return self.kernels(self._dense_program, (aligned, wraps, x.shape[0] <= dense.FEW_TOKENS), *arguments)

    @functools.cached_property
    def _dense_tokens(self) -> range:
        return dense.inference_tokens(self.spec, self.kernels.target)

    def compiled(self, x: Tensor, ids: Tensor, weights: Tensor, tensors: Tensors) -> Run | None:
        """Return the generated function that `infer` has run for such a call, if it takes the arguments as they are.

        It does not if there are offset tables, scales to check, a TF32 setting to read, or chunks to cut.
        """
        bucket = bisect.bisect_left(self._buckets, x.shape[0])
        if self._has_lists or bucket >= self._checks_scales_from or self.spec.dtype is torch.float32:
            return None
        return self.kernels.compiled(self._forward_program, (bucket, True, False), x, ids, weights, *tensors)

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor, tensors: Tensors) -> ForwardResult:
        out, pre, *pairs, up_lora, down_lora = self._train(programs.training_program, None, tensors, x, ids, weights)
        return ForwardResult(out, pre, SortedPairs(*pairs), up_lora, down_lora)

    def up(self, x: Tensor, ids: Tensor, weights: Tensor, tensors: Tensors) -> UpResult:
        pre, h, *pairs = self._train(programs.up_program, self._first, tensors, x, ids, weights)
        return UpResult(pre, h, SortedPairs(*pairs))

    def down(self, h: Tensor, weights: Tensor, pairs: SortedPairs, tensors: Tensors) -> Tensor:
        rows = for_tma(h), weights, *pairs
        return self._train(programs.down_program, self._second, tensors, *rows, tokens=weights.shape[0])

    def down_backward(
        self,
        d_out: Tensor,
        pre: Tensor,
        ids: Tensor,
        weights: Tensor,
        pairs: SortedPairs,
        tensors: Tensors,
        needs: Needs,
        lora: Tensor | None = None,
    ) -> list[Tensor]:
        d_out = d_out if d_out.dtype is self.spec.dtype else d_out.to(self.spec.dtype)
        rows = d_out, for_tma(pre), ids, weights, *pairs, *(() if lora is None else (lora,))
        options = needs, lora is not None
        return self._train(programs.down_backward_program, self._second, tensors, *rows, options=options)

    def up_backward(
        self,
        d_pre: Tensor,
        x: Tensor,
        weights: Tensor,
        pairs: SortedPairs,
        tensors: Tensors,
        needs: Needs,
        lora: Tensor | None = None,
    ) -> list[Tensor]:
        rows = for_tma(d_pre), x, weights, *pairs, *(() if lora is None else (lora,))
        options, tokens = (needs, lora is not None), weights.shape[0]
        return self._train(programs.up_backward_program, self._first, tensors, *rows, options=options, tokens=tokens)

    def operands(self, tensors: Tensors, indices: tuple[int, ...] | None = None) -> tuple[bool, Tensors]:
        """Return whether the experts' tensors are all 16-byte aligned, and the kernel arguments that stand for them.

        `indices` are the operands that `tensors` belong to, by default all.
        """
        addresses = tuple(map(Tensor.data_ptr, tensors))
        if not self._has_lists:
            aligned = math.gcd(*addresses) % TMA_ALIGNMENT == 0
            if (known := self._typed) is None or (indices is None and tensors[0].dtype is not torch.uint8):
                return aligned, tensors
            if aligned and indices is None:
                return True, [*known[addresses[: known.count]], *tensors[known.count :]]
            return aligned, typed(self.spec, tensors, indices)
        if (binding := self._bindings.get((indices, addresses))) is None:
            if len(self._bindings) >= MAX_BINDINGS:
                self._bindings.clear()
            binding = self._bindings[indices, addresses] = Binding(self.spec, indices, addresses, self.device)
        return binding.aligned, binding.arguments(tensors)

    def _scales_fit(self, bucket: int, tensors: Tensors) -> bool:
        """Tell whether a bucket's inference kernels for aligned weights can represent these weights' scales.

        If not, the kernels for unaligned weights must run. They scale each weight in fp32, and so take any scale.
        """
        if (in_fp8 := self._in_fp8.get(bucket)) is None:
            schedule = self._schedule(self.kernels.target, bucket, aligned=True, tf32=False)
            assert isinstance(schedule, Grouped)
            in_fp8 = schedule.matmuls_dequantized_to_fp8()
            self._in_fp8[bucket] = in_fp8
        return self._scale_check.fits(tensors, in_fp8)

    def _train(
        self,
        program: Callable[..., Program],
        indices: tuple[int, ...] | None,
        tensors: Tensors,
        *rows: Tensor,
        options: tuple[Hashable, ...] = (),
        tokens: int | None = None,
    ) -> Any:
        """Run one part of a training step, whose kernels `program(spec, schedule, *options)` describes.

        `tensors` belong to the operands with these `indices`, or to all. `rows` are the other inputs. The number of
        `tokens` is by default the length of the first of those.
        """
        aligned, operands = self.operands(tensors, indices)
        bucket = bisect.bisect_left(self._buckets, rows[0].shape[0] if tokens is None else tokens)
        options = bucket, aligned, uses_tf32(self.spec.dtype), program, *options
        return self.kernels(self._training_program, options, *map(Tensor.contiguous, rows), *operands)

    def _schedule(self, target: Target, bucket: int, aligned: bool, tf32: bool) -> Schedule:
        """Return the choice of inference kernels and tile sizes for the range of token counts with index `bucket`.

        Tile sizes that the tuner has stored replace the defaults.
        """
        default = choose_forward(self.spec, target, self._buckets[bucket], aligned=aligned, tf32=tf32)
        return tuned.lookup(self.spec, self.device, target, default)

    def _forward_program(self, target: Target, bucket: int, aligned: bool, tf32: bool) -> Program:
        return programs.forward_program(self.spec, self._schedule(target, bucket, aligned, tf32))

    def _dense_program(self, target: Target, *options: bool) -> Program:
        return dense.inference_program(self.spec, target, *options)

    def _training_program(
        self, target: Target, bucket: int, aligned: bool, tf32: bool, program: Callable[..., Program], *options: Any
    ) -> Program:
        least_tokens = [0, *self._buckets][bucket] + 1
        schedule = choose_training(self.spec, target, least_tokens, aligned=aligned, tf32=tf32)
        return program(self.spec, schedule, *options)
