"""Declares weight containers (`Store`), which hold and run a block's experts once quantised, sharded or offloaded.

A container either holds tensors, as `PlainWeights` and the quantised ones do, or wraps another container, as the
sharded and the offloaded one do. A wrapper changes the ids or the spec, and leaves the tensors' layout to the container
inside it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .lowering.guards import STORE
from .lowering.ir.block import BlockSpec
from .lowering.ir.formats import Format
from .lowering.paths import child_of
from .lowering.peft import BASE_LAYER, base_layer
from .migrations import STORE_PICKLE
from .ops.experts import Weights, run_experts
from .ops.float_tokens import with_float_tokens


class Resolved(NamedTuple):
    """Holds the arguments with which the fused op runs one call's experts on a weight container's tensors."""

    ids: Tensor  # each slot's expert, as its index in `tensors`
    tensors: list[Tensor]  # all on one device
    spec: str  # as JSON; it describes `tensors`


class Store(nn.Module):
    """Declares the interface of weight containers. A block's own container is its child `fused_weights`.

    It records the `spec` and the `names` of the block's original tensors, so that the block can be analysed again
    later. `dtype` is the dtype that those tensors would have now.
    """

    description = ""  # completes "its experts are ..."
    takes_adapters = False  # `resolve` covers a whole call and keeps its ids, by which LoRA indexes its factors
    model_has_adapters = False  # anywhere, and even if they are disabled; `quantization/arithmetic.py` sets it

    def __init__(self, spec: str, names: Sequence[str], dtype: torch.dtype) -> None:
        super().__init__()
        self.version, self.spec, self.names, self.dtype = STORE_PICKLE.version, spec, list(names), dtype

    @property
    def form(self) -> Format | None:
        """The weight format with its options, or None if the weights are not quantised."""
        return None

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The parameters that hold the experts, by name and in their current layout."""
        return {name: tensor for name, tensor in self._parameters.items() if tensor is not None}

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def holder(self) -> Store:
        """The container that has the weights as its parameters: the one inside an offloaded one, or else this."""
        return self

    def resolve(self, ids: Tensor, spec: str) -> Resolved:
        """Return the ids, tensors and spec with which the fused op runs the experts that a call has chosen.

        `spec` is the caller's, as JSON. It describes the call, over the plain weights that the container stands for.
        A container that sends tokens to other ranks has no such answer, and overrides `run` instead.
        """
        raise NotImplementedError

    def weights(self) -> Resolved:
        """Return the weights themselves, wherever they lie, with the spec that describes them and no ids."""
        return self.holder.resolve(torch.empty(0, dtype=torch.int64, device="cpu"), self.spec)

    def run(self, x: Tensor, ids: Tensor, weights: Tensor, spec: str) -> Tensor:
        """Run the experts, and return each token's weighted sum. `ids` and `spec` are as for `resolve`."""
        ids, tensors, spec = self.resolve(ids, spec)
        if (device := tensors[0].device) != x.device:
            raise RuntimeError(f"the tokens are on {x.device}, and the {self.description} experts on {device}")
        if self.training or self.model_has_adapters:
            spec = with_float_tokens(spec)
        return run_experts(x, ids, self.depending(weights), tensors, spec)

    def with_shared_expert(self, tensors: list[Tensor]) -> Weights | None:
        """Return what runs these experts in the same kernels as a shared expert's `tensors`, or None if nothing can."""
        return None

    def depending(self, tensor: Tensor) -> Tensor:
        """Return a tensor that was computed from the weights, or will be multiplied by them, with its values unchanged.

        A container whose weights require a gradient that it cannot give makes that tensor's backward raise.
        """
        return tensor

    def writing(self) -> AbstractContextManager[None]:
        """Return a context in which the tensors may be changed in place."""
        return nullcontext()

    def with_tensors(self, tensors: Mapping[str, nn.Parameter]) -> Store:
        """Return a container of this format over other tensors, such as some of the experts, for a wrapper to hold.

        It has exactly these parameters, and keeps them in their layout, so the wrapper may write into them.
        """
        raise NotImplementedError

    def stored(self) -> dict[str, Tensor]:
        """Return the tensors by name, detached and in their documented layout."""
        return {name: tensor.detach() for name, tensor in self.tensors.items()}

    def header(self) -> Tensor | None:
        """Return the state dict's `format` entry, or None if the weights are not quantised and so have none."""
        return None

    def upgraded(self, header: Tensor | None, given: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return tensors that were saved with the `format` entry `header`, by name and in today's layout.

        Raises `ValueError` if they are in another weight format than this container's, or in an unknown version.
        """
        return given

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

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Store:
        self._follow_cast(fn)
        return super()._apply(fn)

    def _follow_cast(self, fn: Callable[[Tensor], Tensor]) -> None:
        """Set `dtype` to the one that a conversion such as `.to()` would give the original weights."""
        self.dtype = fn(torch.empty(0, dtype=self.dtype, device=self.device)).dtype

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(STORE_PICKLE.upgrade(state["version"], state) | {"version": STORE_PICKLE.version})


class PlainWeights(Store):
    """Holds unquantised expert weights. The spec of a call describes them as they are, in their order."""

    description = "plain"

    def __init__(
        self, spec: str, names: Sequence[str], dtype: torch.dtype, tensors: Mapping[str, nn.Parameter]
    ) -> None:
        super().__init__(spec, names, dtype)
        self._parameters.update(tensors)

    def resolve(self, ids: Tensor, spec: str) -> Resolved:
        return Resolved(ids, list(self.tensors.values()), spec)

    def with_tensors(self, tensors: Mapping[str, nn.Parameter]) -> Store:
        return PlainWeights(self.spec, self.names, self.dtype, tensors)


class Replacement(NamedTuple):
    """Holds a weight container that is ready to replace a block's expert weights, with the block's new hooks."""

    store: Store
    before_load: Callable[..., None]  # a pre-hook for `load_state_dict`, named `load_original_keys`
    after_save: Callable[..., None] | None = None  # a post-hook for `state_dict`, named `save_original_keys`
    tidy_up: Callable[[], None] | None = None  # to call once the original weights are gone


def attach(block: nn.Module, replacement: Replacement) -> None:
    """Add a weight container and its hooks to a block, and set the original weights to None.

    On any exception before those are gone, Ctrl-C included, all changes are undone.
    """
    store = replacement.store
    slots = [(registry, key, registry[key]) for registry, key in (slot_of(block, name) for name in store.names)]
    earlier, handles = store_of(block), []
    try:
        block.add_module(STORE, store.train(block.training))
        if replacement.after_save:
            handles.append(block.register_state_dict_post_hook(replacement.after_save))
        handles.append(block.register_load_state_dict_pre_hook(replacement.before_load))
        for registry, key, _ in slots:
            registry[key] = None
    except BaseException:
        for registry, key, tensor in slots:
            registry[key] = tensor
        for handle in handles:
            handle.remove()
        block._modules.pop(STORE, None) if earlier is None else block.add_module(STORE, earlier)
        raise
    _drop_attributes(block, store)
    if replacement.tidy_up:
        replacement.tidy_up()


def detach(block: nn.Module) -> None:
    """Remove a block's weight container and the hooks that `attach` added. The weights' slots stay None.

    The hooks are known by their names, since copies and pickles keep no handles.
    """
    for hooks in (block._state_dict_hooks, block._load_state_dict_pre_hooks):
        for key in [key for key, hook in hooks.items() if _is_store_hook(hook)]:
            del hooks[key]
    if isinstance(store := store_of(block), Store):
        _drop_attributes(block, store)
    block._modules.pop(STORE, None)


def _drop_attributes(block: nn.Module, store: Store) -> None:
    """Remove the tensors that stand for a quantised block's weights, which keep its container alive."""
    for name in store.names:
        with suppress(AttributeError):  # the user has removed this expert
            owner, key = owner_of(block, name)
            vars(owner).pop(key, None)


def _is_store_hook(hook: Any) -> bool:
    function = getattr(hook, "hook", hook)  # torch wraps the hooks of `load_state_dict`
    is_ours = (getattr(function, "__module__", None) or "").startswith(f"{__package__}.")
    return is_ours and getattr(function, "__name__", None) in ("load_original_keys", "save_original_keys")


def store_of(module: nn.Module) -> Store | None:
    """Return the child that holds and runs a block's experts, or None if they are in their original modules."""
    return child_of(module, STORE)


def unsharded_store_of(module: nn.Module) -> Store | None:
    """Return the module's weight container unless it is sharded, so that it has all the weights."""
    store = store_of(module)
    return store if isinstance(store, Store) and store.takes_adapters else None


def slot_of(block: nn.Module, name: str) -> tuple[dict[str, Any], str]:
    """Return the parameter or buffer dict, and the key in it, for a weight's dotted name in the block."""
    owner, key = owner_of(block, name)
    return registry_of(owner, key), key


def owner_of(block: nn.Module, name: str) -> tuple[nn.Module, str]:
    """Return the module that has a weight, and the attribute's name, for the weight's dotted name in the block.

    PEFT's wrappers on the way are skipped, since a weight container's names leave them out.
    """
    path, _, key = name.rpartition(".")
    owner = block
    for step in filter(None, path.split(".")):
        owner = base_layer(owner.get_submodule(step))
    while type(owner).__module__.startswith("peft.") and BASE_LAYER in owner._modules:  # adapters other than LoRA
        owner = owner.get_submodule(BASE_LAYER)
    return owner, key


def registry_of(module: nn.Module, key: str) -> dict[str, Any]:
    """Return the module's dict of parameters if it has this key, and otherwise its dict of buffers."""
    return module._parameters if key in module._parameters else module._buffers
