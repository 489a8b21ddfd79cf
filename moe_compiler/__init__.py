from .functional import fused_experts

__all__ = ["fused_experts"]
