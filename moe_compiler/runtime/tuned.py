"""Store and look up the tiles that `moe-compiler tune` found.

The cache folder has one file for each GPU model, Triton version, spec and token bucket.
"""

from __future__ import annotations

import dataclasses
import hashlib
import json
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ..lowering.ir.block import BlockSpec
from ..lowering.schedule.choose import Grouped, Schedule
from ..lowering.schedule.legal import is_legal
from ..lowering.schedule.loops import TILES
from ..lowering.schedule.target import Target
from ..lowering.schedule.tiles import Strip
from ..migrations import TUNING_RESULT
from . import cache


def _key(spec: BlockSpec, device: torch.device, default: Schedule) -> dict[str, Any]:
    """Return the dict that identifies a tuning result: the GPU, Triton version, spec, token count and kernel form.

    Its hash names the result's file.
    """
    import triton

    # Tiles tuned for another main loop do not suit the dequantising loop with A and B swapped, so it has its own key.
    loop = {"loop": "widening"} if isinstance(default, Grouped) and default.up.swap_ab else {}
    return loop | {
        "card": torch.cuda.get_device_name(device) if device.type == "cuda" else "interpreter",
        "triton": triton.__version__,
        "spec": json.loads(spec.text),
        "max_tokens": default.max_tokens,
        "form": type(default).__name__,
    }


def _path(key: dict[str, Any]) -> Path:
    """Return the file for a key. It is named as in format 1, so that one look finds a result of any format."""
    digest = hashlib.sha256(json.dumps(key | {"format_version": 1}, sort_keys=True).encode()).hexdigest()[:24]
    return cache.cache_directory() / "tuned" / f"{digest}.json"


def store(spec: BlockSpec, device: torch.device, winner: Schedule) -> Path:
    """Write the tiles of the fastest schedule to the cache folder, and return the file's path."""
    key = _key(spec, device, winner)
    tiles = {"up": dataclasses.asdict(winner.up), "down": dataclasses.asdict(winner.down)}
    entry = {"format_version": TUNING_RESULT.version} | key | tiles
    return cache.write(_path(key), json.dumps(entry, indent=2) + "\n")


def lookup(spec: BlockSpec, device: torch.device, target: Target, default: Schedule) -> Schedule:
    """Return the `default` schedule with its tuned tiles, or unchanged if none are stored.

    A file that cannot be read, or whose tiles do not fit, is ignored with a warning.
    """
    path = _path(key := _key(spec, device, default))
    try:
        entry = json.loads(path.read_bytes()) | {"in_8_bits": isinstance(default, Grouped) and default.in_8_bits}
        entry = TUNING_RESULT.upgrade(entry["format_version"], entry)
        if {name: entry[name] for name in key} != key:
            raise ValueError("it was written for something else")
        found = replace(default, up=_tile(default, **entry["up"]), down=_tile(default, **entry["down"]))
        if is_legal(spec, target, found):
            return found
        raise ValueError("its tiles do not fit these weights on this GPU")
    except (FileNotFoundError, NotADirectoryError):
        return default
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        warnings.warn(f"moe-compiler ignores the tuning result {path}: {error}", stacklevel=2)
        return default


def _tile(schedule: Schedule, /, **fields: Any) -> Any:
    """Build a tile of the kind that a schedule takes, from its stored fields."""
    return TILES[fields.pop("loop")](**fields) if isinstance(schedule, Grouped) else Strip(**fields)
