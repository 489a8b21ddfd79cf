"""Wraps other projects' 4-bit and fp8 MoE kernels, each as a function from bf16 weights to a callable layer.

`fetch_quantized_peers.sh` unpacks the kernels, and `benchmarks.quantized_layers` times them. Each builder quantises
the weights that it is given, and leaves them unchanged.
"""
