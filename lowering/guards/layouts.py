"""Remember the layouts of tensors that have passed a test. In Python, testing them again would take much longer."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn

from moe_compiler.lowering import privates

MAX_KEYS = 1024
MAX_KNOWN = 8  # for each key; they differ in their sizes, in the modes, or in which tensors are frozen

Value = TypeVar("Value")


class KnownLayouts(Generic[Value]):
    """A cache whose entries are found by a key together with the layouts of some tensors. It keeps no tensor alive."""

    def __init__(self) -> None:
        # For each key: a test of the tensors, and the value that they find. Some callers run the tests themselves.
        self.entries: dict[Hashable, tuple[tuple[Callable[..., bool], Value], ...]] = {}

    def get(self, tensors: Sequence[Tensor], key: Hashable) -> Value | None:
        """Return the value cached for `key` and these tensors' class, dtype, device, shape and strides, or None."""
        for test, value in self.entries.get(key, ()):
            if test(*tensors):
                return value
        return None

    def add(self, tensors: Sequence[Tensor], key: Hashable, value: Value) -> None:
        """Cache a value under `key` and these tensors' classes, dtypes, devices, shapes and strides.

        Nothing is stored for tensor subclasses other than `Parameter`.
        """
        if all(type(each) in (Tensor, nn.Parameter) for each in tensors) and _layout_test_works():
            if len(self.entries) >= MAX_KEYS:
                self.clear()
            self.entries[key] = ((privates.layout_test(tensors), value), *self.entries.get(key, ()))[:MAX_KNOWN]

    def clear(self) -> None:
        self.entries.clear()


@functools.cache
def _layout_test_works() -> bool:
    """Tell whether torch's private C++ check of tensors' class, dtype, device, shape and strides exists and works.

    If not, nothing is cached, and the callers' own tests run on every call.
    """
    with privates.outside():
        like = torch.zeros(2, 2, device="cpu")
        others = [like.T, like[:1], like.int(), like.to("meta"), nn.Parameter(like, requires_grad=False)]
        try:
            test = privates.layout_test([like])
            return test(like.clone()) and not any(map(test, others))
        except (AttributeError, TypeError, RuntimeError):
            return False
