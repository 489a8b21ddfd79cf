"""The sandbox, which runs a block's code on stand-ins for all that it can reach, so that nothing real changes.

Stand-ins are made as the code reaches them. A function's stand-in has the same code, with stand-ins for its globals and
its closure. Each value is known by the path that led to it, and each read is noted: the reads become the guard.
"""

from __future__ import annotations

import collections
import copy
import functools
import random
import sys
import types
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy
import torch
from torch import nn

from moe_compiler.lowering import budget
from moe_compiler.lowering.capture import mirror, substitutes
from moe_compiler.lowering.capture.forwards import STANDS_FOR, traced_forward
from moe_compiler.lowering.capture.library import Treatment, is_routine_or_class, is_user_file, is_value, treatment_of
from moe_compiler.lowering.capture.logs import LOGS
from moe_compiler.lowering.capture.mirror import CONTAINERS, can_mirror
from moe_compiler.lowering.capture.scripted import Scripted
from moe_compiler.lowering.capture.skipped import Skipped, SkippedGroup, is_process_group
from moe_compiler.lowering.capture.trace import Call, Effect, Observations, Read
from moe_compiler.lowering.decline import SourceLine
from moe_compiler.lowering.paths import ABSENT, Item, Origin, Path, dotted, is_in_argument
from moe_compiler.lowering.privates import outside

MAX_ITEMS = 20_000  # a larger container is a log or a vocabulary, and is skipped

Spy = Callable[[types.FunctionType, "Sandbox"], Callable[..., Any]]  # gives what to run in place of a stand-in


class Listener:
    """The sandbox's callbacks, which decide what becomes of real tensors, module calls and attribute assignments."""

    def __init__(self) -> None:
        self.call = Call((), None)

    def tensor(self, tensor: torch.Tensor, path: Path) -> torch.Tensor:
        raise NotImplementedError

    def call_module(self, path: Path, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    def call_function(self, function: type, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    def assign(self, path: Path, value: Any) -> None: ...

    def tally(self, value: Any) -> Any:
        return value


class Globals(dict[str, Any]):
    """The globals of a sandboxed function, which note each lookup and return a stand-in for the real value.

    The dict itself holds only what the code has assigned.
    """

    def __init__(self, real: dict[str, Any], sandbox: Sandbox) -> None:
        super().__init__(__name__=real.get("__name__"), __builtins__=substitutes.statement_builtins(sandbox, real))
        self.real, self.sandbox, self.origin = real, sandbox, Origin(real)
        self.is_torch = str(real.get("__name__")).startswith("torch.")

    def __getitem__(self, name: str) -> Any:
        path = (self.origin, Item(name))
        if super().__contains__(name):
            if not name.startswith("__"):
                self.sandbox.note_change(path)
            return super().__getitem__(name)
        if name in self.real:
            return self.sandbox.read(path, self.real[name])
        if not self.is_torch:
            self.sandbox.note_read(path)
        return substitutes.builtin(name, self.sandbox, sys._getframe(1))

    def __contains__(self, name: Any) -> bool:
        self.sandbox.note_read((self.origin, Item(name)))
        return super().__contains__(name) or name in self.real

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401


def is_sandboxed(frame: types.FrameType) -> bool:
    """Tell whether a Python frame is running traced code, that is, a function copy whose globals log each lookup."""
    return type(frame.f_globals) is Globals


def is_sandboxed_function(value: Any) -> bool:
    return type(getattr(value, "__globals__", None)) is Globals


class _PythonModule(types.ModuleType):
    """A stand-in for a Python module, which notes each attribute that is read and keeps assignments to itself."""

    def __init__(self, real: types.ModuleType, sandbox: Sandbox) -> None:
        super().__init__(real.__name__)
        _own(self)["__stands_for__"] = real, sandbox

    def __getattribute__(self, name: str) -> Any:
        real, sandbox = _own(self)["__stands_for__"]
        if name in _own(self) and not name.startswith("__"):
            return _own(self)[name]
        with outside():  # it may import something
            value = getattr(real, name, ABSENT)
        value = sandbox.read((Origin(real, real.__name__), name), value)
        if value is ABSENT:
            raise AttributeError(f"module {real.__name__!r} has no attribute {name!r}")
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        real, sandbox = _own(self)["__stands_for__"]
        sandbox.note_change((Origin(real, real.__name__), name))
        _own(self)[name] = value


def _own(module: types.ModuleType) -> dict[str, Any]:
    return types.ModuleType.__getattribute__(module, "__dict__")


class Sandbox:
    """Makes the stand-ins that a block's code runs on, and collects in `seen` what the code reads and changes."""

    def __init__(
        self, listener: Listener, inference: bool, spies: Mapping[Any, Spy] | None = None, logs: Collection[int] = ()
    ) -> None:
        self._logs = logs  # the ids of the lists and dicts that the code may only write to
        self.listener, self.inference, self._spies = listener, inference, spies or {}
        self.seen = Observations()
        self._made: dict[int, tuple[Any, Any, Path]] = {}  # by the real value's id: it, its stand-in and its path
        self._origins: dict[int, tuple[Any, Path]] = {}  # by the stand-in's id
        self._globals: dict[int, Globals] = {}
        self._snapshots: list[tuple[Any, Any, Path]] = []
        self._instances: list[Any] = []
        self._trusted: dict[int, Any] = {}  # by their ids: the library functions that need no stand-in

    def read(self, path: Path, value: Any) -> Any:
        """Log that traced code read `value` by the lookups in `path`, and return the proxy that it gets instead."""
        self.note_read(path)
        return self.of(value, path)

    def note_read(self, path: Path, written_by: Call | None = None) -> None:
        if (read := Read(path, self.listener.call, written_by)) not in self.seen.reads:
            self.seen.reads[read] = current_line()
        budget.check_time()

    def note_effect(self, reason: str) -> None:
        """Log a side effect of the traced code that a fused forward could not repeat, with the user's current line."""
        self.seen.effects.append(Effect(self.listener.call, reason, current_line()))

    def note_change(self, path: Path) -> None:
        """Log that traced code changes the attribute or global at `path`: a side effect that fusion cannot repeat."""
        self.note_effect(f"each call changes `{dotted(path)}`")

    def origin_of(self, stand_in: Any) -> tuple[Any, Path] | None:
        """Return the real object that a tracing proxy replaces, and the chain of lookups (path) that first reached it.

        Return None for any other value, such as one that the traced code has made itself.
        """
        return self._origins.get(id(stand_in))

    def call_module(self, module: nn.Module, path: Path, args: Any, kwargs: Any) -> Any:
        """Trace a call of a submodule: run its original forward on its proxy, firing no hook, and return the result."""
        real = self._origins[id(module)][0]
        if "_orig_mod" in real._modules:  # what torch.compile wraps
            return module._orig_mod(*args, **kwargs)  # type: ignore[operator]

        def forward(*args: Any, **kwargs: Any) -> Any:
            return self.function(traced_forward(type(real)))(module, *args, **kwargs)

        return self.listener.call_module(path, forward, args, kwargs)

    def function(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return the version of a function to run in tracing, and log that the traced code depends on the function.

        For the user's code, that is a copy whose globals and closure are proxies that log their uses.
        """
        return self.read((Origin(function, getattr(function, "__name__", "")),), function)

    def finish(self) -> Observations:
        """Return the log of what the traced code read and did, after adding the objects that it changed in place."""
        changed = [(each, path) for each, before, path in self._snapshots if not _is_same(_contents(each), before)]
        self.seen.changes = [path for _, path in changed]
        self.seen.changes += [path for each in self._instances for path in mirror.written_behind_our_back(each)]
        origins = (self.origin_of(each) for each, path in changed if type(each) in LOGS and not is_in_argument(path))
        self.seen.written = frozenset(id(origin[0]) for origin in origins if origin)
        return self.seen

    def of(self, value: Any, path: Path = ()) -> Any:
        """Return the proxy that traced code gets in place of a real value, so that it cannot change the original.

        A tensor becomes a fake tensor, an object becomes a copy that logs its uses, and an immutable value stays
        itself. Proxies are made on first use. `path` is the chain of lookups that reached the value. No read is logged.
        """
        if id(value) in self._made:
            _, stand_in, first = self._made[id(value)]
            if first != path and not isinstance(value, (type, types.ModuleType)):
                self.seen.aliases[path] = first
            return stand_in
        if id(value) in self._logs and type(value) in LOGS:
            return self._remember(value, LOGS[type(value)](path, self.listener.assign), path)
        if type(value) in CONTAINERS:
            return self._object(value, path)
        if is_value(value):
            return value
        if (substitute := substitutes.for_library(value, self)) is not None:
            return substitute
        if id(value) in self._trusted:
            return value
        if isinstance(value, torch.Tensor):
            return self._remember(value, self.listener.tensor(value, path), path)
        if isinstance(value, types.ModuleType):
            return self._remember(value, _PythonModule(value, self), path)
        if isinstance(value, type) and value is not nn.Module and can_mirror(value):
            return self.class_for(value)
        if not isinstance(value, type) and can_mirror(type(value)):
            return self._object(value, path)
        if (wrapper := self._wrapper(value, path)) is not None:
            return wrapper
        return self._leaf(value, path)

    def class_for(self, cls: type) -> type:
        """Return the proxy class that replaces `cls` in tracing and logs uses of its members, made on first use."""
        if id(cls) not in self._made:
            self._remember(cls, mirror.mirror_of(cls, self), (Origin(cls, cls.__name__),))
        return self._made[id(cls)][1]

    def _remember(self, value: Any, stand_in: Any, path: Path) -> Any:
        self._made[id(value)], self._origins[id(stand_in)] = (value, stand_in, path), (value, path)
        return stand_in

    def _wrapper(self, value: Any, path: Path) -> Any:
        """Return a bound method, property, partial or similar wrapper, rebuilt around tracing proxies of its parts.

        Return None for any other object.
        """

        def part(name: str) -> Any:
            return self.of(getattr(value, name), (*path, name))

        if isinstance(value, types.MethodType):
            owner = part("__self__")
            is_apply = value.__func__ is getattr(torch.autograd.Function.apply, "__func__", None)
            if is_apply or isinstance(owner, (Skipped, random.Random, numpy.random.RandomState)):
                return getattr(owner, value.__name__)
            return types.MethodType(part("__func__"), owner)
        if isinstance(value, types.BuiltinMethodType) and not isinstance(
            value.__self__, (types.ModuleType, type(None))
        ):
            is_static = isinstance(value.__self__, type) and not can_mirror(value.__self__)
            return None if is_static else getattr(part("__self__"), value.__name__)
        if type(value) in (staticmethod, classmethod):
            return type(value)(part("__func__"))
        if isinstance(value, property) and type(value).__get__ is property.__get__:
            return property(part("fget"), part("fset"))
        if type(value) is functools.cached_property:
            return property(functools.partial(_compute_and_keep, part("func"), str(value.attrname)))
        if type(value) is functools.partial:
            return functools.partial(part("func"), *part("args"), **part("keywords"))
        if isinstance(value, substitutes.CACHED):  # the guard refuses it, since its cache may be stale
            return substitutes.uncached(part("__wrapped__"))
        return None

    def _leaf(self, value: Any, path: Path) -> Any:
        """Return what traced code gets in place of a value that is not a tensor, container, plain object or wrapper.

        A NumPy array is copied, and a random generator is replaced by a private one. A Python function is copied for
        tracing, a query of state is wrapped to log its answers, and a trusted library object is passed on. Anything
        else becomes a dummy that does nothing.
        """
        if isinstance(value, numpy.ndarray) and value.dtype != object:
            self._snapshots.append((stand_in := value.copy(), value.tobytes(), path))
            return self._remember(value, stand_in, path)
        if (generator := substitutes.private_generator(value)) is not None:
            return self._remember(value, generator, path)
        if is_process_group(value):
            return self._remember(value, SkippedGroup(value, self.note_effect), path)
        treatment = treatment_of(value)
        if treatment is Treatment.FOLLOW and isinstance(value, types.FunctionType):
            return self._function(value, path)
        if treatment is Treatment.ASK:
            return substitutes.asking(value, self)
        if treatment is Treatment.TRUST:
            if is_routine_or_class(value):
                return self._trusted.setdefault(id(value), value)
            return copy.copy(value) if hasattr(value, "__enter__") else value
        self.seen.has_skipped = True
        kind = Scripted if isinstance(value, torch.jit.ScriptModule) else Skipped
        return self._remember(value, kind(value), path)

    def _function(self, function: types.FunctionType, path: Path) -> Any:
        """Return a copy of a function for tracing, with proxies for its globals, closure, defaults and attributes.

        The proxies log what the code reads, and keep it from changing the real objects.
        """
        if id(function.__globals__) not in self._globals:
            self._globals[id(function.__globals__)] = Globals(function.__globals__, self)
        real_cells = function.__closure__ or ()
        fresh = [index for index, cell in enumerate(real_cells) if id(cell) not in self._made]
        for index in fresh:
            self._remember(real_cells[index], types.CellType(), (*path, "__closure__", Item(index)))
        cells = tuple(self._made[id(cell)][1] for cell in real_cells)
        sandboxed = types.FunctionType(
            function.__code__, self._globals[id(function.__globals__)], None, None, cells or None
        )
        self._remember(function, sandboxed, path)
        self.seen.functions[id(function.__code__)] = function
        for index, cell in enumerate(real_cells):
            contents_path = (*path, "__closure__", Item(index), "cell_contents")
            if index not in fresh:
                self.seen.aliases[contents_path] = (*self._made[id(cell)][2], "cell_contents")
            elif cell != types.CellType():
                cells[index].cell_contents = self.of(cell.cell_contents, contents_path)
        sandboxed.__defaults__ = self.of(function.__defaults__, (*path, "__defaults__"))
        sandboxed.__kwdefaults__ = self.of(function.__kwdefaults__, (*path, "__kwdefaults__"))
        sandboxed.__name__ = function.__name__
        vars(sandboxed).update({name: self.of(each, (*path, name)) for name, each in vars(function).items()})
        self._snapshots.append((vars(sandboxed), _contents(vars(sandboxed)), path))
        return (
            self._remember(function, self._spies[function](sandboxed, self), path)
            if function in self._spies
            else sandboxed
        )

    def _object(self, value: Any, path: Path) -> Any:
        """Return a copy of a container or Python object for traced code to use, so that the original cannot change.

        Its items and attributes are proxies in turn, and attribute reads and writes are logged. A container of more
        than `MAX_ITEMS` items becomes a dummy that does nothing.
        """
        base: Any = next((base for base in CONTAINERS if isinstance(value, base)), object)
        if base is not object and base.__len__(value) > MAX_ITEMS:
            self.seen.has_skipped = True
            return self._remember(value, Skipped(value), path)
        cls = base if type(value) is base else self.class_for(type(value))
        items = [self.of(item, (*path, Item(n))) for n, item in enumerate(value)] if base is tuple else ()
        stand_in = base.__new__(cls, items) if base is tuple else base.__new__(cls)
        if cls is tuple:
            return stand_in
        self._remember(value, stand_in, path)
        if isinstance(value, nn.Module) and STANDS_FOR in vars(value):
            self._made[id(vars(value)[STANDS_FOR])] = vars(value)[STANDS_FOR], stand_in, path
        if cls is not base:
            mirror.attach(stand_in, value, path, self)
            self._instances.append(stand_in)
        if base not in (object, tuple):
            self._fill(stand_in, value, base, path)
            self._snapshots.append((stand_in, _contents(stand_in), path))
        return stand_in

    def _fill(self, stand_in: Any, value: Any, base: Any, path: Path) -> None:
        if issubclass(base, dict):
            for key, item in list(base.items(value)):
                base.__setitem__(stand_in, key if is_value(key) else self._key(key), self.of(item, (*path, Item(key))))
            if base is collections.defaultdict:
                base.__init__(stand_in, self.of(value.default_factory, (*path, "default_factory")))
        elif base is set:
            base.update(stand_in, map(self._key, base.__iter__(value)))
        else:
            items = [self.of(item, (*path, Item(n))) for n, item in enumerate(list(base.__iter__(value)))]
            base.__init__(stand_in, items, *([value.maxlen] if base is collections.deque else []))

    def _key(self, key: Any) -> Any:
        """Return the key to use in tracing's copy of a dict or set: a proxy for a class or module, else the key itself.

        Classes and modules are the only objects that are commonly keys. The run-time guard compares keys by identity.
        """
        return self.of(key, (Origin(key),)) if isinstance(key, (type, nn.Module)) else key


def _compute_and_keep(compute: Callable[[Any], Any], name: str, owner: Any) -> Any:
    setattr(owner, name, result := compute(owner))
    return result


def current_line() -> SourceLine | None:
    """Return the file and line of the innermost user code that is being traced on the current stack, or None."""
    frame: types.FrameType | None = sys._getframe(1)
    while frame and not (is_sandboxed(frame) and is_user_file(frame.f_code.co_filename)):
        frame = frame.f_back
    return frame and SourceLine(frame.f_code.co_filename, frame.f_lineno)


def _contents(container: Any) -> Any:
    if isinstance(container, numpy.ndarray):
        return container.tobytes()
    if isinstance(container, dict):
        return [*dict.keys(container), *dict.values(container)]
    base: Any = next(base for base in CONTAINERS if isinstance(container, base))
    return list(base.__iter__(container))


def _is_same(now: Any, before: Any) -> bool:
    if isinstance(now, bytes):
        return now == before
    return len(now) == len(before) and all(a is b for a, b in zip(now, before, strict=True))
