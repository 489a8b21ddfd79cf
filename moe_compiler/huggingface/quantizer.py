"""Keeps transformers from allocating 16-bit experts as it loads a model, by way of its interface for quantizers."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers.quantizers import HfQuantizer, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..stores import STORE, slot_of

_METHOD = "moe_compiler"  # no checkpoint names it


class Request(QuantizationConfigMixin):
    """A `quantization_config` that makes one call of transformers' `from_pretrained` leave the experts out."""

    def __init__(self, stores: dict[str, tuple[list[str], int]], fused: list[str], stock: Any) -> None:
        """Create a quantisation config that makes transformers skip the expert weights that we load ourselves.

        `stores` maps a block's path to the names of those weights, and their size in bytes once quantised. `stock` is a
        quantizer of transformers' for all but the `fused` blocks, or None.
        """
        self.quant_method, self._stores, self._fused, self._stock = _METHOD, stores, fused, stock

    def __deepcopy__(self, memo: Any) -> Request:
        return self

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": _METHOD}

    def quantizer(self) -> Any:
        """Return a transformers quantizer, patched to skip the fused MoE blocks and to remove their expert weights.

        Those weights are then not loaded by transformers, so that we can load them quantised.
        """
        quantizer: Any = self._stock or _LeavesNoTrace(self)

        def preprocess_model(model: nn.Module, **options: Any) -> None:
            del quantizer.preprocess_model
            with _hidden(model, self._fused):
                quantizer.preprocess_model(model, **options)
            self._make_room(model)

        quantizer.preprocess_model = preprocess_model
        return quantizer

    def _make_room(self, model: nn.Module) -> None:
        """Remove the experts' weights, and give each block a buffer of its weight container's size instead.

        The device map then places that buffer, and so reserves the memory.
        """
        for path, (names, size) in self._stores.items():
            block, holder = model.get_submodule(path), nn.Module()
            for name in names:
                registry, key = slot_of(block, name)
                registry[key] = None
                vars(block.get_submodule(name.rpartition(".")[0]))["_is_hf_initialized"] = True
            holder.register_buffer("room", torch.empty(size, dtype=torch.uint8, device="meta"), persistent=False)
            block.add_module(STORE, holder)


def free_room(block: Any) -> torch.device:
    """Remove the buffer that reserved memory for a block's quantised experts, and return the device that it was on."""
    return block._modules.pop(STORE).room.device


@register_quantizer(_METHOD)
class _Entrance(HfQuantizer):
    """The quantizer class that is registered with transformers. Constructing it gives the request's own quantizer."""

    def __new__(cls, request: Request, **options: Any) -> Any:
        return request.quantizer()


class _LeavesNoTrace(HfQuantizer):
    """A quantizer that quantises nothing, and removes itself and its config from the model after loading."""

    is_trainable = True

    def is_serializable(self) -> bool:
        return False

    def preprocess_model(self, model: nn.Module, **options: Any) -> None:
        pass

    def postprocess_model(self, model: Any, **options: Any) -> None:
        del model.hf_quantizer, model.config.quantization_config


@contextmanager
def _hidden(model: nn.Module, paths: list[str]) -> Iterator[None]:
    """Replace the modules at these paths by empty ones, for the length of a `with` block."""
    slots = [(model.get_submodule(parent)._modules, name) for parent, _, name in (p.rpartition(".") for p in paths)]
    blocks = [children[name] for children, name in slots]
    try:
        for children, name in slots:
            children[name] = nn.Module()
        yield
    finally:
        for (children, name), block in zip(slots, blocks, strict=True):
            children[name] = block
