"""Builds the programs that run a block's experts: one for inference, and several for training.

The backward is split in two at the pre-activations, so that they can be freed early. The forward of a compiled graph is
split there too.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from moe_compiler.lowering.ir.block import BlockSpec
from moe_compiler.lowering.ir.formats import BLOCK, in_whole_groups
from moe_compiler.lowering.ir.matmuls import (
    Matmul,
    columns_of,
    down_matmul,
    experts_in_a_copy,
    segments,
    single_panels,
    through_copies,
    transposed,
    up_matmul,
    with_dequantized_weights,
)
from moe_compiler.lowering.ir.names import with_names
from moe_compiler.lowering.ir.pairs import SortedPairs
from moe_compiler.lowering.ir.sizes import ceil_div
from moe_compiler.lowering.schedule import steps as kernel
from moe_compiler.lowering.schedule.choose import Decode, Grouped, Schedule, Training
from moe_compiler.lowering.schedule.loops.eight_bit import In8Bits
from moe_compiler.lowering.schedule.low_rank_steps import LowRankSteps
from moe_compiler.lowering.schedule.program import Allocate, ForExperts, Free, Let, Needs, Program, Settings, Step
from moe_compiler.lowering.schedule.steps import Factor

Layer = Callable[[BlockSpec], Matmul]  # `up_matmul` or `down_matmul`
D_WEIGHTS = Allocate("d_weights", "weights", ("weights.shape[0]", "weights.shape[1]"))
_SORTED = SortedPairs._fields
_SIZES = Let("tokens", "weights.shape[0]"), Let("pairs", "weights.numel()")


def forward_program(spec: BlockSpec, schedule: Schedule) -> Program:
    """Build the inference program of a block, from the tokens, ids and routing weights to the combined result."""
    spec = with_names(spec)
    pairs = "tokens" if spec.slots == 1 else f"tokens * {spec.slots}"
    steps: list[Step] = [Let("tokens", "x.shape[0]"), Let("pairs", pairs)]
    if isinstance(schedule, Decode):
        steps += _matvecs(spec, schedule)
    else:
        steps += [*_first_layer(spec, schedule, keeps_pre=False), *_second_layer(spec, schedule, takes_out=True)]
    parameters = ("x", "ids", "weights", *spec.parameters(range(len(spec.operands))), "out=None")
    doc = f"Run the experts on 1 to {schedule.max_tokens} tokens. `x`, `ids`, `weights` and `out` are contiguous."
    return Program(doc, parameters, tuple(steps), _settings(schedule), "out", spec)


def training_program(spec: BlockSpec, schedule: Training) -> Program:
    """Build the program that runs both layers in the forward of a training step.

    It returns the result, and then what the backward needs: the pre-activations, the tensors of `SortedPairs`, and each
    layer's product with lora_A, or None.
    """
    spec = with_names(spec)
    first = _first_layer(spec, schedule.forward, keeps_pre=True)
    second = _second_layer(spec, schedule.forward, takes_out=False)
    kept = [name if terms else "None" for name, terms in zip(("up_lora_rows", "lora_rows"), spec.terms, strict=True)]
    keep_lora_rows = [Let("up_lora_rows", "lora_rows")] if spec.terms[0] else []
    steps = [*_SIZES, *first, *keep_lora_rows, *second]
    parameters = ("x", "ids", "weights", *spec.parameters(range(len(spec.operands))))
    doc, result = "Compute the result from the tokens, for a training step.", ", ".join(["out", "pre", *_SORTED, *kept])
    return Program(doc, parameters, tuple(steps), _settings(schedule.forward), result, spec)


def up_program(spec: BlockSpec, schedule: Training) -> Program:
    """Build the first half of a training forward, from the tokens to the pre-activations and the activations."""
    spec = with_names(spec)
    steps, doc = _first_layer(spec, schedule.forward, keeps_pre=True), "Compute the activations from the tokens."
    return _training(spec, schedule, up_matmul, doc, ["x", "ids", "weights"], steps, ", ".join(["pre", "h", *_SORTED]))


def down_program(spec: BlockSpec, schedule: Training) -> Program:
    """Build the second half of a training forward, from the activations to the combined result."""
    spec = with_names(spec)
    steps, doc = _second_layer(spec, schedule.forward, takes_out=False), "Compute the result from the activations."
    return _training(spec, schedule, down_matmul, doc, ["h", "weights", *_SORTED], steps, "out")


def down_backward_program(spec: BlockSpec, schedule: Training, needs: Needs, is_kept: bool = False) -> Program:
    """Build the backward of the second layer, from the result's gradient to the pre-activations'.

    The program computes only the gradients in `needs`, which may include the routing weights' and the layer's own. With
    `is_kept`, it takes the forward's product with lora_A as a parameter.
    """
    spec = with_names(spec)
    down, tile, is_weighted = spec.down, schedule.inner_gradient, spec.weight_at == "output"
    trains_matrix, d_out = down.weight.operand in needs.operands, Factor("d_out", spec.out_features, is_gathered=True)
    lora = LowRankSteps(spec, down_matmul(spec), schedule.forward)
    stores_h = trains_matrix or lora.is_trained(needs)
    partials = ceil_div(spec.inner, tile.block_n) if needs.routing else 0

    def inner_gradient(read: BlockSpec) -> list[Step]:
        matmul, rows = transposed(down_matmul(read), "back"), max(tile.block_m // tile.epilogue_subtiles, 1)
        whole = replace(tile, epilogue_subtiles=1)
        step = kernel.InnerGradient(read, matmul, whole, rows, needs.rows, stores_h, partials)
        steps: list[Step] = [Allocate("factors", "pre", ("pairs",), torch.float32)]
        for name, width, dtype in [
            ("d_h", not step.aliases_d_pre and spec.inner, None),
            ("d_pre", needs.rows and len(spec.branches) * spec.inner, None),
            ("h", stores_h and spec.inner, None),
            ("partials", partials, torch.float32),
        ]:
            steps += [Allocate(name, "pre", ("pairs", width), dtype)] if width else []
        return [*steps, step] if step.aliases_d_pre else [*steps, step, Free(("d_h",))]

    steps: list[Step] = []
    if needs.rows or needs.routing or stores_h:
        steps += lora.backward(d_out)
        steps += _reading_weights(spec, schedule.forward, down_matmul, inner_gradient)
    if needs.routing:
        bias_of = spec if down.bias and is_weighted else None
        steps += [D_WEIGHTS, kernel.RoutingGradient(spec, spec.out_features, partials, False, bias_of, spec.scale)]
    steps += _allocate_gradients(spec, needs)
    steps += lora.gradients(needs, h := Factor("h", spec.inner), d_out, is_kept)
    gradients: list[kernel.ParameterGradient] = []
    if trains_matrix:
        wanted = schedule.weight_gradient
        gradients.append(kernel.WeightGradient.fitted(spec, "down_gradient", down.weight, False, d_out, h, wanted))
    if down.bias and down.bias.operand in needs.operands:
        name, columns, rows = "down_bias_gradient", range(spec.out_features), schedule.bias_gradient_rows
        gradients.append(kernel.BiasGradient(spec, name, down.bias, is_weighted, d_out, columns, rows, spec.scale))
    steps += _overlapped(gradients, schedule)
    inputs = ["d_out", "pre", "ids", "weights", *_SORTED, *(["kept"] if is_kept else [])]
    doc = "Compute the pre-activations' gradient from the result's."
    return _training(spec, schedule, down_matmul, doc, inputs, steps, _gradients(spec, "d_pre", needs))


def up_backward_program(spec: BlockSpec, schedule: Training, needs: Needs, is_kept: bool = False) -> Program:
    """Build the backward of the first layer, from the pre-activations' gradient to the tokens'.

    The program computes only the gradients in `needs`, which may include the routing weights' and the layer's own. With
    `is_kept`, it takes the forward's product with lora_A as a parameter.
    """
    spec = with_names(spec)
    forward, matmul, is_weighted = schedule.forward, up_matmul(spec), spec.weight_at == "input"

    def token_gradient(read: BlockSpec) -> list[Step]:
        return [kernel.TokenGradient(read, transposed(up_matmul(read), "tokens"), schedule.token_gradient)]

    x, width, columns = Factor("x", spec.hidden, is_gathered=True), len(spec.branches) * spec.inner, columns_of(matmul)
    lora, steps = LowRankSteps(spec, matmul, forward), list[Step]()
    if needs.rows or needs.routing or lora.is_trained(needs):
        steps += lora.backward(Factor("d_pre", width))
    if needs.rows or needs.routing:
        steps += [
            Allocate("y", "x", ("pairs", spec.hidden)),
            *_reading_weights(spec, forward, up_matmul, token_gradient),
        ]
        if needs.rows:  # `x` has no rows if no gradient reads it
            steps.append(Allocate("out", "x", ("tokens", spec.hidden)))
            steps.append(kernel.Combine(spec, spec.hidden, forward.combine_columns, is_weighted))
        if needs.routing:
            steps += [D_WEIGHTS, kernel.RoutingGradient(spec, spec.hidden, dots_rows=True)]
        steps.append(Free(("y",), "before the weights' gradients take its place"))
    steps += [*_allocate_gradients(spec, needs), *lora.gradients(needs, x, Factor("d_pre", width), is_kept)]
    gradients: list[kernel.ParameterGradient] = []
    for segment in (segment for segment in segments(matmul) if segment.view.operand in needs.operands):
        start, name = min(columns[name].start for name in segment.names), f"{segment.name}_gradient"
        d_pre, wanted = (
            Factor("d_pre", len(segment.names) * spec.inner, part_of=(start, width)),
            schedule.weight_gradient,
        )
        gradients.append(kernel.WeightGradient.fitted(spec, name, segment.view, is_weighted, d_pre, x, wanted))
    for name, projection in matmul.projections:
        if (bias := projection.bias) and bias.operand in needs.operands:
            d_pre, own, rows = Factor("d_pre", width), range(width)[columns[name]], schedule.bias_gradient_rows
            gradients.append(kernel.BiasGradient(spec, f"{name}_bias_gradient", bias, False, d_pre, own, rows))
    steps += _overlapped(gradients, schedule)
    inputs = ["d_pre", "x", "weights", *_SORTED, *(["kept"] if is_kept else [])]
    doc = "Compute the tokens' gradient from the pre-activations'."
    return _training(spec, schedule, up_matmul, doc, inputs, steps, _gradients(spec, "out", needs))


def _matvecs(spec: BlockSpec, schedule: Decode) -> list[Step]:
    """Return the steps of a `Decode` schedule, which runs both layers as matrix-vector products."""
    up, down = up_matmul(spec), down_matmul(spec)
    if up.panels[0].pairing != "interleaved":  # only there does one load of both matrices save anything
        up = replace(up, panels=single_panels(up.projections))
    second: list[Step] = [kernel.DownMatvec(spec, down, schedule.down, schedule.columns_first)]
    if schedule.down.by_pair:
        y = Allocate("y", "x", ("pairs", spec.out_features), torch.float32)
        second = [y, kernel.PairMatvec(spec, down, schedule.down), kernel.SumPairs(spec)]
    return [
        _allocate_out(spec, unless_given=True),
        *_as_bytes(spec, schedule, up, down),
        Allocate("h", "x", ("pairs", spec.inner)),
        kernel.UpMatvec(spec, up, schedule.up, schedule.columns_first),
        *second,
    ]


def _first_layer(spec: BlockSpec, schedule: Grouped, keeps_pre: bool) -> list[Step]:
    """Return the steps that sort the (token, expert) pairs in `ids`, and compute the activations `h` from `x`."""
    tile, to_fp8 = schedule.up, schedule.matmuls_dequantized_to_fp8()
    in_8_bits = isinstance(tile, In8Bits)  # `x` and `h` are quantised, with a scale for each group

    def multiply(read: BlockSpec) -> list[Step]:
        steps = _allocate_rows(spec, "h", "pairs", spec.inner, in_8_bits)
        if keeps_pre:
            steps.append(Allocate("pre", "x", ("pairs", len(spec.branches) * spec.inner)))
        steps.append(kernel.Up(read, up_matmul(read), tile, keeps_pre))
        if not tile.tma_rows:
            return steps
        # TMA cannot gather, so it reads a copy of the tokens with a row for each pair.
        tokens, width = ("x8", in_whole_groups(spec.hidden)) if schedule.in_8_bits else ("x", spec.hidden)
        spread = kernel.Spread(spec, width, schedule.combine_columns, False, tokens)
        return [Allocate("y", tokens, ("pairs", width)), spread, *steps, Free(("y",))]

    sort = kernel.Sort(spec, tile.block_m, schedule.max_tokens, schedule.sort_chunk)
    steps = [*sort.buffers("ids"), sort]
    if in_8_bits:
        steps += [*_allocate_rows(spec, "x8", "tokens", spec.hidden, in_8_bits), kernel.QuantizeTokens(spec)]
    elif "up" in to_fp8:
        steps += [*_quantize_rows(spec, up_matmul(spec)), *_scale_ranges(spec, up_matmul(spec))]
    if "down" in to_fp8:  # here, it runs beside the sort
        steps += _scale_ranges(spec, down_matmul(spec))
    steps += LowRankSteps(spec, up_matmul(spec), schedule).forward(Factor("x", spec.hidden, is_gathered=True))
    return steps + _reading_weights(spec, schedule, up_matmul, multiply)


def _second_layer(spec: BlockSpec, schedule: Grouped, takes_out: bool) -> list[Step]:
    """Return the steps that multiply the activations `h` by the down matrix, and combine the products into `out`."""

    def multiply(read: BlockSpec) -> list[Step]:
        down = kernel.Down(read, down_matmul(read), schedule.down)
        if "down" not in schedule.matmuls_dequantized_to_fp8():
            return [down]
        return [*_quantize_rows(spec, down.matmul), down, Free(("h8",))]

    return [
        Allocate("y", "h", ("pairs", spec.out_features), spec.dtype),
        *LowRankSteps(spec, down_matmul(spec), schedule).forward(Factor("h", spec.inner)),
        *_reading_weights(spec, schedule, down_matmul, multiply),
        Free(("h",), "so that the result can take its place"),
        _allocate_out(spec, takes_out),
        kernel.Combine(spec, spec.out_features, schedule.combine_columns, spec.weight_at == "output", spec.scale),
    ]


def _reading_weights(
    spec: BlockSpec, schedule: Grouped, layer: Layer, multiply: Callable[[BlockSpec], list[Step]]
) -> list[Step]:
    """Return the steps that run one expert layer: those that prepare its weights, then the matmul's from `multiply`.

    If the schedule asks for it, the weights are dequantised or cast into a temporary copy, which is freed afterwards.
    A large layer is copied and multiplied a few experts at a time.
    """
    steps = _as_bytes(spec, schedule, layer(spec))
    if not schedule.dequantizes_once:
        return steps + multiply(through_copies(spec))
    dense = with_names(with_dequantized_weights(spec), "dense")
    copies = {dense.names[each.weight.operand]: each.weight.operand for _, each in layer(dense).projections}
    for name, index in sorted(copies.items(), key=lambda copy: copy[1]):
        steps.append(Allocate(name, "tiles", dense.operands[index].shape, spec.dtype))
    at_once = experts_in_a_copy(spec, layer(spec))
    copy = kernel.Dequantize(spec, layer(spec), dense, layer(dense), at_once)
    for step in multiply(dense):
        if not isinstance(step, kernel.GroupedMatmul):
            steps.append(step)
        elif at_once == spec.experts:
            steps += [copy, step]
        else:
            kernels = copy, kernel.SelectTiles(at_once), replace(step, tiles="some_tiles")
            steps += [Allocate("some_tiles", "tiles", ("tiles.numel()",)), ForExperts(spec.experts, at_once, kernels)]
    return [*steps, Free(tuple(dense.parameters(copies.values())))]


def _as_bytes(spec: BlockSpec, schedule: Schedule, *matmuls: Matmul) -> list[Step]:
    """Return the steps that view e4m3 weights as bytes, on GPUs for which Triton refuses that dtype."""
    if not spec.format or spec.format.storage.dtype != torch.float8_e4m3fn or schedule.native_fp8:
        return []
    operands = sorted({projection.weight.operand for each in matmuls for _, projection in each.projections})
    return [Let(name, f"{name}.view(torch.uint8)") for name in (spec.names[index] for index in operands)]


def _allocate_rows(spec: BlockSpec, name: str, rows: str, width: int, in_8_bits: bool) -> list[Step]:
    if not (spec.format and in_8_bits):
        return [Allocate(name, "x", (rows, width))]
    values = Allocate(name, "x", (rows, in_whole_groups(width)), spec.format.storage.dtype)
    return [values, Allocate(f"{name}_scales", "x", (rows, ceil_div(width, BLOCK)), torch.float32)]


def _quantize_rows(spec: BlockSpec, matmul: Matmul) -> list[Step]:
    rows = kernel.QuantizeRows(spec, matmul)
    return [
        Allocate(f"{rows.tensor}8", "x", (rows.count, in_whole_groups(matmul.size_k)), torch.float8_e4m3fn),
        Allocate(f"{rows.tensor}8_scales", "x", (rows.count,), torch.float32),
        rows,
    ]


def _scale_ranges(spec: BlockSpec, matmul: Matmul) -> list[Step]:
    ranges = Allocate(f"{matmul.name}_ranges", "x", (spec.experts, matmul.outputs), torch.int16)
    return [ranges, kernel.ScaleRanges(spec, matmul)]


def _allocate_out(spec: BlockSpec, unless_given: bool) -> Step:
    return Allocate("out", "weights", ("tokens", spec.out_features), spec.out_dtype, unless_given=unless_given)


def _allocate_gradients(spec: BlockSpec, needs: Needs) -> list[Step]:
    layouts = {index: spec.operands[index].stacked(spec.experts) for index in needs.operands}
    return [Allocate(spec.gradient_of(n), spec.names[n], it.shape, strides=it.strides) for n, it in layouts.items()]


def _overlapped(gradients: list[kernel.ParameterGradient], schedule: Training) -> list[kernel.ParameterGradient]:
    """Let each of a layer's gradient kernels run on the multiprocessors that the last wave of the one before leaves."""
    if len(gradients) < 2 or not schedule.overlaps_gradients:
        return gradients
    first, *others = gradients
    return [replace(first, starts_overlap=True), *(replace(each, overlaps_previous=True) for each in others)]


def _gradients(spec: BlockSpec, rows: str, needs: Needs) -> str:
    """Return the source of the list that a generated backward returns, with only the gradients that `needs` asks for.

    The order is: the layer's input (named `rows`), the routing weights, and the layer's parameters.
    """
    names = [name for name, is_needed in [(rows, needs.rows), ("d_weights", needs.routing)] if is_needed]
    return f"[{', '.join([*names, *map(spec.gradient_of, needs.operands)])}]"


def _training(
    spec: BlockSpec, schedule: Training, layer: Layer, doc: str, inputs: list[str], steps: Sequence[Step], result: str
) -> Program:
    parameters = (*inputs, *spec.parameters(layer(spec).operands))
    return Program(doc, parameters, (*_SIZES, *steps), _settings(schedule.forward), result, spec)


def _settings(schedule: Schedule) -> Settings:
    return Settings(**{name: value for name, value in vars(schedule).items() if name in Settings._fields})
