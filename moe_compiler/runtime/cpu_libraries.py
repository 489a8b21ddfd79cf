"""Compiles generated C++ into shared libraries in the cache, and loads them.

The compiler is the one that torch.compile uses: `$CXX`, or else `g++`, or `clang++` on macOS. A library's name is a hash
of its source, its flags and the platform. The flags name each instruction set and never say `native`, so machines with
different CPUs can share a cache.
"""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import torch

from ..codegen.cpu import FLAGS
from ..lowering.schedule.cpu import INSTRUCTION_SETS, InstructionSet
from . import cache

_REMEDY = "Install g++ or clang++ (on macOS, `xcode-select --install`), or set CXX to one"


class BuildError(Exception):
    """Says why C++ kernels cannot be built or run here."""


@functools.cache
def instruction_set() -> InstructionSet:
    """Return the best instruction set of this CPU. Like torch, it goes no higher than `ATEN_CPU_CAPABILITY`."""
    has, level = torch.cpu.get_capabilities().get, torch.backends.cpu.get_cpu_capability()
    if level == "AVX512":
        name = "avx512" if not has("avx512_vnni") else "avx512_bf16" if has("avx512_bf16") else "avx512_vnni"
    elif level == "AVX2" and has("f16c"):
        name = "avx2_vnni" if has("avx_vnni") and not has("avx512_f") else "avx2"
    else:
        name = "neon" if has("neon") and has("dot") else "plain"
    return INSTRUCTION_SETS[name]


@functools.cache
def thread_starter() -> int:
    """Return the address of `GOMP_parallel` in the OpenMP library that torch uses. GNU's, LLVM's and Intel's have it."""
    try:
        address = ctypes.cast(ctypes.CDLL(torch._C.__file__).GOMP_parallel, ctypes.c_void_p).value
    except (AttributeError, OSError):
        address = None
    if not address:
        raise BuildError("this build of torch has no OpenMP threads that the kernels can run on")
    return address


def load(source: str, stem: str, instructions: InstructionSet) -> ctypes.CDLL:
    """Return the library for generated source, compiling it unless the cache has it. Raises `BuildError`."""
    if sys.platform == "win32":
        raise BuildError("there are no C++ kernels for Windows")
    compiler = os.environ.get("CXX") or ("clang++" if sys.platform == "darwin" else "g++")
    try:
        words = [compiler] if os.path.exists(compiler) else shlex.split(compiler)
    except ValueError as error:
        raise BuildError(f"CXX is no command ({error}). {_REMEDY}") from None
    command = (*words, "-shared", "-fPIC", "-fvisibility=hidden", *FLAGS, *instructions.flags)
    key = repr((source, command, sys.platform, platform.machine(), platform.libc_ver()))
    name = f"{stem}_{instructions.name}_{hashlib.sha256(key.encode()).hexdigest()[:16]}"
    try:
        return cache.in_cache(lambda folder: _load_or_build(folder / name, source, command))
    except OSError as error:
        raise BuildError(f"the compiled kernels cannot be stored or loaded ({error})") from None


def _load_or_build(stem: Path, source: str, command: tuple[str, ...]) -> ctypes.CDLL:
    """Load a library, after building it if it is missing or damaged. Of racing processes, each sees a whole file."""
    path = stem.absolute().with_suffix(".so")
    with suppress(OSError):
        if _is_whole(path.read_bytes()):
            return ctypes.CDLL(str(path))
    source_path = cache.write(path.with_suffix(".cpp"), source)
    with tempfile.TemporaryDirectory(dir=path.parent) as aside:
        draft = Path(aside, path.name)
        _compile([*command, str(source_path), "-o", str(draft)])
        content = draft.read_bytes()
        if sys.platform != "darwin":
            draft.write_bytes(content + hashlib.sha256(content).digest())
        draft.replace(path)
    return ctypes.CDLL(str(path))


def _is_whole(content: bytes) -> bool:
    """Tell whether a library ends in its own hash. Loading one that was cut short would crash the process.

    On macOS nothing may be appended to a library, and the loader checks it instead.
    """
    return sys.platform == "darwin" or content[-32:] == hashlib.sha256(content[:-32]).digest()


def _compile(command: list[str]) -> None:
    try:
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise BuildError(f"the C++ compiler {command[0]} cannot be run ({error.strerror}). {_REMEDY}") from None
    if result.returncode:
        lines = result.stderr.splitlines() or [f"status {result.returncode}"]
        cause = next((line for line in lines if "error" in line.lower()), lines[-1])
        raise BuildError(f"the C++ compiler {command[0]} failed ({cause.strip()}). {_REMEDY}")
