"""Give a module its fused forward, and take it away. Parameters, children and hooks are never touched.

The module's class is swapped for a subclass of the same name. Unlike a replaced `forward` attribute, that survives
copying, pickling and DataParallel, and lets torch.compile share one graph among layers.
"""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Mapping, MutableMapping
from contextlib import suppress
from typing import Any, cast

from torch import nn

from .dispatch import PICKLE_VERSION, SHORTCUT, STATE, State, check_pickle_version, choose
from .examples import has_forward
from .lowering.capture.forwards import FUSED_MARK, is_adapter, original_forward
from .lowering.decline import Decline
from .lowering.example import bind, parameter_names
from .lowering.plan import Plan
from .stores import store_of

_WRAPPED_FORWARDS = ("forward", "_old_forward")  # where accelerate keeps the bound method


def install(module: nn.Module, plan: Plan | None, states: MutableMapping[type, State]) -> State:
    """`states` is shared by the calls for one model. Without a plan, the first call makes one."""
    if not hasattr(type(module), "_moe_compiler_original"):
        _swap_class(module, _fused_class(cast(type, type(module))))
    state = states.setdefault(type(module), State())
    state.adopt(module)
    if plan and plan not in state.plans:
        state.plans.append(plan)
    return state


def install_shortcuts(model: nn.Module, plans: Mapping[int, Plan], states: MutableMapping[type, State]) -> None:
    """On each module that calls both a block and its router: the block itself, or its parent. `plans` are by `id`."""
    routes_itself = {block: len(plan.tensor_arguments) == 1 for block, plan in plans.items()}
    for module in model.modules():
        children = [name for name, child in module._modules.items() if routes_itself.get(id(child)) is False]
        if routes_itself.get(id(module)) or (len(children) == 1 and _takes_just_tokens(module)):
            with suppress(Decline):
                check_installable(module)
                holder = vars(module)[SHORTCUT] = "" if id(module) in plans else children[0]
                install(module, None, states).shortcuts.prepare_ahead(module, holder)


def _takes_just_tokens(module: nn.Module) -> bool:
    if not has_forward(module) or is_adapter(type(module)):
        return False
    parameters = list(inspect.signature(original_forward(type(module))).parameters.values())[1:]
    return sum(each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD for each in parameters) == 1


def install_on_adapters(model: nn.Module, states: MutableMapping[type, State]) -> None:
    """PEFT's wrapper of a block would add a full-size delta to its weights on each call, unless it is fused too."""
    _watch_for_adapters()
    for module in reversed(list(model.modules())):
        if _wraps_block(module, module._modules.get("base_layer")):
            install(module, None, states)


@functools.cache
def _watch_for_adapters() -> None:
    """For the wrappers that PEFT adds after `rewrite`."""

    def on_new_child(module: nn.Module, name: str, child: nn.Module | None) -> None:
        if name == "base_layer" and _wraps_block(module, child):
            install(module, None, getattr(child, STATE).of_wrappers)

    nn.modules.module.register_module_module_registration_hook(on_new_child)


def _wraps_block(module: nn.Module, base: nn.Module | None) -> bool:
    return base is not None and STATE in vars(base) and not vars(base).get(SHORTCUT) and is_adapter(type(module))


def uninstall(module: nn.Module) -> None:
    vars(module).pop(SHORTCUT, None)
    if state := vars(module).pop(STATE, None):
        state.members.pop(id(module), None)
    # If another library has subclassed ours since, it stays; without the state, its forward is the original.
    if original := vars(type(module)).get("_moe_compiler_original"):
        _swap_class(module, original)


def check_installable(module: nn.Module) -> None:
    names = [name for name in _WRAPPED_FORWARDS if name in vars(module)]
    if names and not any(_is_own_forward(module, vars(module)[name]) for name in names):
        raise Decline("its forward was replaced on the instance")


def _is_own_forward(module: nn.Module, method: Any) -> bool:
    return (
        isinstance(method, types.MethodType) and method.__self__ is module and method.__func__ is type(module).forward
    )


def _swap_class(module: nn.Module, cls: type[nn.Module]) -> None:
    names = [name for name in _WRAPPED_FORWARDS if _is_own_forward(module, vars(module).get(name))]
    module.__class__ = cls
    vars(module).update({name: types.MethodType(cls.forward, module) for name in names})


@functools.cache
def _fused_class(original: type[nn.Module]) -> type[nn.Module]:
    names = parameter_names(original_forward(original))

    @functools.wraps(original.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        values, keywords = bind(names, args, kwargs)
        if chosen := choose(self, values, keywords):
            return chosen[0].run(self, chosen[1], values)
        return original.forward(self, *args, **kwargs)

    def reduce(self: nn.Module, protocol: Any) -> Any:
        reduced = original.__reduce_ex__(self, max(protocol, 2))
        return (load_module, (PICKLE_VERSION, original), *reduced[2:]) if type(self) is fused else reduced

    def set_state(self: nn.Module, attributes: dict[str, Any]) -> None:
        original.__setstate__(self, attributes)
        if STATE in vars(self):
            vars(self)[STATE].adopt(self)

    def requires_grad_(self: nn.Module, requires_grad: bool = True) -> nn.Module:
        if (store := store_of(self)) is not None:
            store.requires_grad_(requires_grad)  # it may refuse
        return original.requires_grad_(self, requires_grad)

    setattr(forward, FUSED_MARK, True)
    identity = {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    members = {
        "forward": forward,
        "requires_grad_": requires_grad_,
        "__reduce_ex__": reduce,
        "__setstate__": set_state,
        "_moe_compiler_original": original,
    }
    fused: type[nn.Module] = type(original)(original.__name__, (original,), identity | members)  # type: ignore[misc]
    return fused


def load_module(version: int, original: type) -> nn.Module:
    """Pickles name this function, so it keeps its name and arguments."""
    check_pickle_version(version)
    return object.__new__(_fused_class(original))
