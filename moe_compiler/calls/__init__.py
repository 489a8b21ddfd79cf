"""Holds the call-time state of rewritten blocks, and makes new plans as their calls change."""
