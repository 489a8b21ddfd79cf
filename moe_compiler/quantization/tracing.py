"""Steps outside a tracer, so that it records a dequantised weight as a constant. This uses torch's private APIs.

ONNX has no ops for some steps of dequantising, and `torch.jit.trace` does not record writes through views.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._subclasses import FakeTensor

from ..lowering.privates import without_modes
from ..runtime.torch_state import is_exporting_to_onnx
from ..stores import Store


def is_traced() -> bool:
    """Tell whether an exporter or `torch.jit.trace` is recording a graph, which can hold only plain tensors."""
    return torch.jit.is_tracing() or torch.compiler.is_compiling()


def needs_constants() -> bool:
    return torch.jit.is_tracing() or is_exporting_to_onnx()


@contextmanager
def untraced() -> Iterator[None]:
    """Hide the ops in a `with` block from every tracer and mode."""
    torch_c: Any = torch._C
    state = torch_c._get_tracing_state()
    try:
        torch_c._set_tracing_state(None)
        with without_modes(), torch.no_grad():
            yield
    finally:
        torch_c._set_tracing_state(state)


def with_real_tensors(store: Store) -> Store:
    """Return a shallow copy of a container, with its own tensors in place of an export's fake ones."""
    copy = object.__new__(type(store))
    vars(copy).update(vars(store))
    for registry in ("_parameters", "_buffers"):
        vars(copy)[registry] = {name: _real(tensor) for name, tensor in vars(store)[registry].items()}
    return copy


def _real(tensor: Any) -> Any:
    if not isinstance(tensor, FakeTensor):
        return tensor
    converter = tensor.fake_mode.fake_tensor_converter.meta_converter
    numbers = converter.describer.lookup_tensor
    return next((real for real, number in numbers.items() if converter.tensor_memo.get(number) is tensor), tensor)
