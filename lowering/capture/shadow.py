"""A stand-in for a module, made as it is read, so that a trace fires no hook and changes nothing.

The stand-in notes each attribute that is read, which become guards, and each that changes.
"""

from __future__ import annotations

import copy
import enum
import functools
import types
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from moe_compiler.lowering.capture.trace import Call, Read
from moe_compiler.lowering.paths import REGISTRIES, Item, Path

CONTAINERS = (list, tuple, dict, set, deque)
_STATE = "_moe_compiler_shadow"
_HEAP_TYPE = 1 << 9  # a class written in Python, whose whole state is in `__dict__`
_OPAQUE = (type, types.FunctionType, types.ModuleType, types.MethodType, functools.partial, enum.Enum, *CONTAINERS)


def has_state(value: object) -> bool:
    """Is it an object whose attributes we follow, rather than a value that we take as it is?"""
    if isinstance(value, nn.Module):
        return True
    is_python_class = (
        all(base.__flags__ & _HEAP_TYPE for base in type(value).__mro__[:-1]) or type(value) is types.SimpleNamespace
    )
    from_torch = type(value).__module__.partition(".")[0] in ("torch", "logging")
    return (
        hasattr(value, "__dict__")
        and is_python_class
        and not from_torch
        and not isinstance(value, (torch.Tensor, *_OPAQUE))
    )


@dataclass
class _State:
    shadows: Shadows
    path: Path
    baseline: dict[str, Any]  # the attributes before the run
    resolved: set[str] = field(default_factory=set)
    writers: dict[str, Call] = field(default_factory=dict)


@dataclass
class Shadows:
    tensor: Callable[[torch.Tensor, Path], torch.Tensor]  # makes a tensor's stand-in
    call: Callable[[nn.Module, Path, Any, Any], Any]  # runs a module's stand-in
    assign: Callable[[Path, Any], None]
    current_call: Callable[[], Call]
    reads: set[Read] = field(default_factory=set)
    aliases: dict[Path, Path] = field(default_factory=dict)
    _made: dict[int, tuple[Any, Any, Path]] = field(default_factory=dict)
    _snapshots: list[tuple[Any, list[Any], Path]] = field(default_factory=list)

    def of(self, value: Any, path: Path = ()) -> Any:
        if isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, self.of(value.__self__, (*path, "__self__")))
        if type(value) is tuple:
            return tuple(self.of(item, (*path, Item(index))) for index, item in enumerate(value))
        if id(value) in self._made:
            _, shadow, first = self._made[id(value)]
            if first != path:
                self.aliases[path] = first
            return shadow
        if isinstance(value, torch.Tensor):
            return self._remember(value, self.tensor(value, path), path)
        if isinstance(value, CONTAINERS) and not isinstance(value, tuple):
            return self._container(value, path)
        return self._object(value, path) if has_state(value) else value

    def changes(self) -> list[Path]:
        """What changed other than by assignment."""
        changed = []
        for _, shadow, path in self._made.values():
            if isinstance(shadow, _Shadow):
                now, before = vars(shadow), vars(shadow)[_STATE].baseline
                names = (now.keys() | before.keys()) - {_STATE, *now[_STATE].writers}
                for name in [name for name in vars(type(shadow)) if not name.startswith(("__", "_abc"))]:
                    delattr(type(shadow), name)  # set through `type(self)`
                    changed.append((*path, name))
                changed += [(*path, name) for name in names if now.get(name, _STATE) is not before.get(name, _STATE)]
        return changed + [path for shadow, before, path in self._snapshots if not same_items(contents(shadow), before)]

    def _remember(self, value: Any, shadow: Any, path: Path) -> Any:
        self._made[id(value)] = value, shadow, path
        return shadow

    def _container(self, value: Any, path: Path) -> Any:
        shadow = self._remember(value, copy.copy(value), path)
        if not isinstance(value, set):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                shadow[key] = self.of(item, (*path, Item(key)))
        if path[-1] != "_buffers":  # these change by assignment
            self._snapshots.append((shadow, contents(shadow), path))
        return shadow

    def _object(self, value: Any, path: Path) -> Any:
        original: type = type(value)
        cls = _shadow_class(original)
        shadow = self._remember(
            value, (types.SimpleNamespace if isinstance(value, types.SimpleNamespace) else object).__new__(cls), path
        )
        attributes = dict(vars(value))
        state = _State(self, path, attributes)
        if isinstance(value, nn.Module):  # nn.Module reaches into these without asking
            for registry in REGISTRIES:
                attributes[registry] = self.of(attributes[registry], (*path, registry))
            state.resolved.update(REGISTRIES)
            attributes.pop("forward", None)
        vars(shadow).update(attributes, **{_STATE: state})
        return shadow


def contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def same_items(left: list[Any], right: list[Any]) -> bool:
    return len(left) == len(right) and all(a is b for a, b in zip(left, right, strict=True))


class _Shadow:
    def __getattribute__(self, name: str) -> Any:
        attributes = object.__getattribute__(self, "__dict__")
        if name.startswith("__") or _STATE not in attributes:  # slicing a ModuleList makes a new one of its class
            return super().__getattribute__(name)
        state: _State = attributes[_STATE]
        if name in attributes and name not in state.resolved:
            state.resolved.add(name)
            if attributes[name] is state.baseline.get(name):
                attributes[name] = state.baseline[name] = state.shadows.of(attributes[name], (*state.path, name))
        registry = next((registry for registry in REGISTRIES if name in attributes.get(registry, ())), None)
        path = (*state.path, registry, Item(name)) if registry else (*state.path, name)
        state.shadows.reads.add(Read(path, state.shadows.current_call(), state.writers.get(name)))
        return super().__getattribute__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if _STATE not in vars(self):
            return super().__setattr__(name, value)
        state: _State = vars(self)[_STATE]
        state.writers[name] = state.shadows.current_call()
        state.resolved.add(name)
        state.shadows.assign((*state.path, name), value)
        buffers = vars(self).get("_buffers", {})
        if name in buffers:
            buffers[name] = value
        else:
            super().__setattr__(name, value)


def _call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    state: _State | None = vars(module).get(_STATE)
    return state.shadows.call(module, state.path, args, kwargs) if state else module.forward(*args, **kwargs)


@functools.lru_cache(maxsize=1024)
def _shadow_class(cls: type) -> type:
    namespace = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    return type(cls)(
        cls.__name__, (_Shadow, cls), namespace | ({"__call__": _call} if issubclass(cls, nn.Module) else {})
    )
