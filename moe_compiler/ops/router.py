"""Defines `torch.ops.moe_compiler.route`, which runs a router in one kernel, and its backward in another."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from ..lowering import zero3
from ..lowering.ir import router_gradient
from ..lowering.ir.router import ROUTERS
from ..lowering.schedule.program import Program
from ..lowering.schedule.row_programs import router_program
from ..lowering.schedule.target import Target
from ..runtime import portable_router
from ..runtime.loader import Kernels
from ..runtime.runner import Run
from ..runtime.torch_state import bare_apply, is_watched
from .higher_order import is_higher_order
from .snapshots import mark_private


def run_router(inputs: list[Tensor], program: str, private: tuple[int, ...] = ()) -> list[Tensor]:
    """Run a fused router on its inputs, and return its outputs. `program` is the router's key in `ROUTERS`.

    If the router needs gradients, values saved for its backward may follow its own outputs. `private` gives the indices
    of the outputs that only the experts read, so that their backward need not copy those.
    """
    if torch.is_grad_enabled() and any(each.requires_grad for each in inputs):
        router = compiled_router(program, inputs[0].device)
        if router.trains(inputs):
            return record_router(router, inputs, private, None)
    return route(inputs, program) if is_watched(inputs[0]) else _route(inputs, program)


@functools.cache
def compiled_router(program: str, device: torch.device) -> CompiledRouter:
    """Return the cached `CompiledRouter` for a router's key in `ROUTERS` and a device."""
    return CompiledRouter(program, device)


class CompiledRouter:
    """One fused router on one device: its kernel, and the routers that train it."""

    def __init__(self, key: str, device: torch.device) -> None:
        self.key, self.graph, self._device = key, ROUTERS[key], device
        self._kernels = Kernels("moe_router", device)
        self._backwards: dict[tuple[bool, ...], tuple[CompiledRouter, tuple[int, ...]]] = {}

    def run(self, inputs: list[Tensor]) -> list[Tensor]:
        """Launch the router's kernel, and return its outputs. Autograd records nothing."""
        if not inputs[0].numel():
            return _allocate(inputs, self.key)
        return self._kernels(self._program, (), *map(Tensor.contiguous, inputs))

    def compiled(self, inputs: list[Tensor]) -> Run | None:
        """Return the generated function that `run` has called for such inputs, or None if there has been none."""
        return self._kernels.compiled(self._program, (), *inputs)

    def trains(self, inputs: list[Tensor]) -> bool:
        """Tell whether any input that the router can pass a gradient to requires one."""
        return any(inputs[index].requires_grad for index in self.differentiable_inputs)

    @functools.cached_property
    def differentiable_inputs(self) -> frozenset[int]:
        """The indices of the inputs that the router can pass a gradient to."""
        return router_gradient.gradient_sources(self.graph)

    @functools.cached_property
    def differentiable_outputs(self) -> list[bool]:
        """For each of the router's outputs, whether it is differentiable."""
        flows = router_gradient.differentiable(self.graph)
        return [flows[op] for op, *_ in self.graph.outputs]

    @functools.cached_property
    def for_training(self) -> CompiledRouter:
        """The router that also returns, after its own outputs, the values that its backward needs."""
        return compiled_router(router_gradient.recording(self.graph).key, self._device)

    def backward(self, given: tuple[bool, ...]) -> tuple[CompiledRouter, tuple[int, ...]]:
        """Return the router's backward, which is a router too, and the indices of the inputs that it gives gradients.

        `given` flags the outputs that have a gradient.
        """
        if given not in self._backwards:
            graph, inputs = router_gradient.backward(self.graph, given)
            self._backwards[given] = compiled_router(graph.key, self._device), inputs
        return self._backwards[given]

    def _program(self, target: Target) -> Program:
        return router_program(target, self.graph)


def record_router(
    router: CompiledRouter, inputs: list[Tensor], private: tuple[int, ...], launched: list[Tensor] | None
) -> list[Tensor]:
    """Add a router's call to autograd's graph, and return its outputs.

    `launched` is the result of `router.for_training.run`, or None to run the router now. `private` is as for
    `run_router`.
    """
    inputs = [each if index in router.differentiable_inputs else each.detach() for index, each in enumerate(inputs)]
    apply = _Differentiable.apply if is_watched(inputs[0]) else _apply_directly
    return apply(router.for_training, private, launched, *inputs)


class _Differentiable(torch.autograd.Function):
    """The autograd node of a fused router. Its backward is another router program, run as one kernel."""

    @staticmethod
    def forward(
        ctx: Any, router: CompiledRouter, private: tuple[int, ...], launched: list[Tensor] | None, *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        outputs, flows = launched or run_router(list(inputs), router.key), router.differentiable_outputs
        ctx.router, ctx.shapes = router, [each.shape for each in inputs]
        mark_private(ctx, private)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*[output for output, flow in zip(outputs, flows, strict=True) if not flow])
        ctx.save_for_backward(*outputs[len(outputs) - router.graph.saved :])
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        given, results = [each for each in gradients if each is not None], list[Tensor | None]([None] * len(ctx.shapes))
        if given:
            backward, inputs = ctx.router.backward(tuple(each is not None for each in gradients))
            arguments = [*ctx.saved_tensors, *given]
            zero3.check_gathered(arguments)
            if is_higher_order(given[0]):
                rows = portable_router.evaluate(backward.graph, arguments)
            else:
                rows = run_router(arguments, backward.key)
            for index, gradient in zip(inputs, rows, strict=True):
                is_shared = not ctx.router.graph.ops[index].detail[1]
                gradient, shape = gradient.sum(0) if is_shared else gradient, ctx.shapes[index]
                results[index] = gradient if gradient.shape == shape else gradient.reshape(shape)
        return None, None, None, *results


_apply_directly = bare_apply(_Differentiable)


def _allocate(inputs: list[Tensor], program: str) -> list[Tensor]:
    router, first = ROUTERS[program], inputs[0]
    leading = first.shape[: router.token_axes]
    flat = leading if router.token_axes == 1 else [leading.numel()]
    return [
        first.new_empty((*(leading if keeps_axes else flat), *tail), dtype=router.ops[op].dtype)
        for op, tail, keeps_axes in router.outputs
    ]


def _route(inputs: list[Tensor], program: str) -> list[Tensor]:
    return compiled_router(program, inputs[0].device).run(inputs)


route = torch.library.custom_op("moe_compiler::route", _route, mutates_args=())
route.register_fake(_allocate)
