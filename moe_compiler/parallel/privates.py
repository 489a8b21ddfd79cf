"""The private APIs of DistributedDataParallel, `fully_shard` and tensor subclasses that sharded training needs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed import _composable_state
from torch.distributed._composable import contract
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _foreach_utils

foreach_norm = torch._foreach_norm
check_and_unscale = torch._amp_foreach_non_finite_check_and_unscale_  # what GradScaler calls


def as_plain_tensors() -> AbstractContextManager[None]:
    """Return a context in which torch's functions ignore the `__torch_function__` of subclasses."""
    return torch._C.DisableTorchFunctionSubclass()


def allow_foreach(subclass: type[torch.Tensor]) -> None:
    """Let `clip_grad_norm_` choose its foreach ops by default for gradients of this class too."""
    _foreach_utils._foreach_supported_types.append(subclass)


def hide_from_ddp(ddp: DistributedDataParallel, names: Iterable[str]) -> None:
    """Keep a DDP wrapper under construction from broadcasting the named parameters and averaging their gradients."""
    ddp.parameters_to_ignore.update(names)


def running_ddp() -> DistributedDataParallel | None:
    """Return the DistributedDataParallel wrapper whose forward is running, if any."""
    return DistributedDataParallel._get_active_ddp_module()


def hide_from_fsdp(module: nn.Module) -> None:
    """Keep `fully_shard` from taking the module's parameters. It skips modules under an API named `replicate`."""

    def replicate(module: nn.Module) -> nn.Module:
        return module

    contract()(replicate)(module)


class FsdpSettings(NamedTuple):
    """Holds the settings with which `fully_shard` treats the parameters beside a block's experts."""

    param_group: Any
    param_dtype: torch.dtype | None

    @property
    def mesh(self) -> DeviceMesh:
        return self.param_group.mesh_info.mesh

    @property
    def gradient_divisor(self) -> float:
        return self.param_group.gradient_divide_factor or self.mesh.size()


def fsdp_around(module: nn.Module) -> FsdpSettings | None:
    """Return the settings of the innermost `fully_shard` around the module, or None if there is none."""
    wrapped: list[Any] = [each for each in _composable_state._module_state_mapping if isinstance(each, FSDPModule)]
    around = [each for each in wrapped if any(inner is module for inner in each.modules())]
    around.sort(key=lambda each: len(list(each.modules())))
    # A module that holds nothing but the experts has no parameter group, and so does not know the mesh.
    for group in (group for each in around for group in _param_groups(each)):
        return FsdpSettings(group, around[0]._get_fsdp_state()._mp_policy.param_dtype)
    return None


def _param_groups(module: nn.Module) -> Iterator[Any]:
    for state in (each._get_fsdp_state() for each in module.modules() if isinstance(each, FSDPModule)):
        groups = getattr(state, "_fsdp_param_groups", None)  # earlier releases of torch have at most one
        yield from filter(None, [state._fsdp_param_group] if groups is None else groups)
