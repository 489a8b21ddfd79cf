"""A fused router chooses the experts that torch's own top-k does, also among equal scores."""

import pytest
import torch

from tests.corpus.idioms import WhereIndexAdd
from tests.support.helpers import assert_fused_and_same, rewritten

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize(("experts", "top_k"), [(8, 1), (8, 2), (64, 6), (128, 8)])
def test_equal_scores_choose_the_same_experts(experts, top_k):
    block = WhereIndexAdd(32, 16, experts, top_k).cuda().eval()
    with torch.no_grad():
        block.router.weight.copy_(block.router.weight[torch.randint(3, (experts,))])  # three scores for each token
    module, original = rewritten(block)
    for tokens in (1, 16, 700, 9000):
        x = torch.randint(-1, 2, (1, tokens, 32), device="cuda").float()
        assert_fused_and_same(module, original, x, tolerance=1e-3)
