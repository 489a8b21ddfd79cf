"""Checks that run on the CPU path, in Triton's interpreter and on the GPU. Whoever imports them supplies `device`."""

from tests.checks.backward import *  # noqa: F403
from tests.checks.forward import *  # noqa: F403
from tests.checks.low_rank import *  # noqa: F403
from tests.checks.one_choice import *  # noqa: F403
from tests.checks.one_choice_inference import *  # noqa: F403
from tests.checks.permutation import *  # noqa: F403
from tests.checks.quantized import *  # noqa: F403
from tests.checks.toy_format import *  # noqa: F403
