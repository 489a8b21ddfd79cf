"""A quick launch gives Triton's C function what Triton itself would. That is a stand-in, so no GPU is needed."""

import weakref
from functools import partial
from types import SimpleNamespace

import pytest
import torch

triton = pytest.importorskip("triton")

from triton.backends.nvidia import driver as nvidia
from triton.compiler import CompiledKernel
from triton.tools.ragged_tma import create_ragged_descriptor

from moe_compiler.runtime import quick_launch, replay, torch_state
from moe_compiler.runtime.quick_launch import QuickLaunch

STREAM = 77
LAYOUT = {"swizzle": 3, "elem_size": 2, "elem_type": 6, "block_size": [1, 1, 16, 32], "fp4_padded": False}
HOOKS = ["launch_enter_hook", "launch_exit_hook"]


class Recorded(CompiledKernel):
    """It has Triton's own launcher, over a driver that lists what it is given."""

    def __init__(self, monkeypatch, kinds, scratch=0):
        self.launches, self.encodings, self.name, self.src, self.module = [], [], "kernel", None, None
        self.function, self.packed_metadata = "function", "metadata"

        def encode(*description):
            self.encodings.append(description)
            return description

        def launch(*arguments):
            self.launches.append([tuple(each) if isinstance(each, list) else each for each in arguments])

        utils = SimpleNamespace(launch=launch, fill_tma_descriptor=encode, fill_tma_descriptor_tiled=encode)
        monkeypatch.setattr(type(triton.runtime.driver), "active", SimpleNamespace(utils=utils))
        stand_ins = {"compile_module_from_src": lambda **_: utils, "library_dirs": list}
        for name, value in (stand_ins | {"annotate_arguments": str, "make_kernel_signature": repr}).items():
            monkeypatch.setattr(nvidia, name, value, raising=False)
        self.metadata = SimpleNamespace(
            tensordesc_meta=[LAYOUT for kind in kinds if kind.startswith("tensordesc")],
            **dict.fromkeys(["global_scratch_align", "profile_scratch_size", "profile_scratch_align"], 0),
            global_scratch_size=scratch,
            launch_cooperative_grid=False,
            launch_pdl=True,
            instrumentation_mode="",
        )
        self._run = nvidia.CudaLauncher(SimpleNamespace(signature=dict(enumerate(kinds))), self.metadata)

    def _init_handles(self):
        pass


class Jitted(SimpleNamespace):
    def __getitem__(self, grid):
        return lambda *arguments, num_warps: self.compiled


def warmed(compiled, *arguments):
    quick = QuickLaunch(Jitted(compiled=compiled), lambda: STREAM)
    quick[1,](*arguments, num_warps=4)
    return quick


def described(rows):
    return partial(create_ragged_descriptor, rows, [16, 32])


@pytest.fixture
def no_hooks(monkeypatch):
    for name in HOOKS:
        monkeypatch.setattr(triton.knobs.runtime, name, None)


@pytest.mark.parametrize("grid", [(3,), (3, 4), (3, 4, 5)])
def test_the_driver_gets_the_same(grid, monkeypatch, no_hooks):
    compiled = Recorded(monkeypatch, ["*fp16", "i32"])
    warmed(compiled, "x", 5)[grid]("x", 5, num_warps=4)
    compiled[(*grid, 1, 1)]("x", 5, stream=STREAM)
    assert compiled.launches[0] == compiled.launches[1]


def test_a_kept_descriptor_is_what_triton_makes_for_other_rows(monkeypatch, no_hooks):
    kind, whole = "tensordesc<fp16[1,1,16,32]>", torch.empty(300, 128, dtype=torch.float16)
    compiled = Recorded(monkeypatch, [kind, "*fp16", kind, "i32"])
    quick = warmed(compiled, described(whole), "x", described(whole), 5)
    for rows in (whole[:8, :64], whole[:, :64], whole[:, 64:], whole.view(600, 64)):
        quick[3,](described(rows), "x", described(whole), 5, num_warps=4)
        compiled[3, 1, 1](described(rows)(), "x", described(whole)(), 5, stream=STREAM)
        assert compiled.launches[-2] == compiled.launches[-1]
    assert len(compiled.encodings) == 4 * 2 + 3 + 1


def test_kept_descriptors_are_bounded_and_hold_no_tensor(monkeypatch):
    monkeypatch.setattr(quick_launch, "MAX_ADDRESSES", 2)
    compiled, whole = Recorded(monkeypatch, ["tensordesc<fp16[1,1,16,32]>"]), torch.empty(8, 64, dtype=torch.float16)
    quick = warmed(compiled, described(whole))
    for first in (0, 1, 2, 0):
        quick[3,](described(whole[first:]), num_warps=4)
    assert len(compiled.encodings) == 4
    alive = weakref.ref(whole)
    del whole
    assert alive() is None


@pytest.mark.parametrize("name", HOOKS)
@pytest.mark.parametrize("is_chained", [True, False])
def test_a_profilers_hook_is_passed_on(name, is_chained, monkeypatch):
    compiled = Recorded(monkeypatch, ["i32"])
    quick = warmed(compiled, 5)
    quick[3,](5, num_warps=4)
    if is_chained:
        monkeypatch.setattr(getattr(triton.knobs.runtime, name), "calls", [print])
    else:
        monkeypatch.setattr(triton.knobs.runtime, name, print)
    quick[3,](5, num_warps=4)
    assert [getattr(triton.knobs.runtime, name) in each for each in compiled.launches] == [False, True]


def test_an_unknown_release_goes_through_tritons_wrapper(monkeypatch):
    compiled = Recorded(monkeypatch, ["i32"])
    monkeypatch.setattr(triton, "__version__", "3.100.0")
    warmed(compiled, 5)[3,](5, num_warps=4)
    assert triton.knobs.runtime.launch_enter_hook in compiled.launches[0]


def test_a_kernel_that_needs_scratch_memory_gets_it(monkeypatch):
    compiled = Recorded(monkeypatch, ["i32"], scratch=8)
    allocator = SimpleNamespace(get=lambda: lambda size, alignment, stream: f"{size} bytes")
    monkeypatch.setattr(nvidia._allocation, "_allocator", allocator)
    warmed(compiled, 5)[3,](5, num_warps=4)
    assert "24 bytes" in compiled.launches[0]


def test_the_quick_allocator_is_used_only_if_it_works(monkeypatch):
    works = torch_state.has_quick_allocator.__wrapped__
    assert works() == torch.cuda.is_available()
    monkeypatch.setattr(torch._C._dynamo.guards, "_empty_strided_cuda", lambda *_: torch.empty(2, 3))
    assert not works()
    monkeypatch.delattr(torch._C._dynamo.guards, "_empty_strided_cuda")
    assert not works()


RUN = """
def run(x, weights):
    out = empty(x, (x.shape[0], 8), (8, 1), x.dtype)
    kernel[(x.shape[0], 2)](x, {second}, out, 5 * x.shape[0], num_warps=4)
    return out
"""


def replay_for(monkeypatch, x, second="weights"):
    """Return the replay of a generated function with one kernel, and that kernel."""
    monkeypatch.setattr(replay, "has_quick_allocator", lambda: True)
    monkeypatch.setattr(replay, "quick_allocator", lambda *layout: torch.empty_strided(*layout[:2], dtype=layout[2]))
    monkeypatch.setattr(replay, "stream_of", lambda _: lambda: STREAM)
    compiled = Recorded(monkeypatch, ["*fp32"] * 3 + ["i32"])
    exec(RUN.format(second=second), scope := {"kernel": warmed(compiled, x, x, x, 5)})
    return replay.replay_of(lambda run, *tensors: [run(*tensors)], [scope["run"]], [x, x]), compiled


def test_a_replay_gives_the_driver_the_addresses_of_its_own_tensors(monkeypatch, no_hooks):
    run, compiled = replay_for(monkeypatch, torch.empty(3, 4))
    (out,) = run(x := torch.empty(3, 4), weights := torch.empty(3, 4))
    compiled[3, 2, 1](x.data_ptr(), weights.data_ptr(), out.data_ptr(), 15, stream=STREAM)
    assert out.shape == (3, 8) and compiled.launches[0] == compiled.launches[1]


def test_a_replay_leaves_unaligned_tensors_and_profiled_calls_alone(monkeypatch):
    run, compiled = replay_for(monkeypatch, x := torch.empty(3, 4))
    assert run(x, torch.empty(13)[1:].view(3, 4)) is None
    monkeypatch.setattr(triton.knobs.runtime.launch_exit_hook, "calls", [print])
    assert run(x, x) is None and not compiled.launches


def test_a_large_call_or_one_that_passes_a_view_has_no_replay(monkeypatch):
    assert replay_for(monkeypatch, torch.empty(2**18, 4))[0] is None
    assert replay_for(monkeypatch, torch.empty(3, 4), "weights[1:]")[0] is None
