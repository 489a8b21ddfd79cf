"""Builds the programs for experts that all tokens run through, as when a whole batch makes one choice.

Nothing is sorted or gathered, so the matmuls are PyTorch's own, and generated kernels do all that lies between them. A
short step waits for the host instead, so there a generated matmul serves all slots in one launch.
"""

from __future__ import annotations

from collections.abc import Sequence

from moe_compiler.lowering.ir.block import BlockSpec
from moe_compiler.lowering.ir.matmuls import bias_segments, fills_operands, segments, up_matmul
from moe_compiler.lowering.ir.names import with_names
from moe_compiler.lowering.ir.operands import Operand
from moe_compiler.lowering.ir.sizes import is_dense
from moe_compiler.lowering.schedule.choose import token_buckets
from moe_compiler.lowering.schedule.dense_steps import (
    Activate,
    ActivationGradient,
    DenseDown,
    DenseInnerGradient,
    DenseMatmul,
    DenseTokenGradient,
    DenseUp,
    FinishSums,
    Linear,
    SumSlots,
    in_slots,
    linears,
)
from moe_compiler.lowering.schedule.program import (
    Allocate,
    Call,
    Free,
    Let,
    Needs,
    Program,
    Settings,
    Step,
)
from moe_compiler.lowering.schedule.target import Target

# Multiply-adds in a forward. With more, the device bounds a step, and cuBLAS's matmuls are worth their launches.
SHORT_FORWARD = 1.5e11
# Weights in one expert. Each block of tokens reads them all again, so they must stay in the L2 cache.
SMALL_EXPERT = 10**7
FEW_TOKENS = 512  # up to which inference takes small tiles


def can_train_dense(spec: BlockSpec) -> bool:
    """Tell whether these programs can train a block's experts: each of their tensors must be one matrix or bias."""
    return _has_plain_layers(spec) and all(operand.per_expert for operand in spec.operands)


def inference_tokens(spec: BlockSpec, target: Target) -> range:
    """Return the numbers of tokens for which `inference_program` is to run a batch that makes one choice.

    A single token is left to the matvecs, and a call that the device bounds to the grouped kernels, which are quicker.
    """
    if spec.shared or not _has_plain_layers(spec) or not has_generated_matmuls(spec, target):
        return range(0)
    for layer in linears(spec):  # a stack whose experts are not its first axis has gaps in each matrix
        if not is_dense((layer.outputs, layer.inputs), (layer.weight.out_stride, layer.weight.in_stride)):
            return range(0)
    if any(operand.dtype != spec.dtype for operand in spec.operands):
        return range(0)
    return range(2, min(most_tokens_of_short_step(spec), token_buckets(spec)[-1]) + 1)


def _has_plain_layers(spec: BlockSpec) -> bool:
    """Tell whether the experts are unquantised linear layers on the device, with no adapters."""
    if spec.format or spec.offloaded or any(spec.terms) or spec.weight_at == "input" or not fills_operands(spec):
        return False
    matrices, biases = ({(it.names, it.pairing) for it in of(up_matmul(spec))} for of in (segments, bias_segments))
    return biases <= matrices


def most_tokens_of_short_step(spec: BlockSpec) -> int:
    """Return the number of tokens up to which a step is taken to wait for the host."""
    return int(SHORT_FORWARD / (spec.top_k * _weights_of_an_expert(spec)))


def has_generated_matmuls(spec: BlockSpec, target: Target) -> bool:
    """Tell whether a `DenseMatmul` keeps up with cuBLAS.

    It does on Hopper, in 16 bits, for a small expert whose rows start on cache lines.
    """
    if target.tensor_cores != "wgmma" or target.shared_memory < DenseMatmul.shared_memory or spec.dtype.itemsize != 2:
        return False
    if any(size % DenseMatmul.depth for size in (spec.hidden, spec.inner, spec.out_features)):
        return False
    return _weights_of_an_expert(spec) <= SMALL_EXPERT and not any(each.is_interleaved for each in linears(spec))


def _weights_of_an_expert(spec: BlockSpec) -> int:
    return sum(each.outputs * each.inputs for each in linears(spec))


def inference_program(spec: BlockSpec, target: Target, aligned: bool, ids_wrap: bool, has_few_tokens: bool) -> Program:
    """Build the program that runs all tokens through the experts that the first one's ids name, in two launches.

    `aligned` says that every weight tensor starts on a 16-byte boundary. With `ids_wrap`, ids count as Python's do.
    """
    spec = with_names(spec)
    up = DenseUp(spec, spec.inner, is_inference=True, ids_wrap=ids_wrap, has_few_tokens=has_few_tokens)
    down = DenseDown(spec, spec.out_features, is_inference=True, ids_wrap=ids_wrap, has_few_tokens=has_few_tokens)
    steps = (
        Let("tokens", "x.shape[0]"),
        _count_tiles(up),
        Allocate("h", "x", (spec.top_k, "tokens", spec.inner)),
        up,
        Allocate("out", "x", ("tokens", spec.out_features), spec.out_dtype, unless_given=True),
        down,
    )
    parameters = ("x", "ids", "weights", *spec.parameters(range(len(spec.operands))), "out=None")
    settings = Settings(dependent_launch=target.dependent_launch, aligned=aligned)
    return Program("Run every token through the first one's experts.", parameters, steps, settings, "out")


def forward_program(spec: BlockSpec, target: Target, is_short: bool) -> Program:
    """Build the program that returns each token's weighted sum, and then the pre-activations of each first layer.

    `is_short` says that the step waits for the host, so that fewer launches are worth more than quicker matmuls.
    """
    spec = with_names(spec)
    *first, down = linears(spec)
    h = Allocate("h", "x", (spec.top_k, "tokens", spec.inner))
    out = Allocate("out", "x", ("tokens", spec.out_features), spec.out_dtype)
    if is_short and has_generated_matmuls(spec, target):
        up, pre = DenseUp(spec, spec.inner), (_allocate_pre(spec, layer) for layer in first)
        steps = [_count_tiles(up), *pre, h, up, out, DenseDown(spec, spec.out_features)]
    else:
        steps = [
            *_pre_activations(spec),
            h,
            Activate(spec, spec.inner),
            Allocate("y", "x", (spec.top_k, "tokens", spec.out_features)),
            *(_project(spec, down, slot, f"h[{slot}]", "y") for slot in range(spec.top_k)),
            Free(("h",), "so that the result can take its place"),
            out,
            SumSlots(spec, spec.out_features),
        ]
    doc, results = "Run every token through every expert.", ["out", *(each.pre for each in first)]
    return _program(spec, doc, ["x", "weights"], steps, results)


def backward_program(spec: BlockSpec, target: Target, is_short: bool, needs: Needs) -> Program:
    """Build the program that returns the gradients of the tokens, the routing weights and each of the experts' tensors.

    Those that `needs` does not ask for are None. It takes the pre-activations, unless the spec says to recompute them,
    and always computes their gradient. `is_short` is as for the forward.
    """
    spec, slots = with_names(spec), range(spec.top_k)
    *first, down = layers = linears(spec)
    trained = [each for each in layers if each.weight.operand in needs.operands]
    summed = tuple(each for each in layers if each.bias and each.bias.operand in needs.operands)
    kernel = ActivationGradient(spec, down in trained, needs.routing, summed)
    is_generated = is_short and has_generated_matmuls(spec, target)

    steps: list[Step] = [*(_pre_activations(spec) if spec.recomputes else ())]
    steps.append(Allocate("d_h", "x", (spec.top_k, "tokens", spec.inner)))
    if is_generated:
        inner = DenseInnerGradient(spec, spec.inner)
        steps += [_count_tiles(inner), inner]
    else:
        steps += [Call(f"torch.mm(d_out, {_matrix(spec, down, slot)}, out=d_h[{slot}])") for slot in slots]
    steps += [*_results_of(kernel), kernel, Free(("d_h",))]
    if down in trained:
        steps += [*_matrix_gradients(spec, down, f"d_out.expand({spec.top_k}, -1, -1)", "h"), Free(("h",))]
    if needs.rows and is_generated:
        steps += [Allocate("d_x", "x", ("tokens", spec.hidden)), DenseTokenGradient(spec, spec.hidden)]
    elif needs.rows:
        products = [f"d_{each.pre}[{slot}], {_matrix(spec, each, slot)}" for each in first for slot in slots]
        steps += [Let("d_x", f"torch.mm({products[0]})"), *(Call(f"d_x.addmm_({each})") for each in products[1:])]
    for layer in (each for each in first if each in trained):
        steps += _matrix_gradients(spec, layer, f"d_{layer.pre}", f"x.expand({spec.top_k}, -1, -1)")
    steps += _sums_in_one_launch(kernel) if is_generated else _sums_by_torch(kernel)
    steps += _bias_gradients(spec, summed)

    results = ["d_x" if needs.rows else "None", "d_weights" if needs.routing else "None"]
    for index in range(len(spec.operands)):
        results += [f"d_{name}" if index in needs.operands else "None" for name in in_slots(spec, index)]
    inputs = ["d_out", "x", "weights", *(() if spec.recomputes else (each.pre for each in first))]
    return _program(spec, "Compute the gradients from the result's.", inputs, steps, results)


def _program(spec: BlockSpec, doc: str, inputs: list[str], steps: Sequence[Step], results: list[str]) -> Program:
    tensors = [name for index in range(len(spec.operands)) for name in in_slots(spec, index)]
    return Program(doc, (*inputs, *tensors), (Let("tokens", "x.shape[0]"), *steps), Settings(), ", ".join(results))


def _count_tiles(matmul: DenseMatmul) -> Step:
    return Let("tiles", f"triton.cdiv(tokens, {matmul.rows})")


def _allocate_pre(spec: BlockSpec, layer: Linear) -> Step:
    return Allocate(layer.pre, "x", (spec.top_k, "tokens", layer.outputs))


def _pre_activations(spec: BlockSpec) -> list[Step]:
    steps: list[Step] = []
    for layer in linears(spec)[:-1]:
        steps.append(_allocate_pre(spec, layer))
        steps += [_project(spec, layer, slot, "x", layer.pre) for slot in range(spec.top_k)]
    return steps


def _project(spec: BlockSpec, layer: Linear, slot: int, rows: str, out: str) -> Step:
    """Return the step that runs `rows` through one expert's linear layer, into its slot of the tensor `out`."""
    arguments = f"{rows}, {_matrix(spec, layer, slot)}.T, out={out}[{slot}]"
    if layer.bias is None:
        return Call(f"torch.mm({arguments})")
    operand, name = spec.operands[layer.bias.operand], in_slots(spec, layer.bias.operand)[slot]
    return Call(f"torch.addmm({_viewed(name, operand, Operand((layer.outputs,), (1,), spec.dtype))}, {arguments})")


def _matrix(spec: BlockSpec, layer: Linear, slot: int) -> str:
    """Return the expression for one expert's weights, as an `[outputs, inputs]` matrix."""
    view = layer.weight
    matrix = Operand((layer.outputs, layer.inputs), (view.out_stride, view.in_stride), spec.dtype)
    return _viewed(in_slots(spec, view.operand)[slot], spec.operands[view.operand], matrix)


def _viewed(tensor: str, layout: Operand, wanted: Operand) -> str:
    """Return the expression for a tensor's memory in another layout."""
    if (layout.shape, layout.strides) == (wanted.shape, wanted.strides):
        return tensor
    return f"{tensor}.as_strided({list(map(int, wanted.shape))}, {list(map(int, wanted.strides))})"


def _results_of(kernel: ActivationGradient) -> list[Step]:
    """Return the steps that allocate what the kernel writes.

    A thread reads an element of `d_h` before it can compute the same element of a gradient, so one takes its place.
    """
    spec, steps = kernel.spec, list[Step]([Let("blocks", f"triton.cdiv(tokens, {kernel.rows})")])
    for index, layer in enumerate(linears(spec)[:-1]):
        name, is_in_place = f"d_{layer.pre}", index == 0 and layer.outputs == spec.inner
        steps.append(Let(name, "d_h") if is_in_place else Allocate(name, "x", (spec.top_k, "tokens", layer.outputs)))
    if kernel.stores_h:
        steps.append(Allocate("h", "x", (spec.top_k, "tokens", spec.inner)))
    if kernel.summed:
        steps.append(Allocate("bias_sums", "x", ("blocks", kernel.bias_width)))
    if kernel.stores_dots:
        steps.append(Allocate("dots", "weights", (kernel.dot_strips, "tokens", spec.top_k)))
    return steps


def _sums_by_torch(kernel: ActivationGradient) -> list[Step]:
    """Return the steps that add up the kernel's partial sums, into `d_biases` and `d_weights`."""
    steps: list[Step] = [Let("d_biases", "bias_sums.sum(0)")] if kernel.summed else []
    return [*steps, Let("d_weights", "dots.sum(0)")] if kernel.stores_dots else steps


def _sums_in_one_launch(kernel: ActivationGradient) -> list[Step]:
    """Return steps that do what those of `_sums_by_torch` do, with one generated kernel."""
    finish, top_k, steps, programs = FinishSums(kernel), kernel.spec.top_k, list[Step](), []
    if kernel.summed:
        steps.append(Allocate("d_biases", "x", (kernel.bias_width,)))
        programs.append(f"{finish.bias_strips}")
    if kernel.stores_dots:
        steps.append(Allocate("d_weights", "weights", ("tokens", top_k)))
        programs.append(f"triton.cdiv(tokens * {top_k}, {finish.pairs})")
    return [*steps, Let("programs", " + ".join(programs)), finish] if steps else []


def _matrix_gradients(spec: BlockSpec, layer: Linear, d_outputs: str, inputs: str) -> list[Step]:
    """Return the steps that compute the gradient of a layer's weights for all experts, in the weights' own layout."""
    sides = [(d_outputs, layer.outputs), (inputs, layer.inputs)]
    (left, rows), (right, columns) = sides if layer.weight.in_stride == 1 else sides[::-1]
    product = Operand((spec.top_k, rows, columns), (rows * columns, columns, 1), spec.dtype)
    index = layer.weight.operand
    stacked = _viewed(f"torch.bmm({left}.mT, {right})", product, spec.operands[index].stacked(spec.top_k))
    return [Let("".join(f"d_{name}, " for name in in_slots(spec, index)).strip(), f"{stacked}.unbind()")]


def _bias_gradients(spec: BlockSpec, summed: tuple[Linear, ...]) -> list[Step]:
    """Return the steps that cut `d_biases` into each bias's gradient."""
    biases = [(each.bias.operand, int(each.outputs)) for each in summed if each.bias]
    parts = [(index, size, f"d_{in_slots(spec, index)[slot]}") for slot in range(spec.top_k) for index, size in biases]
    if not parts:
        return []
    pieces = f"d_biases.split_with_sizes({[size for _, size, _ in parts]})"
    steps: list[Step] = [Let("".join(f"{name}, " for *_, name in parts).strip(), pieces)]
    for index, size, name in parts:
        if (viewed := _viewed(name, Operand((size,), (1,), spec.dtype), spec.operands[index])) != name:
            steps.append(Let(name, viewed))
    return steps
