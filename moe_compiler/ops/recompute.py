"""Runs experts so that only their inputs are saved for the backward, which recomputes the rest."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..lowering.ir.block import BlockSpec
from ..runtime.torch_state import constant_when_compiling, is_capturing, is_exporting
from .snapshots import snapshot, snapshot_of_tokens


def recomputing_spec(spec: str) -> str:
    """Return a block's JSON spec, flagged so that the backward recomputes the activations instead of saving them.

    With grad mode off, return it unchanged.
    """
    return _constant_with_flag(spec) if torch.is_grad_enabled() else spec


@constant_when_compiling
def _constant_with_flag(spec: str) -> str:
    return _with_flag(spec)


@functools.lru_cache(maxsize=1024)
def _with_flag(spec: str) -> str:
    return replace(BlockSpec.parse(spec), recomputes=True).text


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
