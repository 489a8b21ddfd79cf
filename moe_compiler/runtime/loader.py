"""Generate, import and run kernel files, and tell whether a device can run them."""

from __future__ import annotations

import functools
import importlib.util
import math
import operator
import os
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from ..codegen import generate
from ..lowering.schedule.program import Program
from ..lowering.schedule.target import INTERPRETER, TMA_ALIGNMENT, Target, target_for
from ..strict import refuse_if_strict
from . import cache
from .runner import Run
from .torch_state import current_gpu
from .triton_version import NEWEST_KNOWN_TRITON, triton_release

ProgramBuilder = Callable[..., Program]  # builds a program from a target and options
_dtype_of = operator.attrgetter("dtype")


def interpreting() -> bool:
    """Tell whether Triton's interpreter is switched on, which runs kernels on the CPU."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def why_no_kernels(dtype: torch.dtype, device: torch.device) -> str | None:
    """Return the reason why generated kernels cannot run for this dtype and device, or None if they can."""
    if device.type != "cuda" and not (device.type == "cpu" and interpreting()):
        return f"there are no kernels for {device.type} devices"
    if not _has_triton():
        return "Triton is not installed"
    if dtype == torch.float64:
        return "there are no kernels for float64"
    if device.type == "cpu":
        return "Triton's interpreter multiplies bfloat16 wrongly" if dtype == torch.bfloat16 else None
    if not torch.version.hip and torch.cuda.get_device_capability(device) < (8, 0):
        return "Triton needs compute capability 8.0 or later"
    return None


def has_kernels(dtype: torch.dtype, device: torch.device) -> bool:
    """Tell whether generated kernels can run for this dtype and device.

    If they cannot, warn once, or raise in strict mode. A CPU without Triton's interpreter gets neither, since PyTorch's
    own ops are its normal path and not a fallback.
    """
    obstacle = _obstacle(dtype, device, interpreting())
    if obstacle and (device.type != "cpu" or interpreting()):
        refuse_if_strict("experts", obstacle)
        _warn_once(dtype, device, obstacle)
    return obstacle is None


@functools.cache
def _obstacle(dtype: torch.dtype, device: torch.device, interpreted: bool) -> str | None:
    """Return the cached reason why generated kernels cannot run for this dtype and device, or None if they can.

    `interpreted` serves only as a part of the cache key.
    """
    return why_no_kernels(dtype, device)


@functools.cache
def _warn_once(dtype: torch.dtype, device: torch.device, obstacle: str) -> None:
    warnings.warn(f"moe-compiler runs these experts with PyTorch's own ops: {obstacle}.", stacklevel=5)


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


@functools.cache
def target_of(device: torch.device) -> Target:
    """Return the scheduler's description of a device: its architecture, shared memory and multiprocessor count."""
    if device.type == "cpu":
        return for_this_triton(INTERPRETER)
    gpu: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        name, shared_memory = gpu.gcnArchName.split(":")[0], gpu.shared_memory_per_block
    else:
        name, shared_memory = f"sm_{gpu.major}{gpu.minor}", gpu.shared_memory_per_block_optin
    return for_this_triton(target_for(name, shared_memory, gpu.multi_processor_count))


def for_this_triton(target: Target) -> Target:
    """Return a copy of a GPU's description, with the code generation flags set for the installed Triton."""
    is_newer = triton_release() >= (3, 7)
    has_gluon = target.has_gluon and (3, 6) <= triton_release() <= NEWEST_KNOWN_TRITON
    return replace(target, spreads_backwards=is_newer, fences_matmuls=is_newer, has_gluon=has_gluon)


def uses_tf32(dtype: torch.dtype) -> bool:
    """Tell whether matmuls in this dtype may use TF32, under PyTorch's current setting."""
    return dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"


def for_tma(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor contiguous and aligned for TMA, copying it only if it is not so already."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % TMA_ALIGNMENT else tensor


class Kernels:
    """Holds and runs the generated files of one op on one device. Each is written and compiled at its first use."""

    def __init__(self, stem: str, device: torch.device) -> None:
        self._stem, self._device, self._gpu = stem, device, device.index if device.type == "cuda" else None
        self._runs: dict[Hashable, Run] = {}

    @property
    def target(self) -> Target:
        return target_of(self._device)

    def __call__(self, build: ProgramBuilder, options: tuple[Hashable, ...], *arguments: torch.Tensor) -> Any:
        """Run the generated kernels of the program `build(target, *options)` on the arguments. Return the result.

        They are generated and compiled on the first call with these options, dtypes, devices and alignments.
        """
        if self._gpu is not None and current_gpu() != self._gpu:
            with torch.cuda.device(self._gpu):
                return self(build, options, *arguments)
        # Triton specialises on dtypes and alignments only, and checks the devices in a first call.
        key = (build, options, *map(_dtype_of, arguments), *map(torch.Tensor.get_device, arguments))
        if math.gcd(*map(torch.Tensor.data_ptr, arguments)) % 16:
            key += tuple(tensor.data_ptr() % 16 for tensor in arguments)
        if run := self._runs.get(key):
            return run(*arguments)
        return self._first_call(key, lambda target: build(target, *options), arguments)

    def compiled(self, build: ProgramBuilder, options: tuple[Hashable, ...], *arguments: torch.Tensor) -> Run | None:
        """Return the generated function that a call with these arguments has run, or None if there has been none.

        The function checks nothing. It serves contiguous, 16-byte aligned tensors of these dtypes, on the current GPU.
        """
        return self._runs.get((build, options, *map(_dtype_of, arguments), *map(torch.Tensor.get_device, arguments)))

    def _first_call(self, key: Hashable, build: Callable[[Target], Program], arguments: Sequence[torch.Tensor]) -> Any:
        """Generate, load, run and cache a program's file. If it needs too much shared memory, try smaller tiles."""
        from triton import OutOfResources

        failure: Exception | None = None
        for target, source in _smaller_and_smaller(build, self.target):
            if failure:  # a release of Triton may lay out shared memory unlike those tested
                warnings.warn(f"moe-compiler falls back on smaller tiles: {failure}", stacklevel=2)
            run = cache.load(source, self._stem).run
            if target.is_nvidia and not interpreting():
                from .quick_launch import with_quick_launches

                run = with_quick_launches(run, self._gpu)
            try:
                result = run(*arguments)
            except OutOfResources as error:
                failure = error
            else:
                self._runs[key] = run
                return result
        assert failure
        raise failure


@functools.cache
def kernels_of(stem: str, device: torch.device) -> Kernels:
    """Return the object that generates, caches and runs the kernels of a stand-alone op, such as permute, on a device.

    `stem` starts the names of its generated files.
    """
    return Kernels(stem, device)


def _smaller_and_smaller(build: Callable[[Target], Program], target: Target) -> Iterator[tuple[Target, str]]:
    """Yield GPU descriptions with the kernel source generated for each, cutting shared memory by a third each time.

    The first is `target` itself. A source that has been yielded already is skipped.
    """
    seen = set()
    while target.shared_memory:
        if (source := generate(build(target))) not in seen:
            seen.add(source)
            yield target, source
        target = replace(target, shared_memory=target.shared_memory * 2 // 3)
