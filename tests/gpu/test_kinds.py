"""Dropped pairs, other ways to choose, other layouts, and chains of steps, on a real card."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.checks import kinds as checks
from tests.corpus import kinds, sized_forms
from tests.support.helpers import (
    assert_fused_and_same,
    assert_trains_fused_and_same,
    never_waiting,
    no_fallback,
    rewritten,
)

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("ignore:Synchronization debug mode"),
]


@pytest.mark.parametrize("name", checks.BLOCKS)
def test_block_is_right_and_never_waits(name):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        module, x = checks.check_block(name, "cuda", [(1, 1), (2, 150)])
    with no_fallback(), never_waiting():
        module(x.clone().requires_grad_()).sum().backward()
        with torch.no_grad():
            module(x)


@pytest.mark.parametrize("kind", sized_forms.KINDS)
def test_other_form_is_right_and_never_waits(kind):
    module = kind(256, 512, 8, 2).cuda()
    module, original = rewritten(module, module.example(400))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for tokens in (1, 3000):
            assert_fused_and_same(module, original, *(inputs := module.example(tokens)), tolerance=1e-4)
        assert_trains_fused_and_same(module, original, *inputs, tolerance=1e-3)
    with no_fallback(), never_waiting(), torch.no_grad():
        module(*inputs)


def test_counts_of_sorted_rows_may_stay_on_the_cpu():
    module = sized_forms.SortedRows(256, 512, 8, 2).cuda()
    rows, counts = module.example(400)
    assert_fused_and_same(*rewritten(module, (rows, counts.cpu())), rows, counts.cpu(), tolerance=1e-4)


def test_convolutions_fuse_although_cudnn_rounds_to_tf32():
    module, original = rewritten(kinds.ConvolutionExperts().cuda().eval())
    assert_fused_and_same(module, original, torch.randn(2, 150, kinds.HIDDEN, device="cuda"), tolerance=5e-3)


@checks.QUEUES
def test_capacity(scope, by_slot, by_weight):
    checks.check_capacity("cuda", 3000, scope, by_slot, by_weight)


@torch.no_grad()
def test_one_hot_tensors_are_never_made():
    module, original = rewritten(kinds.OneHotPlaces().cuda().eval())
    x = torch.randn(2, 1000, kinds.HIDDEN, device="cuda")
    torch.testing.assert_close(module(x), original(x), rtol=1e-4, atol=1e-4)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with no_fallback(), never_waiting():
        module(x)
    assert torch.cuda.max_memory_allocated() - before < 2000 * 2000


def test_dropout_repeats_under_a_seed_and_is_fresh_in_each_replay():
    module, _ = rewritten(kinds.DropoutInExperts().cuda().bfloat16())
    x = torch.randn(2, 150, kinds.HIDDEN, device="cuda").bfloat16()

    def seeded(function):
        torch.manual_seed(0)
        out = function(leaf := x.clone().requires_grad_())
        return out.detach(), torch.autograd.grad(out.square().sum(), leaf)[0]

    with no_fallback():
        first = seeded(module)
        with never_waiting():
            again = seeded(module)
        recomputed = seeded(lambda rows: checkpoint(module, rows, use_reentrant=False))
    torch.testing.assert_close([again, recomputed], [first, first], rtol=0, atol=0)

    with torch.no_grad(), no_fallback():
        module(x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = module(x)
        replays = torch.stack([(graph.replay(), out.float())[1] for _ in range(200)])
        want = module.eval()(x).float()
    assert not torch.equal(replays[0], replays[1])
    assert (replays.mean(0) - want).norm() < 0.05 * want.norm()
