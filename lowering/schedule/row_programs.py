"""Builds the short programs: those of the ops that users compose themselves, of a transpose, and of a router."""

from __future__ import annotations

import torch

from moe_compiler.lowering.ir.block import Experts, Routing
from moe_compiler.lowering.ir.matmuls import Matmul, single_panels
from moe_compiler.lowering.ir.operands import Operand, Projection, View
from moe_compiler.lowering.ir.router import RouterGraph
from moe_compiler.lowering.ir.sizes import Size
from moe_compiler.lowering.schedule import choose, tiles
from moe_compiler.lowering.schedule import steps as kernel
from moe_compiler.lowering.schedule.block_programs import D_WEIGHTS
from moe_compiler.lowering.schedule.program import Allocate, Let, Program, Settings, Step
from moe_compiler.lowering.schedule.target import Target


def sort_program(target: Target, routing: Routing, max_tokens: int, multiple: int) -> Program:
    """Build the program that sorts (token, expert) pairs by expert. Each expert starts at a multiple of `multiple`."""
    tile_rows = min(tiles.tile_rows(routing.rows_per_expert(max_tokens)), 64)
    sort = kernel.Sort(routing, tile_rows, max_tokens, choose.sort_chunk(routing, max_tokens), multiple)
    doc = f"Sort pairs among {routing.experts} experts, into `order`."
    steps = (Let("pairs", "ids.numel()"), *sort.buffers("ids"), sort)
    return Program(doc, ("ids", "order"), steps, Settings(max_tokens, target.dependent_launch), "position, starts")


def spread_program(target: Target, top_k: int, width: int, weighted: bool, clears: bool) -> Program:
    """Build the kernel program that copies each token to its `top_k` rows in a buffer that is sorted by expert.

    With `weighted`, each copy is multiplied by its routing weight. With `clears`, the unused rows are zeroed.
    """
    routing, parameters = Routing(1, Size(top_k, "top_k")), ["x", "position", "y", *(["weights"] if weighted else [])]
    spread = kernel.Spread(routing, Size(width, "width"), choose.COMBINE_COLUMNS, weighted)
    steps = [Let("tokens, pairs", "x.shape[0], y.shape[0]"), spread]
    if clears:
        steps.append(kernel.Clear(routing, Size(width, "width"), "order"))
        parameters.append("order")
    return _by_token(target, top_k, f"Copy tokens to their {top_k} rows of `y`.", parameters, steps)


def combine_program(target: Target, top_k: int, width: int, weighted: bool) -> Program:
    """Build the kernel program that sums each token's `top_k` expert outputs, from a buffer that is sorted by expert.

    With `weighted`, each is first multiplied by its routing weight.
    """
    combine = kernel.Combine(Routing(1, Size(top_k, "top_k")), Size(width, "width"), choose.COMBINE_COLUMNS, weighted)
    steps = [Let("tokens, pairs", "out.shape[0], y.shape[0]"), combine]
    parameters = ["y", "position", "out", *(["weights"] if weighted else [])]
    return _by_token(target, top_k, f"Sum each token's {top_k} rows.", parameters, steps)


def row_dots_program(target: Target, top_k: int, width: int) -> Program:
    """Build the kernel program for the routing weights' gradient, with one dot product for each (token, expert) pair.

    Each is of the token's row in `x` and the pair's row in `y`, which is sorted by expert.
    """
    steps = [
        Let("pairs", "weights.numel()"),
        D_WEIGHTS,
        kernel.RoutingGradient(Routing(1, Size(top_k, "top_k")), Size(width, "width"), dots_rows=True),
    ]
    doc = "Multiply each token by each of its rows."
    return _by_token(target, top_k, doc, ["x", "y", "position", "weights"], steps, "d_weights")


def transpose_program(target: Target, rows: int, columns: int) -> Program:
    """Build the program that writes the transpose of a `rows` by `columns` matrix."""
    step = kernel.Transpose(Size(rows, "rows"), Size(columns, "columns"))
    doc = f"Write the {rows} by {columns} entries at `matrix` to `out`, column after column."
    return Program(doc, ("matrix", "out"), (step,), Settings(dependent_launch=target.dependent_launch))


def grouped_gemm_program(target: Target, weight: Operand, max_rows: int, aligned: bool, tf32: bool) -> Program:
    """Build the program that multiplies rows that are sorted by expert, each by its expert's matrix."""
    experts, matmul = _one_layer(weight)
    wanted = tiles.forward_tile(matmul, target, experts.rows_per_expert(max_rows))
    tile = tiles.fitted(experts, matmul, wanted, target, aligned)
    steps = (
        Let("pairs", "h.shape[0]"),
        *_list_tiles(experts, tile.block_m),
        kernel.Down(experts, matmul, tile),
        kernel.Clear(experts, matmul.width, "starts"),
    )
    doc, settings = (
        "Multiply each expert's rows of `h` by its matrix.",
        choose.settings(experts, target, max_rows, aligned, tf32),
    )
    return Program(doc, ("h", "offsets", "y", experts.names[0]), steps, settings)


def grouped_outer_program(target: Target, gradient: Operand, max_rows: int, tf32: bool) -> Program:
    """Build the program that computes the gradient of a grouped matmul's weights."""
    experts, matmul = _one_layer(gradient)
    rows, view = experts.rows_per_expert(max_rows), matmul.panels[0].view
    factors = kernel.Factor("d_y", matmul.width), kernel.Factor("h", matmul.size_k)
    wanted = tiles.weight_gradient_tile(experts, target, rows)
    steps = (
        Let("pairs", "h.shape[0]"),
        *_list_tiles(experts, min(tiles.tile_rows(rows), 64 if gradient.dtype == torch.float32 else 128)),
        kernel.WeightGradient.fitted(experts, "outer_products", view, False, *factors, wanted),
    )
    doc, settings = (
        "Compute the gradient of a grouped matmul's matrices.",
        choose.settings(experts, target, max_rows, True, tf32),
    )
    return Program(doc, ("d_y", "h", "offsets", experts.gradient_of(0)), steps, settings)


def router_program(target: Target, router: RouterGraph) -> Program:
    """Build the program that runs a router's graph, or its backward, as one kernel."""
    step, settings = kernel.Route(router), Settings(dependent_launch=target.dependent_launch)
    doc = "Route each token, from its logits to its choice of experts. All tensors are contiguous."
    leading = [f"{step.inputs[0]}.shape[{axis}]" for axis in range(router.token_axes)]
    steps: list[Step] = [Let("tokens", " * ".join(leading) or "1")]
    for name, (op, tail, keeps_axes) in zip(step.outputs, router.outputs, strict=True):
        steps.append(
            Allocate(name, step.inputs[0], (*(leading if keeps_axes else ["tokens"]), *tail), router.ops[op].dtype)
        )
    return Program(doc, step.inputs, (*steps, step), settings, f"[{', '.join(step.outputs)}]")


def _list_tiles(routing: Routing, tile_rows: int) -> list[Step]:
    """Return the steps that list a grouped matmul's row tiles, from the experts' `offsets`."""
    step = kernel.ListTiles(routing, tile_rows)
    return [*step.buffers("offsets"), step]


def _by_token(target: Target, top_k: int, doc: str, inputs: list[str], steps: list[Step], result: str = "") -> Program:
    """Wrap kernel steps in a `Program` that serves any number of tokens, by setting it up for the largest allowed."""
    settings = Settings(choose.MAX_UNCHUNKED_PAIRS // top_k, target.dependent_launch)
    return Program(doc, tuple(inputs), tuple(steps), settings, result)


def _one_layer(weight: Operand) -> tuple[Experts, Matmul]:
    """Return the descriptions of the experts and the grouped matmul for a lone `[experts, outputs, inputs]` weight."""
    (count, outputs, inputs), projections = weight.shape, (("down", Projection(View(0, 0, *weight.strides))),)
    experts = Experts(Size(count, "experts"), 1, dtype=weight.dtype, operands=(weight,), names=("matrices",))
    return experts, Matmul(
        "down", Size(inputs, "inputs"), Size(outputs, "outputs"), projections, single_panels(projections)
    )
