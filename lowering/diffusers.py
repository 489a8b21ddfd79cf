"""Recognises the hooks with which diffusers offloads or casts a layer's weights, and runs them for a fused block.

diffusers wraps each such layer's `forward`, so that its weights are on the device, and in the right dtype, only during
its call. A fused loop calls no expert, so it needs all their weights in that state at once.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

REGISTRY = "_diffusers_hook"  # the attribute that holds a module's hooks
_CASTING = "LayerwiseCastingHook"
_FOR_WEIGHTS = {
    ("diffusers.hooks.layerwise_casting", _CASTING),
    ("diffusers.hooks.layerwise_casting", "PeftInputAutocastDisableHook"),  # it matters only while weights are cast
    ("diffusers.hooks.group_offloading", "GroupOffloadingHook"),
    ("diffusers.hooks.group_offloading", "LayerExecutionTrackerHook"),  # it notes the order in which to prefetch
}


def forward_holder(module: nn.Module) -> tuple[Any, str] | None:
    """Return the object and attribute in which diffusers' hooks keep the `forward` that they wrap, or None.

    None also means that other code has wrapped the forward around or between the hooks.
    """
    links = getattr(vars(module).get(REGISTRY), "_fn_refs", ())
    places = [(link, "forward" if link.original_forward is None else "original_forward") for link in links]
    wrappers = [*(getattr(*place) for place in places[1:]), vars(module).get("forward")]
    return places[0] if places and all(map(_leads_to, wrappers, links)) else None


def _leads_to(wrapper: Any, link: Any) -> bool:
    """Tell whether a function is diffusers' wrapper for one hook. In a deep copy, it still leads to the original's."""
    function = wrapper.func if type(wrapper) is functools.partial else None
    if not isinstance(function, types.FunctionType) or function.__globals__.get("__name__") != "diffusers.hooks.hooks":
        return False
    return any(cell.cell_contents is link for cell in function.__closure__ or ())


def is_wrapped(layer: nn.Module) -> bool:
    return REGISTRY in vars(layer) and "forward" in vars(layer)


def moves_weights(layer: nn.Module) -> bool:
    """Tell whether diffusers has wrapped a layer's own forward, with no hooks but those that offload or cast weights.

    That includes a layer whose hooks have been removed, on which diffusers leaves the bound method.
    """
    if not is_wrapped(layer):
        return False
    holder = forward_holder(layer)
    inner = getattr(*holder) if holder else vars(layer)["forward"]
    is_own = isinstance(inner, types.MethodType) and inner.__func__ is type(layer).forward
    return is_own and all((type(hook).__module__, type(hook).__name__) in _FOR_WEIGHTS for hook in _hooks(layer))


def _hooks(layer: nn.Module) -> list[Any]:
    """Return a layer's hooks, from the innermost to the outermost."""
    registry = vars(layer)[REGISTRY]
    return [registry.hooks[name] for name in registry._hook_order]


def undo_on_replica(layer: nn.Module) -> None:
    """Make a shallow copy of a wrapped layer look as it does during a call. It loses its wrapper if that moves weights.

    Weights that a hook would cast become meta tensors of the dtype that the layer computes in.
    """
    if moves_weights(layer):
        del vars(layer)["forward"]
    for hook in (hook for hook in _hooks(layer)[::-1] if type(hook).__name__ == _CASTING):
        for owner in layer.modules():
            registries: list[dict[str, Any]] = [owner._parameters, owner._buffers]
            for tensors in registries:
                for name, tensor in tensors.items():
                    if tensor is not None and tensor.is_floating_point():
                        blank = torch.empty_like(tensor, dtype=hook.compute_dtype, device="meta")
                        is_parameter = tensors is owner._parameters
                        tensors[name] = nn.Parameter(blank, tensor.requires_grad) if is_parameter else blank


@contextmanager
def weights_ready(layers: Iterable[nn.Module]) -> Iterator[None]:
    """Within this context, the layers have their weights as during a call, and no wrapper around their forward.

    `moves_weights` must hold for each. The hooks then replace each parameter's data, so a backward would find other
    values in it. Hence a view stands in for each parameter, which keeps the data, as in the layer's own matmul.
    """
    with ExitStack() as undo:
        for layer in (layers := list(layers)):
            for hook in _hooks(layer)[::-1]:
                hook.pre_forward(layer)
                undo.callback(hook.post_forward, layer, None)
        for layer in layers:
            undo.callback(vars(layer).__setitem__, "forward", vars(layer).pop("forward"))
            parameters: dict[str, Any] = layer._parameters
            undo.callback(parameters.update, dict(parameters))
            parameters.update({name: each.view_as(each) for name, each in parameters.items() if each is not None})
        yield
