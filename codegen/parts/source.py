"""Build Python source line by line, and print index arithmetic without needless `+ 0` and `* 1`."""

from __future__ import annotations

import math
import re
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch

from moe_compiler.codegen.parts.unused import reads, without_unused
from moe_compiler.codegen.parts.wrap import outermost, wrapped
from moe_compiler.lowering.ir.operands import dtype_name
from moe_compiler.lowering.schedule.program import Allocate, Count, Launch, RowTiles

_WIDTH = 120
_SIZE = re.compile(r"<(\w+)=(\d+)>")  # how a named `Size` prints in an f-string, such as <HIDDEN=2048>
_CONSTANT = re.compile(r"<(\w+):(\d+)>")  # and how a `Constant` does, such as <BLOCK_N:128>
_INTEGERS = ("pairs", "tokens", "first_expert", "end_expert")  # the parameters of kernels that are not tensors
_HOPPER = "triton.experimental.gluon.language.nvidia.hopper"

# Each import, and a piece of text that shows it to be needed.
_IMPORTS = {
    "import os": "os.environ",
    "import torch": "torch.",
    "import triton": "triton.",
    "import triton.language as tl": "tl.",
    "from triton.experimental import gluon": "gluon.jit",
    "from triton.experimental.gluon import language as gl": "gluon.jit",
    f"from {_HOPPER} import async_copy, fence_async_shared, mbarrier, tma": "mbarrier.",
    f"from {_HOPPER} import warpgroup_mma, warpgroup_mma_wait": "warpgroup_mma",
    "from triton.experimental.gluon.nvidia.hopper import TensorDescriptor as GluonDescriptor": "GluonDescriptor",
    "from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait": "gdc_wait",
    "from triton.tools.ragged_tma import create_ragged_descriptor, to_ragged_indices": "_ragged_",
    "from triton.tools.tensor_descriptor import TensorDescriptor": "TensorDescriptor",
}


class Source:
    """Collects the lines of a generated file, and takes care of indentation, line wrapping, imports and constants."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._depth, self._in_kernel, self.in_gluon = 0, False, False
        self._sizes: dict[str, str] = {}  # the constants of the file
        self._constants: dict[str, str] = {}  # those of the Triton function that is being printed

    def add(self, text: str) -> None:
        """Append one line or several at the current indentation. The text is dedented."""
        text = _CONSTANT.sub(partial(self._name, self._constants), _SIZE.sub(partial(self._name, self._sizes), text))
        text = text.replace("tl.arange(", "gl.arange(") if self.in_gluon else text  # which infers its layout
        for line in textwrap.dedent(text).strip("\n").rstrip().split("\n"):
            self._lines.append("    " * self._depth + line if line else "")

    def _name(self, known: dict[str, str], marker: re.Match[str]) -> str:
        """Return the text that replaces a named integer's marker: its name in a kernel, and elsewhere its value.

        A name that is used is recorded in `known`. If it already has another value there, the value is used.
        """
        name, value = marker.groups()
        return name if self._in_kernel and known.setdefault(name, value) == value else value

    def defines(self, function: str) -> bool:
        """Tell whether the file already defines a top-level function with this name."""
        return any(line.startswith(f"def {function}(") for line in self._lines)

    def gap(self) -> None:
        self._lines += ["", ""]

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        """Add a header line, such as an `if` or a `for`, and indent the lines that are added inside the `with`."""
        self.add(header)
        self._depth += 1
        yield
        self._depth -= 1

    @contextmanager
    def loop(self, name: str, end: int, step: int) -> Iterator[str]:
        """Put the lines added inside the `with` in a loop from 0 to `end`, and yield its variable.

        If it would have one turn, there is no loop, and the variable is an empty string.
        """
        if end <= step:
            yield ""
            return
        with self.block(f"for {name} in range(0, {end}, {step}):"):
            yield name

    @contextmanager
    def function(self, name: str, parameters: Sequence[str], doc: str, decorator: str = "") -> Iterator[None]:
        """Define a Python function, whose body is the lines that are added inside the `with`."""
        self.gap()
        self._lines += [decorator] if decorator else []
        with self.block(f"def {name}({', '.join(parameters)}):"):
            self.add(f'"""{doc}"""')
            start, self._constants = len(self._lines), {}
            yield
        body = without_unused(self._lines[start:])
        used = [(name, value) for name, value in sorted(self._constants.items()) if reads(name, body)]
        self._lines[start:] = [*(f"    {name}: tl.constexpr = {value}" for name, value in used), *body]

    @contextmanager
    def kernel(self, name: str, parameters: Sequence[str], doc: str, in_gluon: bool = False) -> Iterator[None]:
        """Define a Triton or Gluon function, whose body is the lines that are added inside the `with`."""
        # Triton would otherwise compile the kernel again when an integer is 1, and when it is a multiple of 16.
        integers = ", ".join(f'"{each}"' for each in _INTEGERS if each in parameters)
        jit = "@gluon.jit" if in_gluon else "@triton.jit"
        decorator = f"{jit}(do_not_specialize=[{integers}])" if integers else jit
        with self.function(name, parameters, doc, decorator):
            self._in_kernel, self.in_gluon = True, in_gluon
            yield
            self._in_kernel, self.in_gluon = False, False

    def follow_previous_kernel(self, dependent_launch: bool) -> None:
        """Print a wait for the previous kernel's results, if kernels use programmatic dependent launch.

        After the wait, the next kernel may start, and it waits in turn.
        """
        if dependent_launch:
            self.add("gdc_wait()\ngdc_launch_dependents()")

    def define_empty(self) -> None:
        """Define the function `empty`, through which the generated file allocates every tensor."""
        doc = "Allocate a tensor. All of `run` does so here, so that a caller can put a quicker function in its place."
        with self.function("empty", ["like", "shape", "strides", "dtype"], doc):
            self.add("return like.new_empty_strided(shape, strides, dtype=dtype)")

    def allocate(self, step: Allocate) -> None:
        """Add the line that allocates a tensor. It is contiguous unless the step gives strides."""
        shape, strides = python_tuple(step.shape), python_tuple(step.strides or _dense_strides(step.shape))
        line = f"{step.name} = empty({step.like}, {shape}, {strides}, {step.dtype or f'{step.like}.dtype'})"
        self.add(f"if {step.name} is None:\n    {line}" if step.unless_given else line)

    def launch(self, launch: Launch, arguments: Sequence[str], dependent_launch: bool) -> None:
        """Add the line that launches a kernel, with its grid, arguments and compiler options."""
        kernel, grid = launch.kernel, python_tuple([_extent(each) for each in launch.grid])
        options = {"num_warps": launch.warps, "num_stages": launch.stages}
        keywords = [f"{name}={value}" for name, value in options.items() if value]
        keywords.append(f"enable_fp_fusion={launch.fuses_multiply_add}")  # Triton 3.10 changes the default
        keywords += ["launch_pdl=True"] if dependent_launch else []
        self.add(f"{kernel}[{grid}]({', '.join([*arguments, *keywords])})")

    def file(self, doc: str, ending: str = "") -> str:
        """Return the whole file: its docstring, the imports and constants that it uses, its lines, and `ending`."""
        sizes = [(name, value) for name, value in sorted(self._sizes.items()) if reads(name, self._lines)]
        constants = "".join(f"{name} = tl.constexpr({value})\n" for name, value in sizes)
        body, doc = f"\n{constants}{self}{ending}" if constants else f"{self}{ending}", _SIZE.sub(r"\2", doc)
        imports = "".join(f"{line}\n" for line, sign in _IMPORTS.items() if sign in body)
        return f'"""Generated by moe-compiler: {doc}"""\n\n{imports}{body}'

    def __str__(self) -> str:
        """Return the lines that were added, with the long ones wrapped."""
        lines = []
        for line in self._lines:
            indent = line[: len(line) - len(line.lstrip())]
            lines += [indent + each for each in wrapped(line.lstrip(), _WIDTH - len(indent))]
        return "\n".join(lines) + "\n"


def _extent(extent: int | Count | RowTiles) -> int | str:
    """Return one axis of a launch grid, as a number or as a Python expression that `run` evaluates."""
    if isinstance(extent, RowTiles):  # an upper bound; spare thread blocks return at once
        return times(f"(pairs // {extent.rows} + min(pairs, {extent.experts}))", extent.times)
    if isinstance(extent, Count):
        count = times(extent.of, extent.times)
        return count if extent.per == 1 else f"triton.cdiv({count}, {extent.per})"
    return extent


def _dense_strides(shape: Sequence[int | str]) -> list[int | str]:
    def product(sizes: Sequence[int | str]) -> int | str:
        names = [grouped(size) for size in sizes if isinstance(size, str)]
        number = math.prod(size for size in sizes if isinstance(size, int))
        return times(" * ".join(names), number) if names else number

    return [product(shape[axis + 1 :]) for axis in range(len(shape))]


def python_tuple(items: Sequence[int | str]) -> str:
    return f"({items[0]},)" if len(items) == 1 else f"({', '.join(map(str, items))})"


def times(term: str, factor: int) -> str:
    """Return the expression `term * factor`: just `term` for a factor of 1, and an empty string for 0."""
    return "" if factor == 0 else term if factor == 1 else f"{term} * {factor}"


def plus(*terms: str | int) -> str:
    """Return the expression for the sum of the terms, without those that are empty or zero."""
    return " + ".join(f"{term}" for term in terms if term) or "0"


def grouped(term: str) -> str:
    """Return an expression in brackets, unless it has no spaces, like a name or a number, or is in brackets already."""
    is_bracketed = term.startswith("(") and len(list(outermost(term))) == 2 and term.endswith(")")
    return term if is_bracketed or " " not in term else f"({term})"


def over(term: str, divisor: int) -> str:
    """Return the expression `term // divisor`, or just `term` for a divisor of 1."""
    return term if divisor == 1 else f"{grouped(term)} // {divisor}"


def block_start(index: str, blocks: int, size: int) -> str:
    """Return the expression for the first element of block `index % blocks`, or "" if there is only one block."""
    return times(f"{index} % {blocks}", size) if blocks > 1 else ""


def counted(count: int, noun: str) -> str:
    """Return a count with its noun for a kernel's docstring, such as "one row" or "4 rows"."""
    return f"one {noun}" if count == 1 else f"{count} {noun}s"


def as_int64(term: str, needed: bool) -> str:
    """Return the expression converted to int64 if `needed`, and unchanged otherwise."""
    return f"{term}.to(tl.int64)" if needed else term


def mask(*conditions: str | bool) -> str:
    """Return the `, mask=...` argument of a load or store that joins the conditions with `&`.

    Conditions that are False or empty are left out. If none remain, the result is an empty string.
    """
    needed = [condition for condition in conditions if isinstance(condition, str) and condition]
    return f", mask={' & '.join(needed)}" if needed else ""


def load(address: str, *conditions: str | bool) -> str:
    """Return a `tl.load` expression that gives zero where a condition fails. False or empty conditions are left out."""
    masked = mask(*conditions)
    return f"tl.load({address}{masked}{', other=0.0' if masked else ''})"


def triton_type(dtype: torch.dtype) -> str:
    return f"tl.{dtype_name(dtype)}"


def pointing_to(dtype: torch.dtype, pointer: str) -> str:
    """Return the expression for a pointer, cast so that it points to elements of another dtype."""
    return f"({pointer}).to(tl.pointer_type({triton_type(dtype)}))"
