"""Defines `CpuRunner`, the back end that runs a block's experts on generated C++ kernels."""

from __future__ import annotations

import functools
import itertools
import struct
import warnings
from collections.abc import Callable, Sequence
from ctypes import CDLL, c_char_p, c_int, c_void_p
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..codegen.cpu import generate_experts, generate_matmuls
from ..lowering.ir.block import BlockSpec
from ..lowering.ir.matmuls import Matmul, Panel
from ..lowering.ir.operands import dtype_name
from ..lowering.schedule.cpu import CpuSchedule, choose_for_cpu, rows_for_torch
from ..strict import refuse_if_strict
from . import cpu_libraries
from .matrices import GroupSizes, Matrices
from .portable import Portable, sort_pairs, without_autocast
from .runner import Tensors

MAX_PAIRS = 2**15  # in one call of the kernels, which keep the activations of all its (token, expert) pairs
MAX_RESULT_BYTES = 2**30  # of all pairs' results together, if torch's matmul computes them

_TEAM = (c_void_p, c_int)  # every entry's last arguments: `GOMP_parallel`, and the number of threads
_EXPERTS = (c_char_p, c_void_p, c_void_p, c_void_p, c_int, c_void_p, c_int, *_TEAM)
_MATMUL = (c_char_p, c_void_p, c_char_p, c_char_p, c_int, c_void_p, *_TEAM)
_DEQUANTIZE = (c_char_p, c_int, c_void_p, *_TEAM)


class Library:
    """Holds one generated file for a spec. It is compiled at its first use."""

    def __init__(self, generate: Callable[[BlockSpec, CpuSchedule], str], spec: BlockSpec) -> None:
        self._generate, self._spec, self._entries = generate, spec, dict[str, Any]()
        self.schedule = choose_for_cpu(spec, cpu_libraries.instruction_set())
        self.rows_for_torch = rows_for_torch(spec, self.schedule, torch.cpu.get_capabilities())

    @functools.cached_property
    def _loaded(self) -> CDLL | str:
        """The library, or the reason why there is none."""
        spec = self._spec
        stem = f"moe_e{spec.experts}_h{spec.hidden}_i{spec.inner}_{dtype_name(spec.dtype)}"
        try:
            cpu_libraries.thread_starter()
            return cpu_libraries.load(self._generate(spec, self.schedule), stem, self.schedule.instructions)
        except cpu_libraries.BuildError as error:
            return str(error)

    def can_run(self) -> bool:
        """Tell whether the file could be compiled. If not, warn once, or raise in strict mode."""
        if not isinstance(reason := self._loaded, str):
            return True
        refuse_if_strict("experts", reason)
        _warn_once(reason)
        return False

    def call(self, name: str, types: Sequence[type], *arguments: Any) -> None:
        """Run one of the file's functions on torch's threads."""
        if (entry := self._entries.get(name)) is None:
            entry = getattr(self._loaded, name)
            entry.argtypes, self._entries[name] = types, entry
        if entry(*arguments, cpu_libraries.thread_starter(), torch.get_num_threads()):
            raise MemoryError("there is not enough memory for the experts' activations")


_warned: list[str] = []


def _warn_once(reason: str) -> None:
    if not _warned:
        _warned.append(reason)
        warnings.warn(
            f"moe-compiler runs experts on the CPU with PyTorch's own ops, which is slower: {reason}.", stacklevel=6
        )


class CpuRunner(Portable):
    """A `Runner` for CPUs. `Runner` documents its methods.

    Inference is one call of the kernels. Training and LoRA take the steps of `Portable`, in which the products with
    quantised weights run on kernels.
    """

    def __init__(self, spec: BlockSpec) -> None:
        super().__init__(spec)
        self._experts = None if any(spec.terms) else Library(generate_experts, spec)
        self._matmuls = Library(generate_matmuls, replace(spec, rounds_on_cpu=False)) if spec.format else None
        self._pack = struct.Struct(f"{spec.tensor_count}P").pack
        self._chunk, self._rows_per_token = MAX_PAIRS // spec.slots, spec.rows_per_expert(1)

    def infer(self, x: Tensor, ids: Tensor, weights: Tensor, tensors: Tensors, out: Tensor | None = None) -> Tensor:
        spec, library, tokens = self.spec, self._experts, x.shape[0]
        addresses = list(map(Tensor.data_ptr, tensors))
        suits_kernels = library and 0 < tokens * self._rows_per_token < library.rows_for_torch
        # A tensor whose memory has been freed has no address. Torch's ops raise for it, where kernels would crash.
        if library and tokens and not suits_kernels and self._can_sum_in_one_pass(ids, weights):
            total = self._infer_with_torch(x, ids, weights, tensors)
            return total if out is None else out.copy_(total)
        if not (library and suits_kernels and all(addresses) and library.can_run()):
            return super().infer(x, ids, weights, tensors, out)
        out = x.new_empty((tokens, spec.out_features), dtype=spec.out_dtype) if out is None else out
        if tokens > self._chunk:
            for parts in zip(*(each.split(self._chunk) for each in (x, ids, weights, out)), strict=True):
                self._run(library, addresses, *parts)
        else:
            self._run(library, addresses, x, ids, weights, out)
        return out

    def _can_sum_in_one_pass(self, ids: Tensor, weights: Tensor) -> bool:
        """Tell whether `_infer_with_torch` suits a call. It has one dtype for results and routing weights."""
        spec = self.spec
        holds_weights = weights.dtype == spec.dtype or spec.dtype != torch.float16
        is_small = ids.numel() * spec.out_features * spec.dtype.itemsize <= MAX_RESULT_BYTES
        return spec.out_dtype == spec.dtype and holds_weights and is_small and not spec.shared

    @without_autocast
    def _infer_with_torch(self, x: Tensor, ids: Tensor, weights: Tensor, tensors: Tensors) -> Tensor:
        """Run inference on torch's matmul, keep each pair's result, and sum each token's results in one pass.

        `Portable` widens, weights and adds each result in three passes, which is slower than a loop beside AMX.
        """
        spec, matrices, (segment,) = self.spec, self._matrices(tensors), self._down.panels
        order, counts = sort_pairs(ids, spec.experts)
        results = x.new_empty((len(order) + 1, spec.out_features))
        results[-1] = 0  # for the pairs that have no expert
        tokens, row_weights = order // spec.top_k, self._row_weights(weights, order)
        for rows, sizes in self._batches(counts):
            _, h = self._first_layer(matrices, x.index_select(0, tokens[rows]), row_weights[rows], sizes)
            counts_here = list(sizes.values())
            for expert, part, result in zip(sizes, h.split(counts_here), results[rows].split(counts_here), strict=True):
                torch.mm(part, matrices.dense(self._down, segment, expert).T, out=result)
                if spec.down.bias:
                    result += matrices.read(spec.down.bias, expert, spec.out_features)
        position = order.new_full((ids.numel(),), len(order)).index_copy_(
            0, order, torch.arange(len(order), device=x.device)
        )
        factors = x.new_zeros(ids.numel())
        factors[order] = (spec.scale * row_weights[:, 0]).to(x.dtype) if spec.weight_at == "output" else spec.scale
        return F.embedding_bag(
            position.view(ids.shape), results, per_sample_weights=factors.view(ids.shape), mode="sum"
        )

    def _run(
        self, library: Library, addresses: list[int], x: Tensor, ids: Tensor, weights: Tensor, out: Tensor
    ) -> None:
        has_fp32_weights = weights.dtype is not x.dtype
        x, ids = x.contiguous(), (ids if ids.dtype is torch.int64 else ids.long()).contiguous()
        weights = (weights.float() if has_fp32_weights else weights).contiguous()
        rows = x.data_ptr(), ids.data_ptr(), weights.data_ptr(), has_fp32_weights, out.data_ptr(), x.shape[0]
        library.call("run_experts", _EXPERTS, self._pack(*addresses), *rows)

    def _matrices(self, tensors: Tensors, operands: Sequence[int] | None = None) -> Matrices:
        if self._matmuls and all(map(Tensor.data_ptr, tensors)) and self._matmuls.can_run():
            return _KernelMatrices(self._matmuls, self.spec, tensors, operands)
        return super()._matrices(tensors, operands)


class _KernelMatrices(Matrices):
    """Multiplies by quantised matrices on kernels. For many rows, torch's matmul may take a dequantised copy."""

    def __init__(self, library: Library, spec: BlockSpec, tensors: Tensors, operands: Sequence[int] | None) -> None:
        super().__init__(spec, tensors, operands)
        self._library, addresses = library, [0] * spec.tensor_count
        for operand, places in spec.group(range(spec.tensor_count)).items():
            for place, tensor in zip(places, self._groups.get(operand, ()), strict=False):
                addresses[place] = tensor.data_ptr()
        self._addresses = _packed("P", addresses)

    def dense(self, matmul: Matmul, segment: Panel, expert: int) -> Tensor:
        matrix = torch.empty((len(segment.names) * matmul.width, matmul.size_k), dtype=self.spec.dtype, device="cpu")
        self._library.call(f"{segment.name}_dequantize", _DEQUANTIZE, self._addresses, expert, matrix.data_ptr())
        return matrix

    def product(self, matmul: Matmul, segment: Panel, rows: Tensor, sizes: GroupSizes) -> Tensor:
        if len(rows) >= len(sizes) * self._library.rows_for_torch:
            return super().product(matmul, segment, rows, sizes)
        return self._multiply(f"{segment.name}_forward", rows, sizes, matmul.size_k, len(segment.names) * matmul.width)

    def product_back(self, matmul: Matmul, segment: Panel, rows: Tensor, sizes: GroupSizes) -> Tensor:
        if len(rows) >= len(sizes) * self._library.rows_for_torch:
            return super().product_back(matmul, segment, rows, sizes)
        return self._multiply(f"{segment.name}_backward", rows, sizes, len(segment.names) * matmul.width, matmul.size_k)

    def _multiply(self, entry: str, rows: Tensor, sizes: GroupSizes, inputs: int, outputs: int) -> Tensor:
        starts = [0, *itertools.accumulate(sizes.values())]
        if rows.shape != (starts[-1], inputs):
            raise ValueError(f"expected sorted rows of shape {[starts[-1], inputs]}, got {list(rows.shape)}")
        rows = rows.to(self.spec.dtype).contiguous()
        out, groups = rows.new_empty((len(rows), outputs)), (_packed("i", list(sizes)), _packed("i", starts))
        self._library.call(entry, _MATMUL, self._addresses, rows.data_ptr(), *groups, len(sizes), out.data_ptr())
        return out


def _packed(code: str, values: list[int]) -> bytes:
    return struct.pack(f"{len(values)}{code}", *values)
