"""Runs experts whose weights lie in host memory: behind a cache for a few tokens, and a layer at a time for many."""
