"""Compile Marlin's int4 and fp4 kernels for sm_90, and put them into vLLM's library in place of their PTX.

vLLM 0.35 ships Marlin only as sm_80 machine code and as PTX 9.2, which a CUDA 13.0 driver is too old to compile.
`fetch_quantized_peers.sh` runs this file in an empty folder, with cuobjdump, ptxas and fatbinary on the PATH.
"""

from __future__ import annotations

import re
import struct
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

BF16, INT4, FP4 = 1125899906909960, 1125899907892224, 562949953487106  # vLLM's ScalarType ids
FATBIN_MAGIC, PTX_KIND = rb"\x50\xed\x55\xba\x01\x00\x10\x00", 1


def fatbins_with_ptx(library: bytes) -> Iterator[tuple[int, int]]:
    """Yield the start and the size of each fat binary that holds PTX, in the order in which cuobjdump numbers them."""
    for found in re.finditer(FATBIN_MAGIC, library):
        at = found.start() + 16
        end, kinds = at + struct.unpack_from("<Q", library, at - 8)[0], []
        while at < end:
            kind, _, header, size = struct.unpack_from("<HHIQ", library, at)
            kinds.append(kind)
            at += header + size
        if PTX_KIND in kinds:
            yield found.start(), end - found.start()


def compiled(ptx: str) -> bytes:
    """Compile PTX for sm_90, and return it as a fat binary."""
    Path("k.ptx").write_text(re.sub(r"(?m)^\.version .*", ".version 9.0", ptx))
    subprocess.run(["ptxas", "-arch=sm_90", "k.ptx", "-o", "k.cubin"], check=True)
    options = ["-64", "--compress-all", "--compress-mode=size", "--image3=kind=elf,sm=90,file=k.cubin"]
    subprocess.run(["fatbinary", "--create=k.fatbin", *options], check=True)
    return Path("k.fatbin").read_bytes()


def main(path: Path) -> None:
    subprocess.run(["cuobjdump", "-xptx", "all", path], check=True, stdout=subprocess.DEVNULL)
    library = bytearray(path.read_bytes())
    places = list(fatbins_with_ptx(bytes(library)))
    assert len(places) == len(list(Path().glob("ops.*.ptx")))
    for number, (start, size) in enumerate(places, 1):
        ptx = Path(f"ops.{number}.sm_80.ptx").read_text()
        if "MarlinIL" in ptx and not any(f"MarlinILl{BF16}ELl{weights}E" in ptx for weights in (INT4, FP4)):
            continue
        if len(new := compiled(ptx)) > size:  # only the file of two placeholder kernels, which are never launched
            assert "MarlinIL" not in ptx
            continue
        library[start : start + size] = new.ljust(size, b"\0")
        print(f"{ptx.count('.entry')} kernels compiled for sm_90", flush=True)
    path.write_bytes(library)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
