"""Converts a block's original weights, in whatever layout, to the tensors of a `QuantizedWeights`, and back."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..arguments import check_tensor
from ..checkpoints.state_dicts import SCALES, read_fp8
from ..lowering.ir.block import BlockSpec
from ..lowering.ir.formats import FP8_BLOCK, FP8_GROUP, Format
from ..lowering.ir.matmuls import Matmul
from ..lowering.ir.operands import FLOAT_DTYPES, Operand, View
from ..lowering.ir.stacked import stacked_spec
from ..runtime import rounding
from ..runtime.matrices import Matrices, part_of
from ..stores import STORE, Replacement, store_of
from .coded import each_expert, matmuls_of, random_stack
from .store import QuantizedWeights


def replacement(spec: BlockSpec, names: Sequence[str], form: Format, tensors: dict[str, Tensor]) -> Replacement:
    """Return a container of the quantised `tensors`, to take the place of a block's original weights, `names`."""
    return Replacement(QuantizedWeights(spec.text, names, spec.operands[0].dtype, form, tensors), load_original_keys)


def quantised_holder(block: nn.Module) -> QuantizedWeights | None:
    """Return the container that holds all of a block's quantised experts, on the device or offloaded, or else None."""
    holder = getattr(store_of(block), "holder", None)
    return holder if isinstance(holder, QuantizedWeights) else None


def quantized_stack(name: str, weights: Tensor, form: Format) -> tuple[Tensor, Tensor]:
    """Quantise weights `[E, outputs, inputs]`, and return their values and scales. Meta weights give meta results.

    `name` is what error messages call the argument.
    """
    check_tensor(name, weights, ("E", "outputs", "inputs"), FLOAT_DTYPES)
    if not weights.numel() or not (weights.is_meta or weights.isfinite().all()):
        raise ValueError(f"{name}: expected finite weights, and no size 0")
    values, scales = _allocated(weights, form, *weights.shape).values()
    for expert, matrix in enumerate(() if weights.is_meta else weights.detach()):
        values[expert], scales[expert] = rounding.quantize(matrix, form)
    if not _stay_finite(values, scales, form, weights.shape[2], weights.dtype):
        raise ValueError(f"{name}: some weights are so large that {form.name} rounds them beyond {weights.dtype}")
    return values, scales


def _stay_finite(values: Tensor, scales: Tensor, form: Format, depth: int, dtype: torch.dtype) -> bool:
    """Tell whether a stack's values and scales dequantise to weights that are all finite in `dtype`."""
    if values.is_meta:
        return True
    largest = rounding.scale_values(scales, form.storage).abs().max().item() * -form.storage.least
    matrices = each_expert({"w": values, "w_scale": scales}, "w", form, depth)
    return largest <= torch.finfo(dtype).max or all(each.weights(form, dtype).isfinite().all() for each in matrices)


def _allocated(like: Tensor, form: Format, experts: int, width: int, depth: int) -> dict[str, Tensor]:
    layouts = rounding.layouts(form, width, depth, like.dtype)
    return {kind: like.new_empty((experts, *shape), dtype=dtype) for kind, (shape, dtype) in layouts.items()}


@torch.no_grad()
def quantized(spec: BlockSpec, tensors: Sequence[Tensor], form: Format) -> dict[str, Tensor]:
    """Quantise a block's original tensors, an expert at a time, and return those of a `QuantizedWeights` by name.

    Raises `ValueError` for a weight that is not finite, or that would not be once it is rounded.
    """
    matrices, like, result = Matrices(spec, tensors), tensors[0], dict[str, Tensor]()
    if not form.storage.can_round and not like.is_meta:
        raise ValueError(f"floating weights cannot be rounded to {form.name}")
    for suffix, matmul in matmuls_of(spec):
        parts = _allocated(like, form, spec.experts, len(matmul.projections) * matmul.width, matmul.size_k)
        for expert in range(0 if like.is_meta else spec.experts):
            parts[""][expert], parts["_scale"][expert] = rounding.quantize(_matrix(matrices, matmul, expert), form)
        if not _stay_finite(parts[""], parts["_scale"], form, matmul.size_k, like.dtype):
            raise ValueError(f"its weights are not all finite, or {form.name} would round some beyond {like.dtype}")
        result |= {f"w{suffix}{kind}": part for kind, part in parts.items()}
    return with_biases(spec, result, tensors)


@torch.no_grad()
def with_biases(spec: BlockSpec, packed: dict[str, Tensor], tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    """Return all tensors of a `QuantizedWeights` in order: the `packed` weights and scales, and the stacked biases.

    `tensors` are the block's original ones, of which only the biases are read.
    """
    matrices, result = Matrices(spec, tensors), dict[str, Tensor]()
    for suffix, matmul in matmuls_of(spec):
        result |= {name: tensor for name, tensor in packed.items() if name.startswith(f"w{suffix}")}
        result |= _biases(matrices, matmul, f"b{suffix}", packed["w2"])
    return result


def original_biases(spec: BlockSpec, names: Sequence[str], stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """Rebuild a block's original bias tensors, by name, from a weight container's. This undoes `with_biases`."""
    result: dict[str, Tensor] = {}
    for suffix, matmul in matmuls_of(spec):
        for index, (_, projection) in enumerate(matmul.projections):
            if view := projection.bias:
                operand, group = spec.operands[view.operand], spec.group(names)[view.operand]
                biases = stored[f"b{suffix}"].narrow(1, index * matmul.width, matmul.width)
                for name in (name for name in group if name not in result):
                    result[name] = biases.new_empty_strided(operand.shape, operand.strides).zero_()
                for expert, bias in enumerate(biases):
                    part_of([result[name] for name in group], view, expert, matmul.width).copy_(bias)
    return result


@torch.no_grad()
def in_format(spec: BlockSpec, tensors: dict[str, Tensor], found: Format, form: Format) -> dict[str, Tensor]:
    """Return a container's tensors, which are in the format `found`, in `form`, with no weight changed.

    That works where the formats have the same codes, and scales that `form` shares are equal. Otherwise this raises
    `ValueError`.
    """
    if (found.storage, found.group) == (form.storage, form.group):
        return tensors
    failure = ValueError(f"the weights are {found.label}, and the model is {form.label}")
    if found.storage != form.storage and {found.storage, form.storage} != {FP8_BLOCK, FP8_GROUP}:
        raise failure
    result = dict(tensors)
    for suffix, matmul in matmuls_of(spec):
        name, depth, parts = f"w{suffix}", matmul.size_k, []
        chosen = torch.arange(0, depth, form.group or depth, device="cpu") // (found.group or depth)
        for matrix in each_expert(tensors, name, found, depth):
            zeros = None if matrix.zeros is None else matrix.zeros[:, chosen]
            parts.append(matrix._replace(scales=matrix.scales[:, chosen], zeros=zeros).stored(form))
        result |= {name + kind: torch.stack([part[kind] for part in parts]) for kind in parts[0]}
        pairs = zip(each_expert(tensors, name, found, depth), each_expert(result, name, form, depth), strict=True)
        if not all(torch.equal(old.weights(found), new.weights(form)) for old, new in pairs):
            raise failure
    return result


def random_packed(spec: BlockSpec, form: Format, device: torch.device) -> dict[str, Tensor]:
    """Return random quantised weights and scales for a block, by their names in `QuantizedWeights`, for timing."""
    result: dict[str, Tensor] = {}
    for suffix, matmul in matmuls_of(spec):
        sizes = spec.experts, len(matmul.projections) * matmul.width, matmul.size_k
        result |= random_stack(f"w{suffix}", form, sizes, spec.dtype, device)
    return result


@torch.no_grad()
def expand_into(spec: BlockSpec, tensors: Sequence[Tensor], packed: dict[str, Tensor], form: Format) -> None:
    """Dequantise the `packed` weights into a block's original `tensors`, in place. The biases stay as they are."""
    matrices = Matrices(spec, tensors)
    for suffix, matmul in matmuls_of(spec):
        for expert, coded in enumerate(each_expert(packed, f"w{suffix}", form, matmul.size_k)):
            for (_, each), rows in zip(matmul.projections, coded.weights(form).split(matmul.width), strict=True):
                matrices.read(each.weight, expert, matmul.width, matmul.size_k).copy_(rows)


@functools.lru_cache(maxsize=256)
def _quantized_spec(text: str, form: Format) -> BlockSpec:
    spec = BlockSpec.parse(text)
    layouts = [each for each in spec.operands for _ in range(spec.experts if each.per_expert else 1)]
    blanks = [torch.empty_strided(each.shape, each.strides, dtype=each.dtype, device="meta") for each in layouts]
    operands = {name: Operand.of(tensor) for name, tensor in quantized(spec, blanks, form).items()}
    return stacked_spec(spec, operands, form)


def quantized_spec(spec: BlockSpec, form: Format | None) -> BlockSpec:
    """Return the spec that a GPU runs once a block is quantised to `form`. With no format, return `spec` itself."""
    return _quantized_spec(spec.text, form) if form else spec


def _matrix(matrices: Matrices, matmul: Matmul, expert: int) -> Tensor:
    return torch.cat(
        [matrices.read(each.weight, expert, matmul.width, matmul.size_k) for _, each in matmul.projections]
    )


def _biases(matrices: Matrices, matmul: Matmul, name: str, like: Tensor) -> dict[str, Tensor]:
    """Return `{name: a matmul's stacked biases}`, with zeros for a projection that lacks one; or {} if all do."""
    views = [projection.bias for _, projection in matmul.projections]
    if not any(views):
        return {}

    def read(view: View | None, expert: int) -> Tensor:
        return (
            matrices.read(view, expert, matmul.width)
            if view
            else like.new_zeros(matmul.width, dtype=matrices.spec.dtype)
        )

    return {name: torch.stack([torch.cat([read(view, e) for view in views]) for e in range(matrices.spec.experts)])}


def load_original_keys(block: nn.Module, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
    """Convert a state dict's entries under a quantised block's original keys into those of its weight container.

    This is the block's pre-hook for `load_state_dict`. Floating weights are quantised, and fp8 weights are taken with
    their scales as they are. Pickles name this function, so it keeps its name and arguments.
    """
    store, errors = quantised_holder(block), rest[-1]
    if store is None:
        return
    originals = store.originals()
    if not any(prefix + name in state_dict for name in originals):
        return
    try:
        spec, keys = BlockSpec.parse(store.spec), [prefix + name for name in store.names]
        tensors = [_given(state_dict, prefix + name, originals[name]) for name in store.names]
        scales = {key + SCALES: state_dict.pop(key + SCALES) for key in keys if key + SCALES in state_dict}
        if any(tensor.dtype.itemsize == 1 for tensor in tensors):
            entries = dict(zip(keys, tensors, strict=True)) | scales
            result = with_biases(spec, read_fp8(spec, keys, entries, store.form), tensors)
        elif scales:
            raise ValueError(f"weights with a `{SCALES}` have been converted to {tensors[0].dtype}")
        else:
            result = quantized(spec, tensors, store.form)
    except ValueError as error:
        errors.append(f"{prefix.rstrip('.') or 'the block'}: {error}")
        return
    for name in originals:
        del state_dict[prefix + name]
    state_dict.update({f"{prefix}{STORE}.{name}": tensor for name, tensor in state_of(store, result).items()})


def state_of(store: QuantizedWeights, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the state dict that loads tensors in their documented layout into a weight container."""
    return tensors | {"format": store.header()}


def stored_in(store: QuantizedWeights, state: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Return the tensors in a weight container's state dict, or raise `ValueError` if one is missing.

    This undoes `state_of`. `prefix` is what the error puts before a tensor's name.
    """
    if missing := store.tensors.keys() - state.keys():
        raise ValueError(f"state_dict: {prefix}{min(missing)} is missing")
    return store.upgraded(state.get("format", store.header()), {name: state[name] for name in store.tensors})


def _given(state_dict: dict[str, Any], key: str, like: Tensor) -> Tensor:
    if key not in state_dict:
        raise ValueError(f"a quantised block loads all of its original tensors at once, and {key} is missing")
    if (tensor := state_dict[key]).shape != like.shape:
        raise ValueError(f"{key} has shape {list(tensor.shape)}, and the model's is {list(like.shape)}")
    return laid_out(tensor, like)


def laid_out(tensor: Tensor, like: Tensor) -> Tensor:
    """Return a tensor's values with the strides of `like`, copying them only if the strides differ."""
    if tensor.stride() == like.stride():
        return tensor
    return tensor.new_empty_strided(like.shape, like.stride()).copy_(tensor)
