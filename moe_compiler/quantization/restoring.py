"""Gives a quantised block plain, dequantised weights again, for `restore`."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from ..stores import detach, registry_of, store_of, unsharded_store_of
from .dequantized import exposed_weights
from .originals import is_partitioned
from .rollback import see_through


def why_unrestorable(model: nn.Module, block: nn.Module) -> str:
    """Return why a block with a weight container cannot get plain weights, or "" if it can.

    The reason completes the sentence "its experts are ...".
    """
    if (store := unsharded_store_of(block)) is None:
        return f"{store_of(block).description}, for good"  # type: ignore[union-attr]
    if is_partitioned(store):
        return "sharded by FSDP or ZeRO-3"
    is_offloaded = store.device.type == "meta" and any("_hf_hook" in vars(module) for module in model.modules())
    return "offloaded by accelerate" if is_offloaded else ""


def is_frozen(model: nn.Module) -> bool:
    """Tell whether any of the model's parameters outside its quantised experts is frozen, as under an adapter."""
    stores = filter(None, map(unsharded_store_of, model.modules()))
    stored = {id(parameter) for store in stores for parameter in store.parameters()}
    return any(
        each.is_floating_point() and not each.requires_grad for each in model.parameters() if id(each) not in stored
    )


def dequantize_block(block: nn.Module, requires_grad: bool) -> None:
    """Replace a quantised block's container by plain weights in their original places. A bias that trained still does.

    After any exception, Ctrl-C included, the block is either as it was or finished.
    """
    weights: list[tuple[nn.Module, str, Tensor]] = []
    with torch.inference_mode(False), torch.no_grad():
        for module, key, weight in exposed_weights(block):
            if (values := registry_of(module, key)[key]) is None:  # or else the user has assigned another tensor
                values = weight.dequantize().detach()
                if key in module._parameters:
                    values = nn.Parameter(values, requires_grad or weight.requires_grad)
            weights.append((module, key, values))

    def finish() -> None:
        for module, key, values in weights:
            registry_of(module, key)[key] = values
            vars(module).pop(key, None)
        detach(block)

    see_through(finish)
