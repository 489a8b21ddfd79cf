"""Defines a `Program`, which lists in order all that one generated file does. Kernel steps are in `steps.py`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import torch

from moe_compiler.lowering.ir.block import BlockSpec


class Settings(NamedTuple):
    """The options that apply to every kernel of a program."""

    max_tokens: int = 0
    dependent_launch: bool = False  # a kernel may start while the one before it drains
    aligned: bool = True  # every weight tensor starts on a 16-byte boundary
    tf32: bool = False
    native_fp8: bool = False
    inline_ptx: bool = False
    rounds_fp8_by_ptx: bool = False  # for sm_89, where Triton 3.6 would first cut the values down to fp16
    checked_scales: bool = False  # the caller has found the weights' scales in range: see `runtime/scale_range.py`


class Count(NamedTuple):
    """An extent of a grid that is known only at the call: `of * times / per`, rounded up."""

    of: str
    times: int = 1
    per: int = 1


class RowTiles(NamedTuple):
    """An extent of a grid: `times` the largest number of row tiles, each `rows` high, that any routing can need."""

    rows: int
    experts: int
    times: int


class Launch(NamedTuple):
    """The name, grid and compile options of one Triton kernel launch."""

    kernel: str
    grid: tuple[int | Count | RowTiles, ...]
    warps: int = 4
    stages: int = 0  # 0 leaves it to Triton
    fuses_multiply_add: bool = True


class Step:
    """One action of a generated file's `run` function. Steps pass tensors to each other by name."""


class KernelStep(Step, ABC):
    """A step that launches a kernel."""

    @property
    @abstractmethod
    def launch(self) -> Launch: ...

    @property
    def launches(self) -> tuple[Launch, ...]:
        """The kernel launches, with their names and grids, that this step of a program makes in order: usually one."""
        return (self.launch,)

    @property
    def overlaps_previous(self) -> bool:
        """Whether this kernel may run beside the earlier kernels, back to the last one that does not overlap.

        It must then read nothing that they write, and write nothing that they touch. The default is False.
        """
        return False


@dataclass(frozen=True)
class Let(Step):
    """A step that assigns a Python expression to a name."""

    name: str
    value: str


@dataclass(frozen=True)
class Call(Step):
    """A step that calls one of PyTorch's own ops, which writes into a tensor."""

    expression: str


@dataclass(frozen=True)
class Allocate(Step):
    """A step that makes an empty tensor on the device of the tensor `like`, and by default of its dtype."""

    name: str
    like: str
    shape: tuple[int | str, ...]
    dtype: torch.dtype | None = None
    strides: tuple[int, ...] = ()
    unless_given: bool = False


@dataclass(frozen=True)
class Free(Step):
    """A step that releases the named tensors, so that their memory can be reused."""

    names: tuple[str, ...]
    why: str = ""


@dataclass(frozen=True)
class ForExperts(Step):
    """A step that launches its kernels for each range of `at_once` experts in turn, which starts at `first_expert`."""

    experts: int
    at_once: int
    kernels: tuple[KernelStep, ...]


@dataclass(frozen=True)
class Program:
    """Describes one generated file: the parameters, steps and result of its `run` function."""

    doc: str
    parameters: tuple[str, ...]
    steps: tuple[Step, ...]
    settings: Settings
    result: str = ""  # a Python expression
    spec: BlockSpec | None = None  # the block that the file runs, or runs a part of

    @property
    def kernels(self) -> list[KernelStep]:
        """The steps that launch kernels, in order. Those in a loop are listed once."""
        groups = (step.kernels if isinstance(step, ForExperts) else (step,) for step in self.steps)
        return [step for group in groups for step in group if isinstance(step, KernelStep)]

    @property
    def launches(self) -> list[Launch]:
        return [launch for step in self.kernels for launch in step.launches]


class Needs(NamedTuple):
    """Says which gradients the backward of one layer must compute: its input's, the routing weights', its operands'."""

    rows: bool
    routing: bool
    operands: tuple[int, ...]
