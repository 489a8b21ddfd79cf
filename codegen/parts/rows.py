"""Read and write a block of one expert's rows, by pointer or by TMA.

The code in scope has `first` and `end`, the bounds of the block's rows, and `ROWS`. Rows past `end` read as zeros,
which cost a card at its power limit less than any other value, and are not written.
"""

from __future__ import annotations

from dataclasses import dataclass

from moe_compiler.codegen.parts.source import Source, grouped, load, mask, plus, times, wide
from moe_compiler.lowering.ir.sizes import needs_int64, overhangs


@dataclass(frozen=True)
class Rows:
    """A matrix with a row for each sorted pair, or with `index`, a matrix from which those rows are gathered."""

    name: str
    width: int
    columns: int  # of a block
    max_rows: int
    tma: bool = False
    tensor: str = ""  # the launch's name for it, if that is not `name`
    part_of: tuple[int, int] | None = None  # its first column in that tensor, and the tensor's width
    index: str = "row"
    clamps_index: bool = False  # `index` does so past `end`, and the other factor's zeros cancel those rows
    saves_registers: bool = False  # by adding up the offsets before they meet the pointer, in every iteration
    reach: int = 0  # blocks cover a multiple of so many columns, if that is more than one block

    @property
    def pointer(self) -> str:
        """The kernel's parameter. For a part it is the whole tensor, since a slice takes the host microseconds."""
        return self.tensor or self.name

    def arguments(self, heights: dict[str, int]) -> dict[str, str]:
        """The kernel's parameters and their values. A descriptor has one height, so there is one for each suffix."""
        tensor = self.pointer
        if not self.tma:
            return {tensor: tensor}
        if self.part_of:
            tensor += f"[:, {self.part_of[0]}:{self.part_of[0] + self.width}]"
        blocks = {self.name + suffix: [rows, self.columns] for suffix, rows in heights.items()}
        return {name: f"create_ragged_descriptor({tensor}, {block})" for name, block in blocks.items()}

    def load(self, column: str, rows: str | int = "ROWS") -> str:
        if self.tma:
            return f"{self.name}.load([outer, middle, inner, {column}]).reshape({rows}, {self.columns})"
        address, *conditions = self._address(column)
        return load(address, *conditions)

    def store(self, source: Source, column: str, value: str) -> None:
        if self.tma:
            source.add(
                f"{self.name}.store([outer, middle, inner, {column}], {value}.reshape(1, 1, ROWS, {self.columns}))"
            )
        else:
            address, *conditions = self._address(column)
            source.add(f"tl.store({address}, {value}{mask(*conditions)})")

    def _address(self, column: str) -> tuple[str, str, str]:
        columns, (shift, stride) = self.columns, self.part_of or (0, self.width)
        across = f"({plus(column, f'tl.arange(0, {columns})')})[None, :]"
        start = times(wide(self.index, needs_int64((self.max_rows + 1) * stride + columns)) + "[:, None]", stride)
        in_width = f"({across} < {self.width})" if overhangs(self.width, self.reach or self.columns) else ""
        offsets = f"({start} + {across})" if self.saves_registers else f"{start} + {across}"
        return plus(self.pointer, shift, offsets), "" if self.clamps_index else "(row < end)[:, None]", in_width


def emit_row_indices(source: Source, matrices: list[Rows], rows: str | int = "ROWS", first: str = "first") -> None:
    source.add(f"row = {first} + tl.arange(0, {rows})")
    if any(matrix.tma for matrix in matrices):
        source.add(f"outer, middle, inner = to_ragged_indices({first}, end - {grouped(first)}, 0)")
