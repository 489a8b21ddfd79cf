"""Write a guard's source lines: a variable for each path, and a test of the value that each path leads to."""

from __future__ import annotations

import collections
import dis
import functools
import keyword
import types
from collections.abc import Iterator
from typing import Any

import numpy
import torch
from torch import nn

from moe_compiler.lowering.capture import substitutes
from moe_compiler.lowering.capture.forwards import unfused
from moe_compiler.lowering.capture.library import Treatment, is_tracers_wrapper, is_user_file, is_value, treatment_of
from moe_compiler.lowering.capture.mirror import CONTAINERS, can_mirror, member_of
from moe_compiler.lowering.capture.sandbox import MAX_ITEMS
from moe_compiler.lowering.capture.skipped import is_process_group
from moe_compiler.lowering.decline import Impure, SourceLine
from moe_compiler.lowering.guards.settings import SETTING_TYPES
from moe_compiler.lowering.marks import FUSED_MARK
from moe_compiler.lowering.paths import ABSENT, REGISTRIES, Item, Origin, Path, dotted


class GuardWriter:
    """Collects the lines and the globals of a guard, which tests that values are as they were during the analysis."""

    def __init__(self, module: nn.Module, weights: set[Path]) -> None:
        """Create an empty builder of the source of a guard: the function that checks that fusion is valid for a call.

        `test` skips the expert weights at the paths in `weights`, which get their own tests after all others.
        """
        self.module, self.weights = module, weights
        self.lines: dict[str, None] = {}
        self.namespace: dict[str, Any] = {"torch": torch, "is_traced": is_tracers_wrapper}
        self.aliases: dict[Path, Path] = {}
        self.variables: dict[Path, str] = {(): "module"}
        self.logs: frozenset[int] = frozenset()  # the ids of lists and dicts whose items the code never sees
        self.settings: list[Path] = []  # the numbers and strings that are tested
        self._values: dict[Path, Any] = {(): module}
        self._constants: dict[int | tuple[str, ...], str] = {}
        self._tested: set[Path] = set()
        self._first_paths: dict[int, Path] = {}

    def require(self, condition: str) -> None:
        """Add a line to the generated guard function that rejects the call (returns None) unless `condition` holds."""
        self.forbid(f"not ({condition})")

    def forbid(self, condition: str) -> None:
        """Add a line to the generated guard function that rejects the call (returns None) if `condition` holds."""
        self.lines[f"if {condition}: return None"] = None

    def constant(self, value: Any) -> str:
        """Return source text for a value: a literal, or the name of a new or existing global of the guard."""
        if type(value) in (type(None), bool, int, str):
            return repr(value)
        # Equal lists of keys share a name, so that the lines of alike experts are equal too, and can become a loop.
        is_keys = type(value) is tuple and all(type(each) is str for each in value)
        name = self._constants.setdefault(value if is_keys else id(value), f"c{len(self._constants)}")
        self.namespace[name] = value
        return name

    def lookup(self, path: Path) -> Any:
        """Follow a chain of attribute and item lookups, and return the value at its end, or `ABSENT` if there is none.

        Results are cached. A class's member is returned as it is stored, unbound.
        """
        if path not in self._values:
            owner, step = self.lookup(path[:-1]), path[-1]
            try:
                if isinstance(step, Origin):
                    value = step.value
                elif isinstance(step, Item):
                    value = owner[step.key] if not isinstance(owner, dict) or step.key in owner else ABSENT
                else:
                    value = member_of(owner, step) if isinstance(owner, type) else getattr(owner, step)
            except (AttributeError, LookupError, ValueError):
                value = ABSENT
            self._values[path] = value
        return self._values[path]

    def variable(self, path: Path) -> str:
        """Return the generated guard's variable for the value that a chain of attribute and item lookups leads to.

        On first use, add the source lines that make those lookups.
        """
        if path not in self.variables:
            step = path[-1]
            if isinstance(step, Origin):
                return self.constant(step.value) if step.argument is None else f"a{step.argument}"
            owner = self.variable(path[:-1])
            if step == "__func__" and type(self.lookup(path[:-1])) is staticmethod:
                return owner
            if step in REGISTRIES and (*path[:-1], "__dict__") in self.variables:  # a module's attributes are slow
                owner, step = self.variables[(*path[:-1], "__dict__")], Item(step)
            name = self.variables[path] = f"v{len(self.variables)}"
            value = f"{owner}[{self.constant(step.key)}]" if isinstance(step, Item) else _attribute(owner, step)
            self.lines[f"{name} = {value}"] = None
        return self.variables[path]

    def equals(self, variable: str, value: Any) -> None:
        """Add a line to the generated guard function that checks that a variable still has the given value.

        A number must keep its type too, because a parameter may compare equal to the float that it replaces.
        """
        constant = self.constant(value)
        if type(value) in (int, float) and value == value:
            self.require(f"type({variable}) is {type(value).__name__} and {variable} == {constant}")
        elif isinstance(value, (str, bytes, complex, range, slice, frozenset, tuple, torch.device, numpy.generic)):
            self.require(f"{variable} == {constant}")
        else:
            self.require(f"{variable} is {constant}")

    def test(self, path: Path) -> None:
        """Add run-time guard lines to check that the attribute, item or global at `path` is unchanged, or still absent.

        For a tensor, only the dtype and shape are checked. Raises `Impure`, a refusal to fuse, if the value is not
        known to be free of side effects.
        """
        if path in self._tested or path in self.weights:
            return
        self._tested.add(path)
        value, owner = self.lookup(path), self.lookup(path[:-1]) if path else None
        if isinstance(owner, type) and isinstance(name := path[-1], str):
            self.member(owner, name)
            if value is ABSENT or vars(owner).get(name) is not value:
                return  # an inherited member is tested in full on the class that defines it
        if value is ABSENT:
            return self._absent(path)
        first = self.aliases.get(path)
        if first is None and _has_identity(value):
            first = self._first_paths.setdefault(id(value), path)
        if first is not None and first != path:
            self.require(f"{self.variable(path)} is {self.variable(first)}")
            return self.test(first)
        self._test_value(path, value)

    def member(self, cls: type, name: str) -> None:
        """Add run-time guard lines to check that `cls` has the same member `name`, or `rewrite`'s override of it."""
        owners = {self.constant(cls): member_of(cls, name)}
        if cls is unfused(type(self.module)):  # the block's class is, or will be, a subclass of it
            owners["type(module)"] = member_of(type(self.module), name)
        for owner, value in owners.items():
            found = _attribute(owner, name)
            if value is ABSENT:
                self.forbid(f"hasattr({owner}, {name!r})")
            elif is_value(value):
                self.equals(found, value)
            elif type(value) is classmethod:
                self.require(f"{found}.__func__ is {self.constant(value.__func__)}")
            else:
                same = f"{found} is {self.constant(value.__func__ if type(value) is staticmethod else value)}"
                # Dynamo gives an autograd function's members an identity of its own.
                other = "torch.compiler.is_dynamo_compiling()" if issubclass(cls, torch.autograd.Function) else ""
                is_ours = f"getattr({found}, {FUSED_MARK!r}, None) is {found}"  # as the function `is_ours` tests it
                self.require(f"{same} or {other or f'{is_ours} or is_traced({found})'}")

    def _absent(self, path: Path) -> None:
        step = path[-1]
        if isinstance(step, Item):
            self.forbid(f"{self.constant(step.key)} in {self.variable(path[:-1])}")
        elif step != "cell_contents":
            self.forbid(f"hasattr({self.variable(path[:-1])}, {step!r})")

    def _test_value(self, path: Path, value: Any) -> None:
        name = self.variable(path)
        if isinstance(value, torch.Tensor):
            self.require(f"{name}.dtype == {value.dtype} and {name}.shape == {tuple(value.shape)}")
        elif _is_constant(value):
            self.equals(name, value)
            if isinstance(value, SETTING_TYPES):
                self.settings.append(path)
        elif not path:
            self.require(f"isinstance(module, {self.constant(unfused(type(value)))})")
        elif type(value) in CONTAINERS or (not isinstance(value, type) and can_mirror(type(value))):
            self.require(f"type({name}) is {self.constant(type(value))}")
            self._test_items(path, value)
        elif parts := _parts_of(value):
            if type(value) not in (staticmethod, classmethod, property):
                self.require(f"isinstance({name}, {self.constant(type(value))})")
            for part in parts:
                self.test((*path, part))
        elif isinstance(value, types.FunctionType) and treatment_of(value) is Treatment.FOLLOW:
            self._test_function(path, value)
        elif treatment_of(value) in (Treatment.TRUST, Treatment.ASK) and not _is_stateful(value):
            if name != self.constant(value):
                self.require(f"{name} is {self.constant(value)} or is_traced({name})")
        else:
            raise Impure(f"it uses `{_label(path, value)}`, which is not known to be pure")

    def _test_items(self, path: Path, value: Any) -> None:
        name = self.variable(path)
        if not isinstance(value, CONTAINERS) or id(value) in self.logs:
            return
        if len(value) > MAX_ITEMS:
            raise Impure(f"it uses `{dotted(path)}`, which has more than {MAX_ITEMS:,} items")
        if isinstance(value, set):
            return self.require(f"{name} == {self.constant(set(value))}")
        keys = tuple(value) if isinstance(value, dict) else range(len(value))
        self.require(
            f"tuple({name}) == {self.constant(keys)}" if isinstance(keys, tuple) else f"len({name}) == {len(keys)}"
        )
        for key in keys:
            self.test((*path, Item(key)))
        if isinstance(value, collections.defaultdict):
            self.test((*path, "default_factory"))

    def _test_function(self, path: Path, function: types.FunctionType) -> None:
        """Add run-time guard lines that check a function's identity or globals, code, closure, defaults and attributes.

        It is tested by its parts because each layer may have a closure of its own with the same code. Raises `Impure`,
        a refusal to fuse, if the function assigns a global or an enclosing function's variable.
        """
        name, code = self.variable(path), function.__code__
        for variable, line in _assigned_outside(code):
            raise Impure(f"each call changes `{variable}`, outside the module", line)
        if len(path) > 1 and isinstance(path[0], Origin) and path[0].argument is None:
            self.require(f"{name} is {self.constant(function)}")
        elif name != self.constant(function):
            self.require(f"{name}.__globals__ is {self.constant(function.__globals__)}")
        if is_user_file(code.co_filename) or not isinstance(path[0], Origin):
            self.require(f"{name}.__code__ is {self.constant(code)}")
        for index, variable in enumerate(code.co_freevars):
            if variable != "__class__":
                try:
                    self.test((*path, "__closure__", Item(index), "cell_contents"))
                except Impure as decline:
                    cell = f"{dotted(path)}.__closure__.{index}.cell_contents"
                    decline.reason = decline.reason.replace(cell, variable)
                    raise
        defaults = [part for part in ("__defaults__", "__kwdefaults__") if getattr(function, part)]
        for part in [*defaults, *(attribute for attribute in vars(function) if not attribute.startswith("_"))]:
            self.test((*path, part))


def _attribute(owner: str, name: Any) -> str:
    is_plain = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
    return f"{owner}.{name}" if is_plain else f"getattr({owner}, {name!r})"


def _is_constant(value: Any) -> bool:
    """Tell whether a guard need only test a value's equality or identity, and not its contents.

    What was read from a class or a Python module is tested separately.
    """
    if (isinstance(value, type) and can_mirror(value)) or is_process_group(value):
        return True
    return is_value(value) or isinstance(value, types.ModuleType) or substitutes.is_known(value)


def _has_identity(value: Any) -> bool:
    """Tell whether a value is a mutable container, function or plain object, whose aliasing a guard must check.

    Such a value could change, or refer back to itself. Classes and tuples do not count.
    """
    if isinstance(value, (type, tuple)):
        return False
    return isinstance(value, (*CONTAINERS, types.FunctionType)) or can_mirror(type(value))


def _parts_of(value: Any) -> tuple[str, ...]:
    """Return the names of the attributes that a wrapper, such as a bound method or a partial, consists of.

    Any other value gives an empty tuple.
    """
    if isinstance(value, types.MethodType):
        return "__self__", "__func__"
    if isinstance(value, types.BuiltinMethodType) and not isinstance(value.__self__, (types.ModuleType, type(None))):
        is_static = isinstance(value.__self__, type) and not can_mirror(value.__self__)
        return () if is_static else ("__self__", "__name__")
    if isinstance(value, types.FunctionType) and substitutes.compiled_from(value):
        return ("_torchdynamo_orig_callable",)
    parts: dict[type, tuple[str, ...]] = {
        staticmethod: ("__func__",),
        classmethod: ("__func__",),
        property: ("fget",),
        functools.partial: ("func", "args", "keywords"),
    }
    return parts.get(type(value), ())


def _is_stateful(value: Any) -> bool:
    return isinstance(value, numpy.ndarray) or substitutes.private_generator(value) is not None


def _label(path: Path, value: Any) -> str:
    return dotted(path).removeprefix("builtins.").removesuffix(".__self__") or type(value).__name__


def _assigned_outside(code: types.CodeType, free: set[str] | None = None) -> Iterator[tuple[str, SourceLine]]:
    """Yield each global or enclosing function's variable that the code assigns or deletes, with the line."""
    free = set(code.co_freevars) if free is None else free & set(code.co_freevars)
    lines = {offset: line for start, end, line in code.co_lines() for offset in range(start, end, 2)}
    for instruction in dis.get_instructions(code):
        action, _, scope = instruction.opname.partition("_")
        if action in ("STORE", "DELETE") and (scope == "GLOBAL" or (scope == "DEREF" and instruction.argval in free)):
            yield instruction.argval, SourceLine(code.co_filename, lines[instruction.offset] or code.co_firstlineno)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _assigned_outside(constant, free)
