"""What the analysis needs from torch's private API: mostly, which modes are active, and how to leave them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _disable_current_modes


def has_dispatch_mode() -> bool:
    return bool(torch._C._len_torch_dispatch_stack())


def has_function_mode() -> bool:
    """Is one active that is not torch's own? A default device and the exporters are."""
    if torch.compiler.is_dynamo_compiling() or not (count := torch._C._len_torch_function_stack()):
        return False
    return any(not type(torch._C._get_function_stack_at(n)).__module__.startswith("torch.") for n in range(count))


def is_transformed() -> bool:
    """Is forward-mode differentiation or a `torch.func` transform active?"""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def is_observed() -> bool:
    """Is a compiler, a tracer, a dispatch mode or a transform at work? Each call asks it, so it calls no helper."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or torch._C._is_tracing():
        return True
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def saved_tensor_hooks() -> tuple[Any, Any] | None:
    """Return the innermost pair of hooks that pack and unpack the tensors which autograd saves."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def active_checkpoint() -> tuple[Any, Any] | None:
    """Return the state of the non-reentrant checkpoint that is running, if one is, and its recomputation or None."""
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
    """Keep what autograd saves from the caller's hooks, such as a checkpoint's, which counts the tensors."""
    if saved_tensor_hooks() is None:
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)


def layout_test(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """A test, in C++, that as many tensors have the classes, dtypes, devices, shapes and strides of these.

    It holds no tensor. It also fails if `requires_grad`, autocast or the inference mode has changed.
    """
    return torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


@contextmanager
def without_dynamo() -> Iterator[None]:
    """An analysis may start at a graph break, where Dynamo would try to compile each function that it calls."""
    previous = torch._C._dynamo.eval_frame.set_eval_frame(None)
    try:
        yield
    finally:
        torch._C._dynamo.eval_frame.set_eval_frame(previous)


@contextmanager
def without_modes() -> Iterator[None]:
    """Lift off all function and dispatch modes, a default device among them, so that new ones can be entered."""
    modes = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
    try:
        with _disable_current_modes():
            yield
    finally:
        for mode in reversed(modes):
            torch._C._push_on_torch_function_stack(mode)


class outside:
    """Torch calls made in this context are ours: no mode or tensor subclass sees them. It is entered very often."""

    def __enter__(self) -> None:
        self._guards: Any = torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch()
        for guard in self._guards:
            guard.__enter__()

    def __exit__(self, *error: object) -> None:
        for guard in reversed(self._guards):
            guard.__exit__(None, None, None)
