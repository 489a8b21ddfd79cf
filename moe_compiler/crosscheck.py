"""The last check on a plan: where the weights are real, it must give the original's numbers, less adapters."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .lowering.capture import isolated
from .lowering.capture.forwards import is_adapter, original_forward, traced_forward
from .lowering.capture.ghost import leaves
from .lowering.capture.shadow import Shadows
from .lowering.capture.surroundings import Surroundings
from .lowering.capture.trace import Call
from .lowering.decline import Decline
from .lowering.example import Example
from .lowering.paths import resolve
from .lowering.plan import Plan


def crosscheck(module: nn.Module, example: Example, plan: Plan) -> None:
    stored = [*module.parameters(), *module.buffers()]
    if any(tensor.is_meta or type(tensor) not in (nn.Parameter, torch.Tensor) for tensor in stored):
        return
    weights = [resolve(module, path) for path in plan.tensors]
    example, generator = example.resized(2, 3), torch.Generator().manual_seed(0)

    def real(tensor: torch.Tensor) -> torch.Tensor:
        values = torch.randn(tensor.shape, generator=generator, device="cpu") if tensor.is_meta else tensor
        return values.to(example.device, tensor.dtype)

    with isolated(example):
        example = example.map_tensors(real)

    def run(function: Callable[[nn.Module, Example], Any]) -> list[torch.Tensor]:
        cards = [example.device] if example.device.type == "cuda" else []
        with isolated(example), torch.random.fork_rng(cards), Surroundings(module).unchanged(), torch.no_grad():
            return list(leaves(function(_stand_in(module, weights), example.map_tensors(torch.clone)), torch.Tensor))

    def with_forward(forward: Callable[..., Any]) -> Callable[[nn.Module, Example], Any]:
        return lambda block, call: forward(block, *call.call_arguments()[0], **call.call_arguments()[1])

    got = run(lambda block, call: plan.run(block, weights, call.values))
    try:
        want = run(with_forward((traced_forward if is_adapter(type(module)) else original_forward)(type(module))))
    except RuntimeError:  # transformers' grouped_mm refuses odd sizes and autocast, and its loop does not
        want = run(with_forward(traced_forward(type(module))))
    for ours, theirs in zip(got, want, strict=True):
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            raise Decline(
                f"its result is {theirs.dtype} {list(theirs.shape)}, and the fused one {ours.dtype} {list(ours.shape)}"
            )
        error, size = (ours.double() - theirs.double()).norm(), theirs.double().norm()
        if size.isfinite() and not error <= _tolerance(plan, theirs.dtype) * size:
            raise Decline(f"on random tokens the fused result differs from its own by {error / size:.1e}")


def _tolerance(plan: Plan, dtype: torch.dtype) -> float:
    """Half the digits. This looks for mistakes; rounding is for the tests to measure."""
    dtypes = [plan.spec.dtype, *[dtype] * dtype.is_floating_point]
    if torch.backends.cuda.matmul.fp32_precision == "tf32":
        dtypes.append(torch.float16)
    return max(torch.finfo(each).eps for each in dtypes) ** 0.5


def _stand_in(module: nn.Module, weights: list[torch.Tensor]) -> nn.Module:
    """The module without hooks. It shares only the experts' weights: a forward may update the rest in place."""
    call, shared = Call((), None), set(map(id, weights))
    shadows = Shadows(
        tensor=lambda tensor, _: tensor if id(tensor) in shared else tensor.detach().clone(),
        call=lambda child, _, args, kwargs: traced_forward(type(child))(child, *args, **kwargs),
        assign=lambda *_: None,
        current_call=lambda: call,
    )
    return shadows.of(module)
