"""Find the Mixture-of-Experts blocks in a PyTorch model, and rewrite them onto generated Triton kernels."""

from .api import NotFusedError, explain, lower, restore, rewrite
from .functional import fused_experts
from .offline.dump import dump

__all__ = ["NotFusedError", "dump", "explain", "fused_experts", "lower", "restore", "rewrite"]
