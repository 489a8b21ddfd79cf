"""The pipeline for one block: capture, detect, verify, replace, and guard."""

from __future__ import annotations

import hashlib
import linecache
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.fx import Graph

from moe_compiler.lowering.capture import capture, isolated
from moe_compiler.lowering.decline import Decline, Unexamined, declining
from moe_compiler.lowering.detect import Proposals, propose
from moe_compiler.lowering.example import CONSTANTS, Example
from moe_compiler.lowering.guards import Guard, guard_source
from moe_compiler.lowering.listing import Listing, listing
from moe_compiler.lowering.paths import Path
from moe_compiler.lowering.spec import BlockSpec
from moe_compiler.lowering.verify import Verified, verify

MAX_CANDIDATES = 8


@dataclass(frozen=True, eq=False)
class Lowered:
    spec: BlockSpec
    graph: Graph  # of `forward(module, tensors, *tensor arguments)`
    original: Listing


@dataclass(frozen=True, eq=False)
class Plan(Lowered):
    """A fused forward for any module, and any call, that passes the guard. It holds no tensor and no module."""

    tensors: tuple[Path, ...]
    guard: Guard
    forward: Callable[..., Any]  # (module, the guard's result, *tensor arguments)
    tensor_arguments: tuple[int, ...]

    def run(self, module: nn.Module, tensors: list[torch.Tensor], values: tuple[Any, ...]) -> Any:
        return self.forward(module, tensors, *[values[index] for index in self.tensor_arguments])


def lower_block(module: nn.Module, example: Example, op: Callable[..., torch.Tensor]) -> Plan:
    """`op` is what the fused node calls. Raises `Decline`."""
    # The device context slows every torch call, so it is entered only if needed.
    on_cpu = nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
    with isolated(example), on_cpu, torch.no_grad():
        with declining(Unexamined):
            sample = _distinctive(module, example)
            proposals = propose(module, capture(module, sample), sample.tokens)
        with declining(Decline):
            return _finish(module, example, first_verified(module, example, proposals, op))


def first_verified(
    module: nn.Module, example: Example, proposals: Proposals, op: Callable[..., torch.Tensor]
) -> Verified:
    failures = []
    for candidate in proposals.candidates[:MAX_CANDIDATES]:
        try:
            return verify(module, example, candidate, op)
        except Decline as decline:
            failures.append(decline)
    raise [*failures, *proposals.failures][0]


def _finish(module: nn.Module, example: Example, verified: Verified) -> Plan:
    code = verified.graph.python_code("module")
    return Plan(
        verified.fusion.spec,
        verified.graph,
        listing(verified.regions[0]),
        verified.fusion.tensors,
        _define("guard", *guard_source(module, example, verified)),
        _define("forward", code.src.replace("(self, ", "(", 1), code.globals),
        tuple(index for index, value in enumerate(example.values) if isinstance(value, torch.Tensor)),
    )


def _distinctive(module: nn.Module, example: Example) -> Example:
    """The example with a token count that no other size is likely to equal, or to divide."""
    for value in example.values:
        if not isinstance(value, (torch.Tensor, *CONSTANTS)):
            raise Decline(f"it takes a {type(value).__name__}; only tensors and constants can be arguments")
    tensors = [*module.parameters(), *(tensor for tensor in example.tensors if tensor.dim())]
    sizes = {tensor.shape[-1] for tensor in tensors if tensor.dim()} | {
        size for p in module.parameters() for size in p.shape
    }
    return example.resized(3, next((n for n in (7, 11, 13, 17, 19) if all(size % n for size in sizes)), 23))


def _define(name: str, source: str, namespace: dict[str, Any]) -> Callable[..., Any]:
    file = f"<moe-compiler {name} {hashlib.sha256(source.encode()).hexdigest()[:12]}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)  # for tracebacks
    scope = dict(namespace)
    exec(compile(source, file, "exec", dont_inherit=True), scope)
    return scope[name]
