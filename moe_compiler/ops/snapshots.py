"""Copies a block's inputs for its backward, so that the caller may change them in place, as in `h += block(h)`.

The original loop allows that, since it saves the rows that it gathered and never its inputs. A compiled graph needs no
copies, since it chooses for itself what to save.
"""

from __future__ import annotations

from collections import deque
from typing import Any

import torch
from torch import Tensor

_MAX_NODES = 32  # how many autograd nodes to search, from the routing weights back to the router's matmul
_PRIVATE = "_moe_compiler_private_outputs"
_SAVES_ITS_RESULT = ("SoftmaxBackward0", "SigmoidBackward0")
_SAVED_ROWS = ("_raw_saved_self", "_raw_saved_mat1")  # the input that a matmul saves, without a bias and with one


def mark_private(node: Any, outputs: tuple[int, ...]) -> None:
    """Note on an autograd node that the model's own code never gets these outputs, and so cannot change them."""
    setattr(node, _PRIVATE, outputs)


def snapshot(tensor: Tensor) -> Tensor:
    """Return a copy of a tensor to save for the backward, so that later in-place changes do no harm.

    Return the tensor itself if autograd is not recording it eagerly, if the model's own code never gets it, or if the
    op that made it has saved it too, so that the original backward forbids a change as well.
    """
    if not _is_recorded_eagerly(tensor) or tensor.output_nr in getattr(tensor.grad_fn, _PRIVATE, ()):
        return tensor
    if _is_a_saved_result(tensor) and tensor.is_contiguous():
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def snapshot_of_tokens(x: Tensor, weights: Tensor) -> Tensor:
    """Return a copy of the tokens to save for the backward, or the tokens themselves if nothing may change them.

    If the router has saved them too, the original backward forbids a change as well, so ordinary training pays for no
    copy. Nor is one made if the tokens and routing weights are leaves that require gradients, which autograd itself
    keeps from being changed.
    """
    if not _is_recorded_eagerly(x):
        return x
    if (x.is_leaf and x.requires_grad and weights.is_leaf and weights.requires_grad) or _is_saved(x, weights.grad_fn):
        return x
    return snapshot(x)


def _is_recorded_eagerly(tensor: Tensor) -> bool:
    return torch.is_grad_enabled() and type(tensor) is Tensor and not torch.compiler.is_compiling()


def _is_a_saved_result(tensor: Tensor) -> bool:
    """Tell whether a tensor's gradient goes to a softmax or a sigmoid that has saved this very memory."""
    base = tensor if tensor._base is None else tensor._base
    return tensor.grad_fn is not None and type(base.grad_fn).__name__ in _SAVES_ITS_RESULT


def _is_saved(x: Tensor, last: Any) -> bool:
    """Tell whether a matmul's autograd node, between the tokens and the node `last`, has saved the tokens.

    If torch does not expose that, the answer is no, which is safe.
    """
    pending, seen = deque([last]), {None, last, x.grad_fn, getattr(x._base, "grad_fn", None)}
    while last is not None and pending and len(seen) <= _MAX_NODES:
        node = pending.popleft()
        for name in _SAVED_ROWS:
            rows = getattr(getattr(node, name, None), "data", None)  # unlike `_saved_self`, it runs no unpack hook
            if type(rows) is Tensor and rows.numel() == x.numel() and rows.untyped_storage() is x.untyped_storage():
                return True
        pending += (earlier := {each for each, _ in node.next_functions} - seen)
        seen |= earlier
    return False
