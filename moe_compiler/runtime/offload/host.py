"""Allocates the host memory that holds one block's experts, and pins it so that a GPU can read it."""

from __future__ import annotations

import ctypes
import gc
import mmap
import os
import weakref
from contextlib import suppress

import torch
from torch import Tensor

from ...lowering.ir.sizes import span

_PORTABLE_AND_MAPPED = 3  # flags of cudaHostRegister: the kernels of any GPU may read the memory


class HostMemory:
    """Owns an anonymous mapping of exactly the size that is asked for.

    `Tensor.pin_memory` would round the size up to a power of two, and takes ten times as long.
    """

    def __init__(self, size: int) -> None:
        self._pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        self._advise("MADV_HUGEPAGE")
        self.bytes = torch.frombuffer(self._pages, dtype=torch.uint8)
        self.is_pinned = False

    def copy_of(self, tensor: Tensor, start: int) -> Tensor:
        """Copy a tensor into this memory from byte `start` on, with its strides, and return the copy.

        Each copy has a storage object of its own, so that libraries save it as they would any other tensor.
        """
        count = span(tensor.shape, tensor.stride())
        flat = torch.frombuffer(self._pages, dtype=tensor.dtype, count=count, offset=start)
        flat.copy_(tensor.detach().as_strided((count,), (1,)))
        return flat.as_strided(tensor.shape, tensor.stride())

    def pin(self, device: torch.device) -> bool:
        """Pin the memory for as long as this object lives, and tell whether the system has allowed it.

        Fill it first: pinning pages that have never been touched is far slower.
        """
        if not self.is_pinned and _register(self.bytes, device):
            self.is_pinned = True
            self._advise("MADV_DONTFORK")  # or each worker of a DataLoader would start by copying all pinned pages
            weakref.finalize(self, _unregister, self.bytes, device, os.getpid()).atexit = False
        return self.is_pinned

    def _advise(self, advice: str) -> None:
        with suppress(AttributeError, OSError):  # this system does not know the advice
            self._pages.madvise(getattr(mmap, advice))


def _register(memory: Tensor, device: torch.device) -> bool:
    with torch.cuda.device(device):
        if not int(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, _PORTABLE_AND_MAPPED)):
            return True
        with suppress(RuntimeError):  # the refusal stays CUDA's last error, until a launch reports it
            torch.zeros(1, device=device).add_(1)
        return False


def _unregister(memory: Tensor, device: torch.device, process: int) -> None:
    if os.getpid() == process:
        torch.cuda.synchronize(device)  # a kernel may still be reading
        torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())


def release_free_memory() -> None:
    """Collect garbage, and have the C library give its free pages back to the system, if it is one that can."""
    gc.collect()
    with suppress(AttributeError, OSError, TypeError):  # only glibc has the function
        ctypes.CDLL(None).malloc_trim(0)
