"""Works out how much memory offloaded experts need, how much there is, and how many slots the cache gets."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch

from .layout import Layout
from .streaming import BUFFERS

# A cache of the default size leaves this share of the GPU's memory, or at most these bytes, to the activations and the
# attention's cache. GPT-OSS's eager attention alone takes 9 GB for a prompt of 4,096 tokens.
MARGIN, MAX_MARGIN = 0.4, 12 * 2**30
MAX_SLOTS = 2**16  # in one pool; one program must hold a score for each

# A container's limit, and the statistic of what counts against it and cannot be reclaimed: cgroup v2, and v1.
_CGROUPS = [("memory.max", "memory.stat", "anon"), ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss")]


def host_bytes(layouts: Sequence[Layout]) -> int:
    """Return the host memory that these layers' experts take."""
    return sum(layout.size for layout in layouts)


def buffer_bytes(layouts: Sequence[Layout]) -> int:
    """Return the device memory of the buffers through which whole layers stream."""
    return min(BUFFERS, len(layouts)) * max(layout.size for layout in layouts)


def least_cache_bytes(layouts: Sequence[Layout]) -> int:
    """Return the size of the smallest cache: for each kind of layer, the experts that one token chooses in it."""
    return sum(_least_slots(layout) * layout.slot_size for layout in set(layouts))


def slots_for(layouts: Sequence[Layout], cache_bytes: int) -> dict[Layout, int]:
    """Share a cache out among the kinds of layer, in proportion to their bytes, and return each one's slots."""
    most = {layout: min(count * layout.experts, MAX_SLOTS) for layout, count in Counter(layouts).items()}
    spare = max(cache_bytes - least_cache_bytes(layouts), 0)
    wanted = sum((slots - _least_slots(layout)) * layout.slot_size for layout, slots in most.items())
    return {
        layout: _least_slots(layout) + (slots - _least_slots(layout)) * min(spare, wanted) // max(wanted, 1)
        for layout, slots in most.items()
    }


def _least_slots(layout: Layout) -> int:
    return min(layout.top_k, layout.experts)


def default_cache_bytes(layouts: Sequence[Layout], device: torch.device) -> int:
    """Return the size of a cache that takes the device's free memory, less the buffers and the margin.

    In Triton's interpreter, where the device is the CPU, it is a quarter of the experts.
    """
    if device.type != "cuda":
        return host_bytes(layouts) // 4
    free, total = gpu_memory(device)
    return free - buffer_bytes(layouts) - min(int(MARGIN * total), MAX_MARGIN)


def gpu_memory(device: torch.device) -> tuple[int, int]:
    """Return the bytes of a GPU that this process can still allocate, and the most that it may use in all."""
    with torch.cuda.device(device):
        torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return max(min(free, allowed - torch.cuda.memory_reserved(device)), 0), allowed


def available_host_bytes() -> int | None:
    """Return the host memory that this process can still take, within its container's limit, or None if unknown."""
    bounds = []
    with suppress(OSError, KeyError):
        bounds.append(1024 * _statistics(Path("/proc/meminfo"))["MemAvailable:"])
    for limit, statistics, used in _CGROUPS:
        with suppress(OSError, KeyError, ValueError):  # with no limit, the file says "max"
            root = Path("/sys/fs/cgroup")
            bounds.append(int((root / limit).read_text()) - _statistics(root / statistics)[used])
    return min(bounds, default=None)


def _statistics(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}
