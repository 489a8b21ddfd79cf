"""Decide how the analysis treats each function and class that a block's code can reach."""

from __future__ import annotations

import enum
import os
import re
import sys
import types
from typing import Any

import numpy
import torch

from moe_compiler.lowering import zero3

PACKAGE = __name__.partition(".")[0]
_OWN_FOLDERS = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,  # all of the analysis
)

# Types whose instances are immutable, and give no access to mutable state.
VALUES = (
    *(type(None), type(...), type(NotImplemented), bool, int, float, complex, str, bytes, range, slice, frozenset),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size, torch.finfo, torch.iinfo),
    *(numpy.generic, numpy.dtype, re.Pattern, types.CodeType, types.GenericAlias, types.UnionType),
)
_OPS = (torch._ops.OperatorBase, torch._ops.OpOverloadPacket, torch.library.CustomOpDef, numpy.ufunc)
_DESCRIPTORS = (
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType),
)


class Treatment(enum.Enum):
    """How the sandbox handles a function, class or object that the traced code reaches."""

    FOLLOW = enum.auto()  # Python code, which runs on stand-ins for all that it can reach
    TRUST = enum.auto()  # it works on its arguments alone, or is a torch op, which is recorded
    ASK = enum.auto()  # it reports some state: the guard asks again on each call
    SKIP = enum.auto()  # it may do anything, so it is not run, and code that uses it is never replaced


def _any_of(names: str) -> re.Pattern[str]:
    """Compile a pattern that matches the Python modules in a space-separated list, and all their submodules."""
    return re.compile(rf"({'|'.join(map(re.escape, names.split()))})(\.|$)")


_TRUSTED = _any_of(
    "builtins math cmath operator _operator itertools functools _functools collections _collections _collections_abc "
    "typing typing_extensions dataclasses contextlib re string enum abc numbers types bisect _bisect heapq _heapq "
    f"inspect copy numpy {PACKAGE} torch.nn.functional torch.functional torch._tensor torch._jit_internal "
    "torch._C._nn torch._C._linalg torch._C._special torch._C._fft torch.overrides torch.nn.parameter "
    "torch.amp.autocast_mode torch.cuda.amp.autocast_mode torch.cpu.amp.autocast_mode torch.autograd.grad_mode "
    "torch.return_types torch.utils._pytree torch.fx._pytree torch.fx.immutable_collections"
)
_SKIPPED = _any_of(
    "numpy.random numpy.lib.npyio numpy.lib._npyio_impl torch.distributed torch.cuda torch.serialization torch.jit "
    "torch._dynamo torch._logging torch.compiler torch.onnx torch.utils.tensorboard "
    "triton wandb mlflow tensorboardX tqdm loguru rich"
)
_SKIPPED_NAMES = {
    *("print", "open", "input", "breakpoint", "id", "hash", "exit", "quit", "help"),
    *("seterr", "set_printoptions", "fromfile", "currentframe", "stack_trace", "chdir"),
}
_TRUSTED_IN_TORCH = re.compile(
    r"is_tensor|is_storage|typename|sym_\w+|_check\w*|_assert|_set_grad_enabled|(is|get)_autocast_\w+"
)
_QUESTION = re.compile(r"_?(is|are|has|get)_\w+")


def is_user_file(file: str) -> bool:
    """Tell whether a source file lies outside both torch and this compiler's analysis."""
    return not file.startswith(_OWN_FOLDERS)


def is_value(value: object) -> bool:
    """Tell whether an object is an immutable value, such as a number, string or dtype, that tracing need not copy."""
    if isinstance(value, enum.Enum):
        return not any(isinstance(each, (types.FunctionType, property)) and not name.startswith("_")
                       for name, each in vars(type(value)).items())  # fmt: skip
    return isinstance(value, VALUES) or type(value) is object


def home_of(value: Any) -> str:
    """Return the name of the Python module that defines a function or class, or the class of any other object.

    A function's globals decide, because a wrapper may copy `__module__` but cannot copy those.
    """
    if isinstance(value, types.FunctionType):
        return value.__globals__.get("__name__") or ""
    if isinstance(value, types.BuiltinFunctionType):
        return value.__module__ or getattr(value.__self__, "__module__", "")
    cls = value if isinstance(value, type) else type(value)
    return "" if cls.__module__ == "builtins" and _has_python_code(cls) else cls.__module__ or ""


def _has_python_code(cls: type) -> bool:
    """Tell whether a class has a method in Python. If `exec` made it, it may still say that it is a builtin."""
    return any(isinstance(member, types.FunctionType) for base in cls.__mro__ for member in vars(base).values())


def treatment_of(value: Any) -> Treatment:
    """Return how tracing must handle a function or class that a block's code uses, or any other object by its class.

    `FOLLOW` traces into its Python code, `TRUST` calls it as it is, `ASK` calls it and rechecks the answer on each
    fused call, and `SKIP` does not run it.
    """
    home, name = home_of(value), getattr(value, "__name__", "") if is_routine_or_class(value) else ""
    package = home.partition(".")[0]
    if isinstance(value, (*_OPS, *_DESCRIPTORS)) or value is sys.exit or zero3.is_linear(value):
        return Treatment.TRUST
    if isinstance(value, type):
        if issubclass(value, (BaseException, enum.Enum, torch.Tensor, *VALUES, *_OPS, torch.Generator, torch.SymInt)):
            return Treatment.TRUST
        if value in (torch.nn.Module, torch.nn.Parameter, torch.SymFloat, torch.SymBool):
            return Treatment.TRUST
    elif package == "torch" and name:
        if getattr(torch._C._VariableFunctions, name, None) is value or _TRUSTED_IN_TORCH.fullmatch(name):
            return Treatment.TRUST
        if _QUESTION.fullmatch(name) and (_SKIPPED.match(home) or home in ("torch", "torch._C", "torch._jit_internal")):
            return Treatment.ASK
    if home.endswith("amp.autocast_mode") and _wraps_users_code(value):
        return Treatment.FOLLOW  # a decorator such as `custom_fwd`, whose function must run in the sandbox too
    if _TRUSTED.match(home) and not (package == "numpy" and _SKIPPED.match(home)):
        is_stateful = not name and package not in (
            "typing",
            "typing_extensions",
            "torch",
            "operator",
            "numpy",
            "dataclasses",
        )
        return Treatment.SKIP if name in _SKIPPED_NAMES or is_stateful else Treatment.TRUST
    if value is os.getenv:
        return Treatment.ASK
    if _SKIPPED.match(home) or package in sys.stdlib_module_names - {"argparse", "test", "code"}:
        return Treatment.SKIP
    return Treatment.SKIP if isinstance(value, types.BuiltinFunctionType) else Treatment.FOLLOW


def _wraps_users_code(value: Any) -> bool:
    inner = vars(value).get("__wrapped__") if isinstance(value, types.FunctionType) else None
    return isinstance(inner, types.FunctionType) and is_user_file(inner.__code__.co_filename)


def is_routine_or_class(value: object) -> bool:
    return isinstance(value, (types.FunctionType, types.BuiltinFunctionType, type))


def is_patched(value: object) -> bool:
    """Tell whether a member of torch has been replaced by a callable that is defined outside torch."""
    if isinstance(value, (staticmethod, property)):
        value = value.fget if isinstance(value, property) else value.__func__
    return (
        callable(value)
        and not isinstance(value, _DESCRIPTORS)
        and home_of(value).partition(".")[0] not in ("torch", "")
    )


def is_tracers_wrapper(value: object) -> bool:
    """Tell whether a function is a wrapper that FX or `torch.export` installs while it traces.

    They wrap `Module.__call__` and some of `math`, without changing the results.
    """
    return isinstance(value, types.FunctionType) and home_of(value).startswith(("torch.fx.", "torch._export."))


def aliases_in_torch(name: str) -> list[tuple[Any, str]]:
    """List the (owner, name) pairs in torch that the `torch.nn.functional` function `name` may delegate to."""
    owners = (torch, torch._C._nn, torch.Tensor)
    return [(owner, each) for owner in owners for each in (name, f"{name}_") if hasattr(owner, each)]
