"""Reach the private state of autograd, DDP and FSDP that decides whether a gradient can be left out."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .torch_state import constant_when_compiling

_static_ddps = weakref.WeakSet[DistributedDataParallel]()


def node_being_recorded() -> Any:
    """Return the node of the innermost `autograd.Function` on the stack, if it is in its forward. Otherwise None.

    A compiled graph runs as such a function, and torch gives the ops inside it no other way to its node.
    """
    frame: Any = sys._getframe(1)
    while frame:
        code = frame.f_code
        if code.co_varnames[:1] == ("ctx",) and code.co_name in ("forward", "backward"):
            node = frame.f_locals.get("ctx")
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                return node if code.co_name == "forward" else None
        frame = frame.f_back
    return None


def is_in_backward() -> bool:
    """Tell whether autograd is running a backward pass on this thread."""
    return torch._C._current_graph_task_id() != -1


def silence_hooks_without_gradient(node: Any) -> None:
    """Keep a leaf's hooks from running when its `AccumulateGrad` node gets no gradient. Ignore any other node.

    Autograd would call the hooks with None, whereas it does not call those of a leaf that is absent from the graph.
    """
    leaf = getattr(node, "variable", None)
    if not isinstance(leaf, Tensor):
        return
    for key, hook in (before := leaf._backward_hooks or {}).items():
        before[key] = hook if isinstance(hook, _UnlessNone) else _UnlessNone(hook)
    if not (after := leaf._post_accumulate_grad_hooks):
        return
    hidden: dict[Any, Any] = {}

    def hide(gradients: tuple[Tensor | None]) -> None:
        if gradients[0] is None:
            hidden.update(after)
            after.clear()

    def restore(*_: Any) -> None:
        after.update(hidden)
        for handle in handles:
            handle.remove()

    handles = node.register_prehook(hide), node.register_hook(restore)


class _UnlessNone:
    """Wraps a tensor hook, and skips it when the gradient is None."""

    def __init__(self, hook: Callable[[Tensor], Tensor | None]) -> None:
        self.hook, self.__name__ = hook, getattr(hook, "__name__", "hook")

    def __call__(self, gradient: Tensor | None) -> Tensor | None:
        return None if gradient is None else self.hook(gradient)


def is_sharded_by_fsdp(module: nn.Module) -> bool:
    """Tell whether FSDP reduces the module's gradients over several ranks, which must then all have the same ones."""
    return getattr(module, "_is_fsdp_managed_module", False) and _has_several_ranks()


@constant_when_compiling
def _has_several_ranks() -> bool:
    return (
        torch.distributed.is_available()
        and torch.distributed.is_initialized()
        and torch.distributed.get_world_size() > 1
    )


@constant_when_compiling
def note_active_ddp() -> None:
    """Remember the DDP wrapper whose forward is running, if it has a static graph.

    Call it with gradients off too: a reentrant checkpoint runs its second forward outside the wrapper.
    """
    if (ddp := DistributedDataParallel._active_ddp_module) is not None and ddp.static_graph:
        _static_ddps.add(ddp)


def reducer_needs_gradients(tensors: Sequence[Tensor]) -> bool:
    """Tell whether data parallelism would go wrong if one rank gave some of these parameters no gradient.

    DDP with a static graph never again reduces a parameter that it saw unused. Reducers that are written in Python
    start their collectives from post-accumulate hooks, which must run alike on all ranks.
    """
    static = {id(parameter) for ddp in _static_ddps for parameter in ddp.parameters()}
    is_hooked = _has_several_ranks() and any(tensor._post_accumulate_grad_hooks for tensor in tensors)
    return is_hooked or any(id(tensor) in static for tensor in tensors)
