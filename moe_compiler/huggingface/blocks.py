"""Reads one block's experts from a checkpoint into a weight container, on a device or in host memory."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress

import torch
from torch import nn

from ..checkpoints.contents import BlockContents, Contents
from ..lowering.ir.formats import Format
from ..lowering.ir.summary import Summary
from ..lowering.paths import dotted
from ..lowering.plan.block import Plan
from ..offloading.blocks import offloaded, plain_store
from ..offloading.memory import Needs, bytes_of, tensors_of
from ..quantization import convert
from ..runtime.offload.cache import ExpertCache
from ..runtime.offload.layout import Layout
from ..stores import Replacement


class BlockLoader:
    """Checks one block's experts in a checkpoint, tells their sizes, and later reads them."""

    def __init__(self, contents: Contents, path: str, plan: Plan, wanted: Format | None) -> None:
        """Find the tensors of the block at `path`. Floating weights are to be quantised to `wanted`, if it is given."""
        self._spec, self._names = plan.block_spec, list(map(dotted, plan.tensors))
        self._contents = BlockContents(contents, self._spec, [f"{path}.{name}" for name in self._names], wanted)
        self.form, self.plain_bytes = self._contents.form, Summary.of(self._spec).bytes
        self._stored_spec = convert.quantized_spec(self._spec, self.form)
        self.layout: Layout | None = None  # in host memory, if the experts can be offloaded
        with suppress(ValueError):
            self.layout = Layout.of(self._stored_spec)

    def withhold(self, takes_room: bool) -> tuple[list[str], int]:
        """Keep the experts from transformers. Return their names, and the bytes to reserve for them on a device."""
        self._contents.withhold()
        return self._names, Summary.of(self._stored_spec).bytes if takes_room else 0

    def read(self, device: torch.device, spares_host: bool = False) -> Replacement:
        """Read the quantised experts onto a device, and return their container."""
        assert self.form
        return convert.replacement(self._spec, self._names, self.form, self._contents.read(device, spares_host))

    def read_offloaded(self, cache: ExpertCache, device: torch.device) -> Replacement:
        """Read the experts into host memory, and return their container. They are converted on the device."""
        if self.form:
            return offloaded(self.read(device, spares_host=True).store, cache, device)
        tensors = self._contents.read_plain(device, spares_host=True)
        tensors = [each.requires_grad_() for each in tensors]  # as transformers would leave them
        return offloaded(plain_store(self._spec, self._names, tensors), cache, device)


def needs_of(blank: nn.Module, blocks: Iterable[BlockLoader], has_other_quantizer: bool) -> Needs:
    """Return the memory that a model on the meta device will need. Another quantizer may quarter its other weights."""
    movable = [(block.layout, block.plain_bytes) for block in blocks if block.layout]
    others = bytes_of(tensors_of(blank)) - sum(size for _, size in movable)
    return Needs([layout for layout, _ in movable], others // 4 if has_other_quantizer else others)
