"""Finds code outside a block that uses its experts' weights, which then cannot move into a weight container."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from contextlib import suppress
from typing import NamedTuple

from torch import nn

from ..lowering import budget
from ..lowering.capture import capture_past_checks
from ..lowering.capture.trace import Place, facts
from ..lowering.decline import Decline, SourceLine, Unexamined, declining
from ..lowering.example import Example
from ..lowering.outline import Located
from ..lowering.outline.sites import holds
from ..lowering.paths import dotted, is_in_block, resolve
from ..lowering.peft import is_adapter
from ..lowering.thread_state import interruptible
from .inputs import has_forward, invent, is_near
from .planner import Fingerprints
from .replicas import as_before


class _Read(NamedTuple):
    """One op of a traced module that reads a parameter or a buffer."""

    name: str  # of the tensor, within that module
    modules: set[str]  # the submodules whose calls the op is in
    place: Place
    source: SourceLine


class Callers:
    """Traces the modules that enclose a model's blocks, to find uses of the experts' weights outside the blocks."""

    def __init__(self, model: nn.Module, examples: Mapping[int, Example]) -> None:
        """Prepare to search a model for code outside an MoE block that reads the block's expert weights.

        `examples` has known calls of modules to trace, by the module's `id`. Other modules get made-up inputs, if any
        fit.
        """
        self._model, self._examples, self._fingerprints = model, examples, Fingerprints()
        self._reads: dict[Hashable, list[_Read]] = {}  # by the fingerprint of the module that was traced

    def use_of_weights(self, path: str, located: Located) -> SourceLine | None:
        """Return a source line outside the block at `path` that reads one of its experts' weights, or None.

        Only nearby ancestors are traced, such as the block's layer, and not a large model as a whole.
        """
        steps = path.split(".") if path else []
        for depth in reversed(range(len(steps))):
            caller, way = self._model.get_submodule(".".join(steps[:depth])), ".".join(steps[depth:])
            if not is_near(caller, caller.get_submodule(way)):
                break
            if has_forward(caller) and not is_adapter(type(caller)):
                if (kind := self._fingerprints.of(caller)) not in self._reads:
                    self._reads[kind] = self._trace(caller)
                names = {f"{way}.{dotted(tensor)}" for tensor in located.plan.tensors}
                for read in self._reads[kind]:
                    if read.name in names and way not in read.modules and not _is_in_loop(read, located):
                        return read.source
        return None

    @interruptible
    def _trace(self, caller: nn.Module) -> list[_Read]:
        """Trace a module, and return its reads of stored tensors, but for LoRA's. There are none if tracing fails."""
        subject, reads = as_before(caller), []
        with suppress(Decline), budget.one_block(), declining(Unexamined):
            trace = capture_past_checks(subject, self._examples.get(id(caller)) or invent(subject, None))
            for node in (node for node in trace.graph.nodes if facts(node).path):
                for about in map(facts, node.users):
                    paths = [call.path for call in about.call.chain if is_in_block(call.path)]
                    calls = [facts(call.marker) for call in about.call.chain if call.marker]
                    source = [about, *calls][-1].source  # the caller's own line, and not one in an expert
                    if source and not any(is_adapter(type(resolve(subject, path))) for path in paths):
                        name = dotted(facts(node).path or ())
                        reads.append(_Read(name, set(map(dotted, paths)), about.place, source))
        return reads


def _is_in_loop(read: _Read, located: Located) -> bool:
    return any(holds(located.site, frame) for frame in read.place.site)
