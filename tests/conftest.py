import gc
import os
import tempfile

import pytest
import torch

os.environ.setdefault("MOE_COMPILER_CACHE", os.path.join(tempfile.gettempdir(), "moe-compiler-tests"))
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")  # or Inductor first compiles a trial for each instruction set
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # for the processes that tests start
gc.set_threshold(50_000)  # imports and compilers make many objects that stay alive, and each test starts by collecting


def pytest_addoption(parser):
    parser.addoption("--part", default="0/1", help="K/N runs every Nth test, from the Kth on")
    parser.addoption("--card", help="run another NVIDIA card's kernels, such as sm_86's, on this newer GPU")


def pytest_configure(config):
    if card := config.getoption("--card"):
        from tests.support.cards import run_as

        run_as(card)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    first, step = map(int, config.getoption("--part").split("/"))
    items[:] = items[first::step]


def pytest_runtest_setup():
    """Analyses collect garbage, which would otherwise walk through all of torch and transformers each time."""
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton reports its frozen objects as leaks


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
