"""Print a scheduled `Program` as a Python file of Triton kernels.

The scheduler has chosen the tiles and the loops already. This package needs neither a GPU nor Triton.
"""

from moe_compiler.codegen.module import generate

__all__ = ["generate"]
