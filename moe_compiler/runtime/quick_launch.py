"""Launch compiled Triton kernels without Triton's inspection of their arguments.

That inspection takes longer than a decode step runs. Skipping it is safe for a kernel whose arguments always have the
same dtypes, devices and alignment.
"""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable, Sequence
from typing import Any

import triton
from torch import Tensor
from triton.backends.nvidia import driver as nvidia
from triton.runtime import driver

from ..lowering.ir.sizes import ceil_div
from .runner import Run
from .torch_state import empty_on_current_gpu, has_quick_allocator
from .triton_version import NEWEST_KNOWN_TRITON, triton_release

Grid = tuple[int, ...]
Description = functools.partial  # a deferred call that makes a TMA descriptor; its first argument is the tensor

MAX_GRIDS = 256
MAX_ADDRESSES = 1024  # cached for each descriptor of a kernel; layers of one shape share the kernel
_DESCRIBERS = ("TensorDescriptor", "create_ragged_descriptor", "gluon_descriptor")


def with_quick_launches(run: Run, gpu: int | None) -> Run:
    """Return a copy of a generated file's `run` that launches its kernels with less host overhead.

    From its second call on, the copy trusts its arguments to have the first call's dtypes, devices and alignment.
    """
    stream, scope = stream_of(gpu), run.__globals__
    quick: dict[str, Any] = {
        name: QuickLaunch(value, stream) for name, value in scope.items() if isinstance(value, triton.JITFunction)
    }
    quick |= {name: functools.partial(Description, scope[name]) for name in _DESCRIBERS if name in scope}
    if gpu is not None and has_quick_allocator():
        quick["empty"] = empty_on_current_gpu
    quick["triton"] = types.SimpleNamespace(cdiv=ceil_div)
    return types.FunctionType(run.__code__, scope | quick, argdefs=run.__defaults__)


def stream_of(gpu: int | None) -> Callable[[], int]:
    """Return a function that gives the handle of a GPU's current stream."""
    return functools.partial(driver.active.get_current_stream, gpu)


class QuickLaunch(dict[Grid, Run]):
    """Replaces a Triton kernel in `kernel[grid](...)`, and caches a launch function for each grid.

    The first launch compiles the kernel through Triton, and later launches reuse the result.
    """

    def __init__(self, kernel: Any, current_stream: Callable[[], int]) -> None:
        self._kernel, self._current_stream = kernel, current_stream
        self._compiled: Any = None
        self.direct: _DirectLaunch | None = None

    def __missing__(self, grid: Grid) -> Run:
        if self._compiled is None:
            return functools.partial(self._compile, grid)
        x, y, z = (*grid, 1, 1)[:3]
        compiled, direct, stream = self._compiled, self.direct, self._current_stream

        def launch_through_triton(*arguments: Any, **options: Any) -> None:
            compiled[x, y, z](*_with_descriptors(arguments), stream=stream())

        launch = direct.launcher(x, y, z, stream, launch_through_triton) if direct else launch_through_triton
        if len(self) >= MAX_GRIDS:
            self.clear()
        self[grid] = launch
        return launch

    def _compile(self, grid: Grid, *arguments: Any, **options: Any) -> None:
        compiled = self._kernel[grid](*_with_descriptors(arguments), **options)
        places = [place for place, each in enumerate(arguments) if type(each) is Description]
        if compiled and _DirectLaunch.serves(compiled, places):
            self.direct = _DirectLaunch(compiled, places, all(isinstance(each, Tensor) for each in arguments))
        self._compiled = compiled


def _with_descriptors(arguments: Sequence[Any]) -> list[Any]:
    return [each() if type(each) is Description else each for each in arguments]


class _DirectLaunch:
    """Holds the C function under Triton's launcher, and the values that precede a kernel's arguments in its calls."""

    @staticmethod
    def serves(compiled: Any, descriptors: list[int]) -> bool:
        """Tell whether a compiled kernel can be launched by calling Triton's C function directly.

        It cannot under an unknown release of Triton, or if the launcher does more than pass arguments on, as it does
        for an instrumented kernel.
        """
        if triton_release() > NEWEST_KNOWN_TRITON or type(launcher := compiled.run) is not nvidia.CudaLauncher:
            return False
        if launcher.global_scratch_size or launcher.profile_scratch_size or getattr(launcher, "gsan_enabled", False):
            return False
        return len(compiled.metadata.tensordesc_meta or ()) == len(descriptors)

    def __init__(self, compiled: Any, descriptors: list[int], takes_only_tensors: bool) -> None:
        self.takes_only_tensors = takes_only_tensors
        launcher, metadata = compiled.run, compiled.packed_metadata
        self.launch = inspect.getclosurevars(launcher.launch).nonlocals["launcher"] if descriptors else launcher.launch
        self.takes_a_sequence = triton_release() >= (3, 7)
        no_scratch, no_hooks = (None, None), (None, None, None)
        self.settings = (compiled.function, launcher.launch_cooperative_grid, launcher.launch_pdl) + (
            (metadata, *no_hooks, *no_scratch, launcher.arg_annotations, launcher.kernel_signature)
            if self.takes_a_sequence
            else (*no_scratch, metadata, *no_hooks)
        )
        layouts = zip(descriptors, compiled.metadata.tensordesc_meta or (), strict=True)
        self.descriptors = [(place, layout, dict[Any, list[Any]]()) for place, layout in layouts][::-1]

    def launcher(self, x: int, y: int, z: int, stream: Callable[[], int], with_hooks: Run) -> Run:
        """Return the function that launches the kernel on one grid. While a profiler has hooks, `with_hooks` does."""
        c_launch, settings, takes_a_sequence = self.launch, self.settings, self.takes_a_sequence
        knobs = triton.knobs.runtime
        # Given an address in place of a tensor, Triton does not ask the driver whose memory it is.
        encode = functools.partial(map, Tensor.data_ptr) if self.takes_only_tensors else self.encoded

        def launch(*arguments: Any, **options: Any) -> None:
            before, after = knobs.launch_enter_hook, knobs.launch_exit_hook  # chains or functions
            if getattr(before, "calls", before) or getattr(after, "calls", after):
                with_hooks(*arguments)
            elif takes_a_sequence:
                c_launch(x, y, z, stream(), *settings, tuple(encode(arguments)))
            else:
                c_launch(x, y, z, stream(), *settings, *encode(arguments))

        return launch

    def encoded(self, arguments: Sequence[Any]) -> list[Any]:
        """Return the arguments with each TMA descriptor expanded into the values that the C function takes.

        Those values hold no tensor, so they are cached by the tensor's address and strides.
        """
        result = list(arguments)
        for place, layout, known in self.descriptors:
            tensor = result[place].args[0]
            if (values := known.get(key := (tensor.data_ptr(), tensor.stride()))) is None:
                if len(known) >= MAX_ADDRESSES:
                    known.clear()
                unused = [None] if triton_release() >= (3, 8) else []
                values = known[key] = nvidia.make_tensordesc_arg(result[place](), layout, *unused)
            result[place : place + 1] = values
        return result
