"""This module tests one mutant: it rewrites one copy, and gives that and an untouched one the same calls."""

import atexit
import contextlib
import gc
import re
import signal
import tempfile
import time
import warnings
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import torch

import moe_compiler
from tests.fuzz.calls import arguments, calls_for
from tests.fuzz.compare import differences, mismatches, overwrites_saved_tensor, ran_no_expert
from tests.fuzz.mutants import Mutant, built, example_call, make_mutant
from tests.fuzz.observe import copied, copy_state, observe, state_of

TOLERANCE, HALF_TOLERANCE = 1e-4, 4e-3  # the second is for a mutant that rounds to float16
CPU_SECONDS = 90
# A fused block takes an id that no expert has to add nothing, where indexing with it raises.
MAKES_STRAY_IDS = re.compile(r"block\.router =|ids = ids - 1|ids\.masked_fill\(.*, (-1|EXPERTS)\)|ids\[.*\] = -1")
BAD_INDEX = re.compile("out of range|out of bounds|Class values must|bincount only supports")


class OutOfTime(BaseException):
    """A mutant has used up its time. It is no `Exception`, since the analysis would take that for the block's own."""


@dataclass
class Verdict:
    """A verdict says how a mutant ran, and holds the first difference of each kind as its call and a description."""

    mutant: Mutant
    differences: dict = field(default_factory=dict)
    counts: Counter = field(default_factory=Counter)
    reason: str = ""  # why the block was declined
    seconds: float = 0.0

    @property
    def is_fused(self):
        return self.counts["fused calls"] > 0

    def __str__(self):
        lines = [f"seed {self.mutant.seed}: {kind}: {text} ({call})" for kind, (call, text) in self.differences.items()]
        return "\n".join([*lines, str(self.mutant), self.mutant.diff])


def _rewrite(block, mutant, device, rewrite):
    """Rewrite the block, with the weights that the mutant asks for, and then give it its own again."""
    weights = {name: value.clone() for name, value in block.state_dict().items()}
    example = arguments(block, example_call(mutant.axes))
    if mutant.weights_at_rewrite == "meta":
        block.to(device := "meta")
    elif mutant.weights_at_rewrite == "zero":
        for parameter in block.parameters():
            parameter.detach().zero_()
    example = tuple(each.to(device) if torch.is_tensor(each) else each for each in example)
    report = rewrite(block, example if mutant.gives_example else None)
    if mutant.weights_at_rewrite != "real":
        block.load_state_dict(weights, assign=True)
    return report


def _run(mutant, folder, device, rewrite, nudge):
    verdict = Verdict(mutant)
    tolerance = HALF_TOLERANCE if ".half()" in mutant.added else TOLERANCE
    has_stray_ids = MAKES_STRAY_IDS.search(mutant.added)
    with contextlib.ExitStack() as stack:
        original, block = (stack.enter_context(built(mutant.source, mutant.seed, folder, device)) for _ in range(2))
        scout = stack.enter_context(built(mutant.source, mutant.seed, folder)) if device != "cpu" else None
        before = copied(state_of(block))
        try:
            report = _rewrite(block, mutant, device, rewrite)
        except Exception as error:
            verdict.differences["new error"] = ("in rewrite", repr(error))
            return verdict
        for problem in mismatches(before, state_of(block), tolerance=0):
            verdict.differences.setdefault("trace of the analysis", ("in rewrite", problem))
            copy_state(original, block)
        calls = calls_for(mutant, original.router.out_features if hasattr(original, "router") else 4)
        if not report.fused:
            verdict.reason = report.declined[0].reason if report.declined else "no block was found"
            calls = calls[:2]  # both blocks run the same code
        for call in calls:
            inputs = arguments(original, call, nudge)
            if scout and BAD_INDEX.search(str(observe(scout, call, inputs, "cpu").error)):
                continue  # on a GPU, a bad index ends the process
            want, got = observe(original, call, inputs, device), observe(block, call, inputs, device)
            found = list(differences(want, got, tolerance))
            is_bad_id = BAD_INDEX.search(str(want.error)) and "with size 0" not in str(want.error)
            if has_stray_ids and is_bad_id and not got.error:
                verdict.counts["calls excused for an id out of range"] += 1
                found = []
            verdict.counts["calls"] += 1
            verdict.counts["calls whose original overwrites what its backward needs"] += overwrites_saved_tensor(want)
            if not (want.error or got.error):
                verdict.counts["calls that drop every pair, and yet have a history"] += ran_no_expert(want, got)
            for kind, text in found:
                verdict.differences.setdefault(kind if all(call.shape) else f"{kind} at 0 tokens", (call, text))
            if found or want.error:
                copy_state(original, block)
        verdict.counts["fused calls"] = sum(each.fused for each in moe_compiler.status(block).values())
    return verdict


def judge(mutant, folder, device="cpu", rewrite=moe_compiler.rewrite):
    """Test the mutant.

    Among thousands of tokens, one may lie within rounding of a tie, a threshold or a kink, where either side is right.
    So if values differ, all is run again on slightly moved tokens. A fault recurs there, and an accident does not.
    """
    verdict = _run(mutant, folder, device, rewrite, nudge=0)
    if doubtful := verdict.differences.keys() & {"result", "effect", "gradient"}:
        again = _run(mutant, folder, device, rewrite, nudge=1)
        for kind in doubtful - again.differences.keys():
            del verdict.differences[kind]
            verdict.counts["differences that did not recur on moved tokens"] += 1
    return verdict


@contextlib.contextmanager
def _time_limit(seconds):
    def stop(*_):
        raise OutOfTime

    previous = signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)


def try_seed(seed, device="cpu"):
    """Make the seed's mutant and test it. Running out of time is reported like a difference."""
    gc.collect()
    gc.freeze()  # analyses collect garbage, which would otherwise walk through all of torch each time
    start = time.process_time()
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        mutant = make_mutant(seed, Path(folder))
        try:
            with _time_limit(CPU_SECONDS):
                verdict = judge(mutant, Path(folder), device)
        except OutOfTime:
            verdict = Verdict(mutant, {"out of time": ("in all", f"over {CPU_SECONDS} s of CPU")})
    verdict.seconds = time.process_time() - start
    return verdict


def start_process():
    """Prepare a process of the command for `try_seed`."""
    torch.set_num_threads(1)
    atexit.register(gc.unfreeze)  # or Triton reports its frozen objects as leaks
