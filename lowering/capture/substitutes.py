"""Substitutes that run in the sandbox in place of some builtins and library functions."""

from __future__ import annotations

import builtins
import contextlib
import functools
import linecache
import random
import re
import sys
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy
import torch

from moe_compiler.lowering import zero3
from moe_compiler.lowering.capture.fake import Fake, leaves
from moe_compiler.lowering.capture.library import (
    Treatment,
    aliases_in_torch,
    home_of,
    is_patched,
    is_value,
    treatment_of,
)
from moe_compiler.lowering.capture.scalars import IndexList, Scalar
from moe_compiler.lowering.capture.skipped import Skipped, SkippedGroup, original_of
from moe_compiler.lowering.capture.trace import Question, facts
from moe_compiler.lowering.paths import Origin
from moe_compiler.lowering.privates import outside

if TYPE_CHECKING:
    from moe_compiler.lowering.capture.sandbox import Sandbox

CACHED = type(functools.lru_cache(len))
_ANNOTATIONS = {"torch.autograd.profiler.record_function", "torch.cuda.nvtx.range"}
_MARKERS = {"torch.cuda.nvtx.range_push", "torch.cuda.nvtx.range_pop", "torch.cuda.nvtx.mark"}
_HIDING_FROM_DYNAMO = {"torch.compiler.disable", "torch._dynamo.decorators.disable"}
_EINOPS = {f"einops.einops.{name}" for name in ("rearrange", "repeat", "reduce")}
_KNOWN = {"einops.einops.einsum", "torch.utils.checkpoint.checkpoint"}
_KNOWN |= _ANNOTATIONS | _MARKERS | _HIDING_FROM_DYNAMO | _EINOPS
_INTEGERS = (torch.int16, torch.int32, torch.int64)
_OWN_CHECKPOINT_OPTIONS = ("use_reentrant", "preserve_rng_state", "determinism_check", "debug", "early_stop")


def full_name(value: Any) -> str:
    if not isinstance(value, (types.FunctionType, type)):
        return ""
    return f"{value.__module__}.{value.__qualname__}"


def is_known(value: Any) -> bool:
    """Tell whether a value is one of the few library functions that tracing handles without following their code.

    They are `record_function`, NVTX ranges and marks, `torch.utils.checkpoint.checkpoint`, `torch.compiler.disable`,
    and einops' `rearrange`, `repeat`, `reduce` and `einsum`.
    """
    return full_name(value) in _KNOWN and home_of(value).partition(".")[0] in ("torch", "einops", "contextlib")


def for_library(value: Any, sandbox: Sandbox) -> Any:
    """Return the function that tracing runs in place of a library function, or None if it needs no substitute.

    Profiler annotations do nothing, einops' reshapes become single torch calls, and checkpoint and `torch.compile`
    wrappers are bypassed. ZeRO-3's `F.linear` becomes torch's. A `torch.nn.functional` function whose torch op has been
    patched is not run. A TorchScript function runs as the Python that it was made from.
    """
    if isinstance(value, torch._C.ScriptFunction) and (source := getattr(value, "_torchdynamo_inline", None)):
        return functools.partial(_as_python, sandbox, source)
    if not isinstance(value, (types.FunctionType, type)):
        return None
    if zero3.is_linear(value):
        return torch._C._nn.linear
    if is_known(value):
        name = full_name(value)
        if name in _ANNOTATIONS or name in _MARKERS:
            return lambda *args, **kwargs: contextlib.nullcontext()
        if name in _HIDING_FROM_DYNAMO:
            return _unchanged
        if name in _EINOPS:  # as one torch call, it gets plain sizes, which its caches may keep
            return functools.partial(_as_one_call, value)
        return functools.partial(_without_checkpoint, sandbox) if name.endswith("checkpoint") else value
    if inner := compiled_from(value):
        return sandbox.function(inner)
    if home_of(value) == "torch.nn.functional":
        for owner, name in aliases_in_torch(value.__name__):
            sandbox.note_read((Origin(owner, owner.__name__), name))
            if is_patched(getattr(owner, name)) and owner is not torch.Tensor:
                sandbox.note_effect(f"`{owner.__name__}.{name}` has been replaced")
                return Skipped(value)
    return None


def compiled_from(function: Any) -> Any:
    """Return the callable behind a wrapper from `torch.compile` or `torch.compiler.disable`, or else a false value."""
    return home_of(function) == "torch._dynamo.eval_frame" and vars(function).get("_torchdynamo_orig_callable")


def _unchanged(fn: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Act as a decorator that does nothing, with or without arguments."""
    return _unchanged if fn is None else fn


def _as_python(sandbox: Sandbox, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call the Python source of a TorchScript function. The two may differ, so the calling code is never replaced."""
    sandbox.note_effect("it calls TorchScript")
    return sandbox.function(function)(*args, **kwargs)


def _as_one_call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a function through `__torch_function__`, so that tracing records it as a single torch call."""
    tensors = tuple(leaves(args, torch.Tensor))
    if not torch.overrides.has_torch_function(tensors):
        return function(*args, **kwargs)
    return torch.overrides.handle_torch_function(function, tensors, *args, **kwargs)


def _without_checkpoint(sandbox: Sandbox, /, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    sandbox.seen.checkpoints.append(sandbox.listener.call)
    return function(*args, **{name: value for name, value in kwargs.items() if name not in _OWN_CHECKPOINT_OPTIONS})


def uncached(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function so that it looks like an `lru_cache` of itself, but caches nothing."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    vars(call).update(__wrapped__=function, cache_clear=lambda: None)
    return call


def asking(function: Callable[..., Any], sandbox: Sandbox) -> Callable[..., Any]:
    """Wrap a query of global state, such as `os.getenv`, so that in tracing it really runs and its answer is logged.

    The fused block's guard repeats the query on each call, and requires the same answer.
    """

    def ask(*args: Any, **kwargs: Any) -> Any:
        given = [value for value in (*args, *kwargs.values()) if not isinstance(value, SkippedGroup)]
        if not all(is_value(value) and not isinstance(value, Skipped) for value in given):
            sandbox.note_effect(f"it asks `{function.__name__}` about an object")
        args, kwargs = tuple(map(original_of, args)), {name: original_of(each) for name, each in kwargs.items()}
        with outside():
            answer = function(*args, **kwargs)
        if function is torch.is_inference_mode_enabled:  # the analysis itself runs outside that mode
            answer = answer or sandbox.inference
        if not is_value(answer):
            sandbox.note_effect(f"it uses the result of `{function.__name__}`")
            return Skipped(answer)
        sandbox.seen.questions.append(Question(sandbox.listener.call, function, args, kwargs, answer))
        return answer

    return ask


class _Median(random.Random):
    """A random generator that always draws 0.5, so that a block which is sometimes skipped runs in the trace."""

    def random(self) -> float:
        return 0.5


def private_generator(value: Any) -> Any:
    """Return a new random number generator of the same kind as `value`, or None if `value` is not a generator."""
    if isinstance(value, random.Random):
        return _Median(0)
    if isinstance(value, numpy.random.RandomState):
        return numpy.random.RandomState(0)
    if isinstance(value, numpy.random.Generator):
        return numpy.random.default_rng(0)
    return torch.Generator() if isinstance(value, torch.Generator) else None


def statement_builtins(sandbox: Sandbox, real_globals: dict[str, Any]) -> dict[str, Any]:
    """Return a dict of `__import__` and `__build_class__` for traced code, whose imports give proxy modules."""

    def load(name: str, _: Any = None, __: Any = None, names: Any = (), level: int = 0) -> Any:
        with outside():
            module = builtins.__import__(name, real_globals, None, names, level)
        return sandbox.of(module, (Origin(module, module.__name__),))

    return {"__import__": load, "__build_class__": builtins.__build_class__}


def builtin(name: str, sandbox: Sandbox, frame: types.FrameType) -> Any:
    """Return the object that traced code in `frame` gets when it looks up the Python builtin `name`.

    `type` and `isinstance` are replaced so that fake values pass for real ones. `len`, `min`, `max`, `int` and `float`
    are replaced so that arithmetic on sizes stays in the graph. The plain results of `len` and `sum` are noted. Impure
    builtins, such as `print`, do nothing.
    """
    value = vars(builtins)[name]
    if value in (min, max) or (value in (int, float) and _is_only_called(name, frame)):
        return functools.partial(_on_sizes, value)
    if value is len:
        return functools.partial(_length, sandbox)
    if value is sum:
        return lambda *args, **kwargs: sandbox.listener.tally(sum(*args, **kwargs))
    if value is isinstance:
        return functools.partial(_is_instance, sandbox)
    if value is type:
        return _TypeBuiltin("type", (), {"sandbox": sandbox})
    if treatment_of(value) is Treatment.TRUST or is_value(value):
        return value
    return sandbox.read((Origin(builtins), name), value)


def _is_only_called(name: str, frame: types.FrameType) -> bool:
    """Tell whether a frame loads the builtin `name` only to call it.

    For any other use, as in `type(size) is int`, the builtin must stay the real class.
    """
    if sys.version_info >= (3, 11):  # the instruction that loads a global says so
        return bool(frame.f_code.co_code[frame.f_lasti + 1] & 1)
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
    return set(re.findall(rf"\b{name}\b(?!['\"])(.?)", line)) == {"("}


def _on_sizes(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `min`, `max`, `int` or `float`, and record the call in the FX graph if it is applied to traced sizes.

    An expert capacity that is computed this way then stays right at any number of tokens.
    """
    if function in (int, float) and len(args) == 1 and not kwargs:
        number = args[0]
        if isinstance(number, Fake) and number.backing.numel() == 1 and number.backing.dtype in _INTEGERS:
            number = number.item()
        if isinstance(number, Scalar):  # a count stays tracked too
            return number.listener.compute(function, number)
    sizes = [arg for arg in args if isinstance(arg, Scalar)]
    is_plain = not kwargs and all(isinstance(arg, Scalar) or type(arg) in (int, float) for arg in args)
    if not sizes or not is_plain or any(facts(size.origin).from_values for size in sizes):
        return function(*args, **kwargs)
    return sizes[0].listener.compute(function, *args)


def _length(sandbox: Sandbox, value: Any) -> Any:
    """Return `len(value)`, but for a fake tensor as `size(0)`, so that tracing records it and sees no constant."""
    return value.size(0) if isinstance(value, Fake) and value.backing.dim() else sandbox.listener.tally(len(value))


def _type_of(sandbox: Sandbox, value: Any) -> type:
    if isinstance(value, Scalar):
        return type(value.value)
    if not isinstance(value, (Fake, Skipped)):
        return list if type(value) is IndexList else type(value)
    if origin := sandbox.origin_of(value):
        sandbox.note_read((*origin[1], "__class__"))
        return type(origin[0])
    return torch.Tensor if isinstance(value, Fake) else object


def _is_instance(sandbox: Sandbox, value: Any, kinds: Any) -> bool:
    if isinstance(kinds, tuple):
        return any(_is_instance(sandbox, value, kind) for kind in kinds)
    if isinstance(kinds, Skipped):  # a class that is not run, such as DTensor
        kinds = original_of(kinds)
        return isinstance(kinds, type) and issubclass(_type_of(sandbox, value), kinds)
    if isinstance(value, (Scalar, Skipped)) or (isinstance(value, Fake) and kinds is not torch.Tensor):
        return issubclass(_type_of(sandbox, value), kinds)
    return isinstance(value, kinds)


class _TypeBuiltin(type):
    """The metaclass of the sandbox's `type`, which reports the real class of a fake tensor or a tracked number."""

    sandbox: Sandbox

    def __call__(cls, *args: Any) -> Any:
        return _type_of(cls.sandbox, args[0]) if len(args) == 1 else type(*args)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, type)

    def __getitem__(cls, item: Any) -> Any:
        return type[item]
