"""diffusers' group offloading with a stream, which prefetches each layer's weights while the one before it runs."""

import copy

import pytest
import torch

import moe_compiler
from tests.end_to_end.test_diffusers import HIDREAM, diffusers, hooks
from tests.support.helpers import assert_fused_and_same

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize(
    "options", [{"offload_type": "leaf_level"}, {"offload_type": "block_level", "num_blocks_per_group": 1}], ids=str
)
def test_hidream_stays_fused_while_a_stream_prefetches_its_weights(options):
    model = diffusers.HiDreamImageTransformer2DModel(**HIDREAM).eval()
    original = copy.deepcopy(model).cuda()
    hooks.apply_group_offloading(model, torch.device("cuda"), use_stream=True, **options)
    moe_compiler.rewrite(model, strict=True)
    for _ in range(3):  # the first call records the order in which to prefetch
        shapes = [(2, 4, 8, 8), (2,), (2, 5, 16), (2, 2, 5, 24), (2, 20)]
        assert_fused_and_same(model, original, *(torch.rand(each).cuda() for each in shapes), return_dict=False)
