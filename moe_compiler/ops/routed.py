"""Runs a router and its experts in one call, so that a training step launches both before autograd records either."""

from __future__ import annotations

import torch
from torch import Tensor

from ..lowering.privates import is_observed
from ..runtime.compiled import compiled_experts
from .chunks import fits_one_sort
from .experts import Weights, check_rows, run_experts
from .router import compiled_router, record_router, run_router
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
    first = inputs[0]
    is_plain = isinstance(tensors, list) and not is_observed() and type(x) is type(first) is Tensor and not x.is_meta
    if is_plain and (device := x.device) == first.device:
        assert isinstance(tensors, list)
        router, experts = compiled_router(program, device), compiled_experts(spec, device)
        if not torch.is_grad_enabled():
            routed = router.run(inputs)
            ids, weights = routed[ids_at], routed[weights_at]
            if ids.shape[0] != x.shape[0]:  # the plan's guard and the router's program settle all else
                check_rows(x, ids, weights, experts.spec)
            return [*routed, experts.runner.infer(x, ids, weights, tensors)]
        if router.trains(inputs) and fits_one_sort(len(x) * experts.spec.top_k):
            call = TrainingCall(experts, x, tensors)
            with torch.no_grad():
                routed = router.for_training.run(inputs)
                check_rows(x, routed[ids_at], routed[weights_at], experts.spec)
                call.launch(routed[ids_at], routed[weights_at])
            routed = record_router(router, inputs, private, routed)
            return [*routed, call.record(routed[ids_at], routed[weights_at])]
    routed = run_router(inputs, program, private)
    return [*routed, run_experts(x, routed[ids_at], routed[weights_at], tensors, spec)]
