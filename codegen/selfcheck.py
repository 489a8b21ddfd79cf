"""Print the self-test at the end of a dumped kernel file.

The test compares the kernels with plain PyTorch on random data, and imports nothing from moe-compiler.
"""

from __future__ import annotations

from moe_compiler.codegen.parts.activation import print_for_torch
from moe_compiler.codegen.parts.source import Source, plus, times
from moe_compiler.lowering.ir.block import BlockSpec
from moe_compiler.lowering.ir.operands import Projection, View
from moe_compiler.lowering.ir.sizes import ceil_div, span

_TOLERANCE = {"torch.bfloat16": 3e-2, "torch.float16": 4e-3, "torch.float32": 1e-4}


def generate_selfcheck(spec: BlockSpec, tokens: int) -> str:
    """Return the source of a PyTorch reference, and of a `main` that compares `run` with it on random tokens."""
    source = Source()
    _emit_reference(source, spec)
    with source.function("main", [], "Exit with 1 if any row is wrong."):
        source.add("""
            if not torch.cuda.is_available() and os.environ.get("TRITON_INTERPRET") != "1":
                raise SystemExit("This file needs a GPU.")
            torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
            torch.manual_seed(0)
        """)
        arguments = []
        for index, (name, operand) in enumerate(zip(spec.names, spec.operands, strict=True)):
            size_k = spec.inner if index == spec.down.weight.operand else spec.hidden
            size = _size(spec, index) * (spec.experts if operand.per_expert else 1)
            source.add(f"{name} = torch.empty({size}, dtype={operand.dtype}).normal_(std={size_k}**-0.5)")
            step = _size(spec, index) // operand.offset_unit(aligned=True)
            arguments += [name, f"torch.arange({spec.experts}) * {step}"] if operand.per_expert else [name]
        tolerance, operands = _TOLERANCE[str(spec.dtype)], ", ".join(spec.names)
        source.add(f"""
            x = torch.randn({tokens}, {spec.hidden}, dtype={spec.dtype})
            weights, ids = torch.rand({tokens}, {spec.experts}).topk({spec.top_k})
            out = torch.full(({tokens}, {spec.out_features}), float("nan"), dtype={spec.out_dtype})
            run(x, ids, weights, {", ".join(arguments)}, out)
            expected = reference(x, ids, weights, {operands})
            error = ((out - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)).max().item()
            print(f"{{'ok' if error < {tolerance} else 'WRONG'}}: the worst row's relative error is {{error:.1e}}")
            raise SystemExit(0 if error < {tolerance} else 1)
        """)
    return f'{source}\n\nif __name__ == "__main__":\n    main()\n'


def _size(spec: BlockSpec, index: int) -> int:
    """Return how many elements to allocate for one tensor of an operand, rounded up to keep the next one aligned."""
    return ceil_div(span(spec.operands[index].shape, spec.operands[index].strides), 8) * 8


def _emit_reference(source: Source, spec: BlockSpec) -> None:
    """Define `reference`, which computes the block as a loop over the experts in float64."""

    def read(view: View, *shape: int) -> str:
        stride = _size(spec, view.operand) if spec.operands[view.operand].per_expert else view.expert_stride
        strides = (view.out_stride, view.in_stride)[: len(shape)]
        offset = plus(times("expert", stride), view.offset)
        return f"{spec.names[view.operand]}.as_strided({shape}, {strides}, {offset}).double()"

    def project(rows: str, projection: Projection, width: int, size_k: int) -> str:
        bias = read(projection.bias, width) if projection.bias else ""
        return plus(f"{rows} @ {read(projection.weight, width, size_k)}.T", bias)

    def weighted(value: str, place: str) -> str:
        return f"({value}) * weights[token, slot, None]" if spec.weight_at == place else value

    parameters = ["x", "ids", "weights", *spec.names]
    with source.function("reference", parameters, "Compute the same block as a loop, in float64."):
        source.add(f"out = x.new_zeros((len(x), {spec.out_features}), dtype=torch.float64)")
        with source.block("for expert in ids.unique().tolist():"):
            source.add(f"token, slot = torch.where(ids == expert)\nrows = {weighted('x[token].double()', 'input')}")
            for symbol, projection in spec.branches.items():
                source.add(f"{symbol.name} = {project('rows', projection, spec.inner, spec.hidden)}")
            source.add(f"""
                inner = {weighted(print_for_torch(spec.activation), "inner")}
                down = {project("inner", spec.down, spec.out_features, spec.inner)}
                out.index_add_(0, token, {weighted("down", "output")})
            """)
        source.add("return out" if spec.scale == 1 else f"return out * {spec.scale!r}")
