"""Checks a finished plan numerically: on random weights and tokens, it must match the code that it replaces.

Both run on the CPU in fp32, whatever the model's dtype and device, and neither touches the model's own tensors.
"""

from __future__ import annotations

import math
import types
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ..lowering import budget
from ..lowering.capture import isolated, prepare_call
from ..lowering.capture.fake import leaves
from ..lowering.capture.forwards import picks_implementation
from ..lowering.capture.sandbox import Listener, Sandbox
from ..lowering.decline import Decline
from ..lowering.example import Example
from ..lowering.ir.block import BlockSpec
from ..lowering.ir.groups import AnySpec, Groups, members_of, tensor_slices
from ..lowering.ir.router import ROUTERS
from ..lowering.marks import original_forward
from ..lowering.paths import Path, resolve
from ..lowering.plan.block import Plan
from ..lowering.replace.contexts import expect, report
from ..lowering.size_expressions import evaluate
from ..ops.routed import run_routed
from ..ops.router import run_router
from ..runtime import portable_router
from ..runtime.portable import Portable
from . import random_weights
from .float32 import InFloat32, widened
from .replicas import replica

MAX_ELEMENTS = budget.MAX_BYTES // 4  # of any one tensor
MAX_READ = 2**29  # if ten tokens would read more weight elements than this, only two tokens are run


def crosscheck(module: nn.Module, example: Example, plan: Plan) -> None:
    """Run a block's fused replacement and its original code on random data, and raise `Decline` if they differ.

    The check is skipped for statements that draw random numbers or call other libraries' ops, since running them would
    have side effects. It is also skipped if a weight is a tensor subclass, or if it would take too much memory.
    """
    is_plain = all(type(each) in (nn.Parameter, Tensor) for each in [*module.parameters(), *module.buffers()])
    if plan.has_effects or not is_plain or (call := _affordable_call(module, example, plan)) is None:
        return
    with isolated(example):  # in the plan's own grad mode, since the code may do more in the other
        try:
            want = _original_results(module, call, plan)
        except Exception:  # made-up weights may not suit the code, and then there is nothing to compare
            return
        got = _Execution(module, call, plan).of_plan()
    _compare(got, want)


def _affordable_call(module: nn.Module, example: Example, plan: Plan) -> Example | None:
    """Return the example call cut to a few tokens, for comparing a block's fused and original results.

    Return None if even those would take too much memory, or if the fused code does not accept those sizes.
    """
    layouts = random_weights.overlapping_layouts(plan.spec)
    weights = {id(resolve(module, path)) for path in plan.tensors}
    others = sum(each.numel() for each in [*module.parameters(), *module.buffers()] if id(each) not in weights)
    stacked = 0 if isinstance(plan.spec, BlockSpec) else plan.spec.experts * _expert_size(plan)
    if max(random_weights.pool_size(layouts), others, stacked) > MAX_ELEMENTS:
        return None
    is_quick = min(10 * plan.spec.top_k, plan.spec.experts) * _expert_size(plan) <= MAX_READ
    for call in [example.resized(2, 5), example.resized(1, 2)][0 if is_quick else 1 :]:
        is_admitted = all(evaluate(test, call.counts) for test in plan.size_tests)
        if is_admitted and plan.largest_value * call.tokens <= MAX_ELEMENTS:
            return call
    return None


def _expert_size(plan: Plan) -> int:
    """Count the weight elements of one expert."""
    return sum(math.prod(each.shape) for each in random_weights.layouts_of(plan.spec)) // plan.spec.experts


def _original_results(module: nn.Module, call: Example, plan: Plan) -> list[Tensor]:
    """Return the reference results for checking a fused block: those of its original code, on random weights.

    If transformers would choose another experts implementation in place of that code, it is run where it can be.
    """
    if picks_implementation(type(module)) and call.tokens * plan.spec.top_k * _expert_size(plan) <= MAX_ELEMENTS:
        with suppress(RuntimeError):  # its grouped_mm refuses odd sizes, and its loop does not
            return _Execution(module, call, plan).of_transformers()
    return _Execution(module, call, plan).of_statements()


class _Execution(Listener):
    """One execution of the original code or of the plan, on random tensors.

    Every execution gets the same values, in tensors of its own.
    """

    def __init__(self, module: nn.Module, call: Example, plan: Plan) -> None:
        super().__init__()
        self._module, self._plan, self._mode = module, plan, InFloat32(call.device)
        self._sandbox = Sandbox(self, call.inference)
        weights = random_weights.expert_weights(random_weights.overlapping_layouts(plan.spec), plan.spec.hidden**-0.5)
        keys = [id(resolve(module, path)) for path in plan.tensors]
        self._made = dict(zip(keys, weights, strict=True))
        self._weights = [self._made[key] for key in keys]  # tied weights stay tied
        self._seeds = {id(each): seed for seed, each in enumerate([*module.parameters(), *module.buffers()], start=1)}
        generator = torch.Generator().manual_seed(0)

        def argument(given: Tensor) -> Tensor:
            values = torch.randn(given.shape, generator=generator, device="cpu") if given.is_meta else given
            return self._mode.standing_for(values.to(widened(given.dtype), copy=True), given.dtype)

        self._call = call.map_tensors(argument)

    def tensor(self, tensor: Tensor, path: Path) -> Tensor:
        """Return the random tensor that replaces one of the module's tensors while fused and original are compared.

        It is made when the code first reads that tensor, and then reused.
        """
        if id(tensor) not in self._made:
            self._made[id(tensor)] = random_weights.other_tensor(tensor, self._seeds.get(id(tensor), 0))
        return self._mode.standing_for(self._made[id(tensor)], tensor.dtype)

    def of_statements(self) -> list[Tensor]:
        """Run the block's original expert loop with random weights in place of its own, and return the results."""
        return self._results(prepare_call(self._module, self._call, self._sandbox, lambda value: value))

    def of_transformers(self) -> list[Tensor]:
        """Run the module's forward with the experts implementation that transformers picks, and return its results."""
        copy = replica(self._module)
        registries: list[Any] = [table for each in copy.modules() for table in (each._parameters, each._buffers)]
        for registry in registries:
            registry.update({name: self.tensor(each, ()) for name, each in registry.items() if each is not None})
        args, kwargs = replace(self._call, values=(copy, *self._call.values[1:])).call_arguments()
        return self._results(lambda: original_forward(type(copy))(*args, **kwargs))

    def of_plan(self) -> list[Tensor]:
        """Run the block's fused graph on random weights, with torch's ops in place of kernels; return the results."""
        swaps: dict[int, Any] = {id(run_router): _route, id(run_routed): _route_and_run}
        swaps |= dict.fromkeys([id(expect), id(report)], lambda *_: None)
        names = {name: swaps.get(id(value), value) for name, value in self._plan.forward.__globals__.items()}
        plan = replace(self._plan, forward=types.FunctionType(self._plan.forward.__code__, names))
        root, weights = self._sandbox.of(self._module), _RandomWeights(plan.spec, self._weights)
        given = weights if isinstance(plan.spec, Groups) else weights[tensor_slices(plan.spec)[0]]
        return self._results(lambda: plan.forward(root, given, self._call.values))

    def _results(self, run: Callable[[], Any]) -> list[Tensor]:
        """Call `run`, and return the tensors in its result followed by the arguments, which it may have written to."""
        with self._mode:
            return [*leaves(run(), Tensor), *self._call.tensors]


@dataclass
class _RandomWeights:
    """Holds random weights for a block's experts. The plan uses this object as if it were a weight container."""

    spec: AnySpec
    tensors: list[Tensor]

    def __getitem__(self, part: slice) -> _RandomWeights | list[Tensor]:
        """Return the weights of the group of experts whose tensors lie at `part`."""
        member = random_weights.overlapping(members_of(self.spec)[tensor_slices(self.spec).index(part)])
        return _RandomWeights(member, self.tensors[part]) if isinstance(member, BlockSpec) else self.tensors[part]

    def run(self, x: Tensor, ids: Tensor, weights: Tensor, spec: str) -> Tensor:
        """Compute the experts with torch's own ops."""
        assert isinstance(self.spec, BlockSpec)
        return Portable(self.spec).infer(x, ids, weights, self.tensors)


def _route(inputs: list[Tensor], key: str, *_: Any) -> list[Tensor]:
    """Compute a fused router's outputs with torch's own ops, in place of its kernel, for the numerical check."""
    router = ROUTERS[key]
    leading = inputs[0].shape[: router.token_axes]
    is_per_token = [op.detail[1] for op in router.ops if op.kind == "input"]
    rows = [
        each.reshape(leading.numel() if has_rows else 1, -1).expand(leading.numel(), -1)
        for each, has_rows in zip(inputs, is_per_token, strict=True)
    ]
    results = zip(portable_router.evaluate(router, rows), router.outputs, strict=True)
    return [each.reshape(*leading, *tail) if keeps_axes else each for each, (_, tail, keeps_axes) in results]


def _route_and_run(
    inputs: list[Tensor], key: str, private: Any, ids_at: int, weights_at: int, x: Tensor, tensors: Any, spec: str
) -> list[Tensor]:
    """Return a fused router's outputs and then its experts' result, using torch's ops, for the numerical check."""
    routed = _route(inputs, key)
    return [*routed, tensors.run(x, routed[ids_at], routed[weights_at], spec)]


def _compare(got: list[Tensor], want: list[Tensor]) -> None:
    for ours, theirs in zip(got, want, strict=True):
        if ours.shape != theirs.shape:
            raise Decline(f"its result has the shape {list(theirs.shape)}, and the fused one {list(ours.shape)}")
        error, size = (ours.double() - theirs.double()).norm(), theirs.double().norm()
        if size.isfinite() and not error <= _tolerance() * size:
            raise Decline(f"on random tokens the fused result differs from its own by {error / size:.1e}")


def _tolerance() -> float:
    """Return the relative error allowed, which lets half the digits differ.

    The check looks for mistakes; rounding error is for the tests to measure.
    """
    is_reduced = torch.backends.mkldnn.matmul.fp32_precision in ("bf16", "tf32")  # type: ignore[attr-defined, unused-ignore]
    return torch.finfo(torch.bfloat16 if is_reduced else torch.float32).eps ** 0.5
