"""Defines weight containers (`Store`), which replace a block's expert weights once they are quantised or sharded."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..lowering.capture.forwards import is_adapter, name_past_adapters
from ..lowering.guards import STORE
from ..lowering.ir.block import BlockSpec
from ..lowering.outline import Located
from ..lowering.paths import child_of, dotted
from ..lowering.plan.block import Plan
from .replicas import replica

FORMAT_VERSION = 1


class Store(nn.Module):
    """The base class of weight containers: the block's child `fused_weights`, which holds and runs its experts.

    It records the names and layouts of the tensors that it replaced, so that the block can be analysed again later.
    """

    description = ""  # completes "its experts are ..."
    takes_adapters = False

    def __init__(self, spec: str, names: Sequence[str], dtype: torch.dtype) -> None:
        super().__init__()
        self.version, self.spec, self.names, self.dtype = FORMAT_VERSION, spec, list(names), dtype

    def run(self, x: Tensor, ids: Tensor, weights: Tensor, spec: str) -> Tensor:
        """Run the experts on the container's weights, and return each token's weighted sum.

        `spec` is the calling plan's spec as JSON. It describes the original weights, which the container replaced.
        """
        raise NotImplementedError

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (version := state["version"]) != FORMAT_VERSION:
            raise ValueError(
                f"these experts were pickled in format {version}; this moe-compiler reads {FORMAT_VERSION}"
            )
        super().__setstate__(state)

    def originals(self) -> dict[str, Tensor]:
        """Return a meta tensor with the layout of each weight that the container replaced, by its name in the block."""
        spec = BlockSpec.parse(self.spec)
        return {
            name: torch.empty_strided(
                spec.operands[index].shape, spec.operands[index].strides, dtype=self.dtype, device="meta"
            )
            for index, names in spec.group(self.names).items()
            for name in names
        }


def store_of(module: nn.Module) -> Store | None:
    """Return the module's weight container, or None if it has none."""
    return child_of(module, STORE)


def names_of(block: nn.Module, plan: Plan) -> list[str]:
    """Return the dotted names, within a block, of the expert weights that its fused code reads.

    PEFT's `base_layer` is left out of the names.
    """
    return [name_past_adapters(block, dotted(path)) for path in plan.tensors]


def why_irreplaceable(model: nn.Module, block: nn.Module, located: Located) -> str:
    """Return why the experts' weights cannot move from the block into a weight container, or "" if they can."""
    plan, names = located.plan, names_of(block, located.plan)
    if name := next((name for name in names if not _is_registered(block, name)), None):
        return f"`{name}` is neither a parameter nor a buffer"
    for name in names:
        registry, key = slot_of(block, name)
        if type(registry[key]).__name__ == "DTensor":
            return f"`{name}` is sharded already"
    if plan.shares_weights or located.site.leaves_weights_in_use:
        return "code outside its experts uses their weights too"
    if any(_offloads(module) for module in [*block.modules(), *_around(model, block)]):
        return "its experts are offloaded"
    slots = {(id(registry), key): name for name in names for registry, key in [slot_of(block, name)]}
    owners = {
        _identity(tensor): name
        for name in names
        for registry, key in [slot_of(block, name)]
        if (tensor := registry[key]) is not None
    }
    for path, registry, is_inside in _registries(model, block):
        for key, tensor in registry.items():
            is_own = is_inside and (id(registry), key) in slots
            if tensor is not None and not is_own and (name := owners.get(_identity(tensor))):
                return f"`{name}` is shared with `{path}{key}`"
    return ""


def _identity(tensor: Tensor) -> Hashable:
    """Return a key that is equal for tensors that start at the same address. A tensor with no address gets its `id`."""
    has_address = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_meta
    return (tensor.device, tensor.data_ptr()) if has_address and tensor.numel() else id(tensor)


def _registries(module: nn.Module, block: nn.Module, path: str = "", is_inside: bool = False) -> Iterator[Any]:
    """Yield (path, dict, is_inside) for the parameter dict and the buffer dict of each module in the tree.

    A shared module comes once for each path to it. `is_inside` tells whether that path leads through the block.
    """
    is_inside |= module is block
    yield from ((path, registry, is_inside) for registry in (module._parameters, module._buffers))
    for name, child in module._modules.items():
        if child is not None:
            yield from _registries(child, block, f"{path}{name}.", is_inside)


def _around(model: nn.Module, block: nn.Module) -> list[nn.Module]:
    """Return the modules that contain the block and whose accelerate hooks place all their submodules on devices."""
    placing = (
        each for each in model.modules() if any(getattr(h, "place_submodules", False) for h in _accelerate_hooks(each))
    )
    return [module for module in placing if any(each is block for each in module.modules())]


def _offloads(module: nn.Module) -> bool:
    return any(getattr(hook, "offload", False) for hook in _accelerate_hooks(module))


def _accelerate_hooks(module: nn.Module) -> list[Any]:
    """Return the accelerate hooks that are attached to a module, or `[None]` if there are none."""
    hook = vars(module).get("_hf_hook")
    return list(getattr(hook, "hooks", [hook]))


def _is_registered(block: nn.Module, name: str) -> bool:
    """Tell whether a dotted name leads to a parameter or a buffer of the block.

    The plan's path to the tensor does not show this: a plan made for plain attributes also fits a similar block that
    has parameters.
    """
    try:
        registry, key = slot_of(block, name)
    except AttributeError:
        return False
    return key in registry


def attach(block: nn.Module, store: Store, *hooks: Callable[[], RemovableHandle]) -> None:
    """Add `store`, a module with quantised or sharded expert weights, to a block, and set the originals to None.

    Each of `hooks` registers one hook and returns its handle. On any exception, Ctrl-C included, all changes are
    undone.
    """
    slots = [(registry, key, registry[key]) for registry, key in (slot_of(block, name) for name in store.names)]
    earlier, handles = store_of(block), []
    try:
        block.add_module(STORE, store.train(block.training))
        for register in hooks:
            handles.append(register())
        for registry, key, _ in slots:
            registry[key] = None
    except BaseException:
        for registry, key, tensor in slots:
            registry[key] = tensor
        for handle in handles:
            handle.remove()
        block._modules.pop(STORE, None) if earlier is None else block.add_module(STORE, earlier)
        raise


def slot_of(block: nn.Module, name: str) -> tuple[dict[str, Any], str]:
    """Return the parameter or buffer dict, and the key in it, for a weight's dotted name in the block.

    PEFT's wrappers on the way are skipped, since a weight container's names leave them out.
    """
    path, _, key = name.rpartition(".")
    owner = block
    for step in filter(None, path.split(".")):
        owner = owner.get_submodule(step)
        while is_adapter(type(owner)):
            owner = owner.get_submodule("base_layer")
    return (owner._parameters if key in owner._parameters else owner._buffers), key


def as_before(model: nn.Module) -> nn.Module:
    """Return the model as it was before any expert weights moved into weight containers, for analysis.

    That is the model itself if it has no container. Otherwise it is a shallow copy with no containers, and with meta
    tensors in place of the original weights.
    """
    if all(store_of(module) is None for module in model.modules()):
        return model
    model = replica(model)
    for block in [module for module in model.modules() if store_of(module) is not None]:
        store: Any = block._modules.pop(STORE)
        for name, tensor in store.originals().items():
            with suppress(AttributeError):  # the user has removed this expert
                registry, key = slot_of(block, name)
                registry[key] = nn.Parameter(tensor) if registry.get(key) is None else registry[key]
    return model
