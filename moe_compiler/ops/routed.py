"""Runs a router and its experts in one call, which saves host time in both decoding and training.

A decode step goes straight to the generated functions that the last step of its shape ran. A training step launches
the router and the experts before autograd records either.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..lowering.guards.layouts import KnownLayouts
from ..lowering.privates import is_observed
from ..runtime.compiled import compiled_experts
from ..runtime.launch import Launcher
from ..runtime.loader import interpreting
from ..runtime.runner import Run
from ..runtime.torch_state import current_gpu, is_watched
from .chunks import fits_one_sort
from .experts import Weights, check_rows, run_experts
from .router import compiled_router, record_router, run_router
from .training import TrainingCall


class _Launches(NamedTuple):
    """A function that runs a router and its experts, with the index of their GPU, or -1 for a CPU.

    It takes the tokens, the router's inputs and the experts' tensors, and returns None if it cannot serve them.
    """

    run: Run
    gpu: int


_recent = KnownLayouts[_Launches]()  # by the router's key and the spec, and the layouts of the tokens and router inputs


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
    if not isinstance(tensors, list):
        routed = run_router(inputs, program, private)
        return [*routed, tensors.run(x, routed[ids_at], routed[weights_at], spec)]
    is_inference = not torch.is_grad_enabled() and not is_observed()
    for fits, (run, gpu) in _recent.entries.get((program, spec), ()) if is_inference else ():
        # The plan's guard has tested the layouts of `tensors`.
        if fits(x, *inputs) and (gpu < 0 or gpu == current_gpu()) and (results := run(x, *inputs, *tensors)):
            return results
    if torch.is_grad_enabled() and not is_watched(x):
        router, compiled = compiled_router(program, inputs[0].device), compiled_experts(spec, x.device)
        if router.trains(inputs) and fits_one_sort(len(x) * compiled.spec.top_k):
            call = TrainingCall(compiled, x, tensors)
            with torch.no_grad():
                routed = run_router(inputs, router.for_training.key)
                check_rows(x, routed[ids_at], routed[weights_at], compiled.spec)
                call.launch(routed[ids_at], routed[weights_at])
            routed = record_router(router, inputs, private, routed)
            return [*routed, call.record(routed[ids_at], routed[weights_at])]
    routed = run_router(inputs, program, private)
    total = run_experts(x, routed[ids_at], routed[weights_at], tensors, spec)
    if is_inference and not is_watched(x) and not _recent.get((x, *inputs), (program, spec)):
        _remember(inputs, program, routed, (ids_at, weights_at), x, tensors, spec)
    return [*routed, total]


def _remember(
    inputs: list[Tensor],
    program: str,
    routed: list[Tensor],
    places: tuple[int, int],
    x: Tensor,
    tensors: list[Tensor],
    spec: str,
) -> None:
    """Keep the generated functions that an inference call has just run, if a like call can run them directly.

    `places` has the indices of the expert ids and of the routing weights in `routed`, the router's outputs.
    """
    runner, count = compiled_experts(spec, x.device).runner, len(inputs)
    ids, weights = (routed[place] for place in places)
    if not (isinstance(runner, Launcher) and x.numel() and all(map(Tensor.is_contiguous, (x, *inputs, ids, weights)))):
        return
    route = compiled_router(program, inputs[0].device).compiled(inputs)
    if not (route and (experts := runner.compiled(x, ids, weights, tensors))):
        return

    def both(route: Run, experts: Run, x: Tensor, *others: Tensor) -> list[Tensor]:
        routed = route(*others[:count])
        return [*routed, experts(x, routed[places[0]], routed[places[1]], *others[count:])]

    def if_aligned(*arguments: Tensor) -> list[Tensor] | None:
        return None if math.gcd(*map(Tensor.data_ptr, arguments)) % 16 else both(route, experts, *arguments)

    replay = None
    if x.is_cuda and runner.kernels.target.is_nvidia and not interpreting():
        from ..runtime.replay import replay_of

        with torch.cuda.device(x.device):
            replay = replay_of(both, (route, experts), (x, *inputs, *tensors))
    _recent.add((x, *inputs), (program, spec), _Launches(replay or if_aligned, x.get_device()))
