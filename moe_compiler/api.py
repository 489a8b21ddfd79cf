"""Provides `rewrite`, `explain`, `restore` and `lower`, and the steps that quantising and sharding share with them."""

from __future__ import annotations

import gc
import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from .analysis.callers import Callers
from .analysis.gathered import as_in_a_call
from .analysis.inputs import example_for, observe
from .analysis.replaceable import names_of, why_irreplaceable
from .analysis.replicas import as_before, real
from .checkpoints import loaded
from .checkpoints.saving import make_plain
from .findings import Findings
from .install import States, install, install_on_adapters, install_plan, install_router_fusion, uninstall
from .lowering import budget
from .lowering.capture import selftest
from .lowering.capture.fake import leaves
from .lowering.decline import CannotRun, Decline
from .lowering.example import Example
from .lowering.paths import child_of, dotted
from .lowering.peft import wrapped_layer
from .lowering.plan.block import Lowered, Plan
from .lowering.plan.fx_pass import lower_graph
from .lowering.thread_state import interruptible
from .moving import Move, move_into_stores
from .offloading.restoring import end_offloading
from .ops.experts import experts
from .quantization.counting import correct_counts
from .quantization.restoring import dequantize_block, is_frozen, why_unrestorable
from .report import NotFusedError, Report
from .search import Finding, Search
from .stores import Store, store_of

ExampleInputs = tuple[Any, ...] | Mapping[str, Any] | None


def rewrite(model: nn.Module, example_inputs: ExampleInputs = None, *, strict: bool = False) -> Report:
    """Fuse the model's MoE blocks in place. Its parameters, state dict and hooks stay as they are.

    The exception is experts that another library has loaded as packed, quantised weights. These move into a weight
    container, as with `quantize`, until `restore`.

    Args:
        model: any module, on any device.
        example_inputs: a tuple of arguments or a dict of keyword arguments for `model`. Without them, a block whose
            inputs cannot be made up is reported as waiting, and is analysed at its first call.
        strict: raise `NotFusedError`, and change nothing, if a block is declined or waiting, or none is found.
    """
    findings = find_blocks(model, example_inputs)
    report = findings.report()
    if strict and (report.declined or report.waiting or not report.fused):
        causes = (each.outcome for each in findings if isinstance(each.outcome, Decline) and not each.needs_inputs)
        raise NotFusedError(report) from next(causes, None)
    install_blocks(model, findings, {})
    loads = [(each, findings.loaded[each.path]) for each in findings if each.path in findings.loaded]
    if loads:
        move_into_stores(model, [Move(each.path, each.module, packed.replacement) for each, packed in loads])
    return report


def explain(model: nn.Module, example_inputs: ExampleInputs = None) -> Report:
    """Return the report that `rewrite` would give, without changing the model. It may be on the meta device."""
    return find_blocks(model, example_inputs).report()


def restore(model: nn.Module) -> None:
    """Undo `rewrite`, `quantize` and `offload` in place. Quantised experts get plain weights with the same values.

    Experts that another library had quantised go back into its modules instead, with the bits that they had.
    Offloaded experts go to the device or, if they do not fit there, the whole model goes to the CPU, with a warning.

    Plain weights are frozen if any other parameter is. After Ctrl-C, each block is quantised or plain, and a second
    call finishes the rest. Raises `RuntimeError`, and changes nothing, if any block's experts are sharded, or are
    quantised and offloaded by accelerate.
    """
    check_model(model)
    blocks = {path: module for path, module in model.named_modules() if store_of(module) is not None}
    for path, block in blocks.items():
        if reason := why_unrestorable(model, block):
            raise RuntimeError(f"cannot restore {path or 'the model'}: its experts are {reason}")
    requires_grad = not is_frozen(model)
    end_offloading(model)
    for block in blocks.values():
        if store_of(block) is not None and not loaded.give_back(block):
            dequantize_block(block, requires_grad)
    correct_counts(model)
    for module in model.modules():
        uninstall(module)
    make_plain(model)


def lower(graph_module: torch.fx.GraphModule, example_inputs: Sequence[Any]) -> torch.fx.GraphModule:
    """Fuse the MoE blocks in an FX graph from `symbolic_trace`, `make_fx`, Dynamo or `torch.export`.

    Returns a new module with the same signature and parameters, or the given one if nothing fuses. Warns of each block
    that is declined. The result matches the graph, and so lacks any branch of the model that the tracer erased.
    """
    lowered, findings = lower_blocks(graph_module, example_inputs)
    if (report := findings.report()).declined:
        warnings.warn(f"moe-compiler: {report}", stacklevel=2)
    return lowered


def lower_blocks(
    graph_module: torch.fx.GraphModule, example_inputs: Sequence[Any]
) -> tuple[torch.fx.GraphModule, Findings]:
    """Fuse the MoE blocks in an FX graph. Return the resulting module, and a finding for each block."""
    if not isinstance(graph_module, torch.fx.GraphModule):
        raise TypeError(f"graph_module: expected a torch.fx.GraphModule, got {type(graph_module).__name__}")
    if not isinstance(example_inputs, (tuple, list)):
        raise TypeError(f"example_inputs: expected a tuple of arguments, got {type(example_inputs).__name__}")
    placeholders = graph_module.graph.find_nodes(op="placeholder")
    inputs = list(graph_module.graph.process_inputs(*example_inputs))
    inputs += [default for node in placeholders[len(inputs) :] for default in node.args]
    if len(inputs) != len(placeholders):
        raise TypeError(f"example_inputs: expected {len(placeholders)} for this graph, got {len(inputs)}")
    outcome = lower_graph(graph_module, inputs, experts, torch.ops.moe_compiler.experts_without_backward.default)
    outcomes: list[Lowered | Decline] = [*outcome.fused, *outcome.declined]
    blocks = [Finding(f"graph.{index}", graph_module, each) for index, each in enumerate(outcomes)]
    return outcome.module, Findings(blocks)


def install_blocks(model: nn.Module, findings: Findings, states: States) -> None:
    """Make each MoE block that the analysis could fuse run its fused code, in place; and each waiting block make some.

    PEFT's wrappers around those blocks are rewritten too, and fusion of their routers is enabled.
    """
    blocks = []
    for finding in findings:
        if finding.located and finding.example:
            install_plan(finding.module, finding.located, finding.example, finding.forced_mode is not None, states)
            blocks.append((finding.module, finding.example))
        elif finding.is_waiting:
            for module in (finding.module, *finding.parts):
                install(module, states)
    install_on_adapters(model, states)
    install_router_fusion(model, blocks, states)


def replaceable_blocks(
    model: nn.Module,
    example_inputs: ExampleInputs,
    verb: str,
    is_done: Callable[[Store], bool],
    allowed: type = object,
    keeps_adapters: bool = False,
) -> Findings:
    """Rewrite the model, and return each block's analysis, as a decline if its weights cannot be quantised or sharded.

    `verb` names which of the two is meant, for error messages. A block's weights may already be in a container module
    of the class `allowed`. `is_done` accepts the containers that an earlier, interrupted call has finished. Unless
    `keeps_adapters` is set, blocks with LoRA adapters are declined. Raises `ValueError` if there is nothing to work on.
    """
    check_model(model)
    stores = {path: store for path, module in model.named_modules() if (store := store_of(module)) is not None}
    taken = {path: store for path, store in stores.items() if type(store) is not allowed}
    findings = find_blocks(model, example_inputs, True) if all(map(is_done, taken.values())) else Findings()
    if findings.loaded:
        raise ValueError(f"model: cannot {verb} it: another library has quantised its experts, so `rewrite` it")
    rewritten, kinds = findings, (type(None), allowed)
    findings = replaceable(model, rewritten, kinds, keeps_adapters)
    left = any(type(store_of(each.module)) in kinds for each, _ in findings.planned())
    for path, store in taken.items():
        if not left:
            raise ValueError(f"model: cannot {verb} {path or 'it'}: its experts are {store.description} already")
    if not rewritten.planned():
        raise ValueError(f"model: there is nothing to {verb}. {findings.report()}")
    install_blocks(model, rewritten, {})
    gc.collect()  # an analysis leaves reference cycles that keep the weights alive
    return findings


def replaceable(
    model: nn.Module, findings: Findings, stores: tuple[type, ...] = (type(None),), keeps_adapters: bool = True
) -> Findings:
    """Return the blocks' analyses, declining each block whose weights cannot be replaced by quantised or sharded ones.

    A block is checked only if the module that now contains its converted weights has one of the classes in `stores`.
    `NoneType` stands for a block that still has its original weights.
    """
    wrapped = {id(wrapped_layer(module)) for module in model.modules()}
    callers = Callers(unwrapped(model), findings.examples)

    def checked(finding: Finding) -> Finding:
        if not finding.located or type(store_of(finding.module)) not in stores:
            return finding
        has_adapters = bool(finding.located.plan.adapters) or id(finding.module) in wrapped
        reason = "its experts have adapters, which must be merged first" if has_adapters and not keeps_adapters else ""
        reason = reason or why_irreplaceable(model, finding.module, finding.located)
        if not reason and (line := callers.use_of_weights(finding.path, finding.located)):
            return replace(finding, outcome=Decline("code outside the block uses its experts' weights too", line))
        return replace(finding, outcome=Decline(reason)) if reason else finding

    return replace(findings, blocks=list(map(checked, findings)))


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model: expected a torch.nn.Module, got {type(model).__name__}")


def unwrapped(model: nn.Module) -> nn.Module:
    """Return the module inside a `torch.compile` wrapper, or the model itself if it is not wrapped."""
    inner = child_of(model, "_orig_mod")
    return model if inner is None else inner


def find_blocks(model: nn.Module, example_inputs: ExampleInputs, owns_weights: bool = False) -> Findings:
    """Find and analyse the model's MoE blocks without changing it, and return a plan or a decline for each.

    Set `owns_weights` if the experts' weights are to move into weight containers. Weights that another library has
    packed are analysed as if they were plain.
    """
    check_model(model)
    model = unwrapped(model)
    packed = loaded.packed_names(model)
    findings = _search(loaded.expanded(model, packed), example_inputs, owns_weights or bool(packed))
    of_experts = sorted(_weights_of(findings).intersection(packed))
    if len(of_experts) < len(packed):  # packed layers outside the experts stay packed, so search again that way
        findings = _search(loaded.expanded(model, of_experts), example_inputs, owns_weights or bool(of_experts))
    for index, finding in enumerate(findings):
        if of_experts and _weights_of(Findings([finding])).intersection(of_experts):
            findings.blocks[index] = finding = _with_loaded_experts(model, finding, findings)
        if isinstance(finding.outcome, Decline) and (
            method := loaded.quantisation_of(as_before(finding.module), model)
        ):
            reason = f"it is quantised with {method} (try `moe_compiler.from_pretrained`)"
            reason += "" if finding.needs_inputs else f": {finding.outcome.reason}"
            findings.blocks[index] = Finding(finding.path, finding.module, Decline(reason, finding.outcome.source))
        elif (store := store_of(finding.module)) is not None and store.form:
            findings.formats[finding.path] = store.form
    return findings


def _weights_of(findings: Findings) -> set[str]:
    """Return the full dotted names of the expert weights of all blocks that have a plan."""
    return {f"{each.path}.{dotted(tensor)}".lstrip(".") for each, plan in findings.planned() for tensor in plan.tensors}


def _with_loaded_experts(model: nn.Module, finding: Finding, findings: Findings) -> Finding:
    """Record in `findings` how to take over a block's experts that another library has quantised, and return `finding`.

    If the weights cannot be taken over, return a new analysis result that declines the block.
    """
    plan = finding.outcome
    assert isinstance(plan, Plan) and finding.located
    try:
        if reason := why_irreplaceable(model, finding.module, finding.located):
            raise ValueError(reason)
        packed = loaded.LoadedExperts(finding.module, plan.block_spec, names_of(finding.module, plan))
    except ValueError as error:
        return Finding(finding.path, finding.module, Decline(str(error)))
    findings.loaded[finding.path] = packed
    findings.formats[finding.path] = packed.form
    return finding


@interruptible
def _search(model: nn.Module, example_inputs: ExampleInputs, owns_weights: bool) -> Findings:
    model = as_before(as_in_a_call(model))
    try:
        selftest.check()
    except Decline as decline:
        return Findings([Finding("", real(model), decline)])
    examples = None if example_inputs is None else _examples(model, example_inputs)
    search = Search(examples, owns_weights)
    blocks = [search.or_in_training(model.get_submodule(each.path), each) for each in search.find(model)]
    return Findings(blocks, search.lacked_inputs, examples or {})


def _examples(model: nn.Module, example_inputs: ExampleInputs) -> dict[int, Example]:
    """Trace the model on the user's example inputs, and return how it and its candidate modules are called, by `id`."""
    if not isinstance(example_inputs, (tuple, list, Mapping)):
        raise TypeError(f"example_inputs: expected a tuple of arguments or a dict, got {type(example_inputs).__name__}")
    args, kwargs = ((), dict(example_inputs)) if isinstance(example_inputs, Mapping) else (tuple(example_inputs), {})
    try:
        inspect.signature(type(model).forward).bind(model, *args, **kwargs)
    except TypeError as error:
        raise TypeError(f"example_inputs: expected the arguments of {type(model).__name__}.forward: {error}") from None
    tensors = [tensor for tensor in leaves((args, kwargs), torch.Tensor) if tensor.dim()]
    if tensors and not any(tensor.numel() for tensor in tensors):
        raise ValueError(f"example_inputs: expected at least one token, got a tensor of shape {list(tensors[0].shape)}")

    example = example_for(model, args, kwargs)
    with budget.one_block():
        seen, failure = observe(model, example)
    if isinstance(failure, CannotRun) and failure.is_certain:
        message = f"example_inputs: {type(model).__name__} does not run on them: {failure.reason} ({failure.source})"
        if not seen:
            raise ValueError(message) from failure.__cause__
        warnings.warn(f"{message}. Inputs are made up for the modules after that point.", stacklevel=4)
    return seen | {id(model): example}
