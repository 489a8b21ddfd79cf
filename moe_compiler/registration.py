"""Holds the package's one global hook on `nn.Module`, through which it sees other libraries wrap or build modules."""

from __future__ import annotations

from collections.abc import Callable

from torch import nn

Listener = Callable[[nn.Module, str, nn.Module], None]  # takes the parent, the child's name and the child

_listeners: list[Listener] = []


def on_new_child(listener: Listener) -> None:
    """Call `listener` from now on whenever any module is about to get a child. Adding it again changes nothing.

    torch's hook is registered with the first listener, so a process that only imports the package has none.
    """
    if not _listeners:
        nn.modules.module.register_module_module_registration_hook(_notify)
    if listener not in _listeners:
        _listeners.append(listener)


def _notify(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if child is not None:
        for listener in tuple(_listeners):
            listener(parent, name, child)
