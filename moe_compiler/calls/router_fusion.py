"""Makes router-fused plans, which also take in the router and, for a few tokens, a shared expert. They need kernels.

A router-fused plan is a plan like any other, for statements that hold both the router and the experts. Where none
applies, those statements execute and reach the experts' own plan. That is no fallback, so the reasons are only logged.
"""

from __future__ import annotations

import logging
from contextlib import suppress

import torch
from torch import nn

from ..analysis.inputs import invent, largest_weight
from ..analysis.planner import discover
from ..analysis.stores import as_before
from ..lowering.capture import collecting_afterwards, one_at_a_time
from ..lowering.decline import Decline, Unexamined, declining
from ..lowering.detect.propose import Extent
from ..lowering.example import Example, autocast_of
from ..lowering.paths import Item
from ..lowering.privates import is_transformed
from ..lowering.thread_state import interruptible
from ..runtime.loader import interpreting, why_no_kernels
from ..runtime.torch_state import constant_when_compiling, is_autocasting, is_exporting, is_exporting_to_onnx
from .state import ROUTER_FUSION, Keywords, State, Values, example_of, why_not_now

_log = logging.getLogger("moe_compiler")


def can_fuse_router(x: torch.Tensor) -> bool:
    """Tell whether a router may be fused for these tokens: on a GPU, or in Triton's interpreter.

    It may not under torch.func's transforms, or in an export: an exported program must run anywhere, so it keeps the
    model's own router.
    """
    is_exported = is_exporting() or is_exporting_to_onnx()
    return (x.is_cuda or _interpreting()) and not is_exported and not is_transformed()


@constant_when_compiling
def _interpreting() -> bool:
    return interpreting()


def prepare_router_fusion(state: State, module: nn.Module, values: Values, keywords: Keywords) -> None:
    """Build and register code that fuses a module's router with its experts, for calls with arguments like these.

    It is tried once for each dtype, rank and mode of call, and only on a GPU or in Triton's interpreter. A shared
    expert is fused too, but only for calls that need no gradients.
    """
    x = values[0] if values else None
    if not isinstance(x, torch.Tensor) or not (x.is_cuda or interpreting()):
        return
    kind = (x.dtype, x.is_cuda, x.dim(), len(values), module.training, is_autocasting() and autocast_of(x.device))
    has_gradients = torch.is_grad_enabled()
    if (kind, has_gradients) in state.router_fusion_kinds or not can_fuse_router(x) or why_not_now(values):
        return
    if (example := example_of(values, keywords)) is None:
        return
    is_possible = not why_no_kernels(x.dtype, x.device)
    has_router = state.router_fusion_kinds.get((kind, not has_gradients))
    if has_router is None:
        has_router = is_possible and _add(state, module, example, Extent.ROUTER)
    state.router_fusion_kinds[kind, has_gradients] = has_router
    if is_possible and not (has_gradients and any(each.requires_grad for each in (x, *module.parameters()))):
        _add(state, module, example, Extent.SHARED_EXPERT | (Extent.ROUTER if has_router else Extent.EXPERTS))


@interruptible
def prepare_ahead(state: State, module: nn.Module) -> None:
    """Build the inference code that fuses a module's router with its experts, from made-up inputs, before any call.

    Do nothing in training mode, if the router cannot be fused here, or if this was tried for the module's class.
    """
    weight = largest_weight(module)
    if not state.router_fusion_kinds and not module.training and can_fuse_router(weight):
        with suppress(Decline), declining(Unexamined), torch.no_grad():
            example = invent(as_before(module), None).resized(1, 1)
            blank = example.map_tensors(lambda tensor: torch.zeros_like(tensor, device=weight.device))
            prepare_router_fusion(state, module, blank.values, blank.keywords)


@interruptible
@collecting_afterwards()
def _add(state: State, module: nn.Module, example: Example, extent: Extent) -> bool:
    """Try to fuse a block's experts with its router, its shared expert or both, as `extent` says.

    The fused code is registered for later calls. Log and return whether that worked.
    """
    holder = vars(module)[ROUTER_FUSION]
    try:
        with one_at_a_time:
            located = discover(module, example, None, extent, ("_modules", Item(holder)) if holder else ())
            if located.plan.adapters and Extent.SHARED_EXPERT in extent:
                raise Decline("its experts have adapters")
            state.add(module, located)
    except Decline as decline:
        _log.info("%s is not fused with its %s: %s", type(module).__name__, _describe(extent), decline.described)
        return False
    _log.info("%s is fused with its %s", type(module).__name__, _describe(extent))
    if extent is Extent.ROUTER and located.plan.untrainable:
        _log.info("%s keeps its own router in training: %s", type(module).__name__, located.plan.untrainable)
    return True


def _describe(extent: Extent) -> str:
    names = {Extent.ROUTER: "router", Extent.SHARED_EXPERT: "shared expert"}
    return " and ".join(name for part, name in names.items() if part in extent)
