"""Finds code outside a block that uses its experts' weights, which then cannot move into a weight container."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from contextlib import suppress

from torch import nn

from ..lowering import budget
from ..lowering.capture import capture
from ..lowering.capture.trace import Facts, facts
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


class Callers:
    """Traces the modules that enclose a model's blocks, to find uses of the experts' weights outside the blocks."""

    def __init__(self, model: nn.Module, examples: Mapping[int, Example]) -> None:
        """Prepare to search a model for code outside an MoE block that reads the block's expert weights.

        `examples` has known calls of modules to trace, by the module's `id`. Other modules get made-up inputs, if any
        fit.
        """
        self._model, self._examples, self._fingerprints = model, examples, Fingerprints()
        self._uses: dict[Hashable, SourceLine | None] = {}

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
                if (kind := (self._fingerprints.of(caller), way)) not in self._uses:
                    self._uses[kind] = self._search(caller, way, located)
                if self._uses[kind]:
                    return self._uses[kind]
        return None

    @interruptible
    def _search(self, caller: nn.Module, way: str, located: Located) -> SourceLine | None:
        """Trace a module that contains an MoE block, and return a line outside the block that reads an expert weight.

        `way` is the path to the block. The first such line is returned, or None if there is none or tracing fails.
        """
        names, subject = {f"{way}.{dotted(tensor)}" for tensor in located.plan.tensors}, as_before(caller)

        def is_fused(about: Facts) -> bool:
            paths = [call.path for call in about.call.chain if is_in_block(call.path)]
            is_in_a_call = any(dotted(path) == way or is_adapter(type(resolve(subject, path))) for path in paths)
            return is_in_a_call or any(holds(located.site, frame) for frame in about.place.site)

        with suppress(Decline), budget.one_block(), declining(Unexamined):
            trace = capture(subject, self._examples.get(id(caller)) or invent(subject, None))
            weights = (node for node in trace.graph.nodes if dotted(facts(node).path or ()) in names)
            users = (facts(user) for node in weights for user in node.users)
            for about in (each for each in users if not is_fused(each)):
                calls = [facts(call.marker) for call in about.call.chain if call.marker]
                return [about, *calls][-1].source  # the caller's own line, and not one in an expert
        return None
