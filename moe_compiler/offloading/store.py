"""Defines `OffloadedWeights`, the weight container that keeps another one's tensors in host memory."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..lowering.ir.block import BlockSpec, HostMemoryKind
from ..lowering.ir.formats import Format
from ..lowering.schedule.cpu import rounds_on_cpu
from ..ops.experts import Weights, run_experts
from ..quantization.adapters import watch_for_tuners
from ..runtime import reducer_state, scale_range
from ..runtime.offload.cache import ExpertCache, is_cached
from ..runtime.offload.layer import HostLayer
from ..runtime.offload.layout import Layout
from ..runtime.torch_state import constant_when_compiling, is_exporting
from ..stores import Resolved, Store
from .no_gradient import without_gradient

_BROADCAST_BYTES = 2**27


class OffloadedWeights(Store):
    """Wraps a plain or a quantised container, whose tensors it moves to pinned host memory.

    The wrapped container is no child module, so `.to()`, FSDP and optimisers never meet its tensors. They meet the
    parameter `placeholder` instead. It has the experts' device and dtype, and requires a gradient if they do.
    """

    description = "offloaded"
    takes_adapters = True
    _holder: Store

    def __init__(self, holder: Store, cache: ExpertCache, device: torch.device) -> None:
        """Copy a container's tensors, and join a cache. Raises `ValueError` if the experts cannot be copied apart."""
        super().__init__(holder.spec, holder.names, holder.dtype)
        trains = any(tensor.requires_grad for tensor in holder.tensors.values())
        with torch.inference_mode(False):
            self.placeholder = nn.Parameter(torch.zeros(1, dtype=holder.dtype, device=device), trains)
        self.cache, self.model_has_adapters = cache, holder.model_has_adapters
        self._take(holder, device)

    @torch.inference_mode(False)
    def _take(self, holder: Store, device: torch.device) -> None:
        """Copy a container's tensors to new host memory, and wrap a copy of the container that holds those."""
        spec, tensors = spec_of(holder), holder.weights().tensors
        layer, holder = HostLayer(Layout.of(spec), tensors, device), copy.copy(holder)
        on_host = (nn.Parameter(tensor, requires_grad=False) for tensor in layer.tensors)
        holder._parameters = holder._parameters | dict(zip(holder.tensors, on_host, strict=True))
        holder.dtype = holder.dtype  # a quantised container keeps this in a parameter, which follows the others
        self.cache.replace(vars(self).get("_layer"), layer)
        vars(self)["_holder"], self._layer, self._held_spec = holder, layer, spec.text
        if holder.form:  # torch's distributed checkpoints look each key of the state dict up as an attribute
            vars(self).update(holder._parameters)
        self._plain_dtype = None if holder.form else holder.dtype
        self._note_device()
        watch_for_tuners()
        _follow_ddp()

    def _note_device(self) -> None:
        kind: HostMemoryKind = "pageable" if self._layer.is_pageable else "pinned"
        self._memory_kind = kind if is_cached(self._layer.device) else ""

    @property
    def holder(self) -> Store:
        return self._holder

    @property
    def dtype(self) -> torch.dtype:
        return self.placeholder.dtype

    @dtype.setter
    def dtype(self, dtype: torch.dtype) -> None:
        """Do nothing, since `placeholder` is converted like any other parameter."""

    @property
    def form(self) -> Format | None:
        return self._holder.form

    @property
    def tensors(self) -> dict[str, Tensor]:
        return self._holder.tensors

    @property
    def layout(self) -> Layout:
        return self._layer.layout

    def stored(self) -> dict[str, Tensor]:
        return self._holder.stored()

    def counts(self) -> tuple[int, int]:
        """Return how many chosen experts the cache has held so far, and how many it has had to fetch."""
        return self.cache.counts(self._layer)

    def broadcast(self, group: Any, source: int) -> None:
        """Give all ranks of a process group the weights of one, through their devices. This is a collective."""
        with self.writing():
            for on_host in self._layer.memory.bytes.split(_BROADCAST_BYTES):
                torch.distributed.broadcast(on_device := on_host.to(self.device), group=group, group_src=source)
                on_host.copy_(on_device)
        scale_range.forget()

    def leave_cache(self) -> None:
        self.cache.replace(self._layer, None)

    def resolve(self, ids: Tensor, spec: str) -> Resolved:
        """Return the ids as they are, the layer's key in place of each tensor, and a spec that says so."""
        if not self._memory_kind:
            return self._holder.resolve(ids, spec)
        if is_exporting():
            raise RuntimeError("an exported program cannot hold offloaded experts: `restore` the model first")
        text, count = _offloaded_spec(spec, self._held_spec, self._memory_kind)
        return Resolved(ids, [self._layer.key] * count, text)

    def with_shared_expert(self, tensors: list[Tensor]) -> Weights | None:
        return _WithSharedExpert(self, tensors) if self.dtype == self._plain_dtype else None

    def depending(self, tensor: Tensor) -> Tensor:
        if torch.is_grad_enabled() and self.placeholder.requires_grad:
            return without_gradient(tensor, self.placeholder)
        return tensor

    @contextmanager
    def writing(self) -> Iterator[None]:
        self.cache.wait()
        try:
            yield
        finally:
            self.cache.forget(self._layer)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Store:
        """Follow a conversion such as `.to()`. The experts change their dtype, but stay in host memory."""
        dtype = self.dtype
        super()._apply(fn)
        if self.dtype != dtype:
            holder = copy.copy(self._holder)
            holder._parameters = {name: copy.copy(each) for name, each in holder._parameters.items()}
            self._take(holder.to(self.dtype), self.device)
        elif self.device != self._layer.device:
            self.cache.free()
            self._layer.serve(self.device)
            self._note_device()
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if self.form:  # plain weights have their original keys, which the block's hook adds
            self._holder._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        if self.form:
            with self.writing():
                self._holder._load_from_state_dict(state_dict, prefix, *rest)
            pairs = zip(self.tensors.values(), self._layer.tensors, strict=True)
            if any(held.data_ptr() != on_host.data_ptr() for held, on_host in pairs):  # assigned, or of another dtype
                self._take(self._holder, self.device)

    def __getstate__(self) -> dict[str, Any]:
        derived = {"_layer", "_held_spec", "_memory_kind", "_plain_dtype", *self._holder._parameters}
        return {name: value for name, value in super().__getstate__().items() if name not in derived}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._take(self._holder, self.device)

    def __deepcopy__(self, memo: dict[int, Any]) -> OffloadedWeights:
        other = memo[id(self)] = object.__new__(type(self))
        memo[id(self._holder)] = self._holder  # `_take` copies it, straight into pinned memory
        other.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return other


@functools.cache
def _follow_ddp() -> None:
    """Have DDP's broadcast of a model's weights cover its offloaded experts, which are no parameters."""

    def broadcast(model: nn.Module, group: Any, source: int) -> None:
        for store in model.modules():
            if isinstance(store, OffloadedWeights):
                store.broadcast(group, source)

    if torch.distributed.is_available():
        reducer_state.after_ddp_broadcast(broadcast)


class _WithSharedExpert:
    """Runs offloaded plain experts in one op with a shared expert on the device, as the resident block does."""

    def __init__(self, store: OffloadedWeights, shared: list[Tensor]) -> None:
        self.store, self.shared = store, shared

    def run(self, x: Tensor, ids: Tensor, weights: Tensor, spec: str) -> Tensor:
        ids, tensors, spec = self.store.resolve(ids, spec)
        return run_experts(x, ids, weights, [*tensors, *self.shared], spec)


def spec_of(holder: Store) -> BlockSpec:
    """Return the spec of a container's tensors. That of plain ones gets the dtypes to which they have been cast."""
    _, tensors, text = holder.weights()
    if (spec := BlockSpec.parse(text)).format:
        return spec
    pairs = zip(spec.operands, spec.group(tensors).values(), strict=True)
    return replace(spec, operands=tuple(replace(operand, dtype=group[0].dtype) for operand, group in pairs))


@constant_when_compiling
def _offloaded_spec(spec: str, held: str, memory: HostMemoryKind) -> tuple[str, int]:
    """Return a call's spec, rewritten over the offloaded tensors that `held` describes, and the number of those."""
    return _cached_spec(spec, held, memory)


@functools.lru_cache(maxsize=1024)
def _cached_spec(spec: str, held: str, memory: HostMemoryKind) -> tuple[str, int]:
    block, own = BlockSpec.parse(spec), BlockSpec.parse(held)
    if own.format:
        block = replace(block, gate=own.gate, up=own.up, down=own.down, format=own.format)
        block = replace(block, rounds_on_cpu=own.rounds_on_cpu and rounds_on_cpu(block.dtype, own.format))
    operands = *own.operands, *block.operands[len(block.routed_operands) :]
    return replace(block, operands=operands, offloaded=memory).text, own.tensor_count
