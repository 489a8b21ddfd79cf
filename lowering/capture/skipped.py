"""The stand-in for what the analysis will not run: a logger, a file, a collective, a C extension."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch

from moe_compiler.lowering import budget
from moe_compiler.lowering.capture.library import is_value


class Skipped(float):
    """A stand-in for something that the sandbox will not run, which accepts any use and does nothing.

    It only lets a trace go on to the experts: no plan is made from its results. It is the number 1, since torch's own
    functions take no other kind of placeholder.
    """

    def __new__(cls, original: Any = None) -> Skipped:
        skipped = super().__new__(cls, 1)
        vars(skipped)["original"] = original
        return skipped

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        budget.check_time()
        is_exchange = getattr(vars(self)["original"], "__name__", "") == "all_to_all_single" and len(args) > 1
        if is_exchange and args[0].shape == args[1].shape:  # as on one rank, so that tokens still reach the result
            args[0].copy_(args[1])
            return Skipped()
        return args[0].clone() if args and isinstance(args[0], torch.Tensor) else Skipped()

    def __getattr__(self, name: str) -> Any:
        original = vars(self)["original"]
        if name.startswith("__"):
            raise AttributeError(name)
        if name == "get" and (original is os.environ or isinstance(original, ContextVar)):
            return lambda *args: value if is_value(value := original.get(*args)) else Skipped()
        stored = getattr(original, "__dict__", {})
        return stored[name] if name in stored and is_value(stored[name]) else Skipped()

    def __getitem__(self, key: Any) -> Any:
        return os.environ[key] if vars(self)["original"] is os.environ else Skipped()

    def __contains__(self, key: Any) -> bool:
        return vars(self)["original"] is os.environ and key in os.environ

    def __setitem__(self, key: Any, value: Any) -> None: ...

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def __len__(self) -> int:
        return 0

    def __index__(self) -> int:
        return 1

    def __format__(self, specification: str) -> str:
        return "1"

    def __enter__(self) -> Skipped:
        return self

    def __exit__(self, *error: object) -> None: ...


class SkippedGroup(Skipped):
    """A stand-in for a process group, which answers only for its size and this process's rank.

    Those never change, so a guard need only test the group's identity. Any other use is noted as a side effect.
    """

    def __new__(cls, group: Any, note_effect: Callable[[str], None]) -> SkippedGroup:
        skipped = float.__new__(cls, 1)
        vars(skipped).update(original=group, note_effect=note_effect)
        return skipped

    def __getattr__(self, name: str) -> Any:
        if name in ("size", "rank"):
            answer = getattr(vars(self)["original"], name)()
            return lambda: answer
        if not name.startswith("__"):
            vars(self)["note_effect"](f"it uses a process group's `{name}`")
        return super().__getattr__(name)

    __eq__, __ne__, __hash__ = object.__eq__, object.__ne__, object.__hash__


def is_process_group(value: object) -> bool:
    return torch.distributed.is_available() and type(value) is torch.distributed.ProcessGroup


def original_of(value: Any) -> Any:
    """Return the real object, such as a logger, that tracing replaced by a do-nothing dummy, or else `value` itself."""
    return vars(value)["original"] if isinstance(value, Skipped) else value
