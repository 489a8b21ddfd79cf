"""The public functions `parallelize` and `expert_load`."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from ..analysis.stores import STORE, Store, attach, store_of
from ..api import ExampleInputs, check_model, replaceable_blocks, summarise
from ..arguments import check_count
from ..lowering.decline import Decline
from ..lowering.ir.block import BlockSpec
from ..lowering.ir.matmuls import fills_operands
from ..lowering.paths import dotted, resolve
from ..lowering.plan.block import Plan
from ..quantization.store import QuantizedWeights
from ..report import Report
from ..search import Finding
from . import placement as placements
from . import shards

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

MODES = ("all_to_all", "decode", "replicated")
MAX_DECODE_TOKENS = 4096


def parallelize(
    model: nn.Module,
    device_mesh: DeviceMesh,
    *,
    mode: str = "all_to_all",
    max_tokens: int | None = None,
    placement: Any = None,
    record_load: bool = False,
    example_inputs: ExampleInputs = None,
) -> Report:
    """Shard a model's experts in place. Call it on every rank, with the same model and arguments.

    Args:
        model: a module, which is rewritten if it has not been. It may be quantised, and on the meta device.
        device_mesh: a dimension named "tp" splits the experts' inner width, and the other one splits the experts.
            Without names, a second dimension is "tp".
        mode: "all_to_all" if each rank has its own tokens; "decode" for the same in buffers of a fixed size, with no
            wait for the device; "replicated" if all ranks have the same tokens.
        max_tokens: for "decode", the most that one rank may have in a call.
        placement: a list of experts for each rank, or a dict of those by the block's path. An expert that is listed
            more than once is replicated.
        record_load: count each expert's tokens, for `expert_load`.
        example_inputs: as for `rewrite`.

    Wrap the model in DistributedDataParallel or `fully_shard` afterwards, and it trains as one process would on the
    data of all ranks.

    In the report, `fused` lists the blocks that were sharded, and `declined` those that were not, with a warning.
    """
    from . import store  # torch.distributed's checkpoints take a while to import
    from .team import Team

    check_model(model)
    if any(isinstance(module, nn.parallel.DistributedDataParallel) for module in model.modules()):
        raise ValueError("model: it is wrapped in DistributedDataParallel: call parallelize first, and wrap it then")
    expert_axis, inner_axis = _axes(device_mesh)
    if mode not in MODES:
        raise ValueError(f"mode: expected one of {', '.join(MODES)}, got {mode!r}")
    if (mode == "decode") != (max_tokens is not None):
        raise ValueError('max_tokens: expected with mode="decode", and only then')
    check_count("max_tokens", 1 if max_tokens is None else max_tokens, MAX_DECODE_TOKENS, "tokens")
    sizes = [1 if axis is None else device_mesh.size(axis) for axis in (expert_axis, inner_axis)]
    ranks = [0 if axis is None else device_mesh.get_local_rank(axis) for axis in (expert_axis, inner_axis)]
    groups = [None if axis is None else device_mesh.get_group(axis) for axis in (expert_axis, inner_axis)]
    name = f"rank_{ranks[0] * sizes[1] + ranks[1]}_of_{sizes[0]}x{sizes[1]}"
    team = Team(groups[0], groups[1], mode, max_tokens or 0, name, tuple(device_mesh.mesh.flatten().tolist()))

    def is_done(existing: Store | None) -> bool:
        return getattr(existing, "team", None) == team

    findings = [
        _shardable(each) for each in replaceable_blocks(model, example_inputs, "shard", is_done, QuantizedWeights)
    ]
    blocks = [finding for finding in findings if isinstance(finding.outcome, Plan)]
    if not blocks:
        raise ValueError(f"model: none of its blocks can be sharded: {summarise(findings)}")
    if isinstance(placement, Mapping) and (unknown := placement.keys() - {block.path for block in blocks}):
        raise ValueError(f"placement: {sorted(unknown, key=repr)[0]!r} is not the path of a block that can be sharded")
    layouts = [_layout(block, placement, sizes, ranks) for block in blocks]  # raises before anything is changed

    for block, (experts, share) in zip(blocks, layouts, strict=True):
        if not is_done(store_of(module := block.module)):
            source, wholes = _source(block)
            trained = {name for name, tensor in wholes.items() if tensor.requires_grad}
            trained |= {f"{STORE}.{name}" for name, tensor in source.named_parameters() if tensor.requires_grad}
            sharded = store.ShardedWeights(source, wholes, team, experts, share, record_load, trained)
            saving = partial(module.register_state_dict_post_hook, store.save_original_keys)
            loading = partial(module.register_load_state_dict_pre_hook, store.load_original_keys)
            attach(module, sharded._apply(lambda tensor: tensor), saving, loading)
    if (report := summarise(findings)).declined:
        warnings.warn(f"moe-compiler did not shard every block: {report}", stacklevel=2)
    return report


def expert_load(model: nn.Module, *, reset: bool = False) -> dict[str, Tensor]:
    """Return how many tokens each expert has received from all ranks, by the path of its block.

    The model must have been sharded with `record_load=True`. With `reset`, the counts start again from zero. This is a
    collective: call it on every rank.
    """
    from .collectives import summed

    stores: dict[str, Any] = {path: store_of(module) for path, module in model.named_modules()}
    stores = {path: store for path, store in stores.items() if getattr(store, "load", None) is not None}
    if not stores:
        raise ValueError("model: nothing is recorded; pass record_load=True to parallelize")
    loads = {}
    for path, store in stores.items():
        team, counts = store.team, store.load[:-1].clone()
        loads[path] = (summed(counts, team.experts) if team.experts and team.mode != "replicated" else counts).cpu()
        if reset:
            store.load.zero_()
    return loads


def _axes(mesh: Any) -> tuple[int | None, int | None]:
    """Return the mesh dimensions that split the experts and their inner width. Either may be None."""
    from torch.distributed.device_mesh import DeviceMesh

    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"device_mesh: expected a DeviceMesh, got {type(mesh).__name__}")
    names = list(mesh.mesh_dim_names or ("ep", "tp")[: mesh.ndim])
    if mesh.ndim > 2 or len([name for name in names if name != "tp"]) > 1:
        found = mesh.mesh_dim_names or f"{mesh.ndim} dimensions"
        raise ValueError(f'device_mesh: expected a dimension for the experts, one named "tp", or both; got {found}')
    if mesh.get_coordinate() is None:
        raise ValueError("device_mesh: this rank is not in it")
    return next((axis for axis, name in enumerate(names) if name != "tp"), None), names.index(
        "tp"
    ) if "tp" in names else None


def _shardable(finding: Finding) -> Finding:
    """Return a block's analysis result, turned into a decline if the block's expert weights cannot be sharded.

    The weights are cut once on the meta device, so that every rank declines the same blocks.
    """
    if not isinstance(plan := finding.outcome, Plan) or store_of(finding.module) is not None:
        return finding
    assert isinstance(plan.spec, BlockSpec)
    source = _source(finding)[0]
    wholes, everything = source.originals(), shards.Share((0, plan.spec.experts - 1), range(plan.spec.inner), True)
    try:
        if not fills_operands(plan.spec) or len(wholes) < len(source.names):
            raise ValueError("its experts' weights overlap, leave gaps or share a tensor with others")
        shards.cut(plan.spec, wholes, source.names, None, everything)
    except ValueError as error:
        return replace(finding, outcome=Decline(str(error)))
    return finding


def _source(block: Finding) -> tuple[Store, dict[str, Tensor]]:
    """Return a weight container that describes a block's unsharded tensors, and those tensors by state-dict key."""
    if isinstance(quantized := store_of(block.module), QuantizedWeights):
        return quantized, {f"{STORE}.{name}": tensor for name, tensor in quantized.stored().items()}
    plan = block.outcome
    assert isinstance(plan, Plan)
    wholes = {dotted(path): resolve(block.module, path) for path in plan.tensors}
    return Store(plan.spec.text, list(map(dotted, plan.tensors)), next(iter(wholes.values())).dtype), wholes


def _layout(
    block: Finding, placement: Any, sizes: list[int], ranks: list[int]
) -> tuple[placements.Placement, shards.Share]:
    """Return a block's validated list of experts for each rank, and this rank's experts and range of the inner width.

    Raises `ValueError` if the mesh cannot split the block.
    """
    assert isinstance(block.outcome, Plan) and isinstance(block.outcome.spec, BlockSpec)
    spec, form, label = block.outcome.spec, getattr(store_of(block.module), "form", None), block.path or "the model"
    given = placement.get(block.path) if isinstance(placement, Mapping) else placement
    if given is None and sizes[0] > spec.experts:
        raise ValueError(f"device_mesh: {label} has {spec.experts} experts, too few for {sizes[0]} ranks")
    inner = placements.even_parts(spec.inner, sizes[1], unit := shards.inner_unit(spec, form, sizes[1]))
    if not inner[-1] or (sizes[1] > 1 and form and spec.inner % form.storage.scale_rows):
        problem = f"which {sizes[1]} ranks cannot split at multiples of {unit}"
        raise ValueError(f"device_mesh: the experts of {label} have an inner width of {spec.inner}, {problem}")
    experts = placements.checked(given, spec.experts, sizes[0])
    return experts, shards.Share(experts[ranks[0]], inner[ranks[1]], ranks[1] == 0)
