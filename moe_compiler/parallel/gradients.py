"""Make gradient clipping and GradScaler see the experts of all ranks.

A shard's `.grad` is a `ShardGradient`, which computes like a plain tensor. Its norm is this rank's own, marked as a
`LocalNorm`. Only the norm of a stack of such norms communicates, and that is how torch computes a total norm.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from . import privates
from .collectives import gathered
from .team import Team

Function = Callable[..., Any]
_NORMS = (torch.linalg.vector_norm, torch.linalg.norm, torch.norm, Tensor.norm)
# The results of these stand for the same values as their first argument, so they keep its mark.
_CONVERSIONS = (Tensor.detach, torch.detach, Tensor.data.__get__, Tensor.to, Tensor.float, Tensor.double)  # type: ignore[attr-defined]


class _Marked(Tensor):
    """Marks a tensor as one rank's part of a value. All other results, copies and pickles are plain tensors."""

    @classmethod
    def __torch_function__(cls, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with privates.as_plain_tensors():
            return _call(func, args, kwargs or {})

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()


class ShardGradient(_Marked):
    """Holds the gradient of one rank's shard of the experts."""

    team: Team


class LocalNorm(_Marked):
    """Holds the norm of a `ShardGradient`, which counts no other rank's shard."""

    team: Team


class StackedNorms(_Marked):
    """Holds the norms of several gradients, of which some are local."""

    local: dict[Team, list[Tensor]]
    complete: list[Tensor]
    mesh: DeviceMesh | None  # of the norms that were DTensors


privates.allow_foreach(ShardGradient)


def mark_gradient(team: Team, shard: Tensor) -> None:
    """Recast a sharded expert parameter's `.grad`, with no copy, to a subclass whose total norm covers all ranks."""
    if shard.grad is not None and not isinstance(shard.grad, ShardGradient):
        shard.grad = _marked(shard.grad, ShardGradient, team=team)


def _marked(tensor: Tensor, kind: type[_Marked], **attributes: Any) -> Tensor:
    result = tensor.as_subclass(kind)
    vars(result).update(attributes)
    return result


def _call(func: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run a torch function on sharded experts' gradients or their norms, and return its result.

    Norms, stacks of norms, foreach ops and AMP's unscaling are adapted, so that clipping and overflow checks cover all
    ranks' shards.
    """
    first, rest = (args[0], args[1:]) if args else (None, ())
    if isinstance(first, ShardGradient) and func in _NORMS:
        return _local_norm(func, first, rest, kwargs)
    if isinstance(first, StackedNorms) and func in _NORMS:
        return _total_norm(func, first, rest, kwargs)
    if isinstance(first, _Marked) and func in _CONVERSIONS:
        result = func(*args, **kwargs)
        return result if result is first else _marked(result, type(first), **vars(first))
    if isinstance(first, _Marked):
        return func(first, *_without_dtensors(rest), **kwargs)
    if not isinstance(first, (list, tuple)):
        return func(*args, **kwargs)
    if func is torch.stack and all(each.dim() == 0 for each in first):
        return _stacked_norms(first, rest, kwargs)
    if func is privates.foreach_norm:
        return _each_norm(first, rest, kwargs)
    if func is privates.check_and_unscale:
        return _check_and_unscale(*args, **kwargs)
    if getattr(func, "__name__", "").startswith("_foreach_"):
        return _foreach(func, args, kwargs)
    return func(*args, **kwargs)


def _without_dtensors(args: Sequence[Any]) -> list[Any]:
    """Replace DTensors of one number, such as the factor that clips gradients under `fully_shard`, by plain tensors."""
    return [each.full_tensor() if isinstance(each, DTensor) and each.dim() == 0 else each for each in args]


def _foreach(func: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run a foreach op once for the DTensors in its lists and once for the others, since torch refuses a mixture."""
    count, results = len(args[0]), dict[int, Tensor]()
    for wants_dtensors in (True, False):
        chosen = [index for index, each in enumerate(args[0]) if isinstance(each, DTensor) == wants_dtensors]
        if chosen:
            own = [[arg[index] for index in chosen] if isinstance(arg, (list, tuple)) else arg for arg in args]
            part = func(*(own if wants_dtensors else _without_dtensors(own)), **kwargs)
            results.update(zip(chosen, part, strict=True) if part else ())
    return [results[index] for index in range(count)] if results else None


def _order(args: Sequence[Any], kwargs: dict[str, Any]) -> float:
    """Return the order of a norm, from the arguments after the tensor."""
    order = args[0] if args else kwargs.get("ord", kwargs.get("p"))
    return 2 if order is None or isinstance(order, str) else order


def _local_norm(func: Function, gradient: ShardGradient, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    order = _order(args, kwargs)
    if not gradient.numel() and (order < 0 or order == math.inf):  # torch refuses these on empty tensors
        norm = gradient.new_full((), math.inf if order < 0 else 0, dtype=kwargs.get("dtype"))
    else:
        norm = func(gradient, *args, **kwargs)
    return norm if norm.dim() else _marked(norm, LocalNorm, team=gradient.team)


def _each_norm(gradients: Sequence[Tensor], args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """Do what `torch._foreach_norm` does, but return a `LocalNorm` for each gradient of a shard."""
    others = [each for each in gradients if not isinstance(each, ShardGradient)]
    norms = iter(_foreach(privates.foreach_norm, [others, *args], kwargs) or ())
    return [
        _local_norm(torch.linalg.vector_norm, each, args, kwargs) if isinstance(each, ShardGradient) else next(norms)
        for each in gradients
    ]


def _stacked_norms(norms: Sequence[Tensor], args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    """Stack gradients' scalar norms into a tensor that remembers which of them cover only this rank's experts.

    The norm of that tensor can then add in the other ranks' shards.
    """
    mesh, local = None, dict[Team, list[Tensor]]()
    if distributed := [each for each in norms if isinstance(each, DTensor)]:
        stacked: Any = torch.stack([*distributed])  # so that one collective completes them all
        mesh, values = stacked.device_mesh, iter(stacked.full_tensor())
        norms = [next(values) if isinstance(each, DTensor) else each for each in norms]
    for norm in norms:
        if isinstance(norm, LocalNorm):
            local.setdefault(norm.team, []).append(norm)
    complete = [each for each in norms if not isinstance(each, LocalNorm)]
    return _marked(torch.stack([*norms], *args, **kwargs), StackedNorms, local=local, complete=complete, mesh=mesh)


def _total_norm(func: Function, norms: StackedNorms, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    """Return the norm of all ranks' gradients. It is a collective, and gives every rank the same bits."""
    if _order(args, kwargs) == 0:
        raise ValueError(
            "norm_type=0 counts the parameters that have a gradient, and `parallelize` has joined those of the experts"
        )

    def norm_of(parts: Sequence[Tensor]) -> Tensor:
        return func(torch.stack([each.reshape(()) for each in parts]).to(norms), *args, **kwargs)

    parts = list(norms.complete)
    for team, own in norms.local.items():
        part = norm_of(own)
        for group in team.groups:
            part = norm_of(gathered(part, group))
        parts.append(part)
    total, mesh = norm_of(parts), norms.mesh
    # Under `fully_shard`, callers expect a DTensor.
    return total if mesh is None else DTensor.from_local(total, mesh, [Replicate()] * mesh.ndim, run_check=False)


def _check_and_unscale(gradients: Sequence[Tensor], found_inf: Tensor, inv_scale: Tensor) -> None:
    """Unscale the gradients, and make every rank skip the step if a shard of any rank has overflowed."""
    _foreach(privates.check_and_unscale, [gradients, found_inf, inv_scale], {})
    for team in dict.fromkeys(each.team for each in gradients if isinstance(each, ShardGradient)):
        for group in team.groups:
            dist.all_reduce(found_inf, dist.ReduceOp.MAX, group)
