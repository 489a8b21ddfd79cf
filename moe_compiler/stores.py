"""A store takes the place of a block's own weights, once they are quantised or sharded."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .lowering.guards import STORE
from .lowering.paths import dotted
from .lowering.plan import Plan
from .lowering.spec import BlockSpec

FORMAT_VERSION = 1


class Store(nn.Module):
    """The block's child `fused_weights`. It remembers the tensors that it replaced, for later analyses."""

    description = ""  # completes "its experts are ..."

    def __init__(self, spec: str, names: Sequence[str], dtype: torch.dtype) -> None:
        super().__init__()
        self.version, self.spec, self.names, self.dtype = FORMAT_VERSION, spec, list(names), dtype

    def run(self, x: Tensor, ids: Tensor, weights: Tensor, spec: str) -> Tensor:
        """`spec` is the plan's, over the weights that are gone."""
        raise NotImplementedError

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (version := state["version"]) != FORMAT_VERSION:
            raise ValueError(
                f"these experts were pickled in format {version}; this moe-compiler reads {FORMAT_VERSION}"
            )
        super().__setstate__(state)

    def originals(self) -> dict[str, Tensor]:
        """On the meta device."""
        spec = BlockSpec.parse(self.spec)
        return {
            name: torch.empty_strided(
                spec.operands[index].shape, spec.operands[index].strides, dtype=self.dtype, device="meta"
            )
            for index, names in spec.group(self.names).items()
            for name in names
        }


def store_of(module: nn.Module) -> Store | None:
    return module._modules.get(STORE)  # type: ignore[return-value]


def why_irreplaceable(block: nn.Module, plan: Plan) -> str:
    """Empty if the experts' weights can be taken out of the block."""
    if name := next((name for name in map(dotted, plan.tensors) if not _is_registered(block, name)), None):
        return f"`{name}` is neither a parameter nor a buffer"
    return "code outside its experts uses their weights too" * plan.shares_weights


def _is_registered(block: nn.Module, name: str) -> bool:
    """The path does not tell: a plan made for plain attributes fits a like block that has parameters."""
    try:
        registry, key = _slot(block, name)
    except AttributeError:
        return False
    return key in registry


def attach(block: nn.Module, store: Store) -> None:
    """The original names remain, with the value None."""
    for name in store.names:
        registry, key = _slot(block, name)
        registry[key] = None
    block.add_module(STORE, store.train(block.training))


def _slot(block: nn.Module, name: str) -> tuple[dict[str, Any], str]:
    path, _, key = name.rpartition(".")
    owner = block.get_submodule(path)
    return (owner._parameters if key in owner._parameters else owner._buffers), key


@contextmanager
def as_before(model: nn.Module) -> Iterator[None]:
    """Give each block that has a store its own tensors back, without values: an analysis needs none."""
    with ExitStack() as undo:
        for block in [module for module in model.modules() if store_of(module) is not None]:
            store: Any = block._modules.pop(STORE)
            undo.callback(attach, block, store)
            for name, tensor in store.originals().items():
                registry, key = _slot(block, name)
                registry[key] = nn.Parameter(tensor)
        yield
