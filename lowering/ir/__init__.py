"""The IR that the analysis hands to a back end: block specs, matmuls, weight formats, activations and routers."""
