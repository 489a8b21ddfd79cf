"""Rewritten modules on a real card."""

import pytest
import torch
from torch import nn

from tests.corpus.idioms import InterleavedClamped, LoopOverHit, SortSplit
from tests.helpers import assert_fused_and_same, no_fallback, rewritten

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("block", [LoopOverHit, SortSplit])
@torch.no_grad()
def test_a_loop_that_waited_for_the_device_now_replays_in_a_graph(block):
    module, original = rewritten(block(64, 96).cuda().half().eval())
    x, graph = torch.randn(1, 4, 64, device="cuda").half(), torch.cuda.CUDAGraph()
    torch.cuda.set_sync_debug_mode("error")
    try:
        module(x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with no_fallback(), torch.cuda.graph(graph):
        out = module(x)
    for _ in range(3):
        x.normal_()
        graph.replay()
        torch.testing.assert_close(out, original(x), atol=1e-3, rtol=4e-3)


def test_rewritten_on_the_cpu_and_then_moved():
    module, original = rewritten(LoopOverHit().eval())
    x = torch.randn(2, 9, 32)
    assert_fused_and_same(module.cuda(), original.cuda(), x.cuda())
    assert_fused_and_same(module.cpu(), original.cpu(), x)


def test_layers_on_different_devices():
    devices = ["cpu", *(f"cuda:{index}" for index in range(min(torch.cuda.device_count(), 2)))]
    model, original = rewritten(nn.ModuleList(InterleavedClamped().to(device) for device in devices))
    for device, layer, twin in zip(devices, model, original, strict=True):
        assert_fused_and_same(layer, twin, torch.randn(2, 9, 32, device=device))


def test_a_branch_on_the_device_is_followed():
    class DoublesOnGpu(LoopOverHit):
        def mix(self, x, ids, weights):
            return super().mix(x, ids, weights.cpu().to(x.device) * (2 if x.is_cuda else 1))

    module, original = rewritten(DoublesOnGpu().eval())
    assert_fused_and_same(module.cuda(), original.cuda(), torch.randn(2, 9, 32, device="cuda"))


def test_float64_says_that_it_has_no_kernels():
    with pytest.warns(UserWarning, match="no kernels for float64"):
        module, original = rewritten(LoopOverHit().cuda().double().eval())
    assert_fused_and_same(module, original, torch.randn(2, 9, 32, device="cuda").double(), tolerance=1e-12)
