"""Mirrors, which are the sandbox's stand-ins for classes and their instances.

A mirror has the members of its class, but does not derive from it, so no registry of subclasses learns of it. `type`,
`isinstance`, `super` and operators all work on mirrors as they do on the real classes.
"""

from __future__ import annotations

import abc
import collections
import functools
import inspect
import threading
import types
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from moe_compiler.lowering.capture.fake import Fake
from moe_compiler.lowering.capture.library import Treatment, home_of, treatment_of
from moe_compiler.lowering.capture.trace import Call
from moe_compiler.lowering.marks import is_ours
from moe_compiler.lowering.paths import ABSENT, REGISTRIES, Item, Origin, Path

if TYPE_CHECKING:
    from moe_compiler.lowering.capture.sandbox import Sandbox

CONTAINERS = (collections.OrderedDict, collections.defaultdict, dict, list, collections.deque, set, tuple)
_NAMESPACES = (types.SimpleNamespace, threading.local)
_HEAP_TYPE = 1 << 9  # a class written in Python
_STATE = "_moe_compiler_mirror"
_NOT_MIRRORED = {"__dict__", "__weakref__", "__slots__", "__init_subclass__", "__del__", "__orig_bases__", "_abc_impl"}

_mirrorable: weakref.WeakKeyDictionary[type, bool] = weakref.WeakKeyDictionary()


def can_mirror(cls: Any) -> bool:
    """Tell whether tracing can replace a class by a proxy class (a mirror) that logs attribute reads and writes.

    All of an instance's state must lie in attributes and items that Python code can copy.
    """
    if (known := _mirrorable.get(cls)) is None:
        known = _mirrorable[cls] = _can_mirror(cls)
    return known


def _can_mirror(cls: type) -> bool:
    if cls is nn.Module or cls in _NAMESPACES:
        return True
    if issubclass(cls, (type, torch.jit.ScriptModule)) or treatment_of(cls) is not Treatment.FOLLOW:
        return False
    known = (object, *CONTAINERS, *_NAMESPACES, *torch.autograd.Function.__mro__)
    return all(base in known or _is_plain_python(base) for base in cls.__mro__)


def _is_plain_python(cls: type) -> bool:
    is_python = bool(cls.__flags__ & _HEAP_TYPE) and not isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)
    is_mixin = home_of(cls) in ("typing", "abc") or home_of(cls).startswith("torch.distributed")
    return is_mixin or (is_python and treatment_of(cls) is not Treatment.SKIP)


def real_class(cls: type) -> type:
    """Return the user's class that a tracing proxy class was copied from, or `cls` itself if it is no such proxy."""
    return vars(cls).get("_moe_compiler_real", cls) if isinstance(cls, _MirrorType) else cls


def member_of(cls: type, name: str) -> Any:
    """Return the member that a class or a base stores under `name`, or `ABSENT`. Skip methods that `rewrite` added."""
    members = (vars(base)[name] for base in cls.__mro__ if name in vars(base))
    return next((member for member in members if not is_ours(member)), ABSENT)


def mirror_of(cls: type, sandbox: Sandbox) -> type:
    """Build the proxy class that replaces `cls` in tracing: it has the same members, but logs each use of them."""
    bases: list[type] = []
    for base in cls.__bases__ if cls is not nn.Module and cls not in _NAMESPACES else (cls,):
        if base is nn.Module:
            bases.append(_Module)
        elif base is torch.autograd.Function:
            bases.append(_Function)
        elif base in CONTAINERS or home_of(base) in ("collections", "collections.abc"):
            bases.append(_with_base(base))
        elif base not in _NAMESPACES and can_mirror(base):
            bases.append(sandbox.class_for(base))
    namespace = {"_moe_compiler_real": cls, "_moe_compiler_sandbox": sandbox, "__qualname__": cls.__qualname__}
    if cls is not nn.Module and cls not in _NAMESPACES:
        namespace |= dict(_members(cls, sandbox))
    return type.__new__(_MirrorType, cls.__name__, tuple(bases) or (_Instance,), namespace)


def _members(cls: type, sandbox: Sandbox) -> Iterator[tuple[str, Any]]:
    for name, value in vars(cls).items():
        is_module_call = name == "__call__" and issubclass(cls, nn.Module)
        is_slot = isinstance(value, types.MemberDescriptorType)
        if name in _NOT_MIRRORED or name.startswith("_moe_compiler") or is_ours(value) or is_module_call or is_slot:
            continue
        if name.startswith("__") and not hasattr(type(value), "__get__"):
            yield name, value
        else:
            yield name, (_DataMember if hasattr(type(value), "__set__") else Member)(sandbox, cls, name)


@dataclass(eq=False)
class Member:
    """A descriptor that stands for a method or class attribute.

    It makes the member's stand-in on first use, and notes each use.
    """

    sandbox: Sandbox
    cls: type
    name: str

    def read(self, owner: type) -> Any:
        """Log that traced code read this method or class attribute through `owner`, and return its tracing proxy."""
        order = real_class(owner).__mro__
        # Any class that comes earlier in the MRO could later override the member, so the guard must watch it too.
        for earlier in order[: order.index(self.cls)] if self.cls in order and owner is not Fake else ():
            self.sandbox.note_read((Origin(earlier, earlier.__name__), self.name))
        return self.sandbox.read((Origin(self.cls, self.cls.__name__), self.name), vars(self.cls)[self.name])

    def __get__(self, instance: Any, owner: type) -> Any:
        value = self.read(owner)
        return type(value).__get__(value, instance, owner) if hasattr(type(value), "__get__") else value


class _DataMember(Member):
    """A stand-in for a class member that can also be assigned through, such as a property."""

    def __set__(self, instance: Any, new: Any) -> None:
        self.read(type(instance)).__set__(instance, new)


class _MirrorType(abc.ABCMeta):
    """The metaclass of mirrors.

    It notes class attributes that are missing or assigned, and answers subclass tests as the real class would.
    """

    _moe_compiler_sandbox: Sandbox

    def __getattr__(cls, name: str) -> Any:
        if not name.startswith(("__", "_moe_compiler")) and (real := real_class(cls)) is not cls:
            cls._moe_compiler_sandbox.note_read((Origin(real, real.__name__), name))
        raise AttributeError(f"type object {cls.__name__!r} has no attribute {name!r}")

    def __setattr__(cls, name: str, value: Any) -> None:
        cls._moe_compiler_sandbox.note_change((Origin(real_class(cls), cls.__name__), name))
        super().__setattr__(name, value)

    def __instancecheck__(cls, instance: Any) -> bool:
        return cls.__subclasscheck__(type(instance))

    def __subclasscheck__(cls, other: type) -> bool:
        real = real_class(cls)
        return cls in other.__mro__ or (real is not cls and issubclass(real_class(other), real))


@dataclass
class _State:
    """What a mirror's instance knows about the real object that it stands for."""

    sandbox: Sandbox
    path: Path
    unread: dict[str, Any]  # the real attributes that have no stand-in yet
    has_dict: bool
    resolved: dict[str, Any] = field(default_factory=dict)
    writers: dict[str, Call] = field(default_factory=dict)


def _own(instance: Any) -> dict[str, Any]:
    return object.__getattribute__(instance, "__dict__")


class _Instance:
    """The base class of all mirrors, which notes each attribute that is read, set or deleted on an instance.

    An instance that the traced code has made itself has no `_State`, and is an ordinary object.
    """

    def __getattribute__(self, name: str) -> Any:
        own = _own(self)
        state: _State | None = own.get(_STATE)
        if state is None or (name.startswith("__") and name != "__dict__"):
            return super().__getattribute__(name)
        sandbox, path = state.sandbox, (*state.path, name)
        is_module = issubclass(type(self), _Module)  # `isinstance` would call the user's `__getattribute__`
        if name == "__dict__":
            return _Attributes(self, state)
        if name in state.unread:
            _resolve(self, state, name)
        if name in own:
            sandbox.note_read(path, state.writers.get(name))
            return own[name]
        for registry in REGISTRIES if is_module else ():
            if name in own[registry]:
                sandbox.note_read((*state.path, registry, Item(name)), state.writers.get(name))
                return own[registry][name]
        if not hasattr(type(self), name):
            sandbox.note_read(path)
        elif state.has_dict and not (name != "forward" and name in vars(nn.Module) and is_module):
            sandbox.note_read((*state.path, "__dict__", Item(name)))
        return super().__getattribute__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        own = _own(self)
        state: _State | None = own.get(_STATE)
        if state is None or isinstance(inspect.getattr_static(type(self), name, None), _DataMember):
            return super().__setattr__(name, value)
        state.writers[name] = state.sandbox.listener.call
        state.unread.pop(name, None)
        state.sandbox.listener.assign((*state.path, name), value)
        own[name] = value

    def __delattr__(self, name: str) -> None:
        own = _own(self)
        if (state := own.get(_STATE)) is None:
            return super().__delattr__(name)
        state.sandbox.note_change((*state.path, name))
        for holder in (own, state.unread, *(own.get(registry, {}) for registry in REGISTRIES)):
            holder.pop(name, None)


class _Attributes(dict[str, Any]):
    """A stand-in for an instance's `__dict__`. Looking up one name is a read; any other use is a side effect."""

    def __init__(self, instance: Any, state: _State) -> None:
        self._instance, self._state = instance, state

    def get(self, name: str, default: Any = None) -> Any:
        state, own = self._state, _own(self._instance)
        if name in state.unread:
            _resolve(self._instance, state, name)
        path = (*state.path, name) if name in own else (*state.path, "__dict__", Item(name))
        state.sandbox.note_read(path, state.writers.get(name))
        return own.get(name, default)

    def __contains__(self, name: Any) -> bool:
        return self.get(name, ABSENT) is not ABSENT

    def __getitem__(self, name: str) -> Any:
        if (value := self.get(name, ABSENT)) is ABSENT:
            raise KeyError(name)
        return value

    def _use_whole(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        self._state.sandbox.note_effect("it reaches into an object's `__dict__`")
        for name in list(self._state.unread):
            _resolve(self._instance, self._state, name)
        return getattr(_own(self._instance), method)(*args, **kwargs)


for _name, _method in vars(dict).items():
    if callable(_method) and _name not in {*vars(_Attributes), "__new__", "__getattribute__", "__class_getitem__"}:
        setattr(_Attributes, _name, functools.partialmethod(_Attributes._use_whole, _name))


class _Module(_Instance, nn.Module):
    """The base class of the mirrors of `nn.Module` classes, which sends each call of a module to the sandbox."""

    def __getattr__(self, name: str) -> Any:
        if _STATE in _own(self):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return super().__getattr__(name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (state := _own(self).get(_STATE)) is None:
            return self.forward(*args, **kwargs)
        return state.sandbox.call_module(self, state.path, args, kwargs)


class _Context:
    """A stand-in for an autograd function's `ctx`, for a forward that no backward will follow."""

    def __init__(self, count: int) -> None:
        self.needs_input_grad = (False,) * count

    def _ignore(self, *args: Any) -> None: ...

    save_for_backward = save_for_forward = mark_dirty = mark_non_differentiable = set_materialize_grads = _ignore


class _Function(_Instance):
    """The base class of the mirrors of autograd functions. `apply` runs only the forward, without gradients."""

    @classmethod
    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        def forward(*args: Any, **kwargs: Any) -> Any:
            context = () if hasattr(cls, "setup_context") else (_Context(len(args)),)
            with torch.no_grad():
                return cls.forward(*context, *args, **kwargs)

        return cls._moe_compiler_sandbox.listener.call_function(real_class(cls), forward, args, kwargs)


@functools.cache
def _with_base(base: type) -> type:
    return type.__new__(_MirrorType, base.__name__, (_Instance, base), {})


def attributes_of(value: Any) -> dict[str, Any]:
    """Return an object's attributes by name, from both its `__dict__` and its slots."""
    slots = {
        name: member
        for base in type(value).__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    }
    attributes = dict(getattr(value, "__dict__", {}))
    for name, member in slots.items():
        try:
            attributes[name] = member.__get__(value)
        except AttributeError:
            continue
    return attributes


def attach(instance: Any, value: Any, path: Path, sandbox: Sandbox) -> None:
    """Set up a blank proxy object so that it lazily copies the attributes of `value`, and logs their reads and writes.

    They are logged under `path`, the chain of lookups by which the traced code reached `value`.
    """
    attributes = {name: each for name, each in attributes_of(value).items() if not name.startswith("_moe_compiler")}
    state = _own(instance)[_STATE] = _State(sandbox, path, attributes, hasattr(value, "__dict__"))
    if isinstance(value, nn.Module):
        attributes.pop("forward", None)  # a wrapper may offload or log; the guard decides whether it may be left out
        for registry in REGISTRIES:  # at once, so that each child is first known by its usual path
            _resolve(instance, state, registry)


def _resolve(instance: Any, state: _State, name: str) -> None:
    _own(instance)[name] = state.resolved[name] = state.sandbox.of(state.unread.pop(name), (*state.path, name))


def written_behind_our_back(instance: Any) -> list[Path]:
    """List the attributes that traced code set on a proxy object without being logged, each as its lookup path.

    Such writes bypass the proxy's `__setattr__`, through `object.__setattr__` or `__dict__`.
    """
    own = _own(instance)
    state: _State = own[_STATE]
    names = own.keys() - {_STATE, *state.writers}
    return [(*state.path, name) for name in names if own[name] is not state.resolved.get(name, ABSENT)]
