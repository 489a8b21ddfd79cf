"""Moves a model's experts to host memory, and back. `runtime/offload/` runs them from there."""
