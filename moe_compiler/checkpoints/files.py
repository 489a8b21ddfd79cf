"""Opens a checkpoint's files so that each tensor is read only when it is asked for."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

_DTYPES = {
    **{"BOOL": torch.bool, "U8": torch.uint8, "I8": torch.int8, "I16": torch.int16, "I32": torch.int32},
    **{"I64": torch.int64, "F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu},
    **{"U16": torch.uint16, "U32": torch.uint32, "U64": torch.uint64, "C64": torch.complex64},
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


class Lazy:
    """A tensor that is read or computed when it is indexed. transformers' loader takes it for a safetensors slice."""

    def __init__(self, shape: Iterable[int], dtype: torch.dtype, read: Callable[[Any], Tensor]) -> None:
        self.shape, self.dtype, self._read = torch.Size(shape), dtype, read

    def __getitem__(self, index: Any) -> Tensor:
        return self._read(index)

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def get_dtype(self) -> str:
        return _NAMES[self.dtype]


def entries_of(files: Iterable[str], are_pickles: bool = False) -> dict[str, Lazy]:
    """Return the tensors of some safetensors files, or of some that `torch.save` wrote, by key and unread.

    Raises `ValueError` for a damaged file, an unsupported dtype or a key that is in two files.
    """
    entries = {}
    for path in files:
        for key, entry in (_in_pickle(path) if are_pickles else _in_safetensors(path)).items():
            if key in entries:
                raise ValueError(f"{key} is in {path} and in another file too")
            entries[key] = entry
    return entries


def _in_safetensors(path: str) -> dict[str, Lazy]:
    import safetensors

    try:  # not mapped, or all that has been read would count as the process's memory
        file = safetensors.safe_open(path, framework="pt", backend="pread")
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is not a whole safetensors file: {error}") from None
    return {key: _entry(file, key) for key in file.keys()}  # noqa: SIM118


def _in_pickle(path: str) -> dict[str, Lazy]:
    """Return the tensors of a `.bin` file, which is mapped into memory. No code in it is run."""
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (pickle.UnpicklingError, RuntimeError) as error:
        raise ValueError(f"{path} is damaged, older than torch 1.6, or holds more than tensors") from error
    if not isinstance(tensors, dict):
        raise ValueError(f"{path} holds a {type(tensors).__name__}; expected a state dict")
    return {key: _copying(key, tensor) for key, tensor in tensors.items()}


def _copying(key: str, tensor: Any) -> Lazy:
    """Return an entry that reads copies of a mapped tensor, so that the model does not depend on the file."""
    if not isinstance(tensor, Tensor) or tensor.dtype not in _NAMES:
        raise ValueError(f"{key} is a {getattr(tensor, 'dtype', type(tensor).__name__)}, which is not supported")
    return Lazy(tensor.shape, tensor.dtype, lambda at: tensor.detach()[at].clone(memory_format=torch.contiguous_format))


def _entry(file: Any, key: str) -> Lazy:
    part = file.get_slice(key)
    if part.get_dtype() not in _DTYPES:
        raise ValueError(f"{key} has the dtype {part.get_dtype()}, which is not supported")
    return Lazy(part.get_shape(), _DTYPES[part.get_dtype()], lambda at: file.get_tensor(key) if at is ... else part[at])
