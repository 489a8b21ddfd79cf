"""Time a block against its original on this machine, and compare their results."""

from __future__ import annotations

import copy
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from ..analysis.replaceable import names_of
from ..analysis.replicas import as_before
from ..install import install_plan, uninstall
from ..lowering.capture.fake import leaves
from ..lowering.example import Example
from ..lowering.ir.formats import Format
from ..lowering.paths import resolve
from ..lowering.plan.block import Plan
from ..lowering.schedule.cpu import rounds_on_cpu
from ..quantization import convert
from ..search import Finding
from ..stores import attach

TOLERANCE = {torch.bfloat16: 2e-2, torch.float16: 3e-3, torch.float32: 1e-4, torch.float64: 1e-12}  # relative L2
TOLERANCE_IN_8_BITS = 0.1  # e4m3 rounds the tokens, and then the activations, by about 3% each


def bench(
    finding: Finding, form: Format | None, counts: Sequence[int], device: torch.device
) -> Iterator[dict[str, Any]]:
    """Time a block's original and fused forwards, and yield a row with both times and the error for each token count.

    With a format, the fused block gets random quantised weights, and the original gets those weights dequantised.
    """
    plan, example = finding.outcome, finding.example
    assert isinstance(plan, Plan) and example and finding.located
    spec = plan.spec

    def real(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_meta:
            return torch.randn(tensor.shape, dtype=tensor.dtype, device=device)
        if not tensor.is_floating_point() and tensor.dim() > 1 and tensor.shape[-1] == spec.top_k:
            return torch.rand(*tensor.shape[:-1], spec.experts).topk(spec.top_k).indices.to(device, tensor.dtype)
        return tensor.to(device)

    torch.manual_seed(0)
    fused = module = _with_weights(as_before(finding.module), device)
    if form:
        spec = plan.block_spec
        tensors, packed = [resolve(module, path) for path in plan.tensors], convert.random_packed(spec, form, device)
        convert.expand_into(spec, tensors, packed, form)
        fused = copy.deepcopy(module, {id(tensor): tensor for tensor in tensors})
        attach(
            fused, convert.replacement(spec, names_of(fused, plan), form, convert.with_biases(spec, packed, tensors))
        )
    in_8_bits = form is not None and (
        form.quantizes_tokens if device.type == "cuda" else rounds_on_cpu(spec.dtype, form)
    )
    tolerance = TOLERANCE_IN_8_BITS if in_8_bits else TOLERANCE[spec.dtype]
    for tokens in counts:
        call = example.resized(1, tokens).map_tensors(real)
        uninstall(module)
        expected, before = _measure(module, call, device)
        install_plan(fused, finding.located, example, finding.forced_mode is not None, {})
        got, after = _measure(fused, call, device)
        error = ((got - expected).norm() / expected.norm().clamp(min=1e-30)).nan_to_num(1.0).item()
        times = {"original_ms": before, "fused_ms": after}
        yield {"path": finding.path, "tokens": tokens, **times, "error": error, "ok": error <= tolerance}


@torch.no_grad()
def _with_weights(module: nn.Module, device: torch.device) -> nn.Module:
    """Return a module on the device. If it has meta parameters, return a copy with random weights."""
    if not any(parameter.is_meta for parameter in module.parameters()):
        return module.to(device)
    module = copy.deepcopy(module).to_empty(device=device)
    for tensor in [*module.parameters(), *module.buffers()]:
        tensor.normal_(std=0.02) if tensor.is_floating_point() else tensor.zero_()
    return module


@torch.no_grad()
def _measure(module: nn.Module, call: Example, device: torch.device) -> tuple[torch.Tensor, float]:
    """Return a call's first output tensor, and its median wall time in milliseconds.

    The median is over three calls or more, which take about half a second in all.
    """
    args, kwargs = call.map_tensors(torch.clone).call_arguments()
    torch.manual_seed(0)
    result = leaves(module(*args, **kwargs), torch.Tensor)[0].to("cpu", torch.float64, copy=True)
    times: list[float] = []
    while len(times) < 3 or sum(times) < 500:
        start = time.perf_counter()
        module(*args, **kwargs)
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(1e3 * (time.perf_counter() - start))
    return result, statistics.median(times)
