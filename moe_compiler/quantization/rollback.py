"""Keeps a change to a model from stopping halfway: `all_or_nothing` undoes it, and `see_through` finishes it."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from ..runtime import scale_range


@contextmanager
def all_or_nothing(model: nn.Module, written: Iterable[Tensor]) -> Iterator[None]:
    """Undo what a `with` block has done to a model if it raises, Ctrl-C included.

    That covers each module's attributes, children and parameters, and the values of the tensors in `written`. Those are
    copied to host memory first, so that neither the copy nor the undoing needs memory on a GPU.
    """
    snapshot = _Snapshot(model, written)
    try:
        yield
    except BaseException:
        is_restored = False
        while not is_restored:
            with suppress(KeyboardInterrupt):  # a second Ctrl-C must not leave half a model
                snapshot.restore()
                is_restored = True
        raise


def see_through(finish: Callable[[], None]) -> None:
    """Call a function that is safe to repeat. If it is interrupted, as by Ctrl-C, call it again before raising."""
    try:
        finish()
    except BaseException:
        finish()
        raise


class _Snapshot:
    """Holds what `all_or_nothing` needs to restore a model. Restoring it again does no harm."""

    def __init__(self, model: nn.Module, written: Iterable[Tensor]) -> None:
        self._containers = [(each, copy.copy(each)) for module in model.modules() for each in _containers(module)]
        self._flags = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
        tensors = {id(tensor): tensor for tensor in written if not tensor.is_meta}
        self._values = [(each, each.data, each.data.to("cpu", copy=True)) for each in tensors.values()]

    def restore(self) -> None:
        for container, content in self._containers:
            container.clear()
            container.extend(content) if isinstance(container, list) else container.update(content)
        for tensor, memory, values in self._values:
            tensor.data = memory
            with torch.inference_mode(memory.is_inference()), torch.no_grad():
                memory.copy_(values)
        for parameter, requires_grad in self._flags:
            parameter.requires_grad = requires_grad
        scale_range.forget()


def _containers(module: nn.Module) -> Iterator[Any]:
    """Yield a module's attribute dict, and the plain dicts, lists and sets in it, such as `_modules`."""
    yield vars(module)
    for name, value in vars(module).items():
        if type(value) in (dict, OrderedDict, list, set) and "hook" not in name:
            yield value
