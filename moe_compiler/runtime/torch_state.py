"""Wrap the parts of torch's private API that the runtime needs, for modes, streams, allocation and autograd."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch

from ..lowering.ir.sizes import span
from ..lowering.privates import is_observed

Sizes = tuple[int, ...]
Function = TypeVar("Function", bound=Callable[..., Any])

_guards: Any = torch._C._dynamo.guards
# Tells whether torch's profiler is recording on this thread.
is_profiling: Callable[[], bool] = torch._C._autograd._profiler_enabled
# Returns the index of the current CUDA device, without checking that CUDA has started: hold a CUDA tensor first.
current_gpu: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
# Allocates on the current GPU, from a shape, strides and a dtype. Use it only if `has_quick_allocator()`.
quick_allocator: Any = getattr(_guards, "_empty_strided_cuda", None)


def is_watched(tensor: torch.Tensor) -> bool:
    """Tell whether a call on this tensor must go through a registered torch op, and not straight to the kernels.

    That is so under a compiler, a tracer, a dispatch mode or a transform, and for a tensor subclass or a meta tensor.
    """
    return is_observed() or type(tensor) is not torch.Tensor or tensor.is_meta


def is_exporting_to_onnx() -> bool:
    """Tell whether an ONNX export is tracing this call."""
    is_traced = torch.compiler.is_compiling() or torch._C._is_tracing()
    return is_traced and _in_onnx_export()


def empty_on_current_gpu(like: torch.Tensor, shape: Sizes, strides: Sizes, dtype: torch.dtype) -> torch.Tensor:
    """Allocate an uninitialised tensor on the current GPU, whatever the device of `like`.

    Like Inductor's code, this bypasses the dispatcher, and so takes a third of the time.
    """
    return quick_allocator(shape, strides, dtype)


@functools.cache
def has_quick_allocator() -> bool:
    """Tell whether `empty_on_current_gpu` works with the installed torch."""
    try:
        found = empty_on_current_gpu(torch.empty(0, device="cpu"), (2, 3), (1, 2), torch.int32)
    except (AttributeError, TypeError, RuntimeError):
        return False
    return found.is_cuda and (found.shape, found.stride(), found.dtype) == ((2, 3), (1, 2), torch.int32)


def borrowed(address: int, shape: Sizes, strides: Sizes, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Return a tensor over the memory at an address, which it neither owns nor keeps alive."""
    storage = torch._C._construct_storage_from_data_pointer(address, device, span(shape, strides) * dtype.itemsize)
    return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape, strides)


def is_on_default_stream(device: torch.device) -> bool:
    """Tell whether the device's current stream is its default stream. True for a device that is not a GPU.

    This avoids `torch.cuda.current_stream`, which takes microseconds to build an object.
    """
    return device.type != "cuda" or not torch._C._cuda_getCurrentRawStream(device.index)


def is_capturing(tensor: torch.Tensor) -> bool:
    """Tell whether work on this tensor goes into a CUDA graph, where nothing may reach the host."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def version_of(tensor: torch.Tensor) -> int:
    """Return a number that grows with each change of the tensor in place, or 0 if it was made in inference mode."""
    return 0 if tensor.is_inference() else tensor._version


def mark_static(tensor: torch.Tensor) -> torch.Tensor:
    """Have Inductor's CUDA graphs take a tensor where it lies, as they do a parameter, and return it.

    This is `torch._dynamo.mark_static_address`, without the seconds that importing Dynamo takes.
    """
    tensor._dynamo_static_input_type = "unguarded"  # type: ignore[attr-defined]
    return tensor


def is_batched(gradient: torch.Tensor) -> bool:
    """Tell whether a gradient is batched, as in a backward under `is_grads_batched` or `vmap`."""
    if torch.compiler.is_compiling():
        return False
    return torch._C._functorch.is_legacy_batchedtensor(gradient) or torch._C._functorch.is_batchedtensor(gradient)


def absolute_sums(tensors: list[torch.Tensor]) -> list[float]:
    """Return the sum of each tensor's absolute values. A GPU takes a few launches for all, and the host waits once."""
    return torch.stack(torch._foreach_norm(tensors, 1)).tolist()


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Return a faster form of `function.apply`, which skips the Python wrapper that inspects each tensor.

    Call it only while no `torch.func` transform is active.
    """
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def free_saved_tensors(ctx: Any) -> None:
    """Free an autograd node's saved tensors in the middle of its backward, unless the graph is to be retained."""
    ctx.maybe_clear_saved_tensors()


def below_autograd() -> AbstractContextManager[None]:
    """Return a context in which ops skip their autograd kernels.

    Inside it, an op's autograd kernel can call the op again to reach the next kernel.
    """
    return torch._C._AutoDispatchBelowAutograd()


def constant_when_compiling(function: Function) -> Function:
    """Mark a function so that Dynamo calls it while tracing, and treats its result as a constant.

    This is `torch.compiler.assume_constant_result`, without the seconds that importing Dynamo takes.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@torch._disable_dynamo
def outside_graph(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function eagerly, at a break of any graph that Dynamo is tracing.

    Unlike `torch.compiler.disable`, this decorator does not import Dynamo until the first call.
    """
    return function(*args, **kwargs)


def may_break_graph() -> bool:
    """Tell whether the graph that Dynamo is tracing may end here. Call this from a `constant_when_compiling` function.

    It may not with `fullgraph=True`, in an export, or inside a higher-order op such as an activation checkpoint.
    """
    from torch._dynamo import symbolic_convert, utils

    try:
        tracer = symbolic_convert.InstructionTranslator.current_tx()
        return tracer.output.is_root_tracer() and not (tracer.one_graph or utils._get_error_on_graph_break())
    except AttributeError:  # an unknown release of torch
        return False


@constant_when_compiling
def is_exporting() -> bool:
    """Tell whether `torch.export` is tracing. If Dynamo in torch 2.11 sees the question, it always answers yes."""
    return torch.compiler.is_exporting()


@constant_when_compiling
def _in_onnx_export() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()
