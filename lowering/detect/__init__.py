"""This package finds the parts of a trace that may be an expert loop (regions), for the verifier to test."""
