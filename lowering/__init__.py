"""The compiler's front end, which finds expert loops in PyTorch code and plans their replacement by fused ops.

Its stages are capture, detect, lift, verify, replace and schedule.
"""
