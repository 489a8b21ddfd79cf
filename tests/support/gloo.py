"""Sets up a script as one rank of a gloo group: `python -m SCRIPT RANK WORLD FOLDER CHECK...`."""

import datetime
import gc
import sys
import warnings
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

from tests.support.analyses import sharing_analyses

RANK, WORLD, FOLDER, CHECKS = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3], sys.argv[4:]


def mesh(**sizes):
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def plain(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def parts_of(tensor):
    """Yield each part of a state dict's entry that this rank can see, with its slices in the whole tensor."""
    for corner, box in tensor.boxes.items() if hasattr(tensor, "boxes") else [((0,) * tensor.dim(), plain(tensor))]:
        yield box, tuple(slice(start, start + size) for start, size in zip(corner, box.shape, strict=True))


def assert_same_weights(model, whole):
    want = whole.state_dict()
    for key, tensor in model.state_dict().items():
        for box, place in parts_of(tensor):
            torch.testing.assert_close(
                box, want[key][place], rtol=1e-4, atol=1e-5, msg=lambda text, key=key: f"{key}: {text}"
            )


@contextmanager
def without_fsdp_sync(model):
    model.set_requires_gradient_sync(False)
    yield
    model.set_requires_gradient_sync(True)


def run_checks(functions):
    """Join the group, and run the function `check_NAME` for each name on the command line."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo", f"file://{FOLDER}/rendezvous{WORLD}", datetime.timedelta(seconds=120), WORLD, RANK)
    for check in CHECKS:
        gc.freeze()  # as in conftest.py, so that the collections of analyses are quick
        with sharing_analyses():
            functions[f"check_{check}"]()
        print("passed", check, flush=True)
    dist.barrier()
    dist.destroy_process_group()
    gc.unfreeze()  # or Triton reports its frozen objects as leaks
