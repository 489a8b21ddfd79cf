"""Give sharded experts the gradient of the loss that DistributedDataParallel and `fully_shard` train on.

That loss is the mean over the data-parallel ranks. The wrappers average the other parameters' gradients, and are kept
away from the shards, which differ from rank to rank. The backward gives a shard the sum over the tokens of its mesh.
So that gradient is divided here, and averaged over the meshes if the data-parallel group spans several.
"""

from __future__ import annotations

import functools
import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle, unserializable_hook

from ..registration import on_new_child
from . import privates
from .collectives import gathered, gathered_objects, summed
from .gradients import mark_gradient
from .placement import Placement
from .team import Team

_TOKEN_TOLERANCE = 0.05  # ranks that compute the same tokens in 16 bits may round them differently


class Shards(Protocol):
    """One rank's shard of a block's experts, as far as this module needs to know `ShardedWeights`."""

    team: Team
    placement: Placement
    averaging: Averaging | None  # None until a wrapper is known
    listed: dict[str, tuple[int, list[str]]]

    @property
    def tensors(self) -> dict[str, Any]: ...


@dataclass(frozen=True)
class Averaging:
    """Turns a shard's gradient of the sum of its mesh's losses into that of the mean over all ranks."""

    batches: int  # the different batches of tokens among the data-parallel ranks
    copies: ProcessGroup | None  # the ranks that hold this same shard in other meshes
    fsdp: privates.FsdpSettings | None = None

    def __call__(self, gradient: Tensor) -> Tensor:
        divisor: float = self.batches
        if self.fsdp is not None:  # `set_gradient_divide_factor` may ask for something other than a mean
            divisor *= self.fsdp.gradient_divisor / self.fsdp.mesh.size()
        gradient = gradient if divisor == 1 else gradient / divisor
        return gradient if self.copies is None else summed(gradient, self.copies)

    def __deepcopy__(self, memo: Any) -> Averaging:
        return self


_live_shards: weakref.WeakSet[Any] = weakref.WeakSet()


def owners_of(parameters: Iterable[Tensor]) -> dict[int, Shards]:
    """Map the `id` of each parameter that is a shard of experts to the module that holds it, in the given order."""
    owners = {id(tensor): shards for shards in _live_shards for tensor in shards.tensors.values()}
    return {id(each): owners[id(each)] for each in parameters if id(each) in owners}


def watch_gradients(shards: Shards) -> list[RemovableHandle]:
    """Hook a rank's sharded expert parameters to average their gradients for data parallelism, and return the handles.

    The hooks also give each gradient a tensor subclass, so that gradient clipping counts all ranks' shards.
    """
    on_new_child(_check_new_wrapper)
    _live_shards.add(shards)
    handles, average = [], unserializable_hook(functools.partial(_average, weakref.ref(shards)))
    mark = functools.partial(mark_gradient, shards.team)
    vars(mark)["stays_on_rank"] = True  # so it need not run for an idle expert
    for tensor in shards.tensors.values():
        if tensor.is_floating_point() and not tensor.is_inference():
            trains = tensor.requires_grad
            tensor.requires_grad_(True)  # hooks need it, and a frozen shard may be made to train later
            handles.append(tensor.register_hook(average))
            handles.append(tensor.register_post_accumulate_grad_hook(mark))
            tensor.requires_grad_(trains)
            mark_gradient(shards.team, tensor)
    return handles


def _average(reference: weakref.ref[Any], gradient: Tensor | None) -> Tensor | None:
    if (shards := reference()) is None or gradient is None:
        return gradient
    join_fsdp(shards)
    return gradient if shards.averaging is None else shards.averaging(gradient)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def join_fsdp(shards: Any) -> None:
    """Set up the averaging of the shards' gradients, if `fully_shard` is around them and that has not been done.

    This is then a collective. Nothing tells a module that `fully_shard` has been applied around it.
    """
    if shards.averaging is None and (fsdp := privates.fsdp_around(shards)):
        averaging = _averaging(shards, fsdp.mesh.get_all_groups(), "fully_shard")
        _check_copies_are_equal(shards, averaging.copies)
        shards.averaging = replace(averaging, fsdp=fsdp)


def _check_new_wrapper(parent: nn.Module, name: str, child: nn.Module) -> None:
    """Keep a new DDP wrapper from broadcasting sharded experts, and refuse FSDP1.

    This runs when a wrapper takes its module, which DDP does before it broadcasts any parameter.
    """
    if isinstance(parent, DistributedDataParallel) and name == "module":
        _join_ddp(parent, child)
    elif type(parent).__name__ == "FullyShardedDataParallel" and any(m in _live_shards for m in child.modules()):
        raise RuntimeError(
            "FullyShardedDataParallel would mix up the experts that `parallelize` has sharded: use `fully_shard`"
        )


def _join_ddp(ddp: DistributedDataParallel, module: nn.Module) -> None:
    """Hide the shards from a DDP wrapper that is being constructed, and set up the averaging of their gradients."""
    parameters = dict(module.named_parameters(remove_duplicate=False))
    if not (owners := owners_of(parameters.values())):
        return
    if not any(each.requires_grad and id(each) not in owners for each in parameters.values()):
        raise RuntimeError(
            "only the experts that `parallelize` has sharded train, so DistributedDataParallel has no gradient to "
            "average: train without it, and divide the loss by the number of ranks that have their own tokens"
        )
    names = [name for name, each in parameters.items() if id(each) in owners]
    privates.hide_from_ddp(ddp, [*names, *(f".{name}" for name in names if "." not in name)])  # it spells these twice
    for shards in dict.fromkeys(owners.values()):
        shards.averaging = _averaging(shards, [ddp.process_group], "DistributedDataParallel")
        if (copies := shards.averaging.copies) is not None:  # as DDP does for the other parameters
            for tensor in filter(torch.numel, shards.tensors.values()):
                dist.broadcast(tensor.detach().view(torch.uint8), group=copies, group_src=0)


class _Member(NamedTuple):
    """Describes one rank of the data-parallel group."""

    rank: int
    mesh: tuple[int, ...]
    place: str
    senders: list[int]  # the ranks whose different tokens reach its experts
    layout: tuple[bool, Placement]


def _averaging(shards: Shards, groups: Sequence[ProcessGroup], wrapper: str) -> Averaging:
    """Return the divisor for sharded experts' gradients, and the group of ranks that hold the same shard, or None.

    `groups` span the data-parallel ranks. This is a collective: if the set-up cannot train correctly, every rank
    raises.
    """
    team, rank = shards.team, dist.get_rank()
    senders = [rank] if team.with_own_tokens is None else dist.get_process_group_ranks(team.with_own_tokens)
    members = [_Member(rank, team.ranks, team.name, senders, (team.mode == "replicated", shards.placement))]
    for group in groups:
        members = [member for part in gathered_objects(members, group) for member in part]
    ranks, meshes = sorted(member.rank for member in members), defaultdict(set)
    for member in members:
        meshes[member.place].add(member.mesh)
        if not set(member.senders) <= set(ranks):
            raise ValueError(
                f"{wrapper} averages over ranks {ranks}, but ranks {member.senders} share experts and have different "
                "tokens, so their other parameters would drift apart: give it a group that includes those ranks"
            )
    if any(each != meshes[team.name] for each in meshes.values()) or len({each.layout for each in members}) > 1:
        raise ValueError(
            f"{wrapper} averages over ranks {ranks}, whose experts are not sharded alike: they must hold the same "
            "places in meshes of one shape, with one mode and one placement"
        )
    copies = tuple(sorted(member.rank for member in members if member.place == team.name))
    if len(copies) > 1 and copies not in team.copy_groups:
        created = dist.new_group(list(copies), backend=dist.get_backend(groups[0]), use_local_synchronization=True)
        assert isinstance(created, ProcessGroup)
        team.copy_groups[copies] = created
    return Averaging(len(senders) * len(copies), team.copy_groups.get(copies))


def _check_copies_are_equal(shards: Shards, copies: ProcessGroup | None) -> None:
    """Raise on every rank if data-parallel copies of an expert shard differ in their weights' norms.

    The check is needed because `fully_shard` broadcasts no parameter.
    """
    if copies is None:
        return
    norms = torch.stack([each.detach().float().norm() for each in shards.tensors.values()])
    differs = torch.stack([(each != norms).any() for each in gathered(norms, copies)]).any().int()
    for group in shards.team.groups:
        differs = summed(differs, group)
    if differs:
        raise RuntimeError(
            "the meshes under `fully_shard` hold different values for the same experts: "
            "initialise them from one seed, or load them from a checkpoint"
        )


@torch.no_grad()
def check_first_step(shards: Any, x: Tensor) -> None:
    """Raise if DDP wrapped the model before sharding, or if ranks that must have the same tokens do not.

    This is a collective, for a sharded block's first training call.
    """
    ddp, team = privates.running_ddp(), shards.team
    if shards.averaging is None and ddp is not None and any(each is shards for each in ddp.modules()):
        raise RuntimeError("the model was wrapped in DistributedDataParallel before `parallelize`: wrap it afterwards")
    must_agree = [group for group in team.groups if group is not team.with_own_tokens]
    if not must_agree:
        return
    summary = torch.cat([x.float().sum(0), x.new_full((1,), len(x), dtype=torch.float32)])
    differs = summary.new_zeros(())
    for group in must_agree:
        first, *others = gathered(summary, group)
        for each in others:
            is_far = (each[:-1] - first[:-1]).norm() > _TOKEN_TOLERANCE * first[:-1].norm()
            differs += is_far | (each[-1] != first[-1])
    for group in team.groups:
        differs = summed(differs, group)
    if differs:
        raise ValueError(
            'the ranks of a "tp" dimension, and all ranks in mode="replicated", must have the same tokens, and these '
            "do not: give them the same batch, and the same seed for dropout"
        )
