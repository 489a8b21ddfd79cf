"""Holds the result of searching a model for its MoE blocks, and turns it into a report."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from .checkpoints.loaded import LoadedExperts
from .lowering.decline import Decline
from .lowering.example import Example
from .lowering.ir.formats import Format
from .lowering.ir.groups import AnySpec
from .lowering.ir.summary import Summary
from .lowering.plan.block import Lowered, Plan
from .quantization.convert import quantized_spec
from .report import DeclinedBlock, FusedBlock, Report, WaitingBlock
from .search import Finding


@dataclass
class Findings:
    """Holds the outcome for each MoE block of a model, with what else the search for the blocks has learnt."""

    blocks: list[Finding] = field(default_factory=list)
    lacked_inputs: bool = False  # some module could not be run on made-up inputs
    examples: dict[int, Example] = field(default_factory=dict)  # how modules, by `id`, are known to be called
    formats: dict[str, Format] = field(default_factory=dict)  # by path, for the blocks that are quantised
    loaded: dict[str, LoadedExperts] = field(default_factory=dict)  # by path, for those that another library packed

    def __iter__(self) -> Iterator[Finding]:
        return iter(self.blocks)

    def planned(self) -> list[tuple[Finding, Plan]]:
        """Return each block that has a plan, with that plan."""
        return [(each, each.outcome) for each in self.blocks if isinstance(each.outcome, Plan)]

    def decline(self, reasons: Mapping[str, str]) -> None:
        """Mark the blocks at the given paths as declined, each for its reason."""
        self.blocks = [
            replace(each, outcome=Decline(reasons[each.path])) if each.path in reasons else each for each in self.blocks
        ]

    def spec_of(self, finding: Finding) -> AnySpec:
        """Return the spec from which a fused block's kernels are generated, with its weight format if it has one."""
        assert isinstance(finding.outcome, Lowered)
        form = self.formats.get(finding.path)
        return quantized_spec(finding.outcome.block_spec, form) if form else finding.outcome.spec

    def report(self) -> Report:
        """Return each fused block's sizes and format, each declined block's reason, and the blocks that wait."""
        report = Report([], [])
        if self.lacked_inputs and not self.blocks:
            vars(report)["lacked_inputs"] = True
        for finding in self.blocks:
            path, outcome = finding.path, finding.outcome
            if isinstance(outcome, Lowered):
                summary = Summary.of(self.spec_of(finding))
                eval_only, training_only = finding.forced_mode is False, finding.forced_mode is True
                block = FusedBlock(path, eval_only=eval_only, training_only=training_only, **summary._asdict())
                report.fused.append(block)
            elif finding.is_waiting:
                report.waiting.append(WaitingBlock(path))
            elif finding.needs_inputs:  # an error on made-up inputs is not the block's own
                report.declined.append(
                    DeclinedBlock(path, "its inputs could not be made up, so pass example_inputs", None)
                )
            else:
                report.declined.append(DeclinedBlock(path, outcome.reason, outcome.source and str(outcome.source)))
        return report
