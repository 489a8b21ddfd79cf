"""Experts over several devices, on torch.distributed."""
