"""Print the loads and stores of a block of one expert's routed tokens (rows), by pointer or by TMA.

The surrounding kernel must define `first` and `end`, the bounds of the block's rows, and `ROWS`. Rows past `end` are
not written. They read as zeros, which are the cheapest values to multiply for a GPU at its power limit.
"""

from __future__ import annotations

from dataclasses import dataclass

from moe_compiler.codegen.parts.source import Source, as_int64, grouped, load, mask, plus, times
from moe_compiler.lowering.ir.sizes import needs_int64, overhangs


@dataclass(frozen=True)
class RowBlock:
    """Prints the loads and stores of a matrix with a row for each (token, expert) pair, sorted by expert.

    With another `index`, such as "token", the rows are gathered from the matrix by that variable.
    """

    name: str
    width: int
    columns: int  # in one block
    max_rows: int
    tma: bool = False
    tensor: str = ""  # the tensor's name in `run`, if that is not `name`
    part_of: tuple[int, int] | None = None  # if it is a slice of `tensor`: its first column, and the full width
    index: str = "row"
    clamps_index: bool = False  # rows past `end` reread the last row, unmasked; the other operand is zero there
    saves_registers: bool = False  # sum the offsets before adding them to the pointer, in every iteration
    prefix: str = ""  # of the names that `emit_row_indices` gave the rows' indices
    reach: int = 0  # the columns that one tile covers, if that is more than one block; decides the column mask

    @property
    def pointer(self) -> str:
        """The name of the kernel's pointer parameter.

        If the matrix is a range of columns in a wider tensor, the whole tensor is passed, since slicing it would take
        the host microseconds.
        """
        return self.tensor or self.name

    def arguments(self, heights: dict[str, int]) -> dict[str, str]:
        """Return the kernel's parameters for this matrix, each with the expression that `run` passes for it.

        A TMA descriptor has a fixed block height, so there is one for each entry of `heights`, whose key is the suffix
        of the descriptor's name.
        """
        tensor = self.pointer
        if not self.tma:
            return {tensor: tensor}
        if self.part_of and self.part_of[1] > self.width:
            tensor += f"[:, {self.part_of[0]}:{self.part_of[0] + self.width}]"
        blocks = {self.name + suffix: [rows, self.columns] for suffix, rows in heights.items()}
        return {name: f"create_ragged_descriptor({tensor}, {block})" for name, block in blocks.items()}

    def load(self, source: Source, column: str, rows: str | int = "ROWS") -> str:
        """Return the Triton expression that loads the current tile's rows of this matrix, from column `column` on.

        Print any line that the expression needs first.
        """
        if self.tma:
            return f"{self.name}.load([{_coordinates(self.prefix)}, {column}]).reshape({rows}, {self.columns})"
        address, *conditions = self.address(source, column)
        return load(address, *conditions)

    def store(self, source: Source, column: str, value: str) -> None:
        """Print the statement that stores `value` to the current tile's rows of this matrix, from `column` on."""
        if self.tma:
            block = f"{value}.reshape(1, 1, ROWS, {self.columns})"
            source.add(f"{self.name}.store([{_coordinates(self.prefix)}, {column}], {block})")
            return
        if source.in_gluon:  # where no pass picks a layout that makes the stores wide
            source.add("row = first + gl.arange(0, ROWS, gl.SliceLayout(1, STORED))")
            value = f"gl.convert_layout({value}, STORED)"
        address, *conditions = self.address(source, column)
        source.add(f"tl.store({address}, {value}{mask(*conditions)})")

    def address(self, source: Source, column: str) -> tuple[str, str, str]:
        """Return Triton expressions for the pointers, row mask and column mask of this matrix's tile from `column` on.

        A mask that is not needed is an empty string.
        """
        columns, (shift, stride) = self.columns, self.part_of or (0, self.width)
        across = f"({plus(column, f'tl.arange(0, {columns})')})[None, :]"
        if is_ragged := overhangs(self.width, self.reach or self.columns):
            source.add(f"{self.name}_column = {across}")
            across = f"{self.name}_column"
        start = times(
            as_int64(self.prefix + self.index, needs_int64((self.max_rows + 1) * stride + columns)) + "[:, None]",
            stride,
        )
        in_width = f"({across} < {self.width})" if is_ragged else ""
        offsets = f"({start} + {across})" if self.saves_registers else f"{start} + {across}"
        return (
            plus(self.pointer, shift, offsets),
            "" if self.clamps_index else f"({self.prefix}row < end)[:, None]",
            in_width,
        )


def emit_row_indices(
    source: Source, matrices: list[RowBlock], rows: str | int = "ROWS", first: str = "first", prefix: str = ""
) -> None:
    """Print the kernel line that sets `row` to a tile's `rows` consecutive row indices, from `first` on.

    If any of the matrices uses TMA, also print the ragged TMA coordinates that stop at the expert's last row.
    """
    source.add(f"{prefix}row = {first} + tl.arange(0, {rows})")
    if any(matrix.tma for matrix in matrices):
        source.add(f"{_coordinates(prefix)} = to_ragged_indices({first}, end - {grouped(first)}, 0)")


def _coordinates(prefix: str) -> str:
    return ", ".join(prefix + name for name in ("outer", "middle", "inner"))
