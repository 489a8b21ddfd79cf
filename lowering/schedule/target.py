"""Describes the properties of a GPU that schedules depend on."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

TMA_ALIGNMENT = 16  # bytes

# The kind of tensor core, which decides where a matmul's operands lie:
# - "mma", which also stands for AMD's GPUs: in registers.
# - "wgmma", on Hopper: in shared memory, but the left operand may be in registers.
# - "tcgen05", on Blackwell's larger GPUs: in shared memory, with the accumulator in tensor memory.
TensorCores = Literal["mma", "wgmma", "tcgen05"]


@dataclass(frozen=True)
class Peaks:
    """One GPU's peak rates from its data sheet, for the roofline in a dump. They are dense, accumulating in fp32."""

    gpu: str
    tflops_16_bit: float
    tflops_fp32: float
    terabytes_per_second: float


@dataclass(frozen=True)
class Target:
    """A GPU architecture to generate kernels for, with its resources and features."""

    name: str
    shared_memory: int  # bytes that one program may use
    multiprocessors: int
    tensor_cores: TensorCores = "mma"
    tma: bool = False  # the tensor memory accelerator
    dependent_launch: bool = False  # a kernel may start while the one before it drains
    tf32: bool = True
    fp8: bool = False  # has e4m3 conversions and matmuls
    peaks: Peaks | None = None
    # Triton spreads a load's threads along the contiguous axis, and then along the others: from the last one backwards,
    # or before Triton 3.7 from the first one on.
    spreads_backwards: bool = True
    # Triton 3.9 puts a fence before a Hopper matmul whose rows were gathered, which makes TMA pay sooner. 3.6 does not.
    fences_matmuls: bool = True
    # This release of Triton compiles our Gluon, whose names change between releases. The interpreter cannot run it.
    has_gluon: bool = True

    @property
    def is_nvidia(self) -> bool:
        return self.name.startswith("sm_")

    @property
    def specializes_warps(self) -> bool:
        """Whether a matmul can give loading and multiplying to different warps, which is written for Hopper."""
        return self.tensor_cores == "wgmma" and self.has_gluon

    @property
    def dequantizes_8_bits(self) -> bool:
        """Whether a matmul can dequantise 8-bit weights in registers, which takes PTX and a left operand there."""
        return self.tensor_cores == "wgmma" or (self.is_nvidia and self.tensor_cores == "mma")


def target_for(name: str, shared_memory: int, multiprocessors: int, peaks: Peaks | None = None) -> Target:
    """Build a `Target` with the features of the named architecture, such as NVIDIA's `sm_90` or AMD's `gfx942`."""
    if not name.startswith("sm_"):
        return Target(name, shared_memory, multiprocessors, tf32=False, fp8=name == "gfx950", peaks=peaks)
    capability = int(name.removeprefix("sm_"))
    cores: dict[int, TensorCores] = {9: "wgmma", 10: "tcgen05", 11: "tcgen05"}
    return Target(
        name,
        shared_memory,
        multiprocessors,
        tensor_cores=cores.get(capability // 10, "mma"),
        tma=capability >= 90,
        dependent_launch=capability >= 90,
        fp8=capability >= 89,
        peaks=peaks,
    )


TARGETS = {
    target.name: target
    for target in [
        target_for("sm_80", 166912, 108, Peaks("A100 80GB SXM", 312, 19.5, 2.04)),
        target_for("sm_86", 101376, 82, Peaks("RTX 3090", 71, 35.6, 0.94)),
        target_for("sm_89", 101376, 128, Peaks("RTX 4090", 165, 82.6, 1.01)),
        target_for("sm_90", 232448, 132, Peaks("H100 SXM", 989, 67, 3.35)),
        target_for("sm_100", 232448, 148, Peaks("B200", 2250, 75, 7.7)),
        target_for("sm_120", 101376, 170, Peaks("RTX 5090", 210, 105, 1.79)),
        target_for("gfx942", 65536, 304, Peaks("MI300X", 1307, 163, 5.3)),
        target_for("gfx950", 163840, 256, Peaks("MI355X", 2517, 157, 8.0)),
    ]
}

# The target for Triton's interpreter gets the H100's kernels, less the inline assembly. It has few multiprocessors, so
# that persistent kernels loop even in small tests.
INTERPRETER = Target("interpreter", 232448, 3, "wgmma", tma=True, tf32=False, fp8=True, has_gluon=False)
