"""Replaces the checkpoint in a folder whole or not at all."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_QUANTISERS_CONFIGS = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")


@contextmanager
def staged(folder: Path, variant: str | None) -> Iterator[Path]:
    """Yield an empty folder to write a checkpoint in. When the `with` block ends, move its files into `folder`.

    The files of an earlier checkpoint of this `variant` are then removed. After any exception, Ctrl-C included,
    `folder` is as it was.
    """
    created = [each for each in (folder, *folder.parents) if not each.exists()]
    scratch = None
    try:
        folder.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=".saving-", dir=folder))  # on the same file system, so moves are renames
        (new := scratch / "new").mkdir()
        (old := scratch / "old").mkdir()
        yield new
        _swap(folder, new, old, variant)
    except BaseException:
        if scratch and not any(scratch.glob("old/*")):  # if old files could not be put back, they are kept here
            shutil.rmtree(scratch, ignore_errors=True)
        for each in created:
            with suppress(OSError):
                each.rmdir()
        raise
    shutil.rmtree(scratch, ignore_errors=True)


def _swap(folder: Path, new: Path, old: Path, variant: str | None) -> None:
    """Move the files that are outdated from `folder` to `old`, and those in `new` to `folder`. Undo both on failure.

    The config leaves first and arrives last, so that a killed process leaves no config beside the wrong weights.
    """
    if not (names := sorted(os.listdir(new), key=lambda name: name == "config.json")):
        return  # this process is not the one that writes
    earlier = [name for name in os.listdir(folder) if name in names or _is_outdated(name, variant)]
    try:
        for name in sorted(earlier, key=lambda name: name != "config.json"):
            if (folder / name).is_dir():
                raise IsADirectoryError(f"{folder / name} is a folder, and a checkpoint has a file of that name")
            os.replace(folder / name, old / name)
        for name in names:
            os.replace(new / name, folder / name)
    except BaseException:
        for name in set(names) - set(os.listdir(new)):
            os.remove(folder / name)
        for name in os.listdir(old):
            os.replace(old / name, folder / name)
        raise


def _is_outdated(name: str, variant: str | None) -> bool:
    """Tell whether a file holds or describes the weights that a new checkpoint of this variant replaces."""
    infix = re.escape(f".{variant}") if variant else ""
    weights = rf"model{infix}(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index{infix}\.json"
    return bool(re.fullmatch(weights, name)) or (not variant and name in _QUANTISERS_CONFIGS)
