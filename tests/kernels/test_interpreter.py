"""Runs interpreted_kernels.py in processes of their own: Triton picks its interpreter as it is imported."""

from pathlib import Path

import pytest

from tests.support.forks import run_interpreted

PARTS = 6


@pytest.mark.parametrize("part", range(PARTS))
def test_kernels_in_the_interpreter(part):
    file = Path(__file__).with_name("interpreted_kernels.py")
    run_interpreted("-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", f"--part={part}/{PARTS}", file)
