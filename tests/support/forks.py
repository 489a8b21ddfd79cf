"""Runs a Python command in a process of its own, forked from one that has already imported torch and transformers.

Those imports take longer than most checks do. A test of what a new process imports, or of how it exits, must use
`subprocess` instead.
"""

import functools
import gc
import importlib
import multiprocessing
import os
import runpy
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from pathlib import Path

from tests.support import interpreter

_IMPORTED = ["pytest", "torch", "torch._dynamo", "torch.distributed.fsdp", "peft", "moe_compiler"]
_children = {}  # in a parent process, by their ids


def run_together(commands, environment, seconds):
    """Run Python once for each list of arguments, and return the exit code and the output of each process.

    The first process that fails ends the others, and so does the time limit. Their codes are None. Neighbours get
    different parents, so that their hashes and the orders of their sets differ, as those of real ranks do.
    """
    environment, deadline = os.environ | environment, time.monotonic() + seconds
    interprets, started = environment.get("TRITON_INTERPRET", "0"), []
    with tempfile.TemporaryDirectory() as folder:
        logs = [Path(folder, f"{index}.log") for index in range(len(commands))]
        try:
            for index, (arguments, log) in enumerate(zip(commands, logs, strict=True)):
                parent = _parent(interprets, index % 2)
                started.append((parent, parent.submit(_start, list(map(str, arguments)), environment, str(log))))
            while True:
                codes = [parent.submit(_exit_code, child.result()).result() for parent, child in started]
                if None not in codes or any(codes) or time.monotonic() > deadline:
                    break
                time.sleep(0.1)
        finally:
            for parent, child in started:
                parent.submit(_end, child.result()).result()
        return codes, [log.read_text() for log in logs]


def run_interpreted(*arguments, **environment):
    """Run Python with these arguments and Triton's interpreter, assert that it succeeds, and return its output.

    Triton picks its interpreter as it is imported, so the tests' own process cannot switch to it.
    """
    interpreter.require_interpreter()
    (code,), (output,) = run_together([arguments], environment | {"TRITON_INTERPRET": "1"}, seconds=900)
    assert code == 0, f"exit code {code}\n{output[-6000:]}"
    return output


@functools.cache
def _parent(interprets, number):
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _prepare, (interprets,))


def _prepare(interprets):
    os.environ |= {"TRITON_INTERPRET": interprets, "CUDA_VISIBLE_DEVICES": ""}  # CUDA does not survive a fork
    gc.disable()
    for name in _IMPORTED:
        if find_spec(name.partition(".")[0]):
            importlib.import_module(name)
    gc.enable()
    if interprets == "1":
        importlib.import_module("tests.support.quick_interpreter").speed_up()


def _start(arguments, environment, log):
    Path(log).touch()
    child = multiprocessing.get_context("fork").Process(target=_run, args=(arguments, environment, log))
    child.start()
    _children[child.pid] = child
    return child.pid


def _exit_code(pid):
    return _children[pid].exitcode


def _end(pid):
    child = _children.pop(pid)
    child.kill()
    child.join()


def _run(arguments, environment, log):
    """Do in a forked process what `python ARGUMENTS` does, for `-m MODULE`, `-c CODE` or a file."""
    gc.freeze()  # collections need not walk through the imports
    os.environ |= environment | {"CUDA_VISIBLE_DEVICES": ""}
    with open(log, "a") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    sys.modules["torch"].seed()  # or all children would draw the same numbers
    match arguments:
        case ["-m", module, *rest]:
            sys.argv = [module, *rest]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case ["-c", code, *rest]:
            sys.argv = ["-c", *rest]
            exec(code, {"__name__": "__main__"})
        case _:
            sys.argv = arguments
            runpy.run_path(arguments[0], run_name="__main__")
