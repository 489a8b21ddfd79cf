"""Implements `torch.compile(model, backend="moe_compiler")`, which rewrites the model and then runs Inductor.

A backend is called too late to rewrite the model: by then Dynamo has broken the graph at the expert loop. But a backend
is imported just before `torch.compile` calls the private `torch._dynamo.optimize`, so importing this module wraps that
function. Other backends pass straight through.
"""

from __future__ import annotations

import functools
import inspect
import types
import warnings
from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakSet, WeakValueDictionary

import torch
import torch._dynamo
from torch import nn

from .api import find_blocks, install_blocks, lower
from .calls.keys import STATE
from .calls.state import State
from .findings import Findings
from .lowering.capture import is_analysing

NAME = "moe_compiler"

_states: WeakValueDictionary[type, State] = WeakValueDictionary()  # so that layers compiled one by one share a graph


def compile_graph(
    graph: torch.fx.GraphModule, inputs: list[Any], mode: Any = None, options: Any = None, **others: Any
) -> Any:
    """Fuse the expert loops that Dynamo captured whole in a graph, and compile the graph with Inductor.

    This is the backend's registered entry point. It is called only if `torch.compile` bypassed our wrapper of
    `torch._dynamo.optimize`, so it warns.
    """
    warnings.warn(
        "moe-compiler did not see this model before Dynamo did, so it fuses only loops that Dynamo captured whole. "
        "Call moe_compiler.rewrite(model) before compiling.",
        stacklevel=2,
    )
    return _inductor(None, mode, options, **others)(lower(graph, inputs), inputs)


def _inductor(dynamic: bool | None, mode: Any = None, options: Any = None, **others: Any) -> Any:
    """Return the Inductor backend, with all settings that `torch.compile` has passed to ours, such as `name`."""
    return torch._TorchCompileInductorWrapper(mode, options, dynamic, **others)


def _wrap(optimize: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `torch._dynamo.optimize` so that, for our backend, it rewrites its target and compiles it with Inductor."""

    @functools.wraps(optimize)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        backend = kwargs.get("backend")
        if backend is None or getattr(backend, "compiler_fn", None) is not compile_graph or kwargs.get("disable"):
            return optimize(*args, **kwargs)
        context = optimize(*args, **kwargs | {"backend": _inductor(backend.dynamic, **backend.kwargs)})
        return functools.partial(_compile, context)

    return wrapper


def _compile(context: Callable[[Any], Any], target: Any) -> Any:
    """Rewrite the modules that a `torch.compile` target uses, and return the target wrapped by Dynamo's `context`.

    If the target is a function, its modules are rewritten when it is called.
    """
    if inspect.isclass(target):
        raise TypeError("the moe_compiler backend rewrites modules: compile an instance, and not its class")
    owner = getattr(target, "__self__", target)
    if isinstance(owner, nn.Module):
        is_forward = isinstance(target, types.MethodType) and target.__func__ is type(owner).forward
        _rewrite(owner)
        return context(owner.forward if is_forward else target)

    compiled, seen = context(target), WeakSet[nn.Module]()

    @functools.wraps(compiled)
    def call(*args: Any, **kwargs: Any) -> Any:
        """Rewrite any new modules, then call the compiled function. Its modules are known only at call time."""
        if not torch.compiler.is_compiling() and not is_analysing():
            for module in _modules_among([*args, *kwargs.values(), *_named_by(target)]):
                if module not in seen:
                    seen.add(module)
                    _rewrite(module)
        return compiled(*args, **kwargs)

    return call


def _rewrite(model: nn.Module) -> None:
    findings = Findings([finding for finding in find_blocks(model, None) if not hasattr(finding.module, STATE)])
    install_blocks(model, findings, _states)
    if (report := findings.report()).declined:
        warnings.warn(f"moe-compiler: {report}", stacklevel=5)


def _named_by(function: Any) -> list[Any]:
    """Return the values that a function refers to: its closure, globals and defaults, or a partial's arguments."""
    if isinstance(function, functools.partial):
        return [function.func, *function.args, *function.keywords.values(), *_named_by(function.func)]
    if not isinstance(code := getattr(function := inspect.unwrap(function), "__code__", None), types.CodeType):
        return []
    cells = [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]
    return [*cells, *map(function.__globals__.get, code.co_names), *(function.__defaults__ or ())]


def _modules_among(values: Iterable[Any]) -> list[nn.Module]:
    owners = (value.__self__ if isinstance(value, types.MethodType) else value for value in values)
    return [owner for owner in owners if isinstance(owner, nn.Module)]


torch._dynamo.optimize = _wrap(torch._dynamo.optimize)
if NAME not in torch.compiler.list_backends():  # a checkout that is not installed has no entry point
    torch._dynamo.register_backend(compile_graph, NAME)
