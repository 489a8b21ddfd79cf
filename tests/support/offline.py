"""Compile generated kernels for a card that is not there."""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from moe_compiler.lowering.ir.matmuls import down_matmul, up_matmul
from moe_compiler.lowering.schedule.program import Needs
from moe_compiler.lowering.schedule.target import TARGETS
from moe_compiler.ops.dense import DenseExperts
from moe_compiler.runtime import loader
from moe_compiler.runtime.launch import Launcher


def forget_lines(scope):
    """Triton's cache goes by a function's line too, so it would compile one kernel anew for each file that has it."""
    for function in scope.values():
        if isinstance(function, triton.JITFunction) and function.fn.__globals__ is scope:
            function.starting_line_number = 1


@contextmanager
def compiling_for(name):
    """Turn every launch into a compilation, and collect the results."""
    gpu = GPUTarget("hip", name, 64) if name.startswith("gfx") else GPUTarget("cuda", int(name[3:]), 32)
    driver = SimpleNamespace(
        get_current_target=lambda: gpu, get_current_device=lambda: name, get_current_stream=lambda _: 0
    )
    compiled = {}

    def launcher(kernel, grid):
        forget_lines(kernel.fn.__globals__)
        return lambda *args, **options: compiled.update({kernel.__name__: kernel.warmup(*args, grid=grid, **options)})

    with (
        mock.patch.object(type(triton.runtime.driver), "active", driver),
        mock.patch.object(triton.JITFunction, "__getitem__", launcher),
        mock.patch.object(loader, "target_of", lambda _: loader.for_this_triton(TARGETS[name])),
    ):
        yield compiled


def cuobjdump(kernel, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, option, file.name], text=True)


def spilled_bytes(kernel):
    """Of each thread's stack, which only registers that do not fit would use."""
    return int(re.search(r"STACK:(\d+)", cuobjdump(kernel, "-res-usage"))[1])


def _arguments(spec, tokens):
    with torch.device("meta"):
        x, ids = torch.empty(tokens, spec.hidden, dtype=spec.dtype), torch.empty(tokens, spec.top_k, dtype=torch.int64)
        groups = [
            [torch.empty_strided(each.shape, each.strides, dtype=each.dtype)] * (spec.experts if each.per_expert else 1)
            for each in spec.operands
        ]
    return x, ids, ids.to(spec.dtype), groups


def compile_kernels(spec, tokens, target_name, has_one_choice=False):
    """Triton's compiled kernels by name, specialised as a real call would."""
    x, ids, weights, groups = _arguments(spec, tokens)
    ids = ids[:1].expand_as(ids) if has_one_choice else ids
    with compiling_for(target_name) as compiled:
        Launcher(spec, x.device).infer(x, ids, weights, [tensor for group in groups for tensor in group])
    return compiled


def compile_dense(spec, tokens, target_name):
    """The kernels that train experts which all tokens run through. The spec has as many experts as slots."""
    x, _, weights, groups = _arguments(spec, tokens)
    experts, tensors = DenseExperts(spec, x.device), [tensor for group in groups for tensor in group]
    with compiling_for(target_name) as compiled, mock.patch("torch.is_autocast_enabled", return_value=False):
        out, *pre = experts.forward(x, weights, tensors)
        experts.backward(out, [x, weights, *pre, *tensors], (True,) * (2 + len(tensors)))
    return compiled


def compile_training(spec, tokens, target_name):
    x, ids, weights, groups = _arguments(spec, tokens)
    launcher, layers = Launcher(spec, x.device), [up_matmul(spec).operands, down_matmul(spec).operands]
    first, second = ([tensor for index in layer for tensor in groups[index]] for layer in layers)
    trained = [
        tuple(n for n in layer if not spec.format and spec.operands[n].dtype.is_floating_point) for layer in layers
    ]
    with compiling_for(target_name) as compiled:
        tensors = [tensor for group in groups for tensor in group]
        out, pre, pairs, up_lora, down_lora = launcher.forward(x, ids, weights, tensors)
        on_input = spec.weight_at == "input"
        launcher.down_backward(out, pre, ids, weights, pairs, second, Needs(True, not on_input, trained[1]), down_lora)
        launcher.up_backward(pre, x, weights, pairs, first, Needs(True, on_input, trained[0]), up_lora)
    return compiled
