"""Runs kernels on an emulated Arm CPU. Needs Debian's packages g++-aarch64-linux-gnu and qemu-user."""

import struct
import subprocess
from ctypes import c_char_p, c_void_p
from pathlib import Path

import torch

from moe_compiler.runtime import cpu_libraries, cpu_runner

COMPILER, EMULATOR = "aarch64-linux-gnu-g++", ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]


def build_caller(folder):
    subprocess.run([COMPILER, Path(__file__).with_name("call_library.cpp"), "-o", folder / "caller"], check=True)
    return folder / "caller"


def emulate(monkeypatch, caller, folder):
    """Have kernels cross-compiled, and run by `caller` in the emulator. Their tensors go there and back as files."""
    storages, data_ptr = {}, torch.Tensor.data_ptr

    def noted_address(tensor):
        storages[data_ptr(tensor)] = tensor.untyped_storage()
        return data_ptr(tensor)

    def call(library, name, types, addresses, *arguments):
        files = {}

        def word(kind, value):
            if kind is c_char_p:
                (path := folder / f"array_{len(files)}").write_bytes(value)
                files[path] = None
                return f"{path}+0"
            if kind is not c_void_p or not value:
                return str(int(value))
            storage = storages[value]
            files[path := folder / str(storage.data_ptr())] = torch.empty(0, dtype=torch.uint8).set_(storage).numpy()
            files[path].tofile(path)
            return f"{path}+{value - storage.data_ptr()}"

        table = "".join(f"{word(c_void_p, each)}," for (each,) in struct.iter_unpack("P", addresses))
        subprocess.run(
            [*EMULATOR, caller, library._loaded.path, name, table, *map(word, types[1:], arguments)], check=True
        )
        for path, memory in files.items():
            if memory is not None:
                memory[:] = memoryview(path.read_bytes())

    class Unloaded:
        def __init__(self, path):
            self.path = path

    cpu_libraries.thread_starter()  # which is cached, and needs the real `CDLL`
    monkeypatch.setenv("CXX", COMPILER)
    monkeypatch.setattr(cpu_libraries, "CDLL", Unloaded)
    monkeypatch.setattr(torch.Tensor, "data_ptr", noted_address)
    monkeypatch.setattr(cpu_runner.Library, "call", call)
