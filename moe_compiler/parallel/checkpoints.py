"""Presents a rank's slices of a tensor in the form that `torch.distributed.checkpoint` saves and loads.

A DTensor can say "rows 4 to 8", but not "experts 0, 3 and 7, and of each, a part of the gate and a part of up".
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType


class Pieces(Tensor):
    """A state-dict tensor with the unsharded shape, which holds values only for this rank's slices.

    `boxes` maps each slice's offsets within the unsharded tensor to the slice.
    """

    boxes: dict[torch.Size, Tensor]

    def __new__(cls, shape: torch.Size, like: Tensor, boxes: dict[torch.Size, Tensor]) -> Pieces:
        pieces = Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)
        pieces.boxes = boxes
        return pieces

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op.overloadpacket.__name__ not in ("detach", "clone", "_to_copy"):
            raise RuntimeError(
                f"a rank has only some pieces of this tensor: use torch.distributed.checkpoint, not {op}"
            )
        boxes = {corner: op(box, **(kwargs or {})) for corner, box in args[0].boxes.items()}
        like = op(torch.empty(0, dtype=args[0].dtype, device=args[0].device), **(kwargs or {}))
        return Pieces(args[0].shape, like, boxes)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Pieces({list(self.shape)}, {len(self.boxes)} on this rank)"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Pieces, (self.shape, torch.empty(0, dtype=self.dtype, device=self.device), self.boxes)

    def __deepcopy__(self, memo: Any) -> Any:
        return self.clone()

    def __create_chunk_list__(self) -> list[ChunkStorageMetadata]:
        return [ChunkStorageMetadata(corner, box.shape) for corner, box in self.boxes.items()]

    def __create_write_items__(self, fqn: str, object: Any) -> list[WriteItem]:
        return [
            WriteItem(
                MetadataIndex(fqn, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, TensorProperties(self.dtype), self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index: MetadataIndex) -> Tensor:
        assert index.offset is not None
        return self.boxes[index.offset]
