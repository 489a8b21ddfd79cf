"""Finds where in the traced code each graph node is made: its call stack, and the user's line."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

import numpy

from moe_compiler.lowering.capture.library import is_user_file
from moe_compiler.lowering.capture.sandbox import is_sandboxed
from moe_compiler.lowering.capture.trace import Call, Frame, Place, Tally
from moe_compiler.lowering.decline import SourceLine

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_PLAIN_NUMBERS = frozenset({int, float, numpy.int32, numpy.int64, numpy.float64})


@dataclass(eq=False, slots=True)
class _Site:
    """Stands for one call stack in the traced code. All experts pass through the same ones, so each is built once."""

    frames: tuple[Frame, ...]  # the outermost first
    source: SourceLine | None  # the innermost user line
    visits: int = 0
    inner: dict[tuple[int, int, bool], _Site] = field(default_factory=dict)  # by code, instruction and `is_direct`


class Stacks:
    """Reads the call stacks of sandboxed code during one trace, up to the frame `outermost`."""

    def __init__(self) -> None:
        self.outermost: FrameType | None = None
        self._top = _Site((), None)
        self._sites: dict[tuple[Frame, ...], _Site] = {}
        self._frames: dict[int, FrameType] = {}  # kept alive, so that no id of a frame or code is reused
        self._callers: dict[int, tuple[_Site, tuple[int, ...], bool]] = {}  # by a frame's id, since they stay the same

    def visit(self) -> tuple[Place, SourceLine | None, tuple[int, ...]]:
        """Return the place of a node that is made now, its user line, and an id for each call on its stack."""
        site, invocations = self._stack(sys._getframe(2))
        site.visits += 1
        return Place(site.frames, site.visits - 1), site.source, invocations

    def tally(self, by: Call, value: Any) -> Iterator[Tally]:
        """Yield a record of a plain number that the innermost sandboxed frame has counted, if that is the user's."""
        frame: FrameType | None = sys._getframe(1) if type(value) in _PLAIN_NUMBERS else None
        while frame and not is_sandboxed(frame):
            frame = frame.f_back
        if frame and is_user_file(frame.f_code.co_filename):
            yield Tally(by, frame.f_code, frame.f_lineno, _span(frame), value)

    def codes(self) -> list[CodeType]:
        """List the code of each frame that has made a node."""
        return list({id(frame.f_code): frame.f_code for frame in self._frames.values()}.values())

    def variables(self) -> Iterator[tuple[CodeType, str, float]]:
        """Yield the plain numbers that the frames' variables hold, alone or in a list, a tuple or a dict."""
        for frame in self._frames.values():
            for name, held in frame.f_locals.items():
                kind = type(held)
                items = dict.values(held) if issubclass(kind, dict) else held if kind in (list, tuple) else (held,)
                yield from ((frame.f_code, name, item) for item in items if type(item) in _PLAIN_NUMBERS)

    def _stack(self, frame: FrameType | None) -> tuple[_Site, tuple[int, ...]]:
        """Return the sandboxed frames from the outermost to `frame`, and their ids."""
        while frame and frame is not self.outermost and not is_sandboxed(frame):
            frame = frame.f_back
        if frame is None or frame is self.outermost:
            return self._top, ()
        code = frame.f_code
        if (callers := self._callers.get(id(frame))) is None:
            caller, self._frames[id(frame)] = frame.f_back, frame
            outer, invocations = self._stack(caller)
            callers = outer, (*invocations, id(frame)), bool(caller and is_sandboxed(caller))
            if not code.co_flags & _RESUMABLE:  # a generator may have another caller each time that it resumes
                self._callers[id(frame)] = callers
        outer, invocations, is_direct = callers
        key = (id(code), frame.f_lasti, is_direct)
        if key not in outer.inner:
            frames = (*outer.frames, Frame(id(code), frame.f_lineno, _span(frame), is_direct))
            source = SourceLine(code.co_filename, frame.f_lineno) if is_user_file(code.co_filename) else outer.source
            outer.inner[key] = self._sites.setdefault(frames, _Site(frames, source))
        return outer.inner[key], invocations


def _span(frame: FrameType) -> Any:
    """Return the source position of a frame's current instruction, which tells the calls on one line apart.

    `f_lasti` serves only on Python 3.10, since later versions move it when they specialise an instruction.
    """
    positions = _positions(frame.f_code)
    return positions[frame.f_lasti // 2] if positions else frame.f_lasti


@functools.lru_cache(maxsize=512)
def _positions(code: CodeType) -> list[Any]:
    return list(code.co_positions()) if sys.version_info >= (3, 11) else []
