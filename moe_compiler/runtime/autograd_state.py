"""Reach the private state of autograd and FSDP that decides whether a gradient can be left out."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .torch_state import constant_when_compiling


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


def after_backward(callback: Callable[[], None]) -> None:
    """Call `callback` at the end of the running backward, after the callbacks that its nodes queue, such as DDP's.

    The backward of a reentrant checkpoint counts as part of the one around it.
    """
    queue = torch.autograd.Variable._execution_engine.queue_callback

    def finish() -> None:
        if (outer := torch._C._current_autograd_node()) is None:
            callback()
            return

        def resume(_: Any) -> None:
            if handles:
                after_backward(callback)
            while handles:
                handles.pop().remove()

        # A node that is running takes no new hook, so the nodes that follow it get one.
        handles = [node.register_prehook(resume) for node, _ in outer.next_functions if node is not None]
        if not handles:
            callback()

    queue(lambda: queue(finish))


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
    return getattr(module, "_is_fsdp_managed_module", False) and has_several_ranks()


def is_distributed() -> bool:
    """Tell whether this process is in a distributed job, even one of a single rank."""
    return torch.distributed.is_available() and torch.distributed.is_initialized()


@constant_when_compiling
def has_several_ranks() -> bool:
    """Tell whether this process is one of several in a distributed job."""
    return is_distributed() and torch.distributed.get_world_size() > 1


def has_unknown_reducer(tensors: Sequence[Tensor]) -> bool:
    """Tell whether post-accumulate hooks may reduce some of these parameters' gradients over ranks.

    Such hooks must run alike on all ranks, so no rank may leave a gradient out. A hook is exempt if it has the
    attribute `stays_on_rank`.
    """
    hooks = (hook for tensor in tensors for hook in (tensor._post_accumulate_grad_hooks or {}).values())
    return has_several_ranks() and not all(hasattr(hook, "stays_on_rank") for hook in hooks)
