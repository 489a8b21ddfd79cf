"""Prints a spec's kernels as C++, for CPUs. docs/cpu.md describes them."""

from moe_compiler.codegen.cpu.files import FLAGS, generate_experts, generate_matmuls

__all__ = ["FLAGS", "generate_experts", "generate_matmuls"]
