"""Installs and removes a module's fused forward. Parameters, children and the user's hooks are never touched.

The module's class is swapped for a subclass of the same name. Unlike a replaced `forward` attribute, that survives
copying, pickling and DataParallel, and lets torch.compile share one graph among layers.
"""

from __future__ import annotations

import abc
import functools
import inspect
import types
from collections.abc import MutableMapping, Sequence
from typing import Any, cast

from torch import nn

from .analysis.inputs import has_forward
from .calls.keys import STATE
from .calls.plans import ROUTER_FUSION
from .calls.state import State
from .dispatch import fused_forward, new_state
from .lowering import diffusers, zero3
from .lowering.capture.forwards import ORIGINAL_CLASS, is_expert_parallel, unfused
from .lowering.decline import Decline
from .lowering.example import Example
from .lowering.marks import is_ours, mark_as_ours, original_forward
from .lowering.outline import Located
from .lowering.peft import BASE_LAYER, base_layer, is_adapter, wrapped_layer
from .migrations import MODEL_PICKLE
from .ops.recompute import HAS_SPARSE_IDS
from .ops.reducers import FSDP_FILLS_GRADIENTS, watch_reducers
from .quantization.adapters import upgrade_pickled
from .registration import on_new_child
from .stores import store_of

_WRAPPED_FORWARDS = ("forward", "_old_forward")  # where accelerate keeps the bound method
States = MutableMapping[type, State]  # one state for each rewritten class, shared within a model


def install(module: nn.Module, states: States) -> State:
    """Swap a module's class for a subclass that runs its expert loop fused, and return its cache of fused code.

    Modules of one class share that cache, a `State`. If it has no code for the module, the first call builds some.
    """
    zero3.gather_as_one(module)
    if not hasattr(type(module), ORIGINAL_CLASS):
        _swap_class(module, _fused_class(cast(type, type(module))))
    state = states.setdefault(type(module), new_state())
    state.adopt(module)
    watch_reducers()
    return state


def install_plan(module: nn.Module, located: Located, example: Example, is_forced: bool, states: States) -> None:
    """Rewrite a module in place, and register the fused code that is to replace its expert loop.

    `example` is the call of the forward in which the loop was found. If it was found in another mode than the
    module's, `is_forced` is set, and calls like it are left to be analysed again.
    """
    plans = install(module, states).plans
    plans.add(module, located)
    if not is_forced:
        plans.remember(module, example, located)


def install_router_fusion(model: nn.Module, blocks: Sequence[tuple[nn.Module, Example]], states: States) -> None:
    """Mark and rewrite each module that calls both a router and its experts, so that the two can be fused.

    That module is the block itself or, if the block takes its routing as arguments, the block's parent.
    """
    routes_itself = {id(block): len(example.tensors) == 1 for block, example in blocks}
    for module in model.modules():
        layers = {name: base_layer(child) for name, child in module._modules.items() if child is not None}
        children = [name for name, layer in layers.items() if routes_itself.get(id(layer)) is False]
        is_holder = routes_itself.get(id(module)) or (len(children) == 1 and _takes_just_tokens(module))
        if is_holder and not replaced_on_instance(module):
            vars(module)[ROUTER_FUSION] = "" if id(module) in routes_itself else children[0]
            install(module, states).plans.fuse_router_ahead(module)


def _takes_just_tokens(module: nn.Module) -> bool:
    """Tell whether the module's forward has exactly one required argument. PEFT's wrappers do not count."""
    if not has_forward(module) or is_adapter(type(module)):
        return False
    parameters = list(inspect.signature(original_forward(type(module))).parameters.values())[1:]
    return sum(each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD for each in parameters) == 1


def install_on_adapters(model: nn.Module, states: States) -> None:
    """Rewrite each PEFT wrapper of a rewritten block, including wrappers that are added later.

    Otherwise the wrapper would add a full-size delta to the block's weights on each call.
    """
    on_new_child(_rewrite_new_adapter)
    for module in reversed(list(model.modules())):
        if _is_rewritten_block(wrapped_layer(module)):
            install(module, states)


def _rewrite_new_adapter(module: nn.Module, name: str, child: nn.Module) -> None:
    """Rewrite a wrapper that PEFT is putting around a block after `rewrite`."""
    if name == BASE_LAYER and _is_rewritten_block(child) and is_adapter(type(module)):
        install(module, getattr(child, STATE).of_wrappers)


def _is_rewritten_block(module: nn.Module | None) -> bool:
    return module is not None and STATE in vars(module) and not vars(module).get(ROUTER_FUSION)


def uninstall(module: nn.Module) -> None:
    """Undo the rewrite of one module: drop its fused code and restore its class. A plain module is left alone.

    If another library has subclassed the rewritten class since, that subclass stays, and runs the original forward.
    """
    for name in (ROUTER_FUSION, HAS_SPARSE_IDS, FSDP_FILLS_GRADIENTS):
        vars(module).pop(name, None)
    if state := vars(module).pop(STATE, None):
        state.members.pop(id(module), None)
    # If another library has since subclassed our class, that subclass stays. With no state, it runs the original.
    if (original := unfused(type(module))) is not type(module):
        _swap_class(module, original)


def check_installable(module: nn.Module) -> None:
    """Raise `Decline` if a `forward` set on the instance would bypass the rewritten class's."""
    if replaced_on_instance(module):
        raise Decline("its forward was replaced on the instance")


def replaced_on_instance(module: nn.Module) -> Any:
    """Return the `forward` that was set on the instance, or a false value if calls still reach the class's."""
    if is_expert_parallel(module):
        return None
    if holder := diffusers.forward_holder(module):
        return not _is_own_forward(module, method := getattr(*holder)) and method
    methods = [vars(module)[name] for name in _WRAPPED_FORWARDS if name in vars(module)]
    is_wrapped = len(methods) > 1 and isinstance(methods[0], functools.partial)
    return methods and not _is_own_forward(module, method := methods[is_wrapped]) and method


def replaced_forward(module: nn.Module) -> str | None:
    """Return the qualified name of the function that has replaced a rewritten module's forward, or None."""
    forward = replaced_on_instance(module) or type(module).forward
    if is_ours(forward):
        return None
    function = getattr(forward, "__func__", getattr(forward, "func", forward))
    return f"{getattr(function, '__module__', '')}.{getattr(function, '__qualname__', type(function).__name__)}"


def _is_own_forward(module: nn.Module, method: Any) -> bool:
    return (
        isinstance(method, types.MethodType) and method.__self__ is module and method.__func__ is type(module).forward
    )


def _swap_class(module: nn.Module, cls: type[nn.Module]) -> None:
    """Change the module's class, and rebind any copies of its bound `forward` that it or diffusers' hooks hold."""
    places = [*((module, name) for name in _WRAPPED_FORWARDS), *filter(None, [diffusers.forward_holder(module)])]
    places = [(owner, name) for owner, name in places if _is_own_forward(module, vars(owner).get(name))]
    module.__class__ = cls
    for owner, name in places:
        vars(owner)[name] = types.MethodType(cls.forward, module)


class _Unregistered:
    """A base class that hides our subclass from the user's `__init_subclass__`, which may add it to a registry."""

    def __init_subclass__(cls, **options: Any) -> None:
        if unfused(cls) is cls:
            super().__init_subclass__(**options)


@functools.cache
def _fused_class(original: type[nn.Module]) -> type[nn.Module]:
    """Return the subclass that rewritten modules of a class get. It keeps the name, and dispatches `forward`."""

    def reduce(self: nn.Module, protocol: Any) -> Any:
        reduced = original.__reduce_ex__(self, max(protocol, 2))
        return (load_module, (MODEL_PICKLE.version, original), *reduced[2:]) if type(self) is fused else reduced

    def set_state(self: nn.Module, attributes: dict[str, Any]) -> None:
        original.__setstate__(self, attributes)
        if STATE in vars(self):
            vars(self)[STATE].adopt(self)
        upgrade_pickled(self)

    def requires_grad_(self: nn.Module, requires_grad: bool = True) -> nn.Module:
        if (store := store_of(self)) is not None:
            store.requires_grad_(requires_grad)  # it may refuse
        return original.requires_grad_(self, requires_grad)

    identity = {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    methods = {"requires_grad_": requires_grad_, "__reduce_ex__": reduce, "__setstate__": set_state}
    methods["forward"] = fused_forward(original)
    members = identity | {name: mark_as_ours(method) for name, method in methods.items()} | {ORIGINAL_CLASS: original}
    members[zero3.LAST_ATTRIBUTE] = zero3.WhenHooked()
    builder: Any = abc.ABCMeta if isinstance(original, abc.ABCMeta) else type  # a metaclass may keep a registry too
    fused: type[nn.Module] = builder.__new__(type(original), original.__name__, (_Unregistered, original), members)
    return fused


def load_module(version: int, original: type) -> nn.Module:
    """Create an empty instance of a class's rewritten subclass for unpickling, after checking the format version.

    Pickles name this function, so it must keep its name and arguments.
    """
    MODEL_PICKLE.check(version)
    watch_reducers()
    return object.__new__(_fused_class(original))
