"""Find out which release of Triton is installed, without importing Triton before it is needed."""

from __future__ import annotations

# Later releases are not trusted to have the same C launcher, which is private, or Gluon, which is experimental.
NEWEST_KNOWN_TRITON = (3, 9)


def triton_release() -> tuple[int, ...]:
    """Return the installed Triton's major and minor version."""
    import triton

    return tuple(map(int, triton.__version__.split(".")[:2]))
