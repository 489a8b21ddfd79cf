"""The base class of the printers, each of which prints one kind of kernel step."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

from moe_compiler.codegen.parts.source import Source
from moe_compiler.lowering.schedule.program import KernelStep, Settings

StepType = TypeVar("StepType", bound=KernelStep, covariant=True)


class Printer(ABC, Generic[StepType]):
    """Prints one kernel step of a program: the kernel's definition, and its launch in the file's `run` function."""

    def __init__(self, step: StepType, settings: Settings) -> None:
        self.step, self.settings = step, settings

    @abstractmethod
    def arguments(self) -> dict[str, str]:
        """Return the kernel's parameter names, each with the expression that `run` passes for it."""

    @abstractmethod
    def emit(self, source: Source) -> None:
        """Define the kernel, and the functions that it calls."""

    def launch(self, source: Source) -> None:
        """Add the lines that launch the step's kernel to the body of `run`."""
        source.launch(self.step.launch, list(self.arguments().values()), self.settings.dependent_launch)

    @contextmanager
    def kernel(self, source: Source, doc: str, waits: bool = True, in_gluon: bool = False) -> Iterator[None]:
        """Define the step's kernel, whose body is the lines that are added inside the `with`.

        Under programmatic dependent launch, the kernel first waits for the previous one, or last if the step may
        overlap that one. With `waits=False`, the body must place the wait itself, by calling `follow_previous_kernel`.
        """
        with source.kernel(self.step.launch.kernel, list(self.arguments()), doc, in_gluon):
            if self.step.overlaps_previous and self.settings.dependent_launch:
                source.add("gdc_launch_dependents()")
                yield
                source.add("gdc_wait()  # the next kernel waits for this one alone")
            else:
                source.follow_previous_kernel(waits and self.settings.dependent_launch)
                yield


def by_name(*names: str | bool) -> dict[str, str]:
    """Return the kernel arguments for variables that have the same name in `run` and in the kernel.

    Entries that are `False` are left out, so that a caller can write `condition and "name"`.
    """
    return {name: name for name in names if isinstance(name, str)}
