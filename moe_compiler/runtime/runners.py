"""Choose what runs a block's experts on a device: generated kernels, or PyTorch's own ops."""

from __future__ import annotations

import functools
from dataclasses import replace

import torch

from ..lowering.ir.block import BlockSpec
from . import packed_cpu
from .launch import Launcher
from .loader import has_kernels, interpreting
from .portable import Portable

_CPU = torch.device("cpu")


def runner(spec: str, device: torch.device) -> Launcher | Portable:
    """Return the cached object that runs a spec, given as JSON, on a device.

    That is a `Launcher` if generated kernels can run there, and a `Portable` otherwise.
    """
    found = _runner(spec, device, device == _CPU and interpreting())  # the environment is slow to read
    if type(found) is Portable and device != _CPU:
        has_kernels(found.spec.dtype, device)  # strict mode may have been switched on since the first call
    return found


@functools.lru_cache(maxsize=1024)
def _runner(spec: str, device: torch.device, interpreted: bool) -> Launcher | Portable:
    block = BlockSpec.parse(spec)
    if block.recomputes:  # recomputation changes neither the kernels nor the tuning results
        return _runner(replace(block, recomputes=False).text, device, interpreted)
    if block.format and (packing := block.format.packing):
        if device.type != "cpu" or packing != packed_cpu.packing():
            raise RuntimeError(f"these int4 weights were packed for a CPU with {packing}: export the model again here")
        return Portable(block)
    return Launcher(block, device) if has_kernels(block.dtype, device) else Portable(block)
