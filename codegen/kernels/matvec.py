"""Print the decode kernels, which serve a few tokens with two matrix-vector products and no sort.

The second kernel usually also sums over each token's experts. Otherwise a third kernel does.
"""

from __future__ import annotations

from dataclasses import replace

from moe_compiler.codegen.kernels.quantized_matvec import QuantizedStrips, read_column
from moe_compiler.codegen.parts.activation import emit_activation
from moe_compiler.codegen.parts.constants import Constant, multiple, with_constants
from moe_compiler.codegen.parts.epilogue import emit_biases, emit_expert_of, inner_values, routing_weight, scaled
from moe_compiler.codegen.parts.printer import Printer, by_name
from moe_compiler.codegen.parts.products import emit_dequantize
from moe_compiler.codegen.parts.source import Source, as_int64, counted, load, mask, plus, times, triton_type
from moe_compiler.codegen.parts.weights import expert_start, k_offset, matrix_offsets, weight_parameters
from moe_compiler.lowering.ir.sizes import needs_int64, overhangs, power_of_two
from moe_compiler.lowering.schedule import steps
from moe_compiler.lowering.schedule.program import Settings


class _MatvecPrinter(Printer[steps.Matvec]):
    def __init__(self, step: steps.Matvec, settings: Settings) -> None:
        super().__init__(replace(step, strip=with_constants(step.strip)), settings)

    @property
    def row_index(self) -> str:
        spec = self.step.spec
        widest = max(spec.hidden, spec.inner, spec.out_features)
        return as_int64("tl.program_id(1)", needs_int64((self.settings.max_tokens * spec.slots + 1) * widest))

    def emit_pair(self, source: Source) -> None:
        """Define `pair` and `expert` for the thread block's (token, expert) pair. With no expert, the block exits."""
        source.add(f"""
            pair = {self.row_index}
            expert = expert_of(ids, pair, pair >= 0)
            if expert == {self.step.spec.all_experts}:
                return
        """)

    def emit_sums(self, source: Source, rows: str) -> str | bool:
        """Print a matrix-vector kernel's dot products of the input at pointer `rows` with a block of weight columns.

        They set `column`, and each projection's result. Return the mask for storing those, or False if none is needed.
        """
        spec, matmul, strip = self.step.spec, self.step.matmul, self.step.strip
        ragged = overhangs(matmul.width, strip.block_n)
        source.add(f"column = tl.program_id(0) * {strip.block_n} + tl.arange(0, {strip.block_n})")
        if ragged:
            source.add(f"read_column = column % {matmul.width}")
        if spec.format:
            strips = QuantizedStrips(spec, spec.format, self.settings, matmul, strip, self.step.columns_first)
            strips.emit_sums(source, rows)
        else:
            source.add(f"k = tl.arange(0, {strip.block_k})")
            (_emit_pair_sums if self.step.by_pair else _emit_down_sums)(source, self.step, self.settings, rows)
        return ragged and f"column < {matmul.width}"


class UpMatvecPrinter(_MatvecPrinter):
    """Prints the kernel that computes the activations `h` from the tokens, for each (token, expert) pair."""

    def arguments(self) -> dict[str, str]:
        spec, views = self.step.spec, self.step.matmul.views
        return by_name("x", "h", *weight_parameters(spec, views), "ids", spec.weight_at != "output" and "weights")

    def emit(self, source: Source) -> None:
        spec, matmul = self.step.spec, self.step.matmul
        emit_activation(source, spec)
        emit_expert_of(source, spec)
        emit_dequantize(source, spec, self.settings, in_matvec=True)
        with self.kernel(source, f"Compute {counted(self.step.strip.block_n, 'column')} of `h` for one pair."):
            self.emit_pair(source)
            in_width = self.emit_sums(source, f"x + {times(f'pair // {spec.slots}', spec.hidden)}")
            if spec.weight_at != "output":
                source.add(f"weight = {routing_weight(spec)}")
            emit_biases(
                source,
                spec,
                matmul,
                self.settings.aligned,
                read_column(self.step.matmul, self.step.strip),
                spec.weight_at == "input",
            )
            address, result = f"h + {times('pair', spec.inner)} + column", inner_values(spec, matmul)
            source.add(f"tl.store({address}, {result}.to({triton_type(spec.dtype)}){mask(in_width)})")


class DownMatvecPrinter(_MatvecPrinter):
    """Prints the kernel that multiplies `h` by the down matrices, and sums over each token's experts into `out`."""

    def arguments(self) -> dict[str, str]:
        spec, views = self.step.spec, self.step.matmul.views
        return by_name("h", "out", *weight_parameters(spec, views), "ids", spec.weight_at == "output" and "weights")

    def emit(self, source: Source) -> None:
        spec, slots = self.step.spec, Constant(power_of_two(self.step.spec.slots), "BLOCK_SLOTS")
        slot = f"slot % {spec.slots}" if overhangs(spec.slots, slots) else "slot"
        with self.kernel(
            source, f"Compute {counted(self.step.strip.block_n, 'column')} of `out` for one token.", waits=False
        ):
            source.add(f"""
                token = {self.row_index}
                slot = tl.arange(0, {slots})[:, None]
                pair = {times("token", spec.slots)} + {slot}
                chosen = expert_of(ids, pair, slot < {spec.slots})
                routed = chosen < {spec.all_experts}
                expert = tl.where(routed, chosen, 0)
            """)
            in_width = self.emit_sums(source, f"h + {times('pair', spec.inner)}")
            emit_biases(
                source,
                spec,
                self.step.matmul,
                self.settings.aligned,
                f"{read_column(self.step.matmul, self.step.strip)}[None, :]",
            )
            result = f"down * {routing_weight(spec)}" if spec.weight_at == "output" else "down"
            source.add(f"total = tl.sum(tl.where(routed, {result}, 0.0), 0)")
            address = f"out + {times('token', spec.out_features)} + column"
            source.add(f"tl.store({address}, {scaled('total', spec.scale)}{mask(in_width)})")


class PairMatvecPrinter(_MatvecPrinter):
    """Prints the kernel that multiplies `h` by the down matrices, into a row of `y` for each (token, expert) pair."""

    def arguments(self) -> dict[str, str]:
        spec, views = self.step.spec, self.step.matmul.views
        return by_name("h", "y", *weight_parameters(spec, views), "ids", spec.weight_at == "output" and "weights")

    def emit(self, source: Source) -> None:
        spec, matmul, strip = self.step.spec, self.step.matmul, self.step.strip
        with self.kernel(source, f"Compute {counted(strip.block_n, 'column')} of `y` for one pair."):
            self.emit_pair(source)
            in_width = self.emit_sums(source, f"h + {times('pair', spec.inner)}")
            emit_biases(source, spec, matmul, self.settings.aligned, read_column(matmul, strip))
            result = f"down * {routing_weight(spec)}" if spec.weight_at == "output" else "down"
            source.add(f"tl.store(y + {times('pair', spec.out_features)} + column, {result}{mask(in_width)})")


class SumPairsPrinter(Printer[steps.SumPairs]):
    """Prints the kernel that sums each token's rows of `y`, one for each of its experts, into `out`."""

    def arguments(self) -> dict[str, str]:
        return by_name("y", "out", "ids")

    def emit(self, source: Source) -> None:
        spec, columns = self.step.spec, Constant(self.step.columns, "BLOCK_N")
        slots = Constant(power_of_two(spec.slots), "BLOCK_SLOTS")
        in_width = overhangs(spec.out_features, columns) and f"(column < {spec.out_features})"
        with self.kernel(source, f"Compute {counted(columns, 'column')} of `out` for one token."):
            source.add(f"""
                token, slot = tl.program_id(1).to(tl.int64), tl.arange(0, {slots})[:, None]
                column = tl.program_id(0) * {columns} + tl.arange(0, {columns})[None, :]
                pair = {times("token", spec.slots)} + slot
                routed = expert_of(ids, pair, slot < {spec.slots}) < {spec.all_experts}
                terms = {load(f"y + {times('pair', spec.out_features)} + column", "routed", in_width)}
                total = {scaled("tl.sum(terms, 0)[None, :]", spec.scale)}
                tl.store(out + {times("token", spec.out_features)} + column, total{mask(in_width)})
            """)


def _emit_pair_sums(source: Source, step: steps.Matvec, settings: Settings, rows: str) -> None:
    """Print the K loop over unquantised weights that defines each projection's result for one (token, expert) pair."""
    spec, matmul, strip, panels = step.spec, step.matmul, step.strip, step.matmul.panels
    source.add(f"x_at = {rows} + k[None, :]")
    for panel in panels:
        columns, column = multiple(len(panel.names), strip.block_n), read_column(matmul, strip)
        if panel.pairing == "interleaved":
            column = f"((tl.program_id(0) * {columns} + tl.arange(0, {columns})) % {2 * matmul.width})"
        offsets = matrix_offsets(panel.view, matmul, f"{column}[:, None]", "k[None, :]")
        source.add(f"{panel.name}_at = {plus(expert_start(spec, panel.view, settings.aligned), offsets)}")
        source.add(f"{panel.name}_terms = tl.zeros(({columns}, {strip.block_k}), tl.float32)")
    with source.block(f"for start in range(0, {matmul.size_k}, {strip.block_k}):"):
        k_mask = overhangs(matmul.size_k, strip.block_k) and f"start + k[None, :] < {matmul.size_k}"
        source.add(f"values = {load('x_at + start', k_mask)}.to(tl.float32)")
        for panel in panels:
            block = load(plus(f"{panel.name}_at", k_offset(panel.view, matmul)), k_mask)
            source.add(f"{panel.name}_terms += values * {block}.to(tl.float32)")
    for panel in panels:
        split = f".reshape({strip.block_n}, 2).split()" if panel.pairing == "interleaved" else ""
        source.add(f"{', '.join(panel.names)} = tl.sum({panel.name}_terms, 1){split}")


def _emit_down_sums(source: Source, step: steps.Matvec, settings: Settings, rows: str) -> None:
    """Print the K loop over unquantised weights that defines `down` for all of a token's slots at once.

    Its blocks have the axes [column, slot, k], or [slot, column, k].
    """
    spec, matmul, strip, view = step.spec, step.matmul, step.strip, step.spec.down.weight
    by_column, by_slot = ("[:, None, None]", "[None]") if step.columns_first else ("[None, :, None]", "[:, :, None]")
    offsets = matrix_offsets(view, matmul, f"{read_column(matmul, strip)}{by_column}", "k[None, None, :]")
    source.add(f"""
        h_at = ({rows}){by_slot} + k[None, None, :]
        down_at = {plus(f"({expert_start(spec, view, settings.aligned)}){by_slot}", offsets)}
    """)

    def conditions(start: str) -> tuple[str, str | bool]:
        ragged = overhangs(matmul.size_k, strip.block_k)
        return f"routed{by_slot}", ragged and f"({plus(start, 'k[None, None, :]')} < {matmul.size_k})"

    source.add("# Only `h` comes from the previous kernel, so the first weights load while it still runs.")
    source.add(f"block = {load('down_at', *conditions(''))}")
    source.follow_previous_kernel(settings.dependent_launch)
    source.add(f"terms = {load('h_at', *conditions(''))}.to(tl.float32) * block.to(tl.float32)")
    if matmul.size_k > strip.block_k:
        with source.block(f"for start in range({strip.block_k}, {matmul.size_k}, {strip.block_k}):"):
            source.add(f"block = {load(plus('down_at', k_offset(view, matmul)), *conditions('start'))}")
            source.add(f"terms += {load('h_at + start', *conditions('start'))}.to(tl.float32) * block.to(tl.float32)")
    source.add("down = tl.sum(terms, 2).T" if step.columns_first else "down = tl.sum(terms, 2)")
