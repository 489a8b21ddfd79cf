"""Time a function on the GPU."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
from torch import Tensor

Calls = Sequence[tuple[Any, ...]]
CYCLE_MS = 1000  # at its power limit, the card slows by up to a fifth once in every second
SWITCH_MS = 100  # it takes so long to find the clock for other work


def median_us(sample: Callable[[], float], seconds: float) -> float:
    """Median of at least three samples taken over `seconds`, after one that is dropped."""
    sample()
    samples, deadline = [], time.perf_counter() + seconds
    while len(samples) < 3 or time.perf_counter() < deadline:
        samples.append(sample())
    return statistics.median(samples)


def wall_us(fn: Callable[..., Any], calls: Calls, seconds: float = 0.15) -> float:
    def sample() -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for args in calls:
            fn(*args)
        torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e6 / len(calls)

    return median_us(sample, seconds)


def capture(fn: Callable[..., Tensor], calls: Calls) -> tuple[torch.cuda.CUDAGraph, Tensor]:
    """One graph of all `calls`, and where a replay leaves the result of the last."""
    fn(*calls[0])
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    if torch.cuda.mem_get_info()[0] < 2**35:  # a capture cannot take memory back from the allocator
        torch.cuda.empty_cache()
    with torch.cuda.stream(stream):  # `torch.cuda.graph` would collect garbage, which takes longer than this
        graph.capture_begin()
        for args in calls:
            out = fn(*args)
        graph.capture_end()
    return graph, out


def replay_us(graph: torch.cuda.CUDAGraph, seconds: float) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

    def sample() -> float:
        graph.replay()  # keeps the device busy while the timed replay is launched
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e3

    return median_us(sample, seconds)


def graph_us(fn: Callable[..., Tensor], calls: Calls, seconds: float = 0.15) -> float:
    return replay_us(capture(fn, calls)[0], seconds) / len(calls)


def sustained_us(graphs: Sequence[torch.cuda.CUDAGraph]) -> list[float]:
    """For work that holds the card at its power limit. Each graph runs alone for one whole cycle, with no rests."""

    def turn(graph: torch.cuda.CUDAGraph, count: int) -> Callable[[], float]:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        for _ in range(count):
            graph.replay()
        end.record()
        return lambda: (end.synchronize(), start.elapsed_time(end) / count)[1]

    guesses, turns = [turn(graph, 1)() for graph in graphs], []
    turn(graphs[0], math.ceil(CYCLE_MS / guesses[0]))
    for graph, guess in zip(graphs, guesses, strict=True):
        switch = turn(graph, math.ceil(SWITCH_MS / guess))
        graph.replay()  # keeps the device busy while the host reads that time
        turns.append(turn(graph, math.ceil(CYCLE_MS / switch())))
    return [1e3 * milliseconds() for milliseconds in turns]


def queued_us(fn: Callable[..., Any], calls: Calls, seconds: float = 0.15) -> float:
    """Device time without a graph: the host queues every call while the device spins."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

    def sample() -> float:
        torch.cuda._sleep(50_000_000)
        start.record()
        for args in calls:
            fn(*args)
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e3 / len(calls)

    return median_us(sample, seconds)


def peak_mib(fn: Callable[..., Any], args: tuple[Any, ...]) -> float:
    """Above what was allocated before; the results count."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    fn(*args)
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def environment() -> str:
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}"
