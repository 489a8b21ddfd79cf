"""Keep generated source as ordinary files, named by their content, and import them."""

from __future__ import annotations

import atexit
import functools
import hashlib
import os
import shutil
import sys
import tempfile
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import TypeVar

Result = TypeVar("Result")


def cache_directory() -> Path:
    """Return the folder for generated files: `$MOE_COMPILER_CACHE`, or `moe-compiler` in the user's cache folder."""
    if chosen := os.environ.get("MOE_COMPILER_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "moe-compiler"


def in_cache(action: Callable[[Path], Result]) -> Result:
    """Return `action(folder)` for the cache folder. If that raises `OSError`, use a temporary one, with a warning."""
    try:
        return action(cache_directory())
    except OSError as error:
        return action(_temporary_directory(str(cache_directory()), error.strerror or "its libraries cannot be loaded"))


def load(source: str, stem: str) -> ModuleType:
    """Write generated source to the cache folder, and import it as a module whose name is `stem` and a hash."""
    name = f"{stem}_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    path = in_cache(lambda folder: write(folder / f"{name}.py", source))
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)  # Triton reads a kernel's source from its file
    exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    return module


def write(path: Path, text: str) -> Path:
    """Write a text file atomically, unless it has that content already, and return its path.

    The text goes to a temporary file, which is then renamed. So one of several racing processes wins, and no reader
    sees a partial file.
    """
    directory, content = path.parent, text.encode()
    with suppress(OSError):
        if path.read_bytes() == content:
            return path
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=directory) as aside:
        draft = Path(aside, path.name)
        draft.write_bytes(content)
        draft.replace(path)
    return path


@functools.cache
def _temporary_directory(unusable: str, cause: str) -> Path:
    warnings.warn(
        f"moe-compiler cannot write to its cache {unusable} ({cause}), and uses a temporary folder. "
        "Set MOE_COMPILER_CACHE to a writable one.",
        stacklevel=2,
    )
    directory = tempfile.mkdtemp(prefix="moe-compiler-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return Path(directory)
