"""The base of the classes that print a kernel step."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

from moe_compiler.codegen.parts.source import Source
from moe_compiler.lowering.schedule.program import KernelStep, Settings

StepType = TypeVar("StepType", bound=KernelStep, covariant=True)


class Printer(ABC, Generic[StepType]):
    def __init__(self, step: StepType, settings: Settings) -> None:
        self.step, self.settings = step, settings

    @abstractmethod
    def arguments(self) -> dict[str, str]:
        """The kernel's parameters, each with its value at the launch."""

    @abstractmethod
    def emit(self, source: Source) -> None:
        """Define the kernel, and the functions that it calls."""

    def launch(self, source: Source) -> None:
        """Add the step's lines to `run`."""
        source.launch(self.step.launch, list(self.arguments().values()), self.settings.dependent_launch)

    @contextmanager
    def kernel(self, source: Source, doc: str, waits: bool = True) -> Iterator[None]:
        """Open the step's kernel. Unless it `waits` at once, it must call `follow_previous_kernel` itself."""
        with source.kernel(self.step.launch.kernel, list(self.arguments()), doc):
            if self.step.overlaps_previous and self.settings.dependent_launch:
                source.add("gdc_launch_dependents()")
                yield
                source.add("gdc_wait()  # the next kernel waits for this one alone")
            else:
                source.follow_previous_kernel(waits and self.settings.dependent_launch)
                yield


def by_name(*names: str | bool) -> dict[str, str]:
    """Arguments that `run` has under the names of their parameters. Those that are `False` are left out."""
    return {name: name for name in names if isinstance(name, str)}
