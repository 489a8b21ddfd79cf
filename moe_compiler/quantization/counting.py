"""Makes libraries count a quantised model's parameters as they would the original's."""

from __future__ import annotations

import functools
import inspect
from typing import Any

from torch import nn

from ..stores import unsharded_store_of

_METHOD = "num_parameters"  # of transformers' and diffusers' models


def uncounted(model: nn.Module) -> int:
    """Return by how many entries the model's original expert weights outnumber the parameters that now hold them."""
    total = 0
    for store in filter(None, map(unsharded_store_of, model.modules())):
        total += sum(tensor.numel() for tensor in store.originals().values())
        total -= sum(getattr(each, "ds_numel", each.numel()) for each in store.parameters())  # ZeRO-3 empties them
    return total


def correct_counts(model: nn.Module) -> None:
    """Give our `num_parameters` to each module that has quantised experts and such a method. Take it from the rest."""
    for module in model.modules():
        if "only_trainable" in _arguments(getattr(type(module), _METHOD, None)):
            if any(map(unsharded_store_of, module.modules())):
                vars(module).setdefault(_METHOD, functools.partial(num_parameters, module))
            elif getattr(vars(module).get(_METHOD), "func", None) is num_parameters:
                del vars(module)[_METHOD]


def _arguments(method: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(method).parameters) if inspect.isfunction(method) else ()


def num_parameters(model: Any, only_trainable: bool = False, *args: Any, **kwargs: Any) -> int:
    """Count a model's parameters with its class's method, counting quantised experts as their original weights.

    Pickles name this function, so it keeps its name and arguments.
    """
    count: int = type(model).num_parameters(model, only_trainable, *args, **kwargs)
    return count if only_trainable else count + uncounted(model)
