"""Build Python source line by line, and print index arithmetic without its zeros and ones."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from moe_compiler.lowering.spec import dtype_name


class Source:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._depth = 0

    def add(self, text: str) -> None:
        """Append one line, or several that are indented as a block."""
        for line in textwrap.dedent(text).strip("\n").rstrip().split("\n"):
            self._lines.append("    " * self._depth + line if line else "")

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.add(header)
        self._depth += 1
        yield
        self._depth -= 1

    @contextmanager
    def function(self, name: str, parameters: Sequence[str], doc: str, decorator: str = "") -> Iterator[None]:
        self._lines += ["", "", *([decorator] if decorator else [])]
        with self.block(f"def {name}({', '.join(parameters)}):"):
            self.add(f'"""{doc}"""')
            yield

    @contextmanager
    def kernel(self, name: str, parameters: Sequence[str], doc: str) -> Iterator[None]:
        # Triton would compile again for a count of one, and for multiples of 16.
        decorator = '@triton.jit(do_not_specialize=["pairs"])' if "pairs" in parameters else "@triton.jit"
        with self.function(name, parameters, doc, decorator):
            yield

    def follow_previous_kernel(self, dependent_launch: bool) -> None:
        """Wait for the previous kernel's results, and let the next kernel start and wait in turn."""
        if dependent_launch:
            self.add("gdc_wait()\ngdc_launch_dependents()")

    def launch(self, kernel: str, grid: str, arguments: Sequence[str], dependent_launch: bool, **options: int) -> None:
        keywords = [f"{name}={value}" for name, value in options.items()] + ["launch_pdl=True"] * dependent_launch
        self.add(f"{kernel}[{grid}]({', '.join([*arguments, *keywords])})")

    def __str__(self) -> str:
        return "\n".join(self._lines) + "\n"


def times(term: str, factor: int) -> str:
    return "" if factor == 0 else term if factor == 1 else f"{term} * {factor}"


def plus(*terms: str | int) -> str:
    return " + ".join(str(term) for term in terms if term) or "0"


def wide(term: str, needed: bool) -> str:
    return f"{term}.to(tl.int64)" if needed else term


def mask(*conditions: str | bool) -> str:
    """The mask argument of a store, from those conditions that are needed."""
    needed = [condition for condition in conditions if isinstance(condition, str) and condition]
    return f", mask={' & '.join(needed)}" if needed else ""


def load(address: str, *conditions: str | bool) -> str:
    masked = mask(*conditions)
    return f"tl.load({address}{masked}{', other=0.0' if masked else ''})"


def triton_type(dtype: torch.dtype) -> str:
    return f"tl.{dtype_name(dtype)}"
