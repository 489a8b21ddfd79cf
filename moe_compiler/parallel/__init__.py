"""Sharding a model's experts over several devices, with torch.distributed."""
