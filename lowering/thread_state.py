"""Put torch's state in this thread back as it was, if Ctrl-C interrupts an analysis.

An analysis switches many modes, and Python may deliver the signal just as it calls the `__exit__` that restores one.
"""

from __future__ import annotations

import functools
import gc
import traceback
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch.utils import _python_dispatch

from moe_compiler.lowering import privates

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def interruptible(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Wrap a function so that torch's thread-local modes, such as autocast, are restored if Ctrl-C interrupts it."""

    @functools.wraps(function)
    def wrapper(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        state = _ThreadState()
        # This guard is C++, so nothing can interrupt it. It restores the dispatch keys and autograd's modes.
        with torch._C._InferenceMode(torch.is_inference_mode_enabled()):
            torch._C._set_grad_enabled(state.has_gradients)
            try:
                return function(*args, **kwargs)
            except Exception:
                raise
            except BaseException as interrupt:
                _finish_abandoned_contexts(interrupt)
                state.restore()
                raise

    return wrapper


def _finish_abandoned_contexts(error: BaseException | None) -> None:
    """Clear an interrupt's traceback frames and collect garbage, to free context managers whose exit was skipped.

    Otherwise they would restore stale torch modes when they are collected later.
    """
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
    gc.collect()


class _ThreadState:
    """A snapshot of torch's modes in this thread and of the garbage collector's thresholds, for `restore`."""

    def __init__(self) -> None:
        torch_c = torch._C
        self.has_gradients, self._gc_thresholds = torch.is_grad_enabled(), gc.get_threshold()
        self._function_state = torch_c._get_torch_function_state()  # type: ignore[attr-defined, unused-ignore]
        self._function_modes = [torch_c._get_function_stack_at(n) for n in range(torch_c._len_torch_function_stack())]
        self._dispatch_modes = _python_dispatch._get_current_dispatch_mode_stack()
        flags = vars(_python_dispatch).items()
        self._dispatch_flags = {name: value for name, value in flags if name.startswith("_is_in_")}
        self._saved_tensor_hooks = privates.saved_tensor_hooks()
        self._autocast_dtypes = {device: torch.get_autocast_dtype(device) for device in ("cpu", "cuda")}
        self._autocast_cache, self._autocast_depth = torch.is_autocast_cache_enabled(), _autocast_depth()
        self._frame_callback: Any = torch_c._dynamo.eval_frame.get_eval_frame_callback()

    def restore(self) -> None:
        torch_c = torch._C
        while torch_c._len_torch_function_stack():
            torch_c._pop_torch_function_stack()
        while torch_c._len_torch_dispatch_stack():
            torch_c._pop_torch_dispatch_stack(None)
        for mode in self._function_modes:
            torch_c._push_on_torch_function_stack(mode)
        for mode in self._dispatch_modes:
            torch_c._push_on_torch_dispatch_stack(mode)
        torch_c._set_torch_function_state(self._function_state)  # type: ignore[attr-defined, unused-ignore]
        vars(_python_dispatch).update(self._dispatch_flags)
        if tell_dynamo := getattr(_python_dispatch, "set_is_in_mode_without_ignore_compile_internals", None):
            tell_dynamo(self._dispatch_flags["_is_in_any_mode_without_ignore_compile_internals"])
        while privates.saved_tensor_hooks() not in (None, self._saved_tensor_hooks):
            torch_c._autograd._pop_saved_tensors_default_hooks()
        for device, dtype in self._autocast_dtypes.items():
            torch.set_autocast_dtype(device, dtype)
        torch.set_autocast_cache_enabled(self._autocast_cache)
        for _ in range(_autocast_depth() - self._autocast_depth):
            torch.autocast_decrement_nesting()
        torch_c._dynamo.eval_frame.set_eval_frame(self._frame_callback)
        gc.set_threshold(*self._gc_thresholds)


def _autocast_depth() -> int:
    """Count the autocast contexts that are open. The last one to close clears the cache of converted weights."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()
