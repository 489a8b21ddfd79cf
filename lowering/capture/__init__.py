"""Record one run of a module as an FX graph. Needs no weights, fires no hook and changes nothing."""

from __future__ import annotations

import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.utils._python_dispatch import _disable_current_modes

from moe_compiler.lowering.capture.forwards import traced_forward
from moe_compiler.lowering.capture.ghost import Ghost, GhostMode, stand_in
from moe_compiler.lowering.capture.recorder import Override, Recorder, bookkeeping, is_user_file
from moe_compiler.lowering.capture.shadow import Shadows
from moe_compiler.lowering.capture.surroundings import Surroundings
from moe_compiler.lowering.capture.trace import Place, Trace
from moe_compiler.lowering.decline import CannotRun, Decline, SourceLine
from moe_compiler.lowering.example import Example
from moe_compiler.lowering.paths import Item, Path

Observer = Callable[[Path, tuple[Any, ...], dict[str, Any]], None]

_analysing = ContextVar("analysing", default=False)
_one_at_a_time = threading.RLock()  # a trace borrows the global random state, and `len` in the user's modules


def capture(
    module: nn.Module,
    example: Example,
    overrides: Mapping[Place, Override] | None = None,
    observer: Observer | None = None,
) -> Trace:
    """`overrides` force the values at given places. `observer` sees the arguments of every module call."""
    device = example.device
    ghosts = GhostMode(expects_router=all(tensor.is_floating_point() for tensor in example.tensors))
    recorder = Recorder(ghosts, device, overrides or {}, example.grad)

    def ghost_of_stored(tensor: torch.Tensor, path: Path) -> Ghost:
        with bookkeeping():
            ghost = Ghost(stand_in(tensor), device if tensor.is_meta else tensor.device)
        recorder.add_stored(ghost, path)
        return ghost

    def call(child: nn.Module, path: Path, args: Any, kwargs: Any) -> Any:
        if observer:
            with bookkeeping():
                observer(path, args, kwargs)
        return recorder.call_module(path, traced_forward(type(child)).__get__(child), args, kwargs)

    surroundings = Surroundings(module)
    shadows = Shadows(ghost_of_stored, call, recorder.add_assignment, lambda: recorder.call)
    with isolated(example), surroundings.unchanged(), surroundings.with_len(recorder.length), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they would be about our made-up inputs
        recorder.outermost_frame = sys._getframe()
        values = [
            recorder.add_input(Ghost(stand_in(value, keep_values=True), device) if torch.is_tensor(value) else value)
            if example.is_traced(value)
            else shadows.of(value, ("arguments", Item(index)))
            for index, value in enumerate(example.values)
        ]
        inputs = list(recorder.graph.nodes)
        args, kwargs = replace(example, values=tuple(values)).call_arguments()
        root = shadows.of(module)
        try:
            with recorder.following_autograd_functions(), ghosts, recorder:
                recorder.add_output(traced_forward(type(module))(root, *args, **kwargs))
        except Decline as decline:
            raise Decline(decline.reason, decline.source or _last_user_line(decline)) from None
        except Exception as error:
            summary = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:160]}"
            raise CannotRun(f"it raised {summary}", _last_user_line(error)) from error
        finally:
            recorder.outermost_frame = None
    return Trace(
        recorder.graph,
        recorder.call,
        recorder.calls,
        inputs,
        shadows.reads,
        shadows.changes(),
        shadows.aliases,
        recorder.creators,
        recorder.gradient_questions,
    )


@contextmanager
def isolated(example: Example) -> Iterator[None]:
    """Run under the example's grad mode and autocast, on a fixed random state that is then put back."""
    device = example.device
    stance = torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()
    with (
        _one_at_a_time,
        stance,
        _disable_current_modes(),
        mock.patch.object(parametrize, "_cache_enabled", 0),  # its cache is global, and would keep ghosts
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),
        torch.set_grad_enabled(example.grad),
        torch.autocast("cpu", enabled=False),
        torch.autocast(device.type, example.autocast, enabled=example.autocast is not None, cache_enabled=False),
    ):
        torch.default_generator.manual_seed(0)
        token = _analysing.set(True)
        try:
            yield
        finally:
            _analysing.reset(token)


def is_analysing() -> bool:
    return _analysing.get()


def _last_user_line(error: BaseException) -> SourceLine | None:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_user_file(frame.filename)]
    return SourceLine(frames[-1].filename, frames[-1].lineno or 0) if frames else None
