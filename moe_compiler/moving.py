"""Moves blocks' expert weights into weight containers, for quantising, offloading, sharding and loading alike."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

from torch import nn

from .checkpoints.owners import refuse_in_other_savers
from .checkpoints.saving import make_savable
from .quantization.arithmetic import note_adapters
from .quantization.counting import correct_counts
from .quantization.dequantized import expose_weights
from .quantization.store import QuantizedWeights
from .stores import Replacement, attach


class Move(NamedTuple):
    """Names a block whose expert weights are to move, with the function that builds their container."""

    path: str
    block: nn.Module
    build: Callable[[], Replacement]  # changes nothing, and raises `ValueError` if the weights cannot be converted


def move_into_stores(model: nn.Module, moves: Iterable[Move], may_decline: bool = False) -> dict[str, str]:
    """Replace blocks' expert weights by containers, a block at a time, so that memory holds only one twice.

    Weights that cannot be converted raise `ValueError`. With `may_decline` their block stays as it is instead, and the
    result gives the reason by the block's path. After any exception, Ctrl-C included, each block has moved whole or not
    at all. A tensor that dequantises takes each quantised weight's place, and the model learns to save and count them.
    """
    reasons = {}
    try:
        for path, block, build in moves:
            try:
                replacement = build()
            except ValueError as error:
                if not may_decline:
                    raise ValueError(f"{path or 'model'}: {error}") from None
                reasons[path] = str(error)
            else:
                if isinstance(replacement.store.holder, QuantizedWeights):
                    replacement.store.register_state_dict_pre_hook(refuse_in_other_savers)
                attach(block, replacement)
    finally:
        for module in model.modules():
            expose_weights(module)
        make_savable(model)
        correct_counts(model)
        note_adapters(model)
    return reasons
