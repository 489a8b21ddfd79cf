"""Forwards names that have moved to `lowering/peft.py`."""

from moe_compiler.lowering.peft import FACTORS, Adapters, active, dropout_of, factor_of, match, state_of

__all__ = ["FACTORS", "Adapters", "active", "dropout_of", "factor_of", "match", "state_of"]
