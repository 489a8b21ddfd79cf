"""This package runs the compiler's stages in order, for one function or for another tracer's FX graph."""
