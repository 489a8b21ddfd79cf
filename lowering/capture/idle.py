"""Skip calls of idle experts (those with no tokens) once their result is known.

With many experts, most calls in a trace are idle.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch import nn
from torch.fx import Node

from moe_compiler.lowering.capture.fake import Fake
from moe_compiler.lowering.capture.trace import Call, tensor_of
from moe_compiler.lowering.paths import Path, resolve
from moe_compiler.lowering.privates import outside

MIN_EXPERTS = 32  # with fewer, every call is recorded


class IdleCalls:
    """A cache of the results of module calls on empty inputs, so that a trace can skip idle experts.

    A call is skipped only if `learn` was given a recorded call of the same module, on the same shape and dtype.
    """

    def __init__(self) -> None:
        self._results: dict[Hashable, tuple[torch.Size, torch.dtype, Call]] = {}

    def learn(self, call: Call) -> None:
        """Cache the output shape and dtype of a traced module call that took one empty tensor and returned one.

        Tracing can then skip later calls of that expert with no tokens. Any other call is ignored.
        """
        given = call.marker.args if call.marker and not call.marker.kwargs and not call.function else ()
        if len(given) == 1 and isinstance(given[0], Node) and isinstance(call.result, Node):
            rows, result = tensor_of(given[0]), tensor_of(call.result)
            if rows is not None and result is not None and not rows.numel() and not result.numel():
                self._results[self._identity(call.path), rows.shape, rows.dtype] = result.shape, result.dtype, call

    def finished(self, call: Call) -> None:
        """Do nothing. Tracing calls this hook after each module call, so that a subclass can cache its result."""

    def result(self, path: Path, args: Any, kwargs: Any) -> tuple[torch.Tensor, Call] | None:
        """Return (empty output, earlier call) for an expert called with no tokens, if a like call is cached, else None.

        Tracing uses that output in place of running the module at `path`.
        """
        if len(args) != 1 or kwargs or not isinstance(args[0], Fake):
            return None
        with outside():
            rows = args[0].backing
            known = None if rows.numel() else self._results.get((self._identity(path), rows.shape, rows.dtype))
        return known and (args[0].new_empty(known[0], dtype=known[1]), known[2])

    def _identity(self, path: Path) -> Hashable:
        return path


class GuessedIdleCalls(IdleCalls):
    """A cache of idle calls that assumes all experts of a long list behave like the first idle one.

    That is a guess, so it is only for traces that propose regions and verify nothing.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self._module = module

    def finished(self, call: Call) -> None:
        self.learn(call)

    def _identity(self, path: Path) -> Hashable:
        siblings = resolve(self._module, path[:-1])
        return path[:-1] if isinstance(siblings, dict) and len(siblings) >= MIN_EXPERTS else path
