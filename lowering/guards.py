"""Generate the function that checks, on each call, all that the probes took for granted.

It is straight-line Python, so it is quick in eager mode, and torch.compile turns it into guards of its own.
"""

from __future__ import annotations

import inspect
import keyword
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from moe_compiler.lowering import adapters
from moe_compiler.lowering.capture import trace as targets
from moe_compiler.lowering.capture.forwards import TRANSFORMERS_IMPLEMENTATIONS, is_adapter, picks_implementation
from moe_compiler.lowering.capture.recorder import is_user_file
from moe_compiler.lowering.capture.shadow import has_state
from moe_compiler.lowering.capture.surroundings import Surroundings
from moe_compiler.lowering.capture.trace import facts
from moe_compiler.lowering.decline import Decline, SourceLine
from moe_compiler.lowering.example import CONSTANTS, Example
from moe_compiler.lowering.paths import REGISTRIES, Item, Path, dotted, resolve
from moe_compiler.lowering.region import Region
from moe_compiler.lowering.verify import Verified

PLAIN_TENSORS = (nn.Parameter, torch.Tensor, FakeTensor, FunctionalTensor)  # the last two while exporting
_ABSENT = object()
STORE = "fused_weights"

# (module, argument values, keywords) -> the experts' weights, [] if a store has them, or None if it does not fit
Guard = Callable[[nn.Module, tuple[Any, ...], tuple[str, ...]], list[torch.Tensor] | None]


def guard_source(module: nn.Module, example: Example, verified: Verified, block: Path) -> tuple[str, dict[str, Any]]:
    """The source of `guard`, and its globals. Declines if the module is in a state that cannot be fused.

    `block` leads to the module that has a `STORE` in place of its weights, if they have been quantised or sharded.
    """
    writer = _Writer(module, set(verified.fusion.tensors))
    writer.arguments(example, verified.max_tokens)
    for region in verified.regions:
        writer.calls(region, example.grad)
        writer.reads(region)
    writer.surroundings(example)
    if not verified.fusion.spec.shared:
        writer.lines[f"if {STORE!r} in {writer.variable((*block, '_modules'))}: return []"] = None
    weights = [writer.weight(path) for path in verified.fusion.tensors]
    for region in verified.regions:
        writer.aliases(region)
    body = "".join(f"        {line}\n" for line in writer.lines)
    source = (
        f"def guard(module, values, keywords):\n    try:\n{body}        return [{', '.join(weights)}]\n"
        "    except (AttributeError, LookupError, TypeError, ValueError):\n        return None\n"
    )
    return source, writer.namespace


class _Writer:
    def __init__(self, module: nn.Module, weights: set[Path]) -> None:
        self.module, self._surroundings, self._weights = module, Surroundings(module), weights
        self.lines: dict[str, None] = {}
        self.namespace: dict[str, Any] = {"torch": torch, "PLAIN_TENSORS": PLAIN_TENSORS, "hooks": nn.modules.module}
        self._variables: dict[Path, str] = {(): "module"}
        self._constants: dict[int, str] = {}
        self._guarded: set[tuple[Path, bool]] = set()

    def require(self, condition: str) -> None:
        self.forbid(f"not ({condition})")

    def forbid(self, condition: str) -> None:
        self.lines[f"if {condition}: return None"] = None

    def constant(self, value: Any) -> str:
        if type(value) in (type(None), bool, int, str):
            return repr(value)
        name = self._constants.setdefault(id(value), f"c{len(self._constants)}")
        self.namespace[name] = value
        return name

    def variable(self, path: Path) -> str:
        if path not in self._variables:
            owner, step = self.variable(path[:-1]), path[-1]
            name = self._variables[path] = f"v{len(self._variables)}"
            if isinstance(step, Item):
                self.lines[f"{name} = {owner}[{self.constant(step.key)}]"] = None
            elif step.isascii() and step.isidentifier() and not keyword.iskeyword(step):
                self.lines[f"{name} = {owner}.{step}"] = None
            else:
                self.lines[f"{name} = getattr({owner}, {step!r})"] = None
        return self._variables[path]

    def equals(self, variable: str, value: Any) -> None:
        is_number = type(value) not in (type(None), bool) and isinstance(value, CONSTANTS) and value == value
        self.require(f"{variable} {'==' if is_number else 'is'} {self.constant(value)}")

    def arguments(self, example: Example, max_tokens: int | None) -> None:
        names = [f"a{index}" for index in range(len(example.values))]
        self.lines[f"{', '.join(names)}, = values"] = None
        self.require(f"keywords == {example.keywords!r}")
        device_type, main = example.device.type, names[example.main]
        self.require(f"torch.is_autocast_enabled({device_type!r}) is {example.autocast is not None}")
        if example.autocast:
            self.require(f"torch.get_autocast_dtype({device_type!r}) == {example.autocast}")
        self.lines[f"device, grad = {main}.device, torch.is_grad_enabled()"] = None
        self.require(f"device.type in ({device_type!r}, 'meta')")
        for name, value in zip(names, example.values, strict=True):
            if not isinstance(value, torch.Tensor):
                self.equals(name, value)
                continue
            axes = example.token_axes(value)
            self.require(f"type({name}) in PLAIN_TENSORS and {name}.dtype == {value.dtype} and {name}.device == device")
            self.require(f"{name}.dim() == {value.dim()} and {name}.shape[{axes}:] == {tuple(value.shape[axes:])}")
        if max_tokens:
            self.require(f"{main}.numel() <= {max_tokens * example.values[example.main].shape[-1]}")

    def calls(self, region: Region, grad: bool) -> None:
        """The modules whose forward is inlined must be as they were, with nothing that a call would trigger."""
        for call in sorted(region.inlined, key=lambda call: facts(call.marker).index if call.marker else 0):
            if call.function:
                continue
            module, name = resolve(self.module, call.path), self.variable(call.path)
            label = f"`{dotted(call.path)}`" if call.path else "it"
            source = facts(call.marker).source if call.marker else None
            if picks_implementation(type(module)):
                if (chosen := module.config._experts_implementation) not in TRANSFORMERS_IMPLEMENTATIONS:
                    raise Decline(f"{label} runs its experts with the implementation {chosen!r}", source)
                self.require(f"{name}.config._experts_implementation in {TRANSFORMERS_IMPLEMENTATIONS!r}")
            if is_adapter(type(module)):
                self.require(
                    f"{self.constant(adapters.state_of)}({name}) == {self.constant(adapters.state_of(module))}"
                )
            if not call.path:
                continue
            if module._forward_hooks or module._forward_pre_hooks or (grad and _has_backward_hooks(module)):
                raise Decline(f"{label} has hooks, which a fused block would not fire", source)
            if "forward" in vars(module) or type(module).__call__ is not nn.Module.__call__:
                raise Decline(f"the call of {label} is wrapped, as it is for offloading", source)
            if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
                raise Decline("global module hooks are registered, which a fused block would not fire", source)
            self.forbid("hooks._global_forward_hooks or hooks._global_forward_pre_hooks")
            self.forbid(f"{name}._forward_hooks or {name}._forward_pre_hooks or 'forward' in {name}.__dict__")
            self.forbid("grad and (hooks._global_backward_hooks or hooks._global_backward_pre_hooks)")
            self.forbid(f"grad and ({name}._backward_hooks or {name}._backward_pre_hooks)")
            self.value(call.path, module, strict=True)
            self.require(f"{self.constant(type(module))}.forward is {self.constant(type(module).forward)}")

    def reads(self, region: Region) -> None:
        trace = region.trace
        assignments = {facts(node).path: node for node in trace.graph.nodes if node.target is targets.assignment}
        folded = [call.path for call in trace.calls if call not in region.inlined and not call.function]
        watched = {read.path for read in trace.reads if read.by in region.inlined}
        for path in trace.changes:
            if path in watched or not any(path[: len(prefix)] == prefix for prefix in folded):
                raise Decline(f"each call changes `{dotted(path)}`", self._line_of(path))
        for read in sorted(trace.reads, key=lambda read: repr(read.path)):
            strict = read.by in region.inlined
            if read.written_by or (read.path, strict) in self._guarded or read.path in self._weights:
                continue
            if assignment := assignments.get(read.path):
                if strict and not isinstance(
                    getattr(resolve(self.module, read.path[:-1]), str(read.path[-1]), None), torch.Tensor
                ):
                    raise Decline(f"each call changes `{dotted(read.path)}`", facts(assignment).source)
            elif read.path not in trace.changes:
                self._guarded.add((read.path, strict))
                self.attribute(read.path, strict)

    def aliases(self, region: Region) -> None:
        for path, first in region.trace.aliases.items():
            if path in self._variables:
                self.require(f"{self.variable(path)} is {self.variable(first)}")

    def _line_of(self, path: Path) -> SourceLine | None:
        return self._surroundings.line_of(next(step for step in reversed(path) if isinstance(step, str)))

    def attribute(self, path: Path, strict: bool) -> None:
        """A module that stays a call is free to change, except in ways that could alter the form of its result."""
        owner, name = resolve(self.module, path[:-1]), path[-1]
        if isinstance(name, Item):
            return self.value(path, owner[name.key], strict)
        member = inspect.getattr_static(type(owner), name, _ABSENT)
        if name not in vars(owner) and hasattr(member, "__get__"):  # a method or a property, whose own reads are logged
            function = getattr(member, "fget", member)
            if (
                strict
                and isinstance(member, types.FunctionType)
                and is_user_file(function.__code__.co_filename)
                and name != "forward"
            ):
                self.require(f"{name!r} not in {self.variable(path[:-1])}.__dict__")
                self.require(f"getattr(type({self.variable(path[:-1])}), {name!r}) is {self.constant(member)}")
        elif hasattr(owner, name):
            if name not in REGISTRIES or strict:
                self.value(path, getattr(owner, name), strict)
        elif strict:
            self.require(f"not hasattr({self.variable(path[:-1])}, {name!r})")

    def value(self, path: Path, value: Any, strict: bool) -> None:
        if isinstance(value, torch.Tensor):
            if path not in self._weights:
                name = self.variable(path)
                shape = f" and {name}.shape == {tuple(value.shape)}" if strict else ""
                self.require(f"{name}.dtype == {value.dtype}{shape}")
        elif not strict:
            if isinstance(value, (int, str)):
                self.equals(self.variable(path), value)
        elif has_state(value):
            self.require(f"type({self.variable(path)}) is {self.constant(type(value))}")
        elif isinstance(value, types.MethodType):
            self.value((*path, "__func__"), value.__func__, strict)
        elif isinstance(value, (list, tuple, dict)):
            self.require(f"len({self.variable(path)}) == {len(value)}")
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                self.value((*path, Item(key)), item, strict)
        elif isinstance(value, set):
            self.require(f"{self.variable(path)} == {self.constant(set(value))}")
        else:
            self.equals(self.variable(path), value)

    def surroundings(self, example: Example) -> None:
        if self._surroundings.mentions("is_grad_enabled"):
            self.require(f"grad is {example.grad}")
        for namespace, name in self._surroundings.globals.values():
            if isinstance(namespace[name], CONSTANTS) and not name.startswith("__"):
                self.equals(f"{self.constant(namespace)}[{name!r}]", namespace[name])

    def weight(self, path: Path) -> str:
        tensor, name = resolve(self.module, path), self.variable(path)
        check_plain(self.module, path)
        self.require(f"{name}.dtype == {tensor.dtype} and {name}.shape == {tuple(tensor.shape)}")
        self.require(
            f"type({name}) in PLAIN_TENSORS and {name}.stride() == {tensor.stride()} and {name}.device == device"
        )
        return name


def _has_backward_hooks(module: nn.Module) -> bool:
    everywhere = nn.modules.module._global_backward_hooks or nn.modules.module._global_backward_pre_hooks
    return bool(everywhere or module._backward_hooks or module._backward_pre_hooks)


def check_plain(module: nn.Module, path: Path) -> None:
    """A subclass may be packed or sharded, so that its bytes are not the matrix that it stands for."""
    if (kind := type(resolve(module, path))) not in PLAIN_TENSORS:
        raise Decline(f"`{dotted(path)}` is a {kind.__name__}, and not a plain tensor")
