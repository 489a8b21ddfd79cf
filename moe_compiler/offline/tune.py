"""Compile a block's kernels ahead of serving, and search for quicker schedules."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..lowering.ir.block import BlockSpec
from ..lowering.schedule.block_programs import forward_program
from ..lowering.schedule.choose import Schedule, choose_forward, token_buckets
from ..lowering.schedule.legal import neighbours
from ..lowering.schedule.program import Program
from ..lowering.schedule.target import Target
from ..quantization.convert import random_packed
from ..runtime import tuned
from ..runtime.launch import Launcher
from ..runtime.loader import target_of, uses_tf32
from ..runtime.portable import Portable
from .bench import TOLERANCE

MIN_GAIN = 0.98  # a winner must take under this share of the best time, twice: a smaller gain is noise
CHECKED_ROWS = 64


@dataclass
class _Bucket:
    """The state of the search for one range of token counts, which is timed at `tokens`."""

    tokens: int
    default: Schedule
    best: Schedule
    tried: set[Schedule] = field(default_factory=set)
    rejected: int = 0


class Tuner:
    """Searches for quicker forward schedules for one block's spec on one GPU, with random weights."""

    def __init__(self, spec: BlockSpec, routing_dtypes: tuple[torch.dtype, torch.dtype], device: torch.device) -> None:
        self.spec, self.routing_dtypes, self.device = spec, routing_dtypes, device
        self.target, self.launcher = target_of(device), Launcher(spec, device)
        self.tensors = [tensor for index in range(len(spec.operands)) for tensor in self._random_operand(index)]

    def run(self, counts: Sequence[int] | None, seconds: float) -> Iterator[dict[str, Any]]:
        """Tune a block's kernel schedule for each range of token counts, and yield its default and tuned times.

        `counts` picks the ranges, by default all. For `seconds` in all, the ranges take turns to try a schedule that is
        one step away from their best so far. Each winner is stored in the cache at once.
        """
        limits, buckets = token_buckets(self.spec), {}
        for tokens in counts or [
            max(1, (below + limit) // 2) for below, limit in zip([0, *limits], limits, strict=False)
        ]:
            default = choose_forward(self.spec, self.target, tokens, tf32=uses_tf32(self.spec.dtype))
            best = tuned.lookup(self.spec, self.device, self.target, default)
            buckets[default.max_tokens] = _Bucket(min(tokens, default.max_tokens), default, best, tried={default, best})
            self._timer(buckets[default.max_tokens].tokens, best)
        deadline, searching = time.monotonic() + seconds, list(buckets.values())
        while searching and time.monotonic() < deadline:
            bucket = searching.pop(0)
            if candidate := next(
                (s for s in neighbours(self.spec, self.target, bucket.best) if s not in bucket.tried), None
            ):
                self._try(bucket, candidate)
                searching.append(bucket)
        for limit, bucket in sorted(buckets.items()):
            timers = {each: self._timer(bucket.tokens, each) for each in {bucket.default, bucket.best}}
            times = {each: timer() for each, timer in timers.items()}
            yield {
                "max_tokens": limit,
                "tokens": bucket.tokens,
                "tried": len(bucket.tried) - 1,
                "rejected": bucket.rejected,
                "default_us": times[bucket.default],
                "tuned_us": times[bucket.best],
            }

    def _try(self, bucket: _Bucket, candidate: Schedule) -> None:
        """Time a candidate against a bucket's best schedule, and store it as the new best if it clearly wins twice."""
        bucket.tried.add(candidate)
        try:
            challenger = self._timer(bucket.tokens, candidate)
        except Exception:  # Triton cannot compile it, it does not fit the GPU, or its numbers are wrong
            bucket.rejected += 1
            return
        holder = self._timer(bucket.tokens, bucket.best)
        if all(challenger() < MIN_GAIN * holder() for _ in range(2)):
            bucket.best = candidate
            tuned.store(self.spec, self.device, candidate)  # at once, so that an interrupted search loses nothing

    def _program(self, target: Target, candidate: Schedule) -> Program:
        if target != self.target:
            raise ValueError("it needs more shared memory than the card has")
        return forward_program(self.spec, candidate)

    def _timer(self, tokens: int, candidate: Schedule) -> Callable[[], float]:
        """Compile a candidate schedule, and return a function that times one call of it in microseconds.

        Raises `ValueError` if the candidate's result is wrong.
        """
        operands, calls = self.launcher.operands(self.tensors)[1], self._calls(tokens)

        def run() -> None:
            for call in calls:
                self.launcher.kernels(self._program, (candidate,), *call[:3], *operands, call[3])

        run()
        rows = torch.linspace(0, tokens - 1, min(tokens, CHECKED_ROWS), device=self.device).long()
        *inputs, got = (tensor[rows] for tensor in calls[-1])
        want = Portable(self.spec).infer(*inputs, self.tensors).double()
        rounding = 0.1 if getattr(candidate, "in_8_bits", False) else 1e-2 * getattr(candidate, "tf32", False)
        is_close = (got - want).norm(dim=1) <= max(TOLERANCE[self.spec.dtype], rounding) * want.norm(dim=1)
        if not (is_close | ~want.isfinite().all(1)).all() or (got.isnan().any(1) > want.isnan().any(1)).any():
            raise ValueError(f"the kernels for {tokens} tokens give wrong numbers")
        return lambda: _microseconds(run, self.device) / len(calls)

    def _calls(self, tokens: int) -> list[tuple[Tensor, ...]]:
        """Return random (tokens, ids, routing weights, output) tuples to time the kernels on.

        Small token counts get several routings, so that the weights come from memory and not from L2.
        """
        spec, calls = self.spec, list[tuple[Tensor, ...]]()
        with torch.device(self.device):
            generator = torch.Generator(self.device).manual_seed(tokens)
            for _ in range(8 if tokens <= 256 and self.device.type == "cuda" else 1):
                x = torch.randn(tokens, spec.hidden, dtype=spec.dtype, generator=generator)
                weights, ids = torch.rand(tokens, spec.experts, generator=generator).topk(spec.top_k)
                out = torch.full((tokens, spec.out_features), torch.nan, dtype=spec.out_dtype)
                calls.append((x, ids.to(self.routing_dtypes[0]), weights.to(self.routing_dtypes[1]), out))
        return calls

    @functools.cached_property
    def _quantized_operands(self) -> dict[int, Tensor]:
        spec = self.spec
        assert spec.format
        indices = [view.operand for each in (spec.up, spec.down) for view in (each.weight, *each.scaling)]
        return dict(zip(indices, random_packed(spec, spec.format, self.device).values(), strict=True))

    def _random_operand(self, index: int) -> list[Tensor]:
        spec, operand = self.spec, self.spec.operands[index]
        depth = spec.inner if index == spec.down.weight.operand else spec.hidden
        if spec.format and (tensor := self._quantized_operands.get(index)) is not None:
            return [tensor.to(operand.dtype)]
        tensors = []
        for _ in range(spec.experts if operand.per_expert else 1):
            tensor = torch.empty_strided(operand.shape, operand.strides, dtype=operand.dtype, device=self.device)
            tensors.append(tensor.normal_(std=depth**-0.5))
        return tensors


def _microseconds(run: Callable[[], None], device: torch.device) -> float:
    """Return how long a function takes in microseconds: on a GPU, the median over replays of its CUDA graph."""
    if device.type != "cuda":
        began = time.perf_counter()
        run()
        return (time.perf_counter() - began) * 1e6
    graph, samples = torch.cuda.CUDAGraph(), list[float]()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    with torch.cuda.graph(graph):
        run()
    while len(samples) < 5 or sum(samples) < 10_000:
        graph.replay()  # keeps the GPU busy while the timed replay is launched
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end) * 1e3)
    return statistics.median(samples)
