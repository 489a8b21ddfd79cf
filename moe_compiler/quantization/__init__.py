"""Quantised experts: the formats, the CPU's packed matmuls, and `quantize`."""
