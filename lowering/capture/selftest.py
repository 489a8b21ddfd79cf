"""Self-tests that each private torch API still works, before any analysis relies on it."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from moe_compiler.lowering import privates
from moe_compiler.lowering.capture import capture, isolated
from moe_compiler.lowering.capture.fake import aten, storage_of
from moe_compiler.lowering.capture.trace import facts
from moe_compiler.lowering.decline import Decline
from moe_compiler.lowering.example import Example

# The sandbox trusts this package, so the sample is compiled as if it were somebody else's.
_SAMPLE = """
class Halve(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x / DIVISOR

halve, DIVISOR = Halve.apply, 2

def sample(x):
    total = torch.zeros_like(x)
    total.view(-1).add_(halve(x).flatten())
    torch._assert_async(total.isfinite().all())
    return total + torch.rand(x.shape[0], 1)
"""


def check() -> None:
    """Raise `Decline` if a private torch API that the analysis relies on fails its self-test."""
    if reason := failure():
        raise Decline(f"this release of torch has changed what the analysis relies on: {reason}")


@functools.cache
def failure() -> str:
    """Describe the first private torch API that fails its self-test, or return an empty string if all pass."""
    example = Example.of((torch.empty(3, 4, device="meta"),), (), torch.device("cpu"))
    for name, check in _CHECKS.items():
        try:
            with isolated(Example(example.values, (), example.device, example.counts, example.growth, 0)):
                works = check(example)
        except Exception as error:
            return f"{name} raises {type(error).__name__}: {error}"
        if not works:
            return f"{name} does not work"
    return ""


def _records_calls(example: Example) -> bool:
    scope: dict[str, Any] = {"torch": torch, "__name__": "sample"}
    exec(compile(_SAMPLE, "<moe-compiler self-test>", "exec"), scope)
    call = Example(example.values, (), example.device, example.counts, example.growth, 0, function=scope["sample"])
    trace = capture(nn.Identity(), call)
    nodes = {op.target.overloadpacket: node for node in trace.graph.nodes for op in facts(node).ops}
    return (
        facts(nodes[aten.div]).call.function is scope["Halve"]
        and facts(nodes[aten.add_]).writes == [storage_of(facts(nodes[aten.zeros_like]).value)]
        and facts(nodes[aten._assert_async]).ops[0].has_effect
        and facts(nodes[aten.rand]).ops[0].is_random
        and any(node.target == "size" for node in nodes[aten.rand].all_input_nodes)
        and any(read.path[-1] == ("DIVISOR",) for read in trace.seen.reads)
    )


def _counts_versions(_: Example) -> bool:
    tensor = torch.zeros(2)
    view, before = tensor[1:], tensor._version
    torch.autograd.graph.increment_version(view)
    return tensor._version > before and storage_of(view) == storage_of(tensor) != storage_of(tensor.clone())


def _shows_hooks(_: Example) -> bool:
    module = nn.Identity()
    tables = {
        "register_forward_hook": "_forward_hooks",
        "register_forward_pre_hook": "_forward_pre_hooks",
        "register_full_backward_hook": "_backward_hooks",
        "register_full_backward_pre_hook": "_backward_pre_hooks",
    }
    for register in tables:
        getattr(module, register)(print)
    # A global hook cannot be tried, since other threads would see it. So check that module calls name those tables.
    consulted = nn.Module._call_impl.__code__.co_names
    return all(getattr(module, table) and f"_global{table}" in consulted for table in tables.values())


def _shows_modes(_: Example) -> bool:
    with TorchDispatchMode(), type("Mode", (TorchFunctionMode,), {})():
        shows = privates.has_dispatch_mode() and privates.has_function_mode()
        with privates.without_modes():
            return shows and not privates.has_dispatch_mode() and not privates.has_function_mode()


def _shows_transforms(_: Example) -> bool:
    seen = torch.vmap(lambda row: row + privates.is_transformed())(torch.zeros(1))
    return bool(seen) and "_current_level" in forward_ad.enter_dual_level.__code__.co_names


_CHECKS = {
    "recording of torch calls": _records_calls,
    "tracking of tensors' storages and versions": _counts_versions,
    "detection of module hooks": _shows_hooks,
    "detection of torch's modes": _shows_modes,
    "detection of torch.func's transforms": _shows_transforms,
}
