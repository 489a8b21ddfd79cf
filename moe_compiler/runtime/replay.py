"""Records the allocations and launches of generated functions once, and repeats them as straight-line code.

A decode step is bound by the host. For given layouts its sizes and grids never change, so a replay computes none.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from .quick_launch import Grid, QuickLaunch, stream_of
from .runner import Run
from .torch_state import has_quick_allocator, quick_allocator

MAX_BYTES = 2**22  # a replay frees nothing early, and a call that needs more memory is bound by the device anyway


def replay_of(call: Callable[..., list[Tensor]], runs: Sequence[Run], tensors: Sequence[Tensor]) -> Run | None:
    """Return a function of tensors with these layouts that does what `call(*runs, *tensors)` does, or else None.

    `runs` are generated functions that have run on such tensors, on the current GPU. The replay returns None, having
    done nothing, if a tensor is not 16-byte aligned or if a profiler has hooked Triton's launches.
    """
    recorder = _Recorder()
    inputs = [recorder.stand_in(each.shape, each.stride(), each.dtype) for each in tensors]
    results = call(*map(recorder.recording, runs), *inputs)
    if not (recorder.is_complete and recorder.allocated <= MAX_BYTES and has_quick_allocator()):
        return None
    names = [recorder.names[id(each)] for each in inputs]
    lines = [
        *(f"{name}_at = {name}.data_ptr()" for name in names),
        f"if ({' | '.join(f'{name}_at' for name in names)}) % 16: return None",
        "before, after = knobs.launch_enter_hook, knobs.launch_exit_hook",
        "if getattr(before, 'calls', before) or getattr(after, 'calls', after): return None",
        "stream = current_stream()",
        *recorder.lines,
        f"return [{', '.join(recorder.names[id(each)] for each in results)}]",
    ]
    source = "\n    ".join([f"def replay({', '.join(names)}):", *lines])
    scope = {"knobs": triton.knobs.runtime, "current_stream": stream_of(tensors[0].get_device()), **recorder.scope}
    exec(compile(source, "<moe-compiler replay>", "exec"), scope)
    return scope["replay"]


class _Recorder:
    """Stands in for the allocator and the kernels of generated functions, and writes a line of source for each use."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.scope: dict[str, Any] = {}
        self.names: dict[int, str] = {}  # of the tensors, by their `id`
        self.is_complete, self.allocated = True, 0
        self._tensors: list[Tensor] = []  # kept, so that no `id` is used twice

    def stand_in(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Return a new meta tensor, and give it a name."""
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        self.names[id(tensor)] = f"tensor{len(self._tensors)}"
        self._tensors.append(tensor)
        return tensor

    def recording(self, run: Run) -> Run:
        """Return a copy of a generated function that allocates and launches nothing, but records that it would."""
        scope = run.__globals__ | {"empty": self._allocate}
        for name, kernel in run.__globals__.items():
            if isinstance(kernel, QuickLaunch):
                scope[name] = _Grids(functools.partial(self._launch, kernel))
        return types.FunctionType(run.__code__, scope, argdefs=run.__defaults__)

    def _allocate(self, like: Tensor, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
        name = self.names[id(tensor := self.stand_in(shape, strides, dtype))]
        self.allocated += tensor.nbytes
        self.scope[f"new_{name}"] = functools.partial(quick_allocator, shape, strides, dtype)
        self.lines += [f"{name} = new_{name}()", f"{name}_at = {name}.data_ptr()"]
        return tensor

    def _launch(self, kernel: QuickLaunch, grid: Grid, *arguments: Any, **options: Any) -> None:
        if kernel.direct is None or not all(type(each) is int or id(each) in self.names for each in arguments):
            self.is_complete = False  # as with a TMA descriptor, or a view of a tensor
            return
        name = f"kernel{len(self.lines)}"
        values = ", ".join(str(each) if type(each) is int else f"{self.names[id(each)]}_at" for each in arguments)
        values = f"({values},)" if kernel.direct.takes_a_sequence else values
        settings = {f"{name}_setting{index}": each for index, each in enumerate(kernel.direct.settings)}
        self.scope |= {name: kernel.direct.launch, **settings}
        self.lines.append(f"{name}({', '.join(map(str, (*grid, 1, 1)[:3]))}, stream, {', '.join(settings)}, {values})")


class _Grids:
    """Makes `kernel[grid](...)` call a function with the grid as its first argument."""

    def __init__(self, launch: Run) -> None:
        self._launch = launch

    def __getitem__(self, grid: Grid) -> Run:
        return functools.partial(self._launch, grid)
