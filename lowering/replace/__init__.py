"""This package builds the FX graph that has one fused node in place of the expert loop."""
