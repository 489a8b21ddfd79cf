"""Importing this package registers `experts_implementation="moe_compiler"` with transformers."""

from ..checkpoints.names import check_transformers

check_transformers("moe_compiler.huggingface")

from . import implementation  # noqa: E402

implementation.register()
