"""Defines the torch ops that fused graphs call, and their gradients."""
