"""A program: all that one generated file does, as steps in order. The steps that launch kernels are in `steps`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import torch

from moe_compiler.lowering.ir.block import BlockSpec


class Settings(NamedTuple):
    """What holds for every kernel of a program."""

    max_tokens: int = 0
    dependent_launch: bool = False  # a kernel may start while the one before it drains
    aligned: bool = True  # every weight tensor starts on a 16-byte boundary
    tf32: bool = False
    native_fp8: bool = False
    inline_ptx: bool = False


class Count(NamedTuple):
    """An extent of a grid that is known only at the call: `of * times / per`, rounded up."""

    of: str
    times: int = 1
    per: int = 1


class RowTiles(NamedTuple):
    """An extent of a grid: `times` the most tiles of `rows` rows that any routing can give the experts."""

    rows: int
    experts: int
    times: int


class Launch(NamedTuple):
    kernel: str
    grid: tuple[int | Count | RowTiles, ...]
    warps: int = 4
    stages: int = 0  # 0 leaves it to Triton, as for `registers`
    registers: int = 0
    fuses_multiply_add: bool = True


class Step:
    """One thing that a file's `run` does. Steps pass tensors to each other by name."""


class KernelStep(Step, ABC):
    @property
    @abstractmethod
    def launch(self) -> Launch: ...

    @property
    def launches(self) -> tuple[Launch, ...]:
        return (self.launch,)

    @property
    def overlaps_previous(self) -> bool:
        """May it run beside the steps before it, back to the sort? It must touch none of their tensors but `x`."""
        return False


@dataclass(frozen=True)
class Let(Step):
    """Give a name to a Python expression."""

    name: str
    value: str


@dataclass(frozen=True)
class Allocate(Step):
    """Make an empty tensor on the device of `like`, and by default of its dtype."""

    name: str
    like: str
    shape: tuple[int | str, ...]
    dtype: torch.dtype | None = None
    strides: tuple[int, ...] = ()
    unless_given: bool = False


@dataclass(frozen=True)
class Free(Step):
    names: tuple[str, ...]
    why: str = ""


@dataclass(frozen=True)
class Program:
    doc: str
    parameters: tuple[str, ...]
    steps: tuple[Step, ...]
    settings: Settings
    result: str = ""  # a Python expression
    spec: BlockSpec | None = None  # the block that the file runs, or runs a part of

    @property
    def launches(self) -> list[Launch]:
        return [launch for step in self.steps if isinstance(step, KernelStep) for launch in step.launches]


class Needs(NamedTuple):
    """The gradients that the backward of one layer is asked for."""

    rows: bool
    routing: bool
    operands: tuple[int, ...]
