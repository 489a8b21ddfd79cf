"""Runs a list of experts of which the whole batch chooses the same few.

The loop that this replaces reads the ids on the host, and puts only the chosen experts' parameters in autograd's graph.
An eager call that trains the experts does the same here, and runs the chosen ones as dense matmuls. Any other call
waits for nothing: its kernels read the ids on the device.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn

from ..lowering.ir.selection import wrapped_for_batch
from ..lowering.paths import resolve
from ..lowering.plan.block import Plan
from ..lowering.schedule.dense import can_train_dense
from ..runtime.autograd_state import is_distributed
from ..runtime.compiled import compiled_experts
from ..runtime.launch import Launcher
from ..runtime.torch_state import is_on_default_stream, is_watched
from .dense import dense_experts
from .experts import Weights, need_gradients, run_experts
from .idle_experts import skip_idle_experts
from .snapshots import snapshot, snapshot_of_tokens
from .stages import any_require_gradients


def run_one_choice(
    module: nn.Module,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    tensors: list[Tensor] | Weights,
    spec: str,
    *,
    experts: int,
    ids_wrap: bool,
    owns_weights: bool,
    starts: tuple[int, ...],
    adapted: tuple[int, ...],
    unused: list[Tensor],
) -> Tensor:
    """Return each token's weighted sum, where all rows of `ids` are equal and the other experts get no gradients.

    With `ids_wrap`, negative ids count from the end. `owns_weights` says that no other code can change `weights`. The
    other keywords are those of `skip_idle_experts`, and `starts` must cover all operands.
    """
    if (
        isinstance(tensors, list)
        and torch.is_grad_enabled()
        and _may_read_ids(x)
        and any_require_gradients(tensors)
        and (dense := dense_experts(spec, x.device))
    ):
        # Any copies are made now, since the device idles once the ids are read.
        inputs = snapshot_of_tokens(x, weights), weights if owns_weights else snapshot(weights)
        chosen = [each + experts if ids_wrap and each < 0 else each for each in ids[0].tolist()]
        if all(0 <= each < experts for each in chosen):
            own = [tensors[start + each] for start in starts for each in chosen]
            if dense.trains_first_layer(own):
                return dense.train(*inputs, own)
    if isinstance(tensors, list) and not is_watched(x) and not need_gradients(x, weights, tensors):
        runner = compiled_experts(spec, x.device).runner
        if isinstance(runner, Launcher) and runner.runs_dense(ids):
            # `run_experts` would come to the same kernels, but wrapping the ids for it takes two more launches.
            return runner.infer_dense(x, ids, weights, tensors, wraps=ids_wrap)
    ids = wrapped_for_batch(ids, experts) if ids_wrap else ids
    total = run_experts(x, ids, weights, tensors, spec)
    return skip_idle_experts(module, total, ids, experts, tensors, starts, adapted, (), [x, weights], unused)


def trains_dense(module: nn.Module, plan: Plan) -> bool:
    """Tell whether an eager training step of a block, by this plan, is likely to run its experts as dense matmuls."""
    if plan.adapters or is_distributed() or not any(node.target is run_one_choice for node in plan.graph.nodes):
        return False
    try:
        tensors = [resolve(module, path) for path in plan.tensors]
        return can_train_dense(plan.block_spec) and any_require_gradients(tensors)
    except (AttributeError, LookupError):  # the block has changed since the plan was made, or has a weight container
        return False


def _may_read_ids(x: Tensor) -> bool:
    """Tell whether a call on the tokens `x` may read its ids, and leave the other experts out of autograd's graph.

    A tracer has no values, and a CUDA graph is captured on another stream. DDP and FSDP expect every parameter, and
    other reducers the same order of gradients on all ranks.
    """
    return not is_watched(x) and len(x) > 0 and is_on_default_stream(x.device) and not is_distributed()
