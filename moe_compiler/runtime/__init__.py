"""Run the experts that a block's spec describes: with generated kernels, or with PyTorch's own ops."""
