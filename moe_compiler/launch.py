"""Run a spec on generated Triton kernels."""

from __future__ import annotations

import bisect
import functools
import importlib.util
import math
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from . import cache
from .codegen import generate
from .codegen.weights import offset_unit
from .lowering import schedule
from .lowering.spec import BlockSpec, dtype_name
from .lowering.target import INTERPRETER, Target
from .offsets import offset_table


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def why_no_kernels(spec: BlockSpec, device: torch.device) -> str | None:
    if device.type != "cuda" and not (device.type == "cpu" and interpreting()):
        return f"there are no kernels for {device.type} devices"
    if not _has_triton():
        return "Triton is not installed"
    if spec.dtype == torch.float64:
        return "there are no kernels for float64"
    if device.type == "cpu":
        return "Triton's interpreter multiplies bfloat16 wrongly" if spec.dtype == torch.bfloat16 else None
    if not torch.version.hip and torch.cuda.get_device_capability(device) < (8, 0):
        return "Triton needs compute capability 8.0 or later"
    return None


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


@functools.cache
def target_of(device: torch.device) -> Target:
    if device.type == "cpu":
        return INTERPRETER
    card: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Target(
            card.gcnArchName.split(":")[0], card.shared_memory_per_block, card.multi_processor_count, tf32=False
        )
    hopper = card.major == 9
    name, shared_memory = f"sm_{card.major}{card.minor}", card.shared_memory_per_block_optin
    return Target(name, shared_memory, card.multi_processor_count, tma=hopper, dependent_launch=hopper)


def load_kernels(spec: BlockSpec, plan: schedule.Schedule) -> Callable[..., None]:
    sizes = f"e{spec.experts}_k{spec.top_k}_h{spec.hidden}_i{spec.inner}"
    return cache.load(generate(spec, plan), f"moe_{sizes}_{dtype_name(spec.dtype)}_t{plan.max_tokens}").run


class Launcher:
    """One spec's kernels on one device. Each bucket of token counts is generated at its first use."""

    def __init__(self, spec: BlockSpec, device: torch.device) -> None:
        self.spec, self.device = spec, device
        self._buckets = schedule.token_buckets(spec)
        self._kernels: dict[tuple[int, bool, bool], Callable[..., None]] = {}

    def __call__(
        self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, tensors: Sequence[torch.Tensor]
    ) -> torch.Tensor:
        if x.is_cuda and torch.cuda.current_device() != self.device.index:
            with torch.cuda.device(self.device):
                return self(x, ids, weights, tensors)
        tokens, chunk = x.shape[0], self._buckets[-1]
        out = x.new_empty((tokens, self.spec.out_features), dtype=self.spec.out_dtype)
        rows = (x.contiguous(), ids.contiguous(), weights.contiguous(), out)
        addresses = tuple(map(torch.Tensor.data_ptr, tensors))
        aligned = math.gcd(*addresses) % schedule.TMA_ALIGNMENT == 0
        operands = self._operands(tensors, addresses, aligned)
        if 0 < tokens <= chunk:
            self._launch(tokens, aligned, *rows, *operands)
        else:
            for start in range(0, tokens, chunk):
                self._launch(chunk, aligned, *(tensor[start : start + chunk] for tensor in rows), *operands)
        return out

    def _operands(
        self, tensors: Sequence[torch.Tensor], addresses: tuple[int, ...], aligned: bool
    ) -> Sequence[torch.Tensor]:
        spec = self.spec
        if len(tensors) == len(spec.operands) and spec.experts > 1:
            return tensors
        arguments = []
        for index, (group, starts) in enumerate(zip(spec.group(tensors), spec.group(addresses), strict=True)):
            arguments.append(group[0])
            if spec.operands[index].per_expert:
                unit_bytes = offset_unit(spec, index, aligned) * group[0].element_size()
                arguments.append(offset_table(tuple(starts), unit_bytes, self.device))
        return arguments

    def _launch(self, tokens: int, aligned: bool, *arguments: torch.Tensor) -> None:
        tf32 = self.spec.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
        key = (bisect.bisect_left(self._buckets, tokens), aligned, tf32)
        if key in self._kernels:
            return self._kernels[key](*arguments)
        from triton import OutOfResources

        target = target_of(self.device)
        while key not in self._kernels:
            run = load_kernels(self.spec, schedule.choose(self.spec, target, tokens, aligned=aligned, tf32=tf32))
            try:
                run(*arguments)
                self._kernels[key] = run
            except OutOfResources as error:  # a release of Triton may lay out shared memory unlike those tested
                warnings.warn(f"moe-compiler falls back on smaller tiles: {error}", stacklevel=2)
                target = replace(target, shared_memory=target.shared_memory * 2 // 3)
