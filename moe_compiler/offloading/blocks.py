"""Moves one block's experts into an offloaded container and out again, and keeps plain weights under their own keys."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..lowering.ir.block import BlockSpec
from ..quantization import convert
from ..quantization.dequantized import expose_weights
from ..quantization.rollback import see_through
from ..runtime.offload.cache import ExpertCache
from ..stores import PlainWeights, Replacement, Store, attach, detach, owner_of, registry_of, store_of
from .store import OffloadedWeights


def plain_store(spec: BlockSpec, names: Sequence[str], tensors: Sequence[Tensor]) -> Store:
    """Return a container over a block's unquantised tensors, which it does not copy."""
    parameters = {str(index): nn.Parameter(each.detach(), each.requires_grad) for index, each in enumerate(tensors)}
    return PlainWeights(spec.text, names, tensors[0].dtype, parameters)


def offloaded(holder: Store, cache: ExpertCache, device: torch.device) -> Replacement:
    """Copy a container's tensors to host memory, and return the container that runs them from there."""
    store = OffloadedWeights(holder, cache, device)
    if holder.form:
        return Replacement(store, convert.load_original_keys)
    return Replacement(store, load_original_keys, save_original_keys)


def offloaded_stores(model: nn.Module) -> dict[nn.Module, OffloadedWeights]:
    """Return the model's offloaded containers, by their blocks."""
    return {block: store for block in model.modules() if isinstance(store := store_of(block), OffloadedWeights)}


@torch.inference_mode(False)
def bring_back(block: nn.Module, store: OffloadedWeights) -> None:
    """Move a block's experts to its device: plain ones to their original places, and quantised ones in their container.

    After any exception, Ctrl-C included, the block is either as it was or finished.
    """
    tensors = {name: each.detach().to(store.device, copy=True) for name, each in store.tensors.items()}
    holder, trains = store.holder, store.placeholder.requires_grad

    def finish() -> None:
        detach(block)
        if holder.form:
            holder._parameters.update({name: nn.Parameter(each, False) for name, each in tensors.items()})
            holder.dtype, holder.model_has_adapters = store.dtype, store.model_has_adapters
            attach(block, Replacement(holder, convert.load_original_keys))
            expose_weights(block)
        else:
            for name, tensor in zip(store.names, tensors.values(), strict=True):
                owner, key = owner_of(block, name)
                tensor = tensor.to(store.dtype) if tensor.dtype == holder.dtype else tensor
                registry_of(owner, key)[key] = nn.Parameter(tensor, trains) if key in owner._parameters else tensor
        store.leave_cache()

    see_through(finish)


def _by_key(block: nn.Module, prefix: str) -> dict[str, Tensor]:
    """Return a block's offloaded plain tensors by their keys in a state dict, which include PEFT's wrappers."""
    store: Any = store_of(block)
    paths, result = {id(module): path for path, module in block.named_modules(prefix=prefix.rstrip("."))}, {}
    for name, tensor in zip(store.names, store.stored().values(), strict=True):
        owner, key = owner_of(block, name)
        if key not in owner._non_persistent_buffers_set:
            result[f"{paths[id(owner)]}.{key}".lstrip(".")] = tensor
    return result


def save_original_keys(block: nn.Module, state_dict: dict[str, Any], prefix: str, metadata: Any) -> None:
    """Add a block's offloaded plain weights to its state dict. Pickles name this hook, so it keeps its arguments."""
    state_dict.update(_by_key(block, prefix))


def load_original_keys(block: nn.Module, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
    """Load a block's offloaded plain weights from a state dict. Pickles name this hook, so it keeps its arguments."""
    *_, missing, _, errors = rest
    with store_of(block).writing(), torch.no_grad():  # type: ignore[union-attr]
        for key, tensor in _by_key(block, prefix).items():
            if (given := state_dict.pop(key, None)) is None:
                missing.append(key)
            elif given.shape != tensor.shape:
                errors.append(f"{key} has shape {list(given.shape)}, and the model's is {list(tensor.shape)}")
            else:
                tensor.copy_(given)
