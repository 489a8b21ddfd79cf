"""Find the Mixture-of-Experts blocks in a PyTorch model, and rewrite them onto generated Triton kernels."""

from .api import NotFusedError, explain, restore, rewrite
from .functional import fused_experts

__all__ = ["NotFusedError", "explain", "fused_experts", "restore", "rewrite"]
