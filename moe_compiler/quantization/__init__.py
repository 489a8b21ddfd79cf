"""Quantising a model's experts: `quantize`, the weight container that it attaches, and conversions into its layout."""
