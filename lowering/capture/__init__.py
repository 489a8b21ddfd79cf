"""Record one execution of a module as an FX graph. This needs no weights, fires no hook and changes nothing."""

from __future__ import annotations

import dis
import gc
import sys
import threading
import traceback
import types
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from moe_compiler.lowering import privates
from moe_compiler.lowering.capture.fake import Argument, Fake, Op, attribute_watcher, leaves
from moe_compiler.lowering.capture.forwards import traced_forward
from moe_compiler.lowering.capture.idle import GuessedIdleCalls, IdleCalls
from moe_compiler.lowering.capture.library import is_patched, is_user_file
from moe_compiler.lowering.capture.mirror import Member
from moe_compiler.lowering.capture.recorder import Override, Recorder
from moe_compiler.lowering.capture.sandbox import Sandbox, Spy, is_sandboxed
from moe_compiler.lowering.capture.trace import Place, Trace, facts, module_call
from moe_compiler.lowering.decline import CannotRun, Decline, Raises, SourceLine
from moe_compiler.lowering.example import Example, Held
from moe_compiler.lowering.paths import Origin, Path, resolve

Observer = Callable[[Path, tuple[Any, ...], dict[str, Any]], None]

_OBJECTS_BETWEEN_COLLECTIONS = 500_000
MAX_FAILED_CHECKS = 8  # in one trace

_analysing = ContextVar("analysing", default=False)
one_at_a_time = threading.RLock()


def capture(
    module: nn.Module,
    example: Example,
    overrides: Mapping[Place, Override] | None = None,
    observer: Observer | None = None,
    spies: Mapping[Any, Spy] | None = None,
    idle: IdleCalls | None = None,
    names_writes: bool = False,
    inverted: Collection[Place] = (),
) -> Trace:
    """Run a module's example call on fake tensors, changing no real object, and return its trace as an FX graph.

    `overrides` overwrite given nodes' values, as to force the expert ids. `observer` sees each module call's arguments.
    `spies` run in place of the functions that are their keys. `idle` says which calls of experts without tokens may be
    skipped; without it that is guessed, and the trace is fit only for finding candidate loops. With `names_writes`, a
    tensor gets a new node after each item assignment. The tests of values at the places `inverted` get the opposite
    outcome. Raises `CannotRun` if the module's code raises an error.
    """
    with isolated(example), ExitStack() as undo:
        recorder = Recorder(example, overrides or {}, spies or {})
        recorder.observer, recorder.stacks.outermost = observer, sys._getframe()
        recorder.idle, recorder.names_writes = idle or GuessedIdleCalls(module), names_writes
        recorder.inverted = inverted
        call = prepare_call(module, example, recorder.sandbox, recorder.add_input)
        inputs = [node for node in recorder.graph.nodes if node.op == "placeholder"]
        undo.callback(attribute_watcher.reset, attribute_watcher.set(recorder.python_attribute))
        for name, method in vars(torch.Tensor).items():
            if isinstance(method, types.FunctionType) and is_patched(method):  # it must run in the sandbox too
                setattr(Fake, name, Member(recorder.sandbox, torch.Tensor, name))
                undo.callback(delattr, Fake, name)
        try:
            with recorder.fakes, recorder:
                recorder.finish(call())
        except Decline as decline:
            raise type(decline)(decline.reason, decline.source or _last_user_line(decline)) from None
        except (Exception, SystemExit) as error:
            kind = Raises if _is_deliberate(error, recorder) else CannotRun
            failure = kind(_describe(error, recorder), _last_user_line(error))
            failure.may_be_inputs = not (recorder.sandbox.seen.has_skipped or isinstance(error, NotImplementedError))
            traced = [facts(node) for node in recorder.graph.nodes]
            is_guessing = any(each.from_values or any(map(_is_a_guess, each.ops)) for each in traced)
            failure.is_certain = failure.may_be_inputs and error is recorder.refusal and not is_guessing
            if error is recorder.refusal and recorder.refused == "embedding":  # which takes ids of any shape
                failure.is_about_dtypes = all(user.target is module_call for node in inputs for user in node.users)
            failure.failed_check = _failed_check(error, recorder)
            failure.places = frozenset(each.place for each in traced)
            raise failure from error
        finally:
            recorder.stacks.outermost = None
    return Trace(recorder.graph, recorder.call, recorder.calls, inputs, recorder.sandbox.finish(), recorder.creators)


def capture_past_checks(module: nn.Module, example: Example, **options: Any) -> Trace:
    """Trace a module as `capture` does, but let its checks of tensors' values pass, since those values are made up.

    Such a trace shows where the experts run, and how they are called. No plan may be made from it.
    """
    failures: list[CannotRun] = []
    while True:
        checks = [each.failed_check for each in failures]
        try:
            return capture(module, example, inverted=checks, **options)
        except CannotRun as failure:
            if failure.failed_check is None:
                raise
            if failure.failed_check in checks or len(checks) == MAX_FAILED_CHECKS:
                raise failures[0] from failures[0].__cause__
            failures.append(failure)


def _is_a_guess(op: Op) -> bool:
    """Tell whether an op gives a shape or indices that follow from made-up values, on which a later op may fail."""
    has_indices = any(each.tensor.dtype == torch.int64 for each in leaves(op.result, Argument))
    return op.is_value_shaped or (has_indices and any(each.tensor.is_floating_point() for each in op.inputs))


def _failed_check(error: BaseException, recorder: Recorder) -> Place | None:
    """Return the last test of a tensor's values, if a function on its stack then raised the error on purpose."""
    test, frames = recorder.last_test, [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_on_purpose = _is_at_raise(frames[-1]) and not isinstance(error, NotImplementedError)
    raiser = next((id(frame.f_code) for frame in reversed(frames) if is_sandboxed(frame)), None)
    return test if test and is_on_purpose and any(frame.code == raiser for frame in test.site) else None


def _is_at_raise(frame: types.FrameType) -> bool:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] == "RAISE_VARARGS"


def prepare_call(
    module: nn.Module, example: Example, sandbox: Sandbox, traced: Callable[[Any], Any]
) -> Callable[[], Any]:
    """Return a function of no arguments that runs the example call on tracing proxies of the module and arguments.

    `traced` makes the proxy for each argument that is a tensor or a size.
    """
    root = sandbox.of(module)

    def stand_in(index: int, value: Any) -> Any:
        if isinstance(value, Held):
            return sandbox.read(value.path, resolve(module, value.path))
        return traced(value) if example.is_traced(index) else sandbox.read((Origin(value, argument=index),), value)

    values = tuple(stand_in(index, value) for index, value in enumerate(example.values))
    args, kwargs = replace(example, values=values).call_arguments()
    function = sandbox.function(example.function or traced_forward(type(module)))
    return lambda: function(*args, **kwargs) if example.function else function(root, *args, **kwargs)


@contextmanager
def isolated(example: Example) -> Iterator[None]:
    """Within this context, use the example call's grad mode and autocast, and suspend torch's other modes and Dynamo.

    The modes are thread-local. A lock lets only one thread analyse a block at a time.
    """
    device = example.device
    with (
        collecting_rarely(),
        privates.without_dynamo(),
        privates.without_modes(),
        privates.without_saved_tensor_hooks(),
        torch.inference_mode(False),
        torch.set_grad_enabled(example.grad),
        torch.autocast("cpu", enabled=False),
        torch.autocast(device.type, example.autocast, enabled=example.autocast is not None, cache_enabled=False),
    ):
        token = _analysing.set(True)
        try:
            yield
        finally:
            _analysing.reset(token)


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """Make Python's garbage collector run less often within this context, which one thread at a time may enter.

    A trace is many objects that all stay alive, and at the usual rate, scanning them takes 40% of the time.
    """
    with one_at_a_time:
        young, *older = gc.get_threshold()
        gc.set_threshold(young and max(young, _OBJECTS_BETWEEN_COLLECTIONS), *older)
        try:
            yield
        finally:
            gc.set_threshold(young, *older)


@contextmanager
def collecting_afterwards() -> Iterator[None]:
    """Collect garbage on leaving this context, which wraps an analysis in the middle of a model's call.

    An analysis leaves tracebacks in reference cycles. They hold each caller's frame, and so its tensors and their
    autograd graphs. A full collection would scan every object of torch and the model. So while all that the analysis
    made is still in the collector's two young generations, only those are collected.
    """
    before = _promotions()
    yield
    gc.collect(1 if _promotions() == before else 2)


def _promotions() -> int:
    """Count the garbage collections so far that have moved objects into the oldest generation."""
    return sum(generation["collections"] for generation in gc.get_stats()[1:])


def is_analysing() -> bool:
    """Tell whether the calling code is running inside an analysis, that is, within `isolated`."""
    return _analysing.get()


def _describe(error: BaseException, recorder: Recorder) -> str:
    """Return the reason for an error in a trace. One that may come from a skipped call's result is not the block's."""
    last_frame = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][-1]
    is_its_own = is_user_file(last_frame.f_code.co_filename) and _is_at_raise(last_frame)
    if recorder.sandbox.seen.has_skipped and not is_its_own:
        return "it cannot be followed past code that the analysis does not run, such as a C extension or a collective"
    return f"it raised {type(error).__name__}: {str(error).strip().partition(chr(10))[0][:160]}"


def _is_deliberate(error: BaseException, recorder: Recorder) -> bool:
    """Tell whether the user's code may have raised this error on purpose, as with `assert` or `raise`.

    An error from a torch call that refused its arguments is not deliberate.
    """
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if isinstance(error, (AssertionError, SystemExit)) or any(
        frame.f_code.co_name == "_check_with" for frame in frames
    ):
        return True
    if error is recorder.refusal:
        return False
    is_raised = is_user_file(frames[-1].f_code.co_filename) and _is_at_raise(frames[-1])
    # A call that was skipped may have been on the way to a `raise`, as one that formats the message is.
    return is_raised or recorder.sandbox.seen.has_skipped


def _last_user_line(error: BaseException) -> SourceLine | None:
    # `traceback.extract_tb` would look up `__loader__` in sandboxed globals, which counts as the traced code's doing.
    lines = [SourceLine(frame.f_code.co_filename, line or 0) for frame, line in traceback.walk_tb(error.__traceback__)]
    return next((line for line in reversed(lines) if is_user_file(line.file)), None)
