"""Lets accelerate offload a quantised weight container, whose parameters are not laid out as its state dict is."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor

HOOK = "_hf_hook"  # the attribute in which accelerate keeps a module's hook


def offloading_hooks(hook: Any) -> list[Any]:
    """Return the parts of accelerate's hook that load a module's tensors for each call. `hook` may be None."""
    if hasattr(hook, "hooks"):
        return [each for part in hook.hooks for each in offloading_hooks(part)]
    return [hook] if getattr(hook, "offload", False) else []


class Converted(Mapping[str, Tensor]):
    """Wraps accelerate's map of offloaded tensors, and converts each one as it is read."""

    def __init__(self, tensors: Mapping[str, Tensor], convert: Callable[[str, Tensor], Tensor]) -> None:
        self._tensors, self._convert = tensors, convert

    def __getitem__(self, name: str) -> Tensor:
        return self._convert(name, self._tensors[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)
