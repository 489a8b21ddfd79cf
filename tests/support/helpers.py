import copy
import gc
import warnings
import weakref
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import moe_compiler


class FusedCalls(TorchDispatchMode):
    """Counts the calls of our op, so that a test cannot pass on the original forward."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        ours = torch.ops.moe_compiler
        self.count += op in (ours.experts.default, ours.down.default, ours.combine.default)
        return op(*args, **(kwargs or {}))


@contextmanager
def no_fallback():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "moe-compiler")
        yield


@contextmanager
def never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def rewritten(module, example_inputs=None):
    """The module, with every block fused, and an untouched copy."""
    original = copy.deepcopy(module)
    moe_compiler.rewrite(module, example_inputs, strict=True)
    return module, original


@torch.no_grad()
def assert_same(module, original, *args, tolerance=2e-5, **kwargs):
    torch.manual_seed(1)
    got = module(*copy.deepcopy(args), **kwargs)
    torch.manual_seed(1)
    want = original(*copy.deepcopy(args), **kwargs)
    got, want = (getattr(out, "logits", out) for out in (got, want))
    first = tree_leaves(want)[0]
    size = first.abs().max().item() if first.numel() else 0
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance * size)


@torch.no_grad()
def fused_calls(module, *args, **kwargs):
    with FusedCalls() as calls:
        module(*copy.deepcopy(args), **kwargs)
    return calls.count


def assert_fused_and_same(module, original, *args, **kwargs):
    with no_fallback():
        assert_same(module, original, *args, **kwargs)
        kwargs.pop("tolerance", None)
        assert fused_calls(module, *args, **kwargs) > 0


def assert_call_holds_no_tensor(module, x):
    """Trainers often switch the garbage collector off. A caller's tensors must still be freed when it returns."""

    def caller():
        own = x.clone()
        module(own)
        return weakref.ref(own)

    gc.disable()
    try:
        assert caller()() is None
    finally:
        gc.enable()


def gradients(module, *args, **kwargs):
    """Of a random projection of all results, by each floating argument and parameter. One that is unused has zeros."""
    torch.manual_seed(1)
    args = [arg.detach().requires_grad_() if torch.is_tensor(arg) and arg.is_floating_point() else arg for arg in args]
    leaves = {f"argument {n}": arg for n, arg in enumerate(args) if getattr(arg, "requires_grad", False)}
    leaves |= {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}
    out = module(*[arg.clone() if torch.is_tensor(arg) else arg for arg in args], **kwargs)
    results = [result for result in tree_leaves(getattr(out, "logits", out)) if getattr(result, "requires_grad", False)]
    loss = sum((result * torch.randn(result.shape).to(result)).sum() for result in results)
    return dict(zip(leaves, torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True), strict=True))


def assert_close_gradients(got, want, tolerance=1e-4):
    assert got.keys() == want.keys()
    floor = 1e-2 * max(gradient.abs().max().item() for gradient in want.values())  # some are zero but for rounding
    for name in want:
        size = max(want[name].abs().max().item(), floor)
        assert (got[name] - want[name]).abs().max() <= tolerance * size and got[name].dtype == want[name].dtype, name


def assert_trains_fused_and_same(module, original, *args, tolerance=1e-4, **kwargs):
    with no_fallback(), FusedCalls() as calls:
        got = gradients(module, *args, **kwargs)
    assert calls.count > 0
    assert_close_gradients(got, gradients(original, *args, **kwargs), tolerance)
