"""Printers for the pieces of Triton code that several kernels share."""
