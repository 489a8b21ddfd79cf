"""Finds a model's MoE blocks: the smallest modules that hold a whole expert loop, searched from the leaves up."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import nn

from .analysis.inputs import (
    could_hold_experts,
    has_forward,
    invent,
    invent_conditioned,
    omits_tensors,
    with_likelier_growth,
)
from .analysis.planner import Fingerprints, check_limits, discover, fitting_plan
from .analysis.replicas import in_mode, real
from .analysis.structure import holds_only_experts, looks_like_experts, takes_counts
from .calls.keys import STATE
from .install import check_installable, replaced_on_instance
from .lowering import budget
from .lowering.decline import CannotRun, Decline, NoExperts, OverBudget, Unexamined, declining
from .lowering.example import Example, parameter_names
from .lowering.marks import original_forward
from .lowering.outline import Located
from .lowering.paths import resolve
from .lowering.peft import is_adapter
from .lowering.plan.block import Lowered, Plan
from .stores import store_of

MAX_CLIMB = 2  # for a module that cannot be fused alone, try at most this many of its ancestors as the block


@dataclass(frozen=True)
class Finding:
    """The outcome of analysing one module as an MoE block: its fused form, or why it was declined."""

    path: str
    module: nn.Module
    outcome: Lowered | Decline
    located: Located | None = None
    example: Example | None = None  # a call of the module
    forced_mode: bool | None = None  # the value of `training` with which it fuses, if it does not with its own
    climbed: int = 0  # how many of its ancestors have been tried as the block, without a better outcome
    needs_inputs: bool = False  # made-up inputs did not show its experts at work, but the user's might
    is_waiting: bool = False  # it needs inputs, and is left to be analysed at its first call
    parts: tuple[nn.Module, ...] = ()  # the modules with a waiting block's experts, which may fuse alone if it does not

    @property
    def is_understood(self) -> bool:
        """This is true if an expert loop was found, whether or not it fused."""
        return not isinstance(self.outcome, Unexamined)

    @property
    def takes_routing(self) -> bool:
        """This is true unless the module's forward has exactly one parameter, which would be the tokens."""
        return len(parameter_names(original_forward(type(self.module)))) != 1

    @property
    def takes_capacity_buffers(self) -> bool:
        return self.located is not None and self.located.site.takes_capacity_buffers

    def holds(self, others: list[Finding]) -> bool:
        """Tell whether this module has a plan that runs all the weights of the other findings' plans."""

        def weights(finding: Finding) -> set[int]:
            paths = finding.outcome.tensors if isinstance(finding.outcome, Plan) else ()
            return {id(resolve(finding.module, path)) for path in paths}

        return isinstance(self.outcome, Plan) and all(weights(each) <= weights(self) for each in others)

    @property
    def needs_its_caller(self) -> bool:
        """This is true if no loop was found in the module, and it holds no router, so its caller may be the block."""
        return not self.is_understood and not self.climbed and holds_only_experts(self.module)

    @property
    def is_final(self) -> bool:
        """Tell whether this module's analysis is conclusive, so that its parent need not be tried as the MoE block.

        A module that is passed its routing, or capacity buffers, may yet fuse together with the caller that makes them.
        """
        if self.takes_capacity_buffers:
            return self.climbed >= MAX_CLIMB
        if isinstance(self.outcome, (Plan, OverBudget)) or self.climbed >= MAX_CLIMB:
            return True
        return self.is_understood and not self.takes_routing


class Search:
    """One search of a model for its MoE blocks. Structurally equal modules share one analysis."""

    def __init__(self, examples: dict[int, Example] | None, owns_weights: bool = False) -> None:
        """Start a search for MoE blocks. `examples` has known calls of modules, by `id`; others get made-up inputs.

        Set `owns_weights` if the experts' weights are to be quantised or sharded. The statements that are fused must
        then include all of the block's code that touches them.
        """
        self._given, self._has_examples, self._owns_weights = examples or {}, examples is not None, owns_weights
        self._fingerprints = Fingerprints()
        self._invented: dict[Hashable, Example] = {}
        self._outcomes: dict[Hashable, Located | Decline] = {}
        self._visited: set[int] = set()
        self.lacked_inputs = False

    def find(self, module: nn.Module, path: str = "", parent: nn.Module | None = None) -> list[Finding]:
        """Return each MoE block in a module's tree, with its fused code or why it was declined; children go first."""
        if id(module) in self._visited or isinstance(module, torch.jit.ScriptModule):
            return []
        self._visited.add(id(module))
        is_layer = has_forward(module) and type(module) is not nn.Linear and not is_adapter(type(module))
        has_experts = is_layer and looks_like_experts(module, path.rpartition(".")[2], parent)
        is_candidate = has_experts or could_hold_experts(module)
        below = [
            finding
            for name, child in module.named_children()
            for finding in self.find(child, f"{path}.{name}" if path else name, module if is_candidate else parent)
        ]
        children = [real(child) for child in module.children()] if below else []
        if any(isinstance(finding.outcome, Plan) and finding.module in children for finding in below):
            # A sibling of a fused block that ran without choosing among experts is a shared expert, and no block.
            below = [f for f in below if not (isinstance(f.outcome, NoExperts) and f.module in children)]
        if not is_candidate or any(finding.is_final for finding in below):
            return below
        calls_experts = bool(below) and all(finding.needs_its_caller for finding in below)
        own = self._examine(module, path, parent, is_likely=calls_experts if below else has_experts)
        self.lacked_inputs |= own.needs_inputs and not self._has_examples
        if calls_experts and own.is_waiting:
            return [replace(own, parts=tuple(each.module for each in below if not replaced_on_instance(each.module)))]
        # If the children could not run without their routing, their caller's decline is the more informative.
        is_mute = bool(below) and all(isinstance(f.outcome, CannotRun) and f.takes_routing for f in below)
        if any(finding.takes_capacity_buffers for finding in below):
            is_better = own.holds(below) and (not own.takes_capacity_buffers or len(below) > 1)
            is_better = is_better and own.forced_mode is None and self._fuses_in_training(own)
            return [own] if is_better else [replace(finding, climbed=finding.climbed + 1) for finding in below]
        if own.is_understood or (is_mute and not own.takes_routing and own.outcome.source):  # type: ignore[union-attr]
            return [own]
        if below:
            return [replace(finding, climbed=finding.climbed + 1) for finding in below]
        return [own] if has_experts else []

    def or_in_training(self, module: nn.Module, finding: Finding) -> Finding:
        """Return a finding as it is, or with a plan for training if only the block's code for eval mode is declined.

        This comes after the search, since a caller of the block that fuses in eval mode is the better find.
        """
        outcome = finding.outcome
        is_worth_it = isinstance(outcome, Decline) and finding.is_understood and outcome.may_depend_on_mode
        owns_weights = self._owns_weights or store_of(real(module)) is not None
        if is_worth_it and not (module.training or finding.needs_inputs or owns_weights):
            with suppress(Decline), budget.one_block():
                return self._finding(module, finding.path, None, self._kind(module), forced_mode=True)
        return finding

    def _kind(self, module: nn.Module) -> Hashable:
        return self._fingerprints.of(module), id(module) in self._given

    def _fuses_in_training(self, finding: Finding) -> bool:
        """Tell whether a module that has a plan gets one in training mode too, in which its code may do more."""
        assert finding.located and finding.example
        if finding.module.training or not finding.located.depends_on_modes or self._owns_weights:
            return True
        key = (self._fingerprints.of(finding.module), "training")
        if key not in self._outcomes:
            try:
                self._outcomes[key] = discover(in_mode(finding.module, training=True), finding.example, None)
            except Decline as decline:
                self._outcomes[key] = decline
        return isinstance(self._outcomes[key], Located)

    def _examine(self, module: nn.Module, path: str, parent: nn.Module | None, is_likely: bool) -> Finding:
        """Analyse one module as an MoE block, and return its fused code or why it was declined, as a `Finding`.

        If only training mode may be in the way, retry in eval mode. If the module's structure `is_likely` a block's,
        more inputs are tried on it.
        """
        kind = self._kind(module)
        try:
            with budget.one_block():
                return self._finding(module, path, parent, kind, None)
        except Decline as decline:
            needs_inputs = id(module) not in self._given and _needs_inputs(module, decline, self._invented.get(kind))
            takes_tokens = not (isinstance(decline, CannotRun) and decline.is_about_dtypes)
            can_wait = takes_tokens and not self._owns_weights and not replaced_on_instance(real(module))
            is_waiting = needs_inputs and can_wait
            finding = Finding(path, real(module), decline, needs_inputs=needs_inputs, is_waiting=is_waiting)
        if finding.needs_inputs and is_likely:
            # These guesses are wild, so they count only if the block fuses. Its guard still checks each real call.
            with suppress(Decline), budget.one_block():
                return self._finding(module, path, parent, (kind, "conditioned"), None, invent_conditioned)
        is_worth_it = finding.is_understood and getattr(finding.outcome, "may_depend_on_mode", False)
        if is_worth_it and any(child.training for child in module.modules()):
            with suppress(Decline), budget.one_block():
                return self._finding(module, path, parent, kind, forced_mode=False)
        return finding

    def _finding(
        self,
        module: nn.Module,
        path: str,
        parent: nn.Module | None,
        kind: Hashable,
        forced_mode: bool | None,
        make_up: Callable[[nn.Module, nn.Module | None], Example] = invent,
    ) -> Finding:
        """Return a `Finding` with the fused code for a module's expert loop, or raise `Decline`.

        The code of an earlier module with the same structure is reused if it fits.
        """
        known = self._outcomes.get((kind, forced_mode))
        if isinstance(known, Decline):
            raise known
        try:
            check_limits(module)
            with declining(Unexamined):
                subject = module if forced_mode is None else in_mode(module, forced_mode)
                if id(module) not in self._given and kind not in self._invented:
                    self._invented[kind] = make_up(subject, parent)
                given = self._given.get(id(module))
                example = with_likelier_growth(subject, given) if given else self._invented[kind]
                fits = known and fitting_plan([known.plan], subject, known.site)
            if not known or not fits:
                outline = vars(module)[STATE].plans.outline if STATE in vars(module) else None
                owns_weights = self._owns_weights or store_of(real(module)) is not None
                known = discover(subject, example, outline, owns_weights=owns_weights)
                self._outcomes[kind, forced_mode] = known
            check_installable(real(module))
        except Decline as decline:
            self._outcomes.setdefault((kind, forced_mode), decline)
            raise
        return Finding(path, real(module), known.plan, known, example, forced_mode)


def _needs_inputs(module: nn.Module, decline: Decline, made_up: Example | None) -> bool:
    """Tell whether a module was declined only for want of real inputs. `made_up` is the call that ran, if one did."""
    if made_up is None:
        if not isinstance(decline, CannotRun) or isinstance(decline.__cause__, NotImplementedError):
            return False
        # Tokens alone are easy to make up, so a call that was skipped, as of a C extension, is then the likelier cause.
        return decline.may_be_inputs or len(parameter_names(original_forward(type(module)))) != 1
    has_made_up_flags = len(made_up.tensors) == 2  # which may mark all tokens as padding
    if not isinstance(decline, NoExperts):
        # A vector of integers was made up with one for each token, but a real one may list the whole batch's experts.
        is_guess = has_made_up_flags and not takes_counts(module) and made_up.with_fixed_vectors() is not None
        return is_guess and not isinstance(decline, OverBudget)
    return has_made_up_flags or omits_tensors(module, made_up)
