"""Prepare an optimiser's step on sharded experts, and refuse one that would differ from a single process's."""

from __future__ import annotations

import functools
import inspect
import math
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .collectives import gathered_objects
from .data_parallel import owners_of
from .optimizer_state import with_stacks_split

_NEEDS_WHOLE_TENSORS = "updates each weight from statistics of whole parameters"
_REFUSED = {  # by the name of a class
    **dict.fromkeys(("Adafactor", "LBFGS", "Muon"), _NEEDS_WHOLE_TENSORS),
    "ZeroRedundancyOptimizer": "would overwrite each rank's experts with another rank's",
}
_steps: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()


@functools.cache
def watch_optimizers() -> None:
    """Register a global pre-step hook that checks and adapts optimisers with sharded experts, and ignores others.

    Their `load_state_dict` also learns to split the state of stacked shards.
    """
    register_optimizer_step_pre_hook(_before_step)
    load = Optimizer.load_state_dict

    @functools.wraps(load)
    def load_state_dict(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
        load(optimizer, with_stacks_split(optimizer, state_dict))

    Optimizer.load_state_dict = load_state_dict  # type: ignore[method-assign,assignment]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    owners = owners_of(parameters)
    if not any(each.requires_grad and id(each) in owners for each in parameters):
        return None
    if name := next((cls.__name__ for cls in type(optimizer).__mro__ if cls.__name__ in _REFUSED), None):
        raise RuntimeError(
            f"{name} {_REFUSED[name]}, so it cannot train experts that `parallelize` has sharded: "
            "give those to an optimiser that works element by element, such as AdamW or SGD"
        )
    step = _steps[optimizer] = _steps.get(optimizer, 0) + 1
    is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    if step.bit_count() == 1 and not is_capturing:  # the check waits for the device, so it runs ever more rarely
        others = [each for each in parameters if id(each) not in owners and not isinstance(each, DTensor)]
        for group in dict.fromkeys(shards.team.with_own_tokens for shards in owners.values()):
            if group is not None and others:
                _check_gradients_agree(others, group)
    is_torchs = inspect.unwrap(type(optimizer).step).__module__.startswith("torch.optim.")
    if is_torchs and any(isinstance(each, DTensor) for each in parameters):
        return (_with_dtensors_apart(optimizer), *args[1:]), kwargs
    return None


def _check_gradients_agree(parameters: list[Tensor], group: ProcessGroup) -> None:
    """Raise on every rank if most gradients differ between the ranks. A few parameters may be each rank's own."""
    own = {
        index: torch.linalg.vector_norm(each.grad.float()).item()
        for index, each in enumerate(parameters)
        if each.grad is not None and not each.grad.is_sparse
    }
    everyone = gathered_objects(own, group)
    columns = [[norms.get(index, 0.0) for norms in everyone] for index in set().union(*everyone)]
    columns = [each for each in columns if any(each) and all(map(math.isfinite, each))]
    if 2 * sum(not math.isclose(min(each), max(each), rel_tol=1e-5) for each in columns) > len(columns):
        raise RuntimeError(
            "the ranks that share experts have different gradients for the other parameters, so this step would make "
            "those drift apart. Wrap the model in DistributedDataParallel or `fully_shard`, end each accumulation "
            "outside `no_sync`, and clip with torch.nn.utils.clip_grad_norm_"
        )


def _with_dtensors_apart(optimizer: Optimizer) -> Optimizer:
    """Return a shallow copy of an optimiser for one step, with DTensors and plain tensors in separate groups.

    It shares the original's state. Under `fully_shard`, sharded experts are plain tensors among DTensors, and foreach
    and fused steps refuse a mixture.
    """
    stand_in = object.__new__(type(optimizer))
    vars(stand_in).update(vars(optimizer))
    stand_in.param_groups = [
        group | {"params": own}
        for group in optimizer.param_groups
        for wants_dtensors in (True, False)
        if (own := [each for each in group["params"] if isinstance(each, DTensor) == wants_dtensors])
    ]
    return stand_in
