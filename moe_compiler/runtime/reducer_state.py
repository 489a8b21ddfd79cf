"""Reach the private state of DistributedDataParallel and `fully_shard`, to see their reductions begin and end."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .autograd_state import is_in_backward

Listener = Callable[[Any], None]
FsdpGroup = Any  # the parameters that one call of `fully_shard` gathers and reduces together
FsdpParameter = Any  # one of those, with its sharded and its gathered tensor


def after_ddp_forward(listener: Listener) -> None:
    """From now on, call `listener` with any DDP wrapper at the end of each forward whose gradients it will reduce."""
    original, untraced = DistributedDataParallel._post_forward, torch._disable_dynamo(listener)

    @functools.wraps(original)
    def post_forward(ddp: DistributedDataParallel, *args: Any, **kwargs: Any) -> Any:
        if not ddp._use_python_reducer and torch.is_grad_enabled() and ddp.require_backward_grad_sync:
            untraced(ddp)
        return original(ddp, *args, **kwargs)

    DistributedDataParallel._post_forward = post_forward  # type: ignore[method-assign,assignment]


def after_ddp_broadcast(listener: Callable[[nn.Module, Any, int], None]) -> None:
    """From now on, call `listener` whenever DDP has given all ranks one rank's weights, as it does at its start.

    The listener gets the model, the process group, and that rank's number within the group.
    """
    ddp_module: Any = torch.nn.parallel.distributed
    original = ddp_module._sync_module_states

    def sync_module_states(module: nn.Module, process_group: Any, *, src: int, **kwargs: Any) -> None:
        original(module, process_group, src=src, **kwargs)
        listener(module, process_group, src)

    ddp_module._sync_module_states = sync_module_states


def may_be_under_ddp() -> bool:
    """Tell whether a DDP wrapper's forward is running, or a backward, where a checkpoint may repeat part of one."""
    return DistributedDataParallel._active_ddp_module is not None or is_in_backward()


def reduced_by(ddp: DistributedDataParallel) -> list[Tensor]:
    """Return the parameters whose gradients a DDP wrapper averages, in an order that all its ranks share."""
    return [each for each in ddp._module_parameters if each.requires_grad]


def allows_collectives(ddp: DistributedDataParallel) -> bool:
    """Tell whether all ranks of a DDP wrapper end each backward together, with their gradients in place.

    Under `Join`, a rank that has run out of data answers DDP's own collectives only.
    """
    return not ddp._join_config.enable and ddp.mixed_precision is None


def around_fsdp_steps(before_forward: Listener, before_reduction: Listener, after_backward: Listener) -> None:
    """From now on, call the listeners with each parameter group of `fully_shard`, on all ranks of its mesh.

    The last two are left out in a backward that does not synchronise.
    """
    from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

    cls: Any = FSDPParamGroup
    pre_forward, post_backward, finalize_backward = cls.pre_forward, cls.post_backward, cls.finalize_backward

    def start_forward(group: FsdpGroup, *args: Any, **kwargs: Any) -> Any:
        before_forward(group)
        return pre_forward(group, *args, **kwargs)

    def reduce(group: FsdpGroup, *args: Any, **kwargs: Any) -> None:
        if group.reduce_grads:
            before_reduction(group)
        post_backward(group, *args, **kwargs)

    def end_backward(group: FsdpGroup, *args: Any, **kwargs: Any) -> None:
        finalize_backward(group, *args, **kwargs)
        if group.all_reduce_grads:
            after_backward(group)

    cls.pre_forward, cls.post_backward, cls.finalize_backward = start_forward, reduce, end_backward


def parameters_in(group: FsdpGroup, modules: set[nn.Module]) -> list[FsdpParameter]:
    """Return the parameters of a `fully_shard` group that belong directly to any of the modules."""
    return [
        each
        for each in group.fsdp_params
        if not modules.isdisjoint([each._module_info.module, *each._module_info.shared_modules])
    ]


def fill_missing_gradients(group: FsdpGroup, parameters: list[FsdpParameter]) -> list[FsdpParameter]:
    """Give zeros to those of a `fully_shard` group's `parameters` that train and have no gradient to reduce.

    Return those that had one.
    """

    def has_accumulated(parameter: FsdpParameter) -> bool:  # earlier releases of torch keep such a gradient apart
        return vars(parameter).get("unsharded_accumulated_grad") is not None

    used, accumulates = [], any(map(has_accumulated, group.fsdp_params))
    for each in parameters:
        gathered = getattr(each, "_unsharded_param", None)
        if has_accumulated(each) or (gathered is not None and gathered.grad is not None):
            used.append(each)
        elif gathered is not None and gathered.requires_grad:
            gathered.grad = zero_gradient(gathered)
        if accumulates and gathered is not None and not has_accumulated(each):
            each.to_accumulated_grad_if_needed()  # all gradients of a group must have one dtype
    return used


def zero_gradient(parameter: Tensor) -> Tensor:
    """Return zeros that can be a parameter's `.grad`."""
    return torch.zeros_like(parameter, dtype=getattr(parameter, "grad_dtype", None))


def process_groups_of(group: FsdpGroup) -> list[Any]:
    """Return the process groups over which `fully_shard` reduces a parameter group's gradients."""
    found = (getattr(group.mesh_info, f"{kind}_process_group", None) for kind in ("shard", "replicate"))
    return [each for each in found if each is not None]
