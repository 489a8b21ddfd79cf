"""Lets tests that need a rewritten model, but are not about the analysis, share the work of analysing equal blocks.

Each distinct analysis still runs, once in each process. A plan is reused only if its guard accepts the module, as for
the layers of one model, and it is still compared numerically with that module's loop.
"""

import threading
from collections import defaultdict
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch

from moe_compiler.analysis import callers, planner
from moe_compiler.lowering.decline import CannotRun

_plans = defaultdict(list)
_unrunnable = {}  # why no call could be made up, for the modules around a block


@contextmanager
def sharing_analyses():
    lower_block, invent = planner.lower_block, callers.invent

    def lower_once(module, example, ops, usual, *options):
        call = planner.call_fingerprint(module, example), example.counts, getattr(example.function, "__code__", None)
        known = _plans[_description(module), call, ops.rows is None, repr(usual), options]
        if not (plan := known and planner.fitting_plan(known, module, SimpleNamespace(example=example))):
            known.insert(0, plan := lower_block(module, example, ops, usual, *options))
        return plan

    def fail_once(module, parent):
        if (key := _description(module)) in _unrunnable:
            raise CannotRun(_unrunnable[key])
        try:
            return invent(module, parent)
        except CannotRun as failure:
            _unrunnable[key] = failure.reason
            raise

    with mock.patch.object(planner, "lower_block", lower_once), mock.patch.object(callers, "invent", fail_once):
        yield


def _description(module):
    """Return what must be equal for two analyses to count as the same, which is more than the compiler compares."""
    modules = tuple((type(each), frozenset(vars(each))) for each in module.modules())
    tensors = tuple((each.requires_grad, each.stride()) for each in (*module.parameters(), *module.buffers()))
    return planner.Fingerprints().of(module), modules, tensors, threading.get_ident(), torch.compiler.is_compiling()
