"""Find the Mixture-of-Experts blocks in a PyTorch model, and rewrite them onto generated Triton kernels."""

from .api import NotFusedError, explain, lower, restore, rewrite
from .functional import fused_experts
from .offline.dump import dump
from .offloading.api import offload
from .parallel.api import expert_load, parallelize
from .parallel.placement import balance
from .permutation import grouped_gemm, permute, unpermute
from .pretrained import from_pretrained
from .quantization.api import quantize
from .status import status

__version__ = "0.2.0"  # pyproject.toml reads this literal without importing the package

__all__ = [
    "NotFusedError",
    "balance",
    "dump",
    "expert_load",
    "explain",
    "from_pretrained",
    "fused_experts",
    "grouped_gemm",
    "lower",
    "offload",
    "parallelize",
    "permute",
    "quantize",
    "restore",
    "rewrite",
    "status",
    "unpermute",
]
