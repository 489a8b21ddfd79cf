"""Verifies a candidate expert loop, by tracing it again on routings that the compiler chooses (probes)."""
