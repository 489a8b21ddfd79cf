"""A spec and a schedule in, Triton source out. Decides nothing, and needs neither a GPU nor Triton."""

from .module import generate

__all__ = ["generate"]
