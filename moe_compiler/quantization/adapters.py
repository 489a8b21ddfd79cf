"""Fits PEFT to quantised experts: finding their weights, running adapters unfused, merging, and counting.

PEFT reads and writes each weight through its `DequantizedWeight`. The few methods for which that is not enough are
wrapped on PEFT's classes, once a process has quantised experts. They run unchanged for any other model.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._pytree import tree_map_only

from ..lowering.peft import is_tuner
from ..registration import on_new_child
from .arithmetic import follow_adapters
from .counting import uncounted
from .dequantized import DequantizedWeight, as_parameters, expose_weights, exposed_weights, stores_behind
from .rollback import all_or_nothing

_REWRITES_WEIGHTS = (
    "this adapter's initialisation rewrites experts' weights that are quantised: add it first, and quantise afterwards"
)


def watch_for_tuners() -> None:
    """Wrap PEFT's methods now if it is imported, and otherwise when it makes its first tuner."""
    on_new_child(follow_adapters)
    if "peft" in sys.modules:
        _wrap_peft()
    else:
        on_new_child(_see_new_tuner)


def _see_new_tuner(module: nn.Module, name: str, child: nn.Module) -> None:
    if is_tuner(module):
        _wrap_peft()


@functools.cache
def _wrap_peft() -> None:
    import peft
    from peft.tuners.lora import layer
    from peft.tuners.tuners_utils import BaseTuner

    contexts: dict[str, Any] = {"inject_adapter": _injecting, "unload": as_parameters}
    contexts |= dict.fromkeys(("merge_and_unload", "merge_adapter", "unmerge_adapter"), _merging)
    tuners: list[type] = [BaseTuner, *BaseTuner.__subclasses__()]
    for name, context in contexts.items():
        for cls in tuners:
            _wrap(cls, name, functools.partial(_within, context))
    for model in (peft.PeftModel, peft.PeftMixedModel):
        _wrap(model, "get_nb_trainable_parameters", _counted)
    _wrap(getattr(layer, "ParamWrapper", object), "_activate_lora", _activated)


def _wrap(cls: type, name: str, around: Callable[..., Any]) -> None:
    """Make a class's own method, if it has one, call `around` with the present method and then its arguments."""
    if (method := vars(cls).get(name)) is not None:

        @functools.wraps(method)
        def wrapper(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            return around(method, self, *args, **kwargs)

        setattr(cls, name, wrapper)


def _within(context: Callable[[Any], Any], method: Any, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    with context(tuner) if any(exposed_weights(tuner)) else nullcontext():
        return method(tuner, *args, **kwargs)


@contextmanager
def _injecting(tuner: Any) -> Iterator[None]:
    """Let a tuner find the quantised weights among the parameters. If it fails, the model is as before.

    An initialisation with a name, such as PiSSA, may rewrite other layers' weights before it is refused an expert's.
    """
    inits = [getattr(config, "init_lora_weights", None) for config in tuner.peft_config.values()]
    stored = {id(tensor) for store in stores_behind(tuner) for tensor in store.parameters()}
    may_write = any(isinstance(init, str) and init != "gaussian" for init in inits)
    written = [each for each in tuner.parameters() if may_write and id(each) not in stored]
    with all_or_nothing(tuner, written), as_parameters(tuner, _REWRITES_WEIGHTS):
        yield


@contextmanager
def _merging(tuner: Any) -> Iterator[None]:
    """Let a tuner merge or unmerge its adapters. If it fails, the model and the adapters are as before."""
    layers = [each.get_base_layer() for each in tuner.modules() if hasattr(type(each), "get_base_layer")]
    stores = list(dict.fromkeys(store for layer in layers for store in stores_behind(layer)))
    if any(store.device.type == "meta" for store in stores):
        raise RuntimeError("adapters cannot be merged into experts that are offloaded by accelerate or on meta")
    holders = *layers, *(store.holder for store in stores)
    written = [tensor for module in holders for tensor in (*module.parameters(), *module.buffers())]
    with all_or_nothing(tuner, written), as_parameters(tuner):
        yield


def _counted(method: Any, model: nn.Module) -> tuple[int, int]:
    trainable, total = method(model)
    return trainable, total + uncounted(model)


def _activated(method: Any, layer: Any, active_adapters: list[str]) -> AbstractContextManager[Any]:
    """Return the context in which a LoRA layer for a parameter runs its base layer unfused.

    PEFT's own registers a parametrisation, which needs a parameter.
    """
    weight, names = layer.get_param(), [name for name in active_adapters if name in layer.lora_A]
    if not names or not isinstance(weight, DequantizedWeight):
        return method(layer, active_adapters)
    with torch.autocast(weight.device.type, enabled=False):
        return _AdaptedWeight(weight, sum((layer.get_delta_weight(name) for name in names), weight))


class _AdaptedWeight(TorchFunctionMode):
    """A mode in which this thread's torch functions get a weight with its adapters added, in the weight's place."""

    def __init__(self, weight: DequantizedWeight, adapted: Tensor) -> None:
        super().__init__()
        self._weight, self._adapted = weight, adapted

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(DequantizedWeight, self._replaced, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _replaced(self, tensor: Tensor) -> Tensor:
        return self._adapted if tensor is self._weight else tensor


def is_adapting() -> bool:
    """Tell whether an unfused adapter is running its base layer. A plan would leave that adapter out."""
    return any(isinstance(mode, _AdaptedWeight) for mode in _get_current_function_mode_stack())


def upgrade_pickled(module: nn.Module) -> None:
    """Give a rewritten module that has just been unpickled what it lacks if an earlier release pickled it."""
    with suppress(AttributeError):  # a child that refers to this module may still be empty
        expose_weights(module)
        for attributes in map(vars, module.modules()):
            for name in ("get_param", "merge", "_activate_lora"):
                if getattr(patch := attributes.get(name), "func", patch) is stand_in:
                    del attributes[name]


def inject_adapter(tuner: Any, *args: Any, **kwargs: Any) -> None:
    """Call a tuner's own method. Pickles of release 0.2 have this function in its place, until it is called."""
    vars(tuner).pop("inject_adapter", None)
    tuner.inject_adapter(*args, **kwargs)


def stand_in(*_: Any, **__: Any) -> None:
    """Raise if called. Pickles of release 0.2 put it on PEFT layers, and `upgrade_pickled` takes it off again."""
    raise RuntimeError("this adapter was unpickled without its block")


refuse_to_run = refuse_to_merge = stand_in
