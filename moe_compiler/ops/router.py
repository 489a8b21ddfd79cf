"""Defines `torch.ops.moe_compiler.route`, which runs a router in one kernel, and its backward in another."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from ..lowering.ir import router_gradient
from ..lowering.ir.router import ROUTERS
from ..lowering.schedule.program import Program
from ..lowering.schedule.row_programs import router_program
from ..lowering.schedule.target import Target
from ..runtime import portable_router
from ..runtime.loader import kernels_of
from ..runtime.repeats import cache_launch, repeat
from ..runtime.torch_state import bare_apply, is_watched
from .higher_order import is_higher_order
from .snapshots import mark_private


def run_router(inputs: list[Tensor], program: str, private: tuple[int, ...] = ()) -> list[Tensor]:
    """Run a fused router on its inputs, and return its outputs. `program` is the router's key in `ROUTERS`.

    If the router needs gradients, values saved for its backward may follow its own outputs. `private` gives the indices
    of the outputs that only the experts read, so that their backward need not copy those.
    """
    if (outputs := repeat(program, inputs)) is not None:
        return outputs
    if torch.is_grad_enabled() and router_trains(inputs, program):
        return record_router(inputs, program, private, None)
    if is_watched(inputs[0]):
        return route(inputs, program)
    outputs = _route(inputs, program)
    if inputs[0].numel():
        cache_launch(program, inputs, kernels_of("moe_router", inputs[0].device).bound(_program, (program,), *inputs))
    return outputs


def router_trains(inputs: list[Tensor], program: str) -> bool:
    """Tell whether any input that the router can pass a gradient to requires one."""
    return any(each.requires_grad and index in _recording(program)[1] for index, each in enumerate(inputs))


def launch_router(inputs: list[Tensor], program: str) -> list[Tensor]:
    """Launch a router that trains, and return its outputs followed by the values that its backward needs.

    Call this with grad mode off, and then `record_router` to attach the results to autograd's graph.
    """
    return run_router(inputs, _recording(program)[0])


def record_router(
    inputs: list[Tensor], program: str, private: tuple[int, ...], launched: list[Tensor] | None
) -> list[Tensor]:
    """Add a router's call to autograd's graph, and return its outputs.

    `launched` is the result of `launch_router`, or None to run the router now.
    """
    recording, sources = _recording(program)
    inputs = [each if index in sources else each.detach() for index, each in enumerate(inputs)]
    return (_Differentiable.apply if is_watched(inputs[0]) else _apply_directly)(recording, private, launched, *inputs)


class _Differentiable(torch.autograd.Function):
    """The autograd node of a fused router. Its backward is another router program, run as one kernel."""

    @staticmethod
    def forward(
        ctx: Any, program: str, private: tuple[int, ...], launched: list[Tensor] | None, *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        outputs, flows = launched or run_router(list(inputs), program), _flows(program)
        ctx.program, ctx.shapes = program, [each.shape for each in inputs]
        mark_private(ctx, private)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*[output for output, flow in zip(outputs, flows, strict=True) if not flow])
        ctx.save_for_backward(*outputs[len(outputs) - ROUTERS[program].saved :])
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        given, results = [each for each in gradients if each is not None], list[Tensor | None]([None] * len(ctx.shapes))
        if given:
            program, inputs = _backward(ctx.program, tuple(each is not None for each in gradients))
            arguments = [*ctx.saved_tensors, *given]
            if is_higher_order(given[0]):
                rows = portable_router.evaluate(ROUTERS[program], arguments)
            else:
                rows = run_router(arguments, program)
            for index, gradient in zip(inputs, rows, strict=True):
                is_shared = not ROUTERS[ctx.program].ops[index].detail[1]
                gradient, shape = gradient.sum(0) if is_shared else gradient, ctx.shapes[index]
                results[index] = gradient if gradient.shape == shape else gradient.reshape(shape)
        return None, None, None, *results


_apply_directly = bare_apply(_Differentiable)


@functools.cache
def _recording(program: str) -> tuple[str, frozenset[int]]:
    """Return the registry key of a fused router's training variant, and the indices of its differentiable inputs.

    That variant also returns the values that its backward needs.
    """
    router = ROUTERS[program]
    return router_gradient.recording(router).key, router_gradient.gradient_sources(router)


@functools.cache
def _flows(program: str) -> list[bool]:
    """Return a flag for each of the router's outputs, which says whether that output is differentiable."""
    flows = router_gradient.differentiable(ROUTERS[program])
    return [flows[op] for op, *_ in ROUTERS[program].outputs]


@functools.cache
def _backward(program: str, given: tuple[bool, ...]) -> tuple[str, tuple[int, ...]]:
    """Return the registry key of a fused router's backward, and the indices of the inputs that it gives gradients.

    `given` flags the router's outputs that have a gradient.
    """
    graph, inputs = router_gradient.backward(ROUTERS[program], given)
    return graph.key, inputs


def _allocate(inputs: list[Tensor], program: str) -> list[Tensor]:
    router, first = ROUTERS[program], inputs[0]
    leading = first.shape[: router.token_axes]
    flat = leading if router.token_axes == 1 else [leading.numel()]
    return [
        first.new_empty((*(leading if keeps_axes else flat), *tail), dtype=router.ops[op].dtype)
        for op, tail, keeps_axes in router.outputs
    ]


def _route(inputs: list[Tensor], program: str) -> list[Tensor]:
    if not inputs[0].numel():
        return _allocate(inputs, program)
    return kernels_of("moe_router", inputs[0].device)(_program, (program,), *map(Tensor.contiguous, inputs))


def _program(target: Target, key: str) -> Program:
    return router_program(target, ROUTERS[key])


route = torch.library.custom_op("moe_compiler::route", _route, mutates_args=())
route.register_fake(_allocate)
