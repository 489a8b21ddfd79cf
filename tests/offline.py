"""Compile generated kernels for a card that is not there."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from moe_compiler.launch import load_kernels


@contextmanager
def _compiling_for(name):
    """Turn every launch into a compilation, and collect the results."""
    gpu = GPUTarget("hip", name, 64) if name.startswith("gfx") else GPUTarget("cuda", int(name[3:]), 32)
    driver = SimpleNamespace(
        get_current_target=lambda: gpu, get_current_device=lambda: name, get_current_stream=lambda _: 0
    )
    compiled = {}

    def launcher(kernel, grid):
        return lambda *args, **options: compiled.update({kernel.__name__: kernel.warmup(*args, grid=grid, **options)})

    with (
        mock.patch.object(type(triton.runtime.driver), "active", driver),
        mock.patch.object(triton.JITFunction, "__getitem__", launcher),
    ):
        yield compiled


def compile_kernels(spec, schedule, target_name):
    """Triton's compiled kernels by name, specialised as a real call would."""
    tokens = schedule.max_tokens
    with torch.device("meta"):
        arguments = [
            torch.empty(tokens, spec.hidden, dtype=spec.dtype),
            torch.empty(tokens, spec.top_k, dtype=torch.int64),
            torch.empty(tokens, spec.top_k, dtype=spec.dtype),
            torch.empty(tokens, spec.out_features, dtype=spec.out_dtype),
        ]
        for operand in spec.operands:
            arguments.append(torch.empty_strided(operand.shape, operand.strides, dtype=operand.dtype))
            arguments += [torch.empty(spec.experts, dtype=torch.int64)] * operand.per_expert
    with _compiling_for(target_name) as compiled:
        load_kernels(spec, schedule)(*arguments)
    return compiled
