import os
import tempfile

import pytest
import torch

os.environ.setdefault("MOE_COMPILER_CACHE", os.path.join(tempfile.gettempdir(), "moe-compiler-tests"))
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
