"""Lets the package see what other code builds around its modules: as that happens, or by a search afterwards."""

from __future__ import annotations

import functools
import gc
import sys
from collections import defaultdict
from collections.abc import Callable

import torch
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


def enclosing(part: nn.Module) -> list[nn.Module]:
    """Return all modules of which this one is a descendant, the nearest first.

    A module does not know its parents, so they are sought among all objects of the process.
    """
    objects, parents = gc.get_objects(), defaultdict(list)
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, nn.Module)}
    for module in (each for each in objects if type(each) in kinds):
        children = vars(module).get("_modules")  # another thread may still be building it
        for child in list(children.values()) if isinstance(children, dict) else ():
            parents[id(child)].append(module)
    found, seen = [part], {id(part)}
    for module in found:
        found += [parent for parent in parents[id(module)] if id(parent) not in seen]
        seen.update(map(id, parents[id(module)]))
    return found[1:]


def _notify(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """Call the listeners, out of Dynamo's sight: it would compile them, and fail on a parent that is half built.

    A module that is built while Dynamo traces, such as a slice of an `nn.Sequential`, is not a real one.
    """
    if child is not None and not torch.compiler.is_dynamo_compiling():
        (_uncompiled() if "torch._dynamo" in sys.modules else _call_listeners)(parent, name, child)


def _call_listeners(parent: nn.Module, name: str, child: nn.Module) -> None:
    for listener in tuple(_listeners):
        listener(parent, name, child)


@functools.cache
def _uncompiled() -> Listener:
    return torch.compiler.disable(_call_listeners)
