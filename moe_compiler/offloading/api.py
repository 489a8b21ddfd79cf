"""Provides `offload`, which runs a model that is larger than its GPU by keeping the experts in host memory."""

from __future__ import annotations

import warnings
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor, nn

from ..analysis.replaceable import names_of
from ..api import ExampleInputs, check_model, find_blocks, replaceable, replaceable_blocks, rewrite
from ..checkpoints.loaded import packed_names
from ..findings import Findings
from ..lowering.ir.block import BlockSpec
from ..lowering.ir.summary import Summary
from ..lowering.paths import resolve
from ..lowering.plan.block import Plan
from ..moving import Move, move_into_stores
from ..quantization.store import QuantizedWeights
from ..report import Report
from ..runtime.offload import budget
from ..runtime.offload.cache import ExpertCache
from ..runtime.offload.layout import Layout
from ..stores import Replacement, Store, store_of
from .arguments import parse_cache_bytes, parse_device
from .blocks import offloaded, offloaded_stores, plain_store
from .memory import Needs, bytes_of, tensors_of
from .store import OffloadedWeights, spec_of


def offload(
    model: nn.Module,
    device: torch.device | str | int = "cuda",
    cache_bytes: int | str | None = None,
    *,
    example_inputs: ExampleInputs = None,
) -> Report:
    """Move a model's routed experts to host memory, behind a cache on the device, and all its other weights there.

    The results stay the same. Offloaded experts take LoRA, and cannot be trained themselves. A second call changes the
    cache's size.

    Args:
        model: a module on any device, plain or quantised, which is rewritten if it has not been.
        device: the GPU that runs the model. With "cpu", the experts are read where they lie.
        cache_bytes: the cache's size, as an integer or a string such as "12GiB". By default it takes the free memory,
            less a margin for activations and the attention's cache: 40% of the GPU's memory, or at most 12 GiB.
        example_inputs: as for `rewrite`.

    In the report, `fused` lists the blocks that are offloaded. Those in `declined` go to the device, with a warning.
    Raises `ValueError`, and moves nothing, if the cache is too small or memory too short.
    """
    check_model(model)
    device, size = parse_device(device), parse_cache_bytes(cache_bytes)
    findings, earlier = _analysed(model, example_inputs), offloaded_stores(model)
    layouts = _layouts(findings)
    if not layouts:
        raise ValueError(f"model: there is nothing to offload. {findings.report()}")
    cache = next((store.cache for store in earlier.values()), ExpertCache(size))
    cache.free()
    _check_memory(model, findings, layouts, device, size)
    cache.size = size
    moves = [
        Move(each.path, each.module, partial(_offloaded, each.module, plan, cache, device))
        for each, plan in findings.planned()
        if each.module not in earlier
    ]
    move_into_stores(model, moves)
    model.to(device)
    allocate_caches(model)
    if (report := findings.report()).declined:
        warnings.warn(f"moe-compiler did not offload every block: {report}", stacklevel=2)
    return report


def allocate_caches(model: nn.Module) -> None:
    """Allocate the device memory that serves a model's offloaded experts, once its other weights are in place."""
    for cache in {store.cache for store in offloaded_stores(model).values()}:
        cache.allocate()


def needs_of(model: nn.Module, findings: Findings) -> Needs | None:
    """Return the memory that an analysed model needs in the formats of `findings`. None if nothing can be offloaded."""
    layouts, others = [], bytes_of(tensors_of(model))
    for finding, plan in findings.planned():
        if isinstance(spec := findings.spec_of(finding), BlockSpec):
            with suppress(ValueError):
                layouts.append(Layout.of(spec))
                store = store_of(finding.module)
                others -= bytes_of(store.parameters()) if store else Summary.of(plan.spec).bytes
    return Needs(layouts, others) if layouts else None


def _analysed(model: nn.Module, example_inputs: ExampleInputs) -> Findings:
    """Rewrite a model, and return the analysis of each block, as a decline if its weights cannot be moved."""
    if any(tensor.is_meta for tensor in tensors_of(model)) or any("_hf_hook" in vars(each) for each in model.modules()):
        raise ValueError(
            "model: it is on the meta device, or accelerate has spread it over devices. Load it on the CPU, or with "
            "`moe_compiler.from_pretrained(..., offload=True)`"
        )
    if packed_names(model):
        rewrite(model, example_inputs)
    stores = [store for store in map(store_of, model.modules()) if store is not None]
    if stores and all(map(_is_offloaded, stores)):
        return replaceable(model, find_blocks(model, example_inputs, owns_weights=True))
    return replaceable_blocks(model, example_inputs, "offload", _is_offloaded, QuantizedWeights, keeps_adapters=True)


def _is_offloaded(store: Store) -> bool:
    return isinstance(store, OffloadedWeights)


def _holder(block: nn.Module, plan: Plan) -> Store:
    """Return the container that has a block's expert tensors, or a new one over its plain weights."""
    if (store := store_of(block)) is not None:
        return store.holder
    tensors = [resolve(block, path) for path in plan.tensors]
    if len(set(map(id, tensors))) < len(tensors):
        raise ValueError("several of its experts have the same weights, which would no longer be tied")
    return plain_store(plan.block_spec, names_of(block, plan), tensors)


def _offloaded(block: nn.Module, plan: Plan, cache: ExpertCache, device: torch.device) -> Replacement:
    return offloaded(_holder(block, plan), cache, device)


def _layouts(findings: Findings) -> list[Layout]:
    """Return the layout of each block that can be offloaded, and decline the others in `findings`."""
    layouts, reasons = [], {}
    for finding, plan in findings.planned():
        try:
            layouts.append(Layout.of(spec_of(_holder(finding.module, plan))))
        except ValueError as error:
            reasons[finding.path] = str(error)
    findings.decline(reasons)
    return layouts


def _check_memory(
    model: nn.Module, findings: Findings, layouts: list[Layout], device: torch.device, size: int | None
) -> None:
    """Raise `ValueError` unless the model fits once it is offloaded, counting the memory that it has now as free."""
    experts: list[Tensor] = []
    for finding, plan in findings.planned():
        store = store_of(finding.module)
        experts += store.tensors.values() if store else (resolve(finding.module, path) for path in plan.tensors)
    moving = set(map(id, experts))
    others = [tensor for tensor in tensors_of(model) if id(tensor) not in moving]
    on_device = bytes_of(tensor for tensor in (*experts, *others) if tensor.device == device)
    # A storage that cannot be resized is a mapped file, whose pages count as available already, or is offloaded.
    on_host = bytes_of(tensor for tensor in experts if tensor.is_cpu and tensor.untyped_storage().resizable())
    on_host += budget.host_bytes([store.layout for store in offloaded_stores(model).values()])
    Needs(layouts, bytes_of(others)).check(device, size, on_device, on_host)
