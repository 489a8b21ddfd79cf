"""Keeps the PyTorch fallback out of Inductor's CUDA graphs, since it syncs with the host, which a capture forbids.

Inductor learns that an op is unsafe from its tags, but our ops sync only for some arguments. So each has a tagged
fallback op, which takes its place for those arguments while a graph is compiled. The swap happens below autograd, and
so covers every caller.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensorMode

from ..lowering.ir.block import BlockSpec
from ..runtime.loader import why_no_kernels
from ..runtime.torch_state import below_autograd

_library = torch.library.Library("moe_compiler", "FRAGMENT")


def keep_fallback_out_of_graphs(name: str, *deciding: str) -> None:
    """Define the op `{name}_fallback`, tagged as unsafe for CUDA graphs, and have compiled graphs use it where needed.

    It replaces the op `name` whenever `waits_for_host` is true of the tensor arguments that `deciding` names,
    or the host must copy its experts.
    """
    op = getattr(torch.ops.moe_compiler, name).default
    names = [argument.name for argument in op._schema.arguments]
    places = [names.index(each) for each in deciding]
    signature = str(op._schema).partition("(")[2]
    _library.define(f"{name}_fallback({signature}", tags=(*op.tags, torch.Tag.cudagraph_unsafe))
    fallback_op = getattr(torch.ops.moe_compiler, f"{name}_fallback").default

    def run(*arguments: Any) -> Any:
        with below_autograd():
            return op(*arguments)

    def swap(mode: Any, _: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        is_unsafe = waits_for_host([arguments[place] for place in places])
        if "spec" in names:
            is_unsafe |= _is_driven_by_host(name, BlockSpec.parse(arguments[names.index("spec")]))
        chosen = fallback_op if is_unsafe else op
        return mode.__torch_dispatch__(chosen, types, arguments, keywords)

    _library.impl(fallback_op, run, "CompositeExplicitAutograd")
    torch.library.register_fake(fallback_op, run, lib=_library)
    torch.library.register_torch_dispatch(op, FunctionalTensorMode, swap, lib=_library)


def _is_driven_by_host(name: str, spec: BlockSpec) -> bool:
    """Tell whether an op's offloaded experts need the host: to read pageable memory, or to prefetch for training."""
    return spec.offloaded == "pageable" or (spec.offloaded == "pinned" and name != "experts")


def waits_for_host(tensors: Sequence[Tensor]) -> bool:
    """Tell whether an op on these GPU tensors takes the PyTorch fallback, which syncs with the host.

    It does if there are no kernels for the first tensor's dtype and device, or if any tensor is empty.
    """
    first = tensors[0]
    if not (first.is_cuda and torch.cuda.is_available()):
        return False
    is_empty = any(isinstance(size, int) and size == 0 for tensor in tensors for size in tensor.shape)
    return is_empty or why_no_kernels(first.dtype, first.device) is not None
