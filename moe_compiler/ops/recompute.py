"""Runs experts so that only their inputs are saved for the backward, which recomputes the rest."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..lowering.ir.block import BlockSpec
from ..lowering.ir.matmuls import fills_operands
from ..lowering.verify.saved_memory import are_sparse
from ..runtime.torch_state import constant_when_compiling, is_capturing, is_exporting, is_watched
from .snapshots import snapshot, snapshot_of_tokens

HAS_SPARSE_IDS = "_moe_compiler_has_sparse_ids"  # a block's attribute: what the last count of its ids found


def recomputing_spec(spec: str) -> str:
    """Return a block's JSON spec, flagged so that the backward recomputes the activations instead of saving them.

    With grad mode off, return it unchanged.
    """
    return _constant_with_flag(spec) if torch.is_grad_enabled() else spec


def recomputing_if_sparse(module: nn.Module, ids: Tensor, experts: int, spec: str) -> str:
    """Return a block's JSON spec, flagged for recomputation if many of the slots in `ids` name no expert.

    This is for ids of unknown origin. Counting them waits for the device, so on a GPU only a block's first eager
    training call does it. A compiled graph takes the last answer.
    """
    if not torch.is_grad_enabled():
        return spec
    is_sparse = getattr(module, HAS_SPARSE_IDS, None)
    if not is_watched(ids) and (is_sparse is None or ids.is_cpu) and ids.numel() and not is_capturing(ids):
        is_sparse = vars(module)[HAS_SPARSE_IDS] = are_sparse(ids, experts)
    return recomputing_spec(spec) if is_sparse else spec


@constant_when_compiling
def _constant_with_flag(spec: str) -> str:
    return _with_flag(spec)


@functools.lru_cache(maxsize=1024)
def _with_flag(spec: str) -> str:
    return replace(BlockSpec.parse(spec), recomputes=True).text


def needs_compiled_checkpoint(spec: str, has_wide_adapters: bool = False) -> bool:
    """Tell whether torch.compile is tracing experts whose graph would keep too much without `checkpointed`.

    It would keep contiguous copies of the weights, or all steps of LoRA factors in a wider dtype than the tokens'.
    """
    is_traced = torch.compiler.is_dynamo_compiling() and torch.is_grad_enabled()
    return is_traced and _keeps_too_much(spec, has_wide_adapters)


@constant_when_compiling
def _keeps_too_much(spec: str, has_wide_adapters: bool) -> bool:
    block = BlockSpec.parse(spec)
    return (has_wide_adapters and block.recomputes) or not (block.format or fills_operands(block))


def checkpointed(
    function: Callable[..., Tensor], x: Tensor, ids: Tensor, weights: Tensor, others: Sequence[Tensor], is_random: bool
) -> Tensor:
    """Call `function(x, ids, weights, *others)` under an activation checkpoint.

    This is for experts that autograd sees op by op. `is_random` says that the function draws random numbers.
    """
    # An exported graph holds no checkpoint, and the generator's state cannot be read while a CUDA graph is captured.
    if is_exporting() or (is_random and not torch.compiler.is_compiling() and is_capturing(x)):
        return function(x, ids, weights, *others)
    inputs = snapshot_of_tokens(x, weights), snapshot(ids), snapshot(weights), *others
    # A compiled graph always keeps the generator's state, and warns if it is told not to.
    keeps_state = is_random or torch.compiler.is_compiling()
    return checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=keeps_state)
