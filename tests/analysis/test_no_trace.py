"""The analysis leaves torch's state alone, checks any weights alike, and keeps a checkpoint on one path."""

import copy
import gc
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from torch.utils.checkpoint import checkpoint

import moe_compiler
from moe_compiler.lowering.replace import effects
from tests.analysis.test_equivalence import WithFirstChoice
from tests.corpus.plain import Block, tokens
from tests.support.helpers import FusedCalls, assert_fused_and_same, rewritten

pytestmark = pytest.mark.filterwarnings("ignore:moe-compiler runs the original")


def thread_state():
    torch.autocast_increment_nesting()
    return {
        "grad": (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        "autocast": (
            torch.is_autocast_enabled("cpu"),
            torch.is_autocast_cache_enabled(),
            torch.autocast_decrement_nesting(),
        ),
        "function": (torch._C._is_torch_function_enabled(), torch._C._len_torch_function_stack()),
        "dispatch": (torch._C._len_torch_dispatch_stack(), is_in_torch_dispatch_mode()),
        "keys": (str(torch._C._dispatch_tls_local_include_set()), str(torch._C._dispatch_tls_local_exclude_set())),
        "hooks": torch._C._autograd._top_saved_tensors_default_hooks(True),
        "gc": gc.get_threshold(),
    }


def test_an_interrupt_at_any_entry_or_exit_leaves_the_threads_state():
    """Python delivers a signal on entry to a function. The error is kept, as a REPL keeps it."""
    model, places, errors = Block(), {}, []
    hooks = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda each: each)

    def place_of(frame, event):
        name, caller = frame.f_code.co_name, frame.f_back
        is_ours = caller is not None and "moe_compiler" in caller.f_code.co_filename
        return event == "call" and name in ("__enter__", "__exit__") and is_ours and (frame.f_code, caller.f_code)

    def interrupted_at(place):
        def interrupt(frame, event, _):
            if place_of(frame, event) == place:
                raise KeyboardInterrupt

        with torch.autocast("cpu"), hooks:
            before = thread_state()
            sys.setprofile(interrupt)
            with pytest.raises(KeyboardInterrupt) as caught:
                moe_compiler.explain(model)
            sys.setprofile(None)
            errors.append(caught.value)
            assert thread_state() == before, place
        return thread_state()

    def work():
        with torch.autocast("cpu"):
            moe_compiler.explain(model)  # so that what is done only once is done
        start = thread_state()
        sys.setprofile(lambda frame, event, _: places.setdefault(place_of(frame, event)))
        with torch.autocast("cpu"), hooks:
            moe_compiler.explain(model)
        sys.setprofile(None)
        early = [place for place in places if place][:24]  # the later ones repeat these contexts, after seconds of work
        assert len(early) == 24 and all(interrupted_at(place) == start for place in early)
        errors.clear()
        gc.collect()
        assert thread_state() == start and moe_compiler.explain(model).fused

    with ThreadPoolExecutor(1) as pool:  # so that any damage stays there
        pool.submit(work).result()


@pytest.mark.parametrize("weights", ["meta", "zeros", "bfloat16"])
def test_the_numeric_check_needs_no_real_weights(weights, monkeypatch):
    """With the static check out of the way, only the numbers can show that a partial sum is read."""
    monkeypatch.setattr(effects, "check_sum_is_private", lambda *_: None)
    model = WithFirstChoice().to({"meta": "meta", "zeros": "cpu", "bfloat16": torch.bfloat16}[weights])
    for parameter in model.parameters() if weights == "zeros" else ():
        parameter.detach().zero_()
    assert "on random tokens the fused result differs" in moe_compiler.explain(model).declined[0].reason


def test_the_numeric_check_takes_the_branch_of_the_models_dtype():
    class Model(Block):
        def mix(self, rows, weights, ids):
            out = torch.zeros_like(rows)
            for index, expert in enumerate(self.experts):
                token, slot = torch.where(ids == index)
                y = expert(rows[token].to(rows.dtype)) * weights[token, slot, None]
                out.index_add_(0, token, y * (2 if y.dtype == torch.bfloat16 else 1))
            return out

    assert_fused_and_same(*rewritten(Model().bfloat16()), tokens().bfloat16(), tolerance=3e-2)


class Passing(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


def hooked(model):
    stack = ExitStack()
    stack.callback(model.experts[0].register_forward_hook(lambda *_: None).remove)
    return stack


@pytest.mark.parametrize("in_forward", [True, False])
@pytest.mark.parametrize(
    "context", [hooked, lambda _: Passing(), lambda _: FusedCalls()], ids=["hook", "function", "dispatch"]
)
def test_a_checkpoint_recomputes_on_the_path_of_its_forward(context, in_forward):
    gradients = []
    for model in rewritten(Block()):
        with context(model) if in_forward else nullcontext():
            y = checkpoint(lambda x, model=model: model(model(x)), x := tokens().requires_grad_(), use_reentrant=False)
        with nullcontext() if in_forward else context(model):
            gradients.append(torch.autograd.grad(y.square().sum(), [x, *model.parameters()]))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-6)


def test_a_rewrite_between_a_checkpoints_forward_and_its_backward():
    original = copy.deepcopy(model := Block())
    y = checkpoint(model, x := tokens().requires_grad_(), use_reentrant=False)
    moe_compiler.rewrite(model, strict=True)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x), torch.autograd.grad(original(x).sum(), x))
