"""What a schedule needs to know about a card."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    name: str
    shared_memory: int  # bytes that one program may use
    multiprocessors: int
    tma: bool = False  # Hopper's copy engine and warp-group matmuls
    dependent_launch: bool = False  # a kernel may start while the one before it drains
    tf32: bool = True


TARGETS = {
    target.name: target
    for target in [
        Target("sm_80", 166912, 108),
        Target("sm_86", 101376, 82),
        Target("sm_89", 101376, 128),
        Target("sm_90", 232448, 132, tma=True, dependent_launch=True),
        Target("sm_120", 101376, 170),
        Target("gfx942", 65536, 304, tf32=False),
    ]
}

# The H100's kernels, less the inline assembly. Few multiprocessors, so that small tests loop in persistent kernels.
INTERPRETER = Target("interpreter", 232448, 3, tma=True, tf32=False)
