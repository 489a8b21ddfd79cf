"""The C++ kernels pass the checks that the Triton kernels do. Float training has none, so its checks are left out."""

import pytest

from moe_compiler.runtime import cpu_libraries
from tests.checks.forward import *  # noqa: F403
from tests.checks.low_rank import (  # noqa: F401
    test_lora_on_quantised_weights_in_inference,
    test_loras_dropout_on_quantised_weights_in_training,
)
from tests.checks.quantized import *  # noqa: F403
from tests.checks.repeats import *  # noqa: F403
from tests.checks.toy_format import *  # noqa: F403

_WITHOUT_KERNELS = ("test_no_tokens", "test_stacked_fp32_weights_that_train_are_converted_once_a_step")


@pytest.fixture
def device(request, kernel_calls, monkeypatch):
    """These checks compile over a hundred files, so they do not optimise them. test_instruction_sets.py does."""
    monkeypatch.setattr(cpu_libraries, "FLAGS", (*cpu_libraries.FLAGS, "-O0"))
    failures, skips = request.session.testsfailed, []
    monkeypatch.setattr(pytest, "skip", lambda reason, skip=pytest.skip: skips.append(reason) or skip(reason))
    yield "cpu"
    assert (
        kernel_calls or skips or request.session.testsfailed > failures or request.node.originalname in _WITHOUT_KERNELS
    )
