"""The public functions `parallelize` and `expert_load`."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from ..api import ExampleInputs, check_model, replaceable_blocks
from ..arguments import check_count
from ..lowering import zero3
from ..lowering.ir.formats import Format
from ..lowering.ir.matmuls import fills_operands
from ..lowering.paths import dotted, resolve
from ..lowering.plan.block import Plan
from ..moving import Move, move_into_stores
from ..quantization.store import QuantizedWeights
from ..report import Report
from ..search import Finding
from ..stores import STORE, PlainWeights, Replacement, Store, store_of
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
    if zero3.has_changed(model):
        raise ValueError("model: ZeRO-3 has partitioned its parameters already")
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
        return isinstance(existing, store.ShardedWeights) and existing.team == team

    def sharded(block: nn.Module, plan: Plan, experts: placements.Placement, share: shards.Share) -> Replacement:
        source, wholes = _source(block, plan)
        trained = {name for name, tensor in wholes.items() if tensor.requires_grad}
        trained |= {f"{STORE}.{name}" for name, tensor in source.tensors.items() if tensor.requires_grad}
        shard = store.ShardedWeights(source, wholes, team, experts, share, record_load, trained)
        return Replacement(shard._apply(lambda tensor: tensor), store.load_original_keys, store.save_original_keys)

    findings = replaceable_blocks(model, example_inputs, "shard", is_done, QuantizedWeights)
    findings.decline({each.path: why for each, plan in findings.planned() if (why := _why_unshardable(each, plan))})
    if not (blocks := findings.planned()):
        raise ValueError(f"model: none of its blocks can be sharded: {findings.report()}")
    if isinstance(placement, Mapping) and (unknown := placement.keys() - {each.path for each, _ in blocks}):
        raise ValueError(f"placement: {sorted(unknown, key=repr)[0]!r} is not the path of a block that can be sharded")
    # This raises before any weight has moved.
    layouts = [
        _layout(each.path, plan, findings.formats.get(each.path), placement, sizes, ranks) for each, plan in blocks
    ]
    moves = [
        Move(each.path, each.module, partial(sharded, each.module, plan, *layout))
        for (each, plan), layout in zip(blocks, layouts, strict=True)
        if not is_done(store_of(each.module))
    ]
    move_into_stores(model, moves)
    if (report := findings.report()).declined:
        warnings.warn(f"moe-compiler did not shard every block: {report}", stacklevel=2)
    return report


def expert_load(model: nn.Module, *, reset: bool = False) -> dict[str, Tensor]:
    """Return how many tokens each expert has received from all ranks, by the path of its block.

    The model must have been sharded with `record_load=True`. With `reset`, the counts start again from zero. This is a
    collective: call it on every rank.
    """
    from .collectives import summed
    from .store import ShardedWeights

    loads = {}
    for path, module in model.named_modules():
        if isinstance(store := store_of(module), ShardedWeights) and store.load is not None:
            team, counts = store.team, store.load[:-1].clone()
            loads[path] = (summed(counts, team.experts) if team.experts and team.mode != "replicated" else counts).cpu()
            if reset:
                store.load.zero_()
    if not loads:
        raise ValueError("model: nothing is recorded; pass record_load=True to parallelize")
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


def _why_unshardable(finding: Finding, plan: Plan) -> str:
    """Return why a block's expert weights cannot be sharded, or "" if they can.

    The weights are cut once on the meta device, so that every rank declines the same blocks.
    """
    if store_of(finding.module) is not None:
        return ""
    spec, source = plan.block_spec, _source(finding.module, plan)[0]
    wholes, everything = source.originals(), shards.Share((0, spec.experts - 1), range(spec.inner), True)
    if not fills_operands(spec) or len(wholes) < len(source.names):
        return "its experts' weights overlap, leave gaps or share a tensor with others"
    try:
        shards.cut(spec, wholes, source.names, None, everything)
    except ValueError as error:
        return str(error)
    return ""


def _source(block: nn.Module, plan: Plan) -> tuple[Store, dict[str, Tensor]]:
    """Return a weight container of the kind that a block's shard needs, and the unsharded tensors by state-dict key."""
    if (quantized := store_of(block)) is not None:
        return quantized, {f"{STORE}.{name}": tensor for name, tensor in quantized.stored().items()}
    wholes = {dotted(path): resolve(block, path) for path in plan.tensors}
    return PlainWeights(plan.spec.text, list(map(dotted, plan.tensors)), next(iter(wholes.values())).dtype, {}), wholes


def _layout(
    path: str, plan: Plan, form: Format | None, placement: Any, sizes: list[int], ranks: list[int]
) -> tuple[placements.Placement, shards.Share]:
    """Return a block's validated list of experts for each rank, and this rank's experts and range of the inner width.

    Raises `ValueError` if the mesh cannot split the block.
    """
    spec, label = plan.block_spec, path or "the model"
    given = placement.get(path) if isinstance(placement, Mapping) else placement
    if given is None and sizes[0] > spec.experts:
        raise ValueError(f"device_mesh: {label} has {spec.experts} experts, too few for {sizes[0]} ranks")
    inner = placements.even_parts(spec.inner, sizes[1], unit := shards.inner_unit(spec, form, sizes[1]))
    if not inner[-1] or (sizes[1] > 1 and form and spec.inner % form.storage.scale_rows):
        problem = f"which {sizes[1]} ranks cannot split at multiples of {unit}"
        raise ValueError(f"device_mesh: the experts of {label} have an inner width of {spec.inner}, {problem}")
    experts = placements.checked(given, spec.experts, sizes[0])
    return experts, shards.Share(experts[ranks[0]], inner[ranks[1]], ranks[1] == 0)
