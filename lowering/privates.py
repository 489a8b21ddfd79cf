"""Wrappers for the private torch APIs that the analysis needs, mostly to detect active modes and to leave them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.utils._python_dispatch import _disable_current_modes

# Tells whether autocast is enabled on any device. Asking about one would take its type's name, which is slow to parse.
is_autocasting: Callable[[], bool] = torch._C._is_any_autocast_enabled
# Returns the number of active torch function modes, torch's own included.
count_function_modes: Callable[[], int] = torch._C._len_torch_function_stack
_count_dispatch_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack
_is_jit_tracing: Callable[[], bool] = torch._C._is_tracing
_has_functorch_transforms: Callable[[], bool] = torch._C._are_functorch_transforms_active


def has_dispatch_mode() -> bool:
    return bool(_count_dispatch_modes())


def has_function_mode() -> bool:
    """Tell whether a torch function mode from outside torch is active.

    The modes of torch itself, such as a default device or an exporter's, do not count.
    """
    if torch.compiler.is_dynamo_compiling() or not (count := count_function_modes()):
        return False
    return any(not type(torch._C._get_function_stack_at(n)).__module__.startswith("torch.") for n in range(count))


def is_transformed() -> bool:
    """Tell whether forward-mode differentiation or a `torch.func` transform is active."""
    return forward_ad._current_level >= 0 or _has_functorch_transforms()


def is_observed() -> bool:
    """Tell whether a compiler, a tracer, a dispatch mode, forward-mode AD or a `torch.func` transform is active.

    This runs on every call of a block, so it calls no helper functions.
    """
    if is_compiling() or _count_dispatch_modes() or _is_jit_tracing():
        return True
    return forward_ad._current_level >= 0 or _has_functorch_transforms()


def saved_tensor_hooks() -> tuple[Any, Any] | None:
    """Return the innermost pair of hooks that pack and unpack the tensors which autograd saves."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def active_checkpoint() -> tuple[Any, Any] | None:
    """Return (state, recomputation) for the non-reentrant activation checkpoint that is running, or None.

    The second item is None during the forward. During a recomputation it is the pack hook, which identifies it.
    """
    if (hooks := torch._C._autograd._top_saved_tensors_default_hooks(True)) is None:
        return None
    pack = getattr(hooks[0], "__wrapped__", hooks[0])
    if getattr(pack, "__module__", "") != "torch.utils.checkpoint":
        return None
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__ or (), strict=True))
    if "frame" in cells:
        return cells["frame"].cell_contents, None
    return (cells["target_frame_ref"].cell_contents(), pack) if "target_frame_ref" in cells else None


def without_saved_tensor_hooks() -> AbstractContextManager[Any]:
    """Return a context that hides the tensors which autograd saves from the caller's saved-tensor hooks.

    An activation checkpoint's hooks, for example, count those tensors.
    """
    if saved_tensor_hooks() is None:
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)


def layout_test(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Build a fast C++ test that other tensors match these in class, dtype, device, shape and strides.

    The test takes the same number of tensors, and keeps none alive. It also fails if `requires_grad`, autocast or the
    inference mode has changed.
    """
    return torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


@contextmanager
def without_dynamo() -> Iterator[None]:
    """Switch off Dynamo's frame evaluation within this context.

    An analysis may start at a graph break, where Dynamo would try to compile each function that it calls.
    """
    previous = torch._C._dynamo.eval_frame.set_eval_frame(None)
    try:
        yield
    finally:
        torch._C._dynamo.eval_frame.set_eval_frame(previous)


@contextmanager
def without_modes() -> Iterator[None]:
    """Suspend all function and dispatch modes, including a default device, so that new ones can be entered."""
    modes = [torch._C._pop_torch_function_stack() for _ in range(count_function_modes())]
    try:
        with _disable_current_modes():
            yield
    finally:
        for mode in reversed(modes):
            torch._C._push_on_torch_function_stack(mode)


class outside:
    """A context for the compiler's own torch calls, which no mode or tensor subclass may intercept.

    It is a class, and not a generator, because it is entered very often.
    """

    def __enter__(self) -> None:
        self._guards: Any = torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch()
        for guard in self._guards:
            guard.__enter__()

    def __exit__(self, *error: object) -> None:
        for guard in reversed(self._guards):
            guard.__exit__(None, None, None)
