"""Find the Mixture-of-Experts blocks in a PyTorch model, and rewrite them onto generated Triton kernels."""

from .api import NotFusedError, explain, lower, restore, rewrite
from .functional import fused_experts
from .offline.dump import dump
from .permutation import grouped_gemm, permute, unpermute

__all__ = [
    "NotFusedError",
    "dump",
    "explain",
    "fused_experts",
    "grouped_gemm",
    "lower",
    "permute",
    "restore",
    "rewrite",
    "unpermute",
]
