"""Runs a router and its experts in one call, so that a training step launches both before autograd records either."""

from __future__ import annotations

import torch
from torch import Tensor

from ..lowering.ir.block import BlockSpec
from ..runtime.torch_state import is_watched
from .chunks import fits_one_sort
from .experts import Weights, check_rows, run_experts
from .router import launch_router, record_router, router_trains, run_router
from .training import TrainingCall


def run_routed(
    inputs: list[Tensor],
    program: str,
    private: tuple[int, ...],
    ids_at: int,
    weights_at: int,
    x: Tensor,
    tensors: list[Tensor] | Weights,
    spec: str,
) -> list[Tensor]:
    """Run a fused router and then its experts. Return the router's outputs, followed by the experts' result.

    The first three arguments are as for `run_router`. `ids_at` and `weights_at` are the indices of the expert ids and
    the routing weights among the router's outputs.
    """
    trains = torch.is_grad_enabled() and isinstance(tensors, list) and router_trains(inputs, program)
    if not trains or is_watched(x) or not fits_one_sort(len(x) * BlockSpec.parse(spec).top_k):
        routed = run_router(inputs, program, private)
        return [*routed, run_experts(x, routed[ids_at], routed[weights_at], tensors, spec)]
    assert isinstance(tensors, list)
    call = TrainingCall(x, tensors, spec)
    with torch.no_grad():
        routed = launch_router(inputs, program)
        check_rows(x, routed[ids_at], routed[weights_at], BlockSpec.parse(spec))
        call.launch(routed[ids_at], routed[weights_at])
    routed = record_router(inputs, program, private, routed)
    return [*routed, call.record(routed[ids_at], routed[weights_at])]
