"""A minute's worth of mutants behave the same when they are rewritten, and many of them fuse."""

import pytest

from tests.fuzz.trial import try_seed

# The first four of each part have shown a fault, and the other four fuse. A change to the grammar gives the seeds other
# mutants; `python -m tests.fuzz --verbose` helps to choose again.
PARTS = [
    (9, 18, 33, 139, 1, 4, 12, 22),
    (43, 45, 83, 90, 14, 26, 27, 32),
    (16, 39, 63, 89, 47, 67, 73, 74),
    (38, 70, 129, 145, 82, 87, 107, 110),
]


@pytest.mark.parametrize("seeds", PARTS, ids=lambda seeds: f"from seed {seeds[0]}")
def test_mutants_keep_their_behaviour(seeds):
    verdicts = [try_seed(seed) for seed in seeds]
    report = "\n\n".join(str(verdict) for verdict in verdicts if verdict.differences)
    assert not report, report
    assert sum(verdict.is_fused for verdict in verdicts) >= len(seeds) / 3, [verdict.reason for verdict in verdicts]
