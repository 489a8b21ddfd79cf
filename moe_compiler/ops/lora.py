"""Runs experts that have LoRA adapters: gathers PEFT's lora_A and lora_B, and passes them to the fused kernels.

Factors in a wider dtype than the tokens' go through thin grouped matmuls of their own instead. So do factors with
dropout where there are no kernels, since torch's own masks are quicker there.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..lowering import peft
from ..lowering.ir import pointwise
from ..lowering.ir.block import BlockSpec
from ..lowering.ir.low_rank import RANK_STEP, Term, Terms, has_dropout
from ..lowering.ir.matmuls import columns_of, segments, up_matmul
from ..lowering.paths import resolve
from ..lowering.peft import Adapters
from ..runtime.compiled import CompiledExperts, compiled_experts
from ..runtime.loader import why_no_kernels
from ..runtime.torch_state import constant_when_compiling, is_watched
from . import rows as row_ops
from .chunks import fits_one_sort, in_chunks
from .experts import need_gradients, run_experts
from .recompute import checkpointed, needs_compiled_checkpoint
from .snapshots import snapshot_of_tokens
from .training import TrainingCall
from .transposes import with_experts_first

# An adapter's `place` is this for the down projection. In the first layer it is the index of a segment: a weight matrix
# that holds the gate projection, the up projection or both.
SECOND_LAYER = -1


class Adapter(NamedTuple):
    """One LoRA adapter on one weight matrix of the experts, with its factors stacked over the experts."""

    place: int
    lora_a: Tensor  # [experts, rank, inputs]
    lora_b: Tensor  # [experts, outputs, rank]
    dropout: float
    scale: float


class Adapted:
    """A block's expert weights together with their PEFT LoRA layers. A plan takes it in place of the weights."""

    def __init__(self, module: nn.Module, base: Any, adapters: Adapters) -> None:
        """Collect the PEFT LoRA layers on a block's experts, by their paths, to run with the base weights.

        `base` is a list of those weights, or the module that holds them quantised or sharded.
        """
        self.base = base
        self.layers = [(operand, [resolve(module, path) for path in paths]) for operand, paths in adapters]
        self.factors: list[tuple[int, list[Tensor]]] = []  # set by `run`: (operand, each expert's lora_A or lora_B)
        self.stacks: list[tuple[int, Tensor]] = []  # likewise: (operand, a factor that PEFT holds for all experts)

    def run(self, x: Tensor, ids: Tensor, weights: Tensor, spec: str) -> Tensor:
        """Run the experts with the adapters that are active now, and return each token's weighted sum."""
        active = [(operand, layers, name) for operand, layers in self.layers for name in peft.active(layers[0])]
        if not active:
            return run_experts(x, ids, weights, self.base, spec)
        if not isinstance(self.base, list) and not self.base.takes_adapters:
            raise RuntimeError(f"these experts are {self.base.description}, so they cannot take adapters")
        tensors, base_spec = self.base, spec
        if not isinstance(self.base, list):
            (_, tensors, base_spec), weights = self.base.resolve(ids, spec), self.base.depending(weights)
        if tensors[0].device != x.device:
            raise RuntimeError(f"the tokens are on {x.device}, and the experts on {tensors[0].device}")
        places, flat, dropouts = [], [], []
        for operand, layers, name in active:
            is_transposed, place, moves, outputs = _layout(spec, base_spec, operand)
            delta = peft.delta_of(layers, name)
            self.factors += [(operand, group) for group in delta.parameters]
            lora_a, lora_b = _scaled_factors(delta, is_transposed, x)
            lora_b = with_experts_first(lora_b, ids)
            flat += [lora_a, _with_rows_moved(lora_b, moves, outputs) if moves else lora_b]
            self.stacks += [] if delta.parameters else [(operand, factor) for factor in flat[-2:]]
            places.append(place)
            dropouts.append(peft.dropout_of(layers[0], name))
        if needs_compiled_checkpoint(base_spec, any(each.dtype != x.dtype for each in flat)):
            op, rest = torch.ops.moe_compiler.adapted_experts, (tensors, base_spec, places, flat, dropouts)
            return checkpointed(lambda *rows: op(*rows, *rest), x, ids, weights, [], is_random=any(dropouts))
        run = torch.ops.moe_compiler.adapted_experts if is_watched(x) else _run
        return run(x, ids, weights, tensors, base_spec, places, flat, dropouts)


def _scaled_factors(delta: peft.Delta, is_transposed: bool, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return an adapter's lora_A and lora_B in the compute dtype, with its scale multiplied in, so no kernel has it.

    The scale goes into lora_A. In fp16, one above 1 goes into lora_B instead: lora_B is tiny early in training, and its
    product with a small gradient could underflow before the scale is applied.
    """
    lora_a, lora_b = (delta.left.mT, delta.right.mT) if is_transposed else (delta.right, delta.left)
    dtype, scale = _arithmetic_dtype(x, lora_a.dtype), delta.scale
    if dtype != torch.float16:
        return _times(lora_a, scale, dtype).contiguous(), _times(lora_b, None, dtype)
    growth = scale.detach().abs().clamp(min=1) if isinstance(scale, Tensor) else max(abs(scale), 1.0)
    return _times(lora_a, scale / growth, dtype).contiguous(), _times(lora_b, growth, dtype)


def _times(factor: Tensor, scale: float | Tensor | None, dtype: torch.dtype) -> Tensor:
    """Return a factor times a scale, if there is one, in `dtype`. A cast makes it contiguous in the same copy."""
    # A compiled graph multiplies by 1 too, since the test would make it depend on the scale's value.
    if scale is not None and (isinstance(scale, Tensor) or torch.compiler.is_compiling() or scale != 1):
        is_widened = dtype.itemsize > factor.dtype.itemsize
        factor = (factor.to(dtype) if is_widened else factor) * scale
    return factor if factor.dtype == dtype else factor.to(dtype, memory_format=torch.contiguous_format)


Move = tuple[tuple[int, int, int], tuple[int, int, int]]  # a source and a target slice of rows, as (start, stop, step)


@constant_when_compiling
def _layout(spec: str, base_spec: str, operand: int) -> tuple[bool, int, tuple[Move, ...], int]:
    """Return how an adapter on one operand of `spec` maps onto the base weights, which `base_spec` describes.

    The result has four parts: whether the operand is stored as [inputs, outputs]; the adapter's `place` in `base_spec`;
    the row slices that map lora_B onto the base's layout, if its rows must move; and the row count after that move.
    Rows move because a weight container keeps gate and up in one matrix, in an order of its own.
    """
    return _cached_layout(spec, base_spec, operand)


@functools.lru_cache(maxsize=1024)
def _cached_layout(spec: str, base_spec: str, operand: int) -> tuple[bool, int, tuple[Move, ...], int]:
    block, base = BlockSpec.parse(spec), up_matmul(BlockSpec.parse(base_spec))
    found = [(place, each) for place, each in enumerate(segments(up_matmul(block))) if each.view.operand == operand]
    view = found[0][1].view if found else block.down.weight
    is_transposed = view.in_stride != block.operands[operand].strides[-1]
    if not found or not BlockSpec.parse(base_spec).format:  # plain weights keep their layout
        return is_transposed, found[0][0] if found else SECOND_LAYER, (), 0
    names, ours, theirs = found[0][1].names, columns_of(up_matmul(block)), columns_of(base)
    first = min(ours[name].start for name in names)
    moves = tuple(
        ((ours[name].start - first, ours[name].stop - first, ours[name].step), (it.start, it.stop, it.step))
        for name in names
        for it in [theirs[name]]
    )
    stays = len(names) == len(theirs) and all(source == target for source, target in moves)
    return is_transposed, 0, () if stays else moves, len(theirs) * block.inner


def _with_rows_moved(lora_b: Tensor, moves: tuple[Move, ...], outputs: int) -> Tensor:
    """Return a stacked lora_B with `outputs` rows: zeros, with each (source, target) slice in `moves` copied in."""
    moved = lora_b.new_zeros((lora_b.shape[0], outputs, lora_b.shape[2]))
    for source, target in moves:
        moved[:, slice(*target)] = lora_b[:, slice(*source)]
    return moved


def _arithmetic_dtype(x: Tensor, stored: torch.dtype) -> torch.dtype:
    """Return the dtype in which to multiply by LoRA factors that are stored as `stored`.

    That is the tokens' dtype, except for fp16 tokens with factors of another dtype, outside autocast. There PEFT would
    multiply in a wider range, in which small gradients survive, so fp32 is used.
    """
    is_too_narrow = x.dtype == torch.float16 and stored != torch.float16
    return torch.float32 if is_too_narrow and not torch.is_autocast_enabled(x.device.type) else x.dtype


def _run(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    tensors: list[Tensor],
    spec: str,
    places: list[int],
    flat: list[Tensor],
    dropouts: Sequence[float] | None = None,
    scales: Sequence[float] | None = None,
) -> Tensor:
    """Run the experts with LoRA adapters. This implements the op `adapted_experts`.

    `places`, `dropouts` and `scales` have one entry for each adapter, and `flat` has two: its lora_A and its lora_B.
    `scales` are compiled into the kernels. Only stored programs pass them: `Adapted` scales the factors instead.
    """
    if not fits_one_sort(ids.numel()):
        rest = tensors, spec, places, flat, dropouts, scales
        return in_chunks(lambda rows, chosen, shares: _run(rows, chosen, shares, *rest), x, ids, weights)
    experts, count = compiled_experts(spec, x.device), len(places)
    adapters = [*map(Adapter, places, flat[::2], flat[1::2], dropouts or [0.0] * count, scales or [1.0] * count)]
    drops_slowly = any(each.dropout for each in adapters) and why_no_kernels(x.dtype, x.device)
    if drops_slowly or any(each.lora_a.dtype != x.dtype for each in adapters):
        run = functools.partial(_run_beside_kernels, tensors=tensors, experts=experts, adapters=adapters)
        if experts.spec.recomputes and need_gradients(x, weights, [*tensors, *flat]) and not is_watched(x):
            return checkpointed(run, x, ids, weights, [], is_random=any(each.dropout for each in adapters))
        return run(x, ids, weights)
    first, second = ([each for each in adapters if (each.place == SECOND_LAYER) is layer] for layer in (False, True))
    terms = _terms(first), _terms(second)
    tensors = [*tensors, *_joined(first, experts.up.segments), *_joined(second, 1)]
    experts = experts.with_terms(terms)
    if not any(map(has_dropout, terms)):
        return run_experts(x, ids, weights, tensors, experts.text)
    # Dropout always takes the training path. The inference path splits a large call into chunks, which would give a
    # checkpointed forward different masks from its recomputation.
    seed = torch.randint(torch.iinfo(torch.int64).max, (1,), device=x.device)
    return TrainingCall(experts, x, [*tensors, seed]).run(ids, weights)


def _terms(adapters: list[Adapter]) -> Terms:
    return tuple(Term(int(each.lora_a.shape[1]), each.scale, each.dropout) for each in adapters)


def _joined(adapters: list[Adapter], count: int) -> list[Tensor]:
    """Return one lora_A and one lora_B for a layer, with all its adapters concatenated along the rank.

    The layer has `count` segments, and each adapter's lora_B is zero outside its own. The total rank is padded to a
    multiple of `RANK_STEP`. With no adapters, the list is empty.
    """
    if not adapters:
        return []
    all_a, all_b = [each.lora_a for each in adapters], [each.lora_b for each in adapters]
    if count > 1:
        rows = all_b[0].shape[1]
        all_b = [F.pad(each.lora_b, (0, 0, each.place * rows, (count - 1 - each.place) * rows)) for each in adapters]
    lora_a, lora_b = (all_a[0], all_b[0]) if len(adapters) == 1 else (torch.cat(all_a, 1), torch.cat(all_b, 2))
    if padding := -lora_a.shape[1] % RANK_STEP:
        lora_a, lora_b = F.pad(lora_a, (0, 0, 0, padding)), F.pad(lora_b, (0, padding))
    # Normalise the strides: a contiguous tensor may have any stride along an axis of size 1.
    return [each.flatten().view(each.shape) if 1 in each.shape else each for each in (lora_a, lora_b)]


def _run_beside_kernels(
    x: Tensor, ids: Tensor, weights: Tensor, tensors: list[Tensor], experts: CompiledExperts, adapters: list[Adapter]
) -> Tensor:
    """Run the experts' up and down stages, and add the LoRA terms to each as separate grouped matmuls.

    Autograd differentiates those terms op by op.
    """
    block, call = experts.spec, TrainingCall(experts, x, tensors)
    (pre, _), routed, weights = call.up(ids, weights), weights, call.weights
    row_map, offsets = call.pairs.position.view(ids.shape), call.pairs.starts

    def product(rows: Tensor, adapter: Adapter) -> Tensor:
        rows = F.dropout(rows.to(adapter.lora_a.dtype), adapter.dropout)
        low_rank = row_ops.grouped_gemm(rows, adapter.lora_a, offsets) * adapter.scale
        return row_ops.grouped_gemm(low_rank, adapter.lora_b, offsets)

    def products(rows: Tensor, place: int) -> list[Tensor]:
        return [product(rows, each) for each in adapters if each.place == place]

    def weights_at(place: str) -> Tensor | None:
        return weights if block.weight_at == place else None

    if any(each.place != SECOND_LAYER for each in adapters):
        tokens = snapshot_of_tokens(x, routed) if block.weight_at == "input" and weights.requires_grad else x
        rows = row_ops.spread(tokens, row_map, weights_at("input"), ids.numel(), None)
        parts = pre.chunk(experts.up.segments, 1)
        pre = torch.cat([sum(products(rows, place), part).to(x.dtype) for place, part in enumerate(parts)], 1)
    columns = columns_of(experts.up.matmul)
    h = pointwise.evaluator(block.activation)({symbol: pre[:, columns[symbol.name]] for symbol in block.branches})
    if block.weight_at == "inner":
        h = h * row_ops.spread(weights.reshape(-1, 1), row_map.view(-1, 1), None, ids.numel(), None)
    out = call.down(pre, (h := h.to(x.dtype)).detach())
    for y in products(h, SECOND_LAYER):
        out = out.add(row_ops.combine(y, row_map, weights_at("output")).to(out.dtype), alpha=block.scale)
    return out


# A composite op: autograd and Inductor see the ops inside it. Dynamo sees only this op, and so need not trace sympy.
_library = torch.library.Library("moe_compiler", "FRAGMENT")
_library.define(f"adapted_experts{torch.library.infer_schema(_run, mutates_args=())}")
_library.impl("adapted_experts", _run, "CompositeImplicitAutograd")
