"""Prints a C++ type for each layout of a block's matrices, and a function that finds an expert's matrix."""

from __future__ import annotations

from dataclasses import replace

from moe_compiler.codegen.cpu.constants import TYPES
from moe_compiler.lowering.ir.block import BlockSpec
from moe_compiler.lowering.ir.formats import BLOCK
from moe_compiler.lowering.ir.operands import Projection, View

_WIDEST_VECTOR = 16


def pointer(spec: BlockSpec, view: View, kind: str) -> str:
    """Return the expression for the address of `expert`'s part of a view, whose elements have the C++ type `kind`."""
    first = spec.group(range(spec.tensor_count))[view.operand][0]
    index = _sum(f"{first:d}" if first else "", "expert") if spec.operands[view.operand].per_expert else f"{first:d}"
    offset = f"{view.offset:d}" if view.offset else ""
    return _sum(f"(const {kind}*)tensors[{index}]", times("expert", view.expert_stride), offset)


def times(name: str, stride: int) -> str:
    """Return the expression for an index times a stride, in 64 bits. It is empty if the stride is 0."""
    return "" if stride == 0 else name if stride == 1 else f"{name} * {stride:d}L"


def _sum(*terms: str) -> str:
    return " + ".join(filter(None, terms)) or "0"


class MatrixTypes:
    """Collects the C++ for a block's matrices in `parts`. Matrices with the same layout share a type."""

    def __init__(self, spec: BlockSpec) -> None:
        self.spec, self.parts, self._names = spec, list[str](), dict[str, str]()

    def add(self, name: str, projection: Projection, outputs: int, inputs: int, view: View | None = None) -> str:
        """Define `<name>_of(tensors, expert)`, which returns a projection's matrix, and return its type's name.

        `view` replaces the projection's own, for a matrix that holds both gate and up.
        """
        spec, view = self.spec, view or projection.weight
        fields = {"weights": (TYPES[spec.operands[view.operand].dtype], view)}
        methods = ["void prefetch_scales(int, int) const {}"]
        if spec.format:
            methods = self._scaling(projection, fields)
        is_packed = spec.format is not None and spec.format.storage.is_packed
        place = f"input / {BLOCK}" if is_packed else "input"
        bits = spec.format.storage.bits if spec.format else 8 * spec.operands[view.operand].dtype.itemsize
        by_output = str(view.in_stride <= view.out_stride).lower()
        has_rows = "true" if is_packed else by_output
        lines = [
            f"static constexpr int OUTPUTS = {outputs:d}, INPUTS = {inputs:d};",
            f"static constexpr long OUTPUT_STRIDE = {view.out_stride:d}, INPUT_STRIDE = {view.in_stride:d};",
            f"static constexpr int BITS = {bits};  // of a weight",
            f"static constexpr bool HAS_ROWS = {has_rows};  // in a tile, each output's weights lie together",
            f"static constexpr bool LIES_BY_OUTPUT = {by_output};  // and so they do in the whole matrix",
            *(f"const {kind}* {field};" for field, (kind, _) in fields.items()),
            "",
            "auto address(int output, int input) const {",
            f"    return weights + output * OUTPUT_STRIDE + {place} * INPUT_STRIDE;",
            "}",
            *methods,
        ]
        body = "\n".join(f"    {line}".rstrip() for line in lines)
        if body not in self._names:
            self._names[body] = f"{name.title().replace('_', '')}Matrix"
            self.parts.append(f"struct {self._names[body]} {{\n{body}\n}};\n")
        addresses = ",\n            ".join(pointer(spec, own, kind) for kind, own in fields.values())
        shared = ""
        if own := spec.shared_expert_view(view):
            address = pointer(spec, replace(own, expert_stride=0), fields["weights"][0])
            shared = f"    if (expert == EXPERTS) return {{{address}}};  // the shared expert\n"
        signature = f"INLINE {self._names[body]} {name}_of(Tensors tensors, int expert)"
        self.parts.append(f"{signature} {{\n{shared}    return {{{addresses}}};\n}}\n")
        return self._names[body]

    def _scaling(self, projection: Projection, fields: dict[str, tuple[str, View]]) -> list[str]:
        """Return the methods that read a quantised matrix's scales and zero points, and add the fields that they read.

        Each returns a vector for LANES outputs, at one input.
        """
        form = self.spec.format
        assert form and projection.scales
        rows, group = form.storage.scale_rows, f"input / {form.group:d}" if form.group else ""
        first, within_block = divmod(projection.first_row, rows)
        row = f"(output + {within_block:d})" if within_block else "output"
        row += f" / {rows}" if rows > 1 else ""

        def field(name: str, view: View, kind: str = "") -> str:
            """Add a field, and return the address of its entry for `output` and `input`."""
            start = replace(view, offset=view.offset + first * view.out_stride)
            fields[name] = kind or TYPES[self.spec.operands[view.operand].dtype], start
            return _sum(name, times(row, view.out_stride), group and times(group, view.in_stride))

        def vector(address: str, view: View) -> str:
            if rows == 1:
                return f"load_floats<{view.out_stride:d}>({address}, within<OUTPUTS, LANES>(output))"
            return f"load_floats<1>({address}, 1)[0]"

        address = field("scales", projection.scales, form.storage.scale_code.upper())
        scales = vector(address, projection.scales)
        if view := projection.global_scales:
            scales += f"\n            * {vector(field('global_scales', view), view)}"
        if rows == 1:
            reads = [f"    return {scales};"]
        elif within_block % _WIDEST_VECTOR == 0:
            reads = [f"    return splat({scales});"]
        else:  # a vector may lie in two blocks of scales
            reads = [
                f"    auto scale_at = [&](int output) {{ return {scales}; }};",
                "    return for_lanes([&](int lane) { return scale_at(lesser(output + lane, OUTPUTS - 1)); });",
            ]
        zeros = "Floats{}"
        if view := projection.zeros:
            zeros = vector(field("zeros", view), view)
        return [
            "INLINE Floats scales_at(int output, int input) const {",
            *reads,
            "}",
            "INLINE Floats zeros_at(int output, int input) const {",
            f"    return {zeros};",
            "}",
            "INLINE void prefetch_scales(int output, int first) const {",
            "    for (int input = first; input < first + TILE_INPUTS; input += SCALED)",
            f"        __builtin_prefetch({address});",
            "}",
        ]
