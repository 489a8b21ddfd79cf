import pytest
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

from tests.support.analyses import sharing_analyses


@pytest.fixture
def shared_analyses():
    with sharing_analyses():
        yield


@pytest.fixture
def as_rank():
    """Joins a group whose collectives do nothing, so that one process can play each rank in turn."""

    def join(rank, world):
        leave()
        dist.init_process_group("fake", rank=rank, world_size=world, store=FakeStore())
        return init_device_mesh("cpu", (world,))

    def leave():
        if dist.is_initialized():
            dist.destroy_process_group()

    yield join
    leave()
