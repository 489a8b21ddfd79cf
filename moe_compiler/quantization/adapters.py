"""Lets PEFT put LoRA adapters on quantised experts, whose original weights are gone.

PEFT goes by the weights' names and shapes and never needs their values, so it is shown stand-ins.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..lowering.peft import adapted_parameter, base_layer, is_adapter, is_tuner
from ..registration import on_new_child
from ..stores import Store, slot_of, store_of
from .arithmetic import follow_adapters


class StandIn(Tensor):
    """A tensor with a weight's shape, dtype and device but no memory. Any op on it other than `detach` raises."""

    def __new__(cls, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> StandIn:
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op is not torch.ops.aten.detach.default:
            raise RuntimeError("this kind of adapter, or its initialisation, reads experts' weights that are quantised")
        return StandIn(args[0].shape, args[0].dtype, args[0].device)


def watch_for_tuners() -> None:
    """From now on, replace the `inject_adapter` of each new PEFT tuner whose model has quantised experts.

    PEFT first makes a tuner for a model and then has it inject the adapters, so the tuner is seen in time.
    """
    on_new_child(_prepare_new_tuner)
    on_new_child(follow_adapters)


def _prepare_new_tuner(module: nn.Module, name: str, child: nn.Module) -> None:
    if name == "model" and is_tuner(module) and any(_stored_weights(child)):
        vars(module)["inject_adapter"] = functools.partial(inject_adapter, module)


def inject_adapter(tuner: Any, model: nn.Module, *args: Any, **kwargs: Any) -> None:
    """Let a PEFT tuner add its adapters to a model whose quantised experts no longer have their original weights.

    Placeholders take those weights' places meanwhile, and the new layers are patched not to read them. Pickles name
    this function, `stand_in`, `refuse_to_run` and `refuse_to_merge`, so all four keep their names and arguments.
    """
    with _with_stand_ins(model):
        type(tuner).inject_adapter(tuner, model, *args, **kwargs)
    prepare_adapters(model)


def stand_in(store: Store, shape: torch.Size) -> Tensor:
    """Return a placeholder with a quantised weight's shape, from which a PEFT layer reads its dtype and device."""
    return torch.empty((), dtype=store.dtype, device=store.device).expand(shape)


def refuse_to_run(*_: Any, **__: Any) -> None:
    """Raise in place of a PEFT layer's unfused path, which would read the weight that has been quantised."""
    raise RuntimeError("an adapter on quantised experts must run fused, and a warning has said why this call cannot")


def refuse_to_merge(*_: Any, **__: Any) -> None:
    """Raise in place of a PEFT layer's `merge`, which would write to the weight that has been quantised."""
    raise RuntimeError(
        "an adapter cannot be merged into quantised experts: load it into the 16-bit model, and merge there"
    )


def prepare_adapters(model: nn.Module) -> None:
    """Patch the PEFT tuners and layers that a model already has, so that none reads a quantised expert's weight."""
    weights = {(id(registry), key): (store, shape) for store, shape, registry, key in _stored_weights(model)}
    for module in model.modules() if weights else ():
        if is_tuner(module):
            vars(module)["inject_adapter"] = functools.partial(inject_adapter, module)
        elif is_adapter(type(module)):
            slot = id(base_layer(module)._parameters), adapted_parameter(module)
            if slot in weights:
                vars(module).update(get_param=functools.partial(stand_in, *weights[slot]))
                vars(module).update(merge=refuse_to_merge, _activate_lora=refuse_to_run)


def _stored_weights(model: nn.Module) -> Iterator[tuple[Store, torch.Size, dict[str, Any], str]]:
    """Yield each weight that quantising has removed: its weight container, its shape, and the dict and key it had."""
    for block in model.modules():
        if (store := store_of(block)) is not None and store.takes_adapters:
            for name, like in store.originals().items():
                yield store, like.shape, *slot_of(block, name)


@contextmanager
def _with_stand_ins(model: nn.Module) -> Iterator[None]:
    """Put a placeholder parameter of the same shape where quantising has removed each weight, during a `with` block."""
    slots = list(_stored_weights(model))
    try:
        for store, shape, registry, key in slots:
            registry[key] = nn.Parameter(StandIn(shape, store.dtype, store.device), requires_grad=False)
        yield
    finally:
        for _, _, registry, key in slots:
            registry[key] = None
