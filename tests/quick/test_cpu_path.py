"""The path on PyTorch's own ops, which such small blocks take, passes the checks that the kernels do."""

import pytest
import torch

from tests.checks import *  # noqa: F403
from tests.support.cases import Case, Layer


@pytest.fixture
def device():
    return "cpu"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_other_dtypes(dtype):
    layer = Layer(Case(dtype=dtype, bias=True))
    layer.check(*layer.inputs(33))
