"""The last check on a plan: where the weights are real, it must give the original's numbers, less adapters."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ..lowering.capture import isolated, prepare_call
from ..lowering.capture.forwards import original_forward, picks_implementation
from ..lowering.capture.ghost import leaves
from ..lowering.capture.sandbox import Listener, Sandbox
from ..lowering.decline import Decline
from ..lowering.example import Example
from ..lowering.paths import Path, resolve
from ..lowering.plan.block import Plan


class _Copies(Listener):
    """Shares only the experts' weights: the statements may update other tensors in place."""

    def __init__(self, weights: list[torch.Tensor]) -> None:
        super().__init__()
        self._shared = set(map(id, weights))

    def tensor(self, tensor: torch.Tensor, path: Path) -> torch.Tensor:
        return tensor if id(tensor) in self._shared else tensor.detach().clone()


def crosscheck(module: nn.Module, example: Example, plan: Plan) -> None:
    """Statements that draw random numbers or call other libraries' ops are not run, since that would leave a trace."""
    stored = [*module.parameters(), *module.buffers()]
    if plan.has_effects or any(each.is_meta or type(each) not in (nn.Parameter, torch.Tensor) for each in stored):
        return
    weights = [resolve(module, path) for path in plan.tensors]
    generator = torch.Generator().manual_seed(0)

    def real(tensor: torch.Tensor) -> torch.Tensor:
        values = torch.randn(tensor.shape, generator=generator, device="cpu") if tensor.is_meta else tensor
        return values.to(example.device, tensor.dtype)

    def results(run: Callable[[Example, Sandbox], Any]) -> list[torch.Tensor]:
        """With the arguments, which it may have written to."""
        call = example.map_tensors(torch.clone)
        return [*leaves(run(call, Sandbox(_Copies(weights), example.inference)), torch.Tensor), *call.tensors]

    def by_transformers(call: Example, _: Sandbox) -> Any:
        args, kwargs = replace(call, values=(module, *call.values[1:])).call_arguments()
        return original_forward(type(module))(*args, **kwargs)

    with isolated(example), torch.no_grad():
        example = example.resized(2, 5).map_tensors(real)
        got = results(lambda call, sandbox: plan.run(sandbox.of(module), weights, call.values))
        want = None
        if picks_implementation(type(module)):
            with suppress(RuntimeError):  # its grouped_mm refuses odd sizes and autocast, and its loop does not
                want = results(by_transformers)
        want = want or results(lambda call, sandbox: prepare_call(module, call, sandbox, lambda value: value)())
        _compare(got, want, plan, convolves=any(each.dim() > 2 and each.shape[-1] == 1 for each in weights))


def _compare(got: list[torch.Tensor], want: list[torch.Tensor], plan: Plan, convolves: bool) -> None:
    for ours, theirs in zip(got, want, strict=True):
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            raise Decline(
                f"its result is {theirs.dtype} {list(theirs.shape)}, and the fused one {ours.dtype} {list(ours.shape)}"
            )
        wide = [each.cpu().double() for each in (ours, theirs)]  # not every device has float64
        error, size = (wide[0] - wide[1]).norm(), wide[1].norm()
        if size.isfinite() and not error <= _tolerance(plan, theirs.dtype, theirs.is_cuda and convolves) * size:
            raise Decline(f"on random tokens the fused result differs from its own by {error / size:.1e}")


def _tolerance(plan: Plan, dtype: torch.dtype, uses_cudnn: bool) -> float:
    """Half the digits. This looks for mistakes; rounding is for the tests to measure."""
    dtypes = [plan.spec.dtype, *[dtype] * dtype.is_floating_point]
    if torch.backends.cuda.matmul.fp32_precision == "tf32" or uses_cudnn:  # which takes TF32 by default
        dtypes.append(torch.float16)
    return max(torch.finfo(each).eps for each in dtypes) ** 0.5
