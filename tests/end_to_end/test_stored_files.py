"""Files that an earlier release wrote still load, and give its results. Only the public API is used."""

import json
import pickle
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn

import moe_compiler
from moe_compiler.lowering.schedule.choose import choose_forward
from moe_compiler.lowering.schedule.legal import neighbours
from moe_compiler.lowering.schedule.loops.plain import PlainTile
from moe_compiler.lowering.schedule.target import TARGETS
from moe_compiler.quantization.convert import quantized_spec
from moe_compiler.runtime import tuned
from moe_compiler.runtime.rounding import make_format
from tests.corpus import stored
from tests.support.cases import Case, Layer
from tests.support.forks import run_interpreted
from tests.support.helpers import assert_trains_fused_and_same, fused_calls, no_fallback

pytestmark = pytest.mark.usefixtures("shared_analyses")

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "tests" / "data" / "release_0_1"
RESULTS = load_file(FOLDER / "results.safetensors")
FORMATS = ["fp8_block", "int8", "int4"]


@pytest.fixture(autouse=True)
def other_weights(seeded):
    """The writer's seed would give a new model the stored weights before anything is loaded."""
    torch.manual_seed(1)


def original():
    (model := stored.both()).load_state_dict(load_file(FOLDER / "float.safetensors"))
    return model


def unpickled(name):
    return torch.load(FOLDER / name, weights_only=False)


@torch.no_grad()
def assert_gives_the_stored_result(model, name):
    with no_fallback():
        torch.testing.assert_close(model(RESULTS["x"]), RESULTS[name], rtol=1e-4, atol=1e-5)
        assert fused_calls(model, RESULTS["x"]) == 2


def test_pickled_blocks_run_train_and_can_be_restored():
    model = nn.Sequential(unpickled("routes_itself.pt"), unpickled("calls_router_and_experts.pt"))
    assert_gives_the_stored_result(model, "float")
    assert_trains_fused_and_same(model, original(), RESULTS["x"])
    assert_gives_the_stored_result(pickle.loads(pickle.dumps(model)), "float")
    moe_compiler.restore(model)
    assert fused_calls(model, RESULTS["x"]) == 0
    torch.testing.assert_close(model(RESULTS["x"]), RESULTS["float"])


@pytest.mark.parametrize("form", FORMATS)
def test_a_quantised_state_dict(form):
    with torch.device("meta"):
        model = stored.both()
    moe_compiler.quantize(model, form)
    model.load_state_dict(load_file(FOLDER / f"{form}.safetensors"), assign=True)
    assert_gives_the_stored_result(model, form)


@pytest.mark.parametrize("form", FORMATS)
def test_a_quantised_pickle_runs_saves_and_loads_floating_weights(form):
    assert_gives_the_stored_result(model := unpickled(f"{form}.pt"), form)
    got, want = model.state_dict(), load_file(FOLDER / f"{form}.safetensors")
    assert got.keys() == want.keys() and all(torch.equal(got[key].float(), want[key].float()) for key in want)
    model.load_state_dict(stored.both().state_dict())
    assert not torch.allclose(model(RESULTS["x"]), RESULTS[form], atol=1e-2)
    model.load_state_dict(original().state_dict())
    assert_gives_the_stored_result(model, form)


def test_an_exported_program():
    model = torch.export.load(FOLDER / "program.pt2").module()
    assert_gives_the_stored_result(model, "float")
    assert_trains_fused_and_same(model, original(), torch.randn(2, 5, stored.HIDDEN))


@pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
@pytest.mark.parametrize("name", ["float", "int4"])
def test_a_checkpoint_of_two_ranks_loads_into_the_whole_model_and_onto_three_ranks(name, as_rank):
    def loaded(mesh=None):
        model = stored.both()
        moe_compiler.rewrite(model) if name == "float" else moe_compiler.quantize(model, name)
        if mesh:
            moe_compiler.parallelize(model, mesh, mode="replicated")
        dcp.load(state := model.state_dict(), checkpoint_id=FOLDER / f"sharded_{name}", no_dist=True)
        model.load_state_dict(state)
        return model

    assert_gives_the_stored_result(whole := loaded(), name)
    with torch.no_grad():
        shares = [[block(RESULTS["x"]) for block in loaded(as_rank(rank, 3))] for rank in range(3)]
        for block, parts in zip(whole, zip(*shares, strict=True), strict=True):
            torch.testing.assert_close(sum(parts), block(RESULTS["x"]), rtol=1e-4, atol=1e-5)


@torch.no_grad()
def test_the_pickled_state_dict_of_each_rank(as_rank):
    shares = []
    for rank in range(2):
        block = stored.CallsRouterAndExperts()
        moe_compiler.parallelize(block, as_rank(rank, 2), mode="replicated", placement=[[0, 3], [1, 2]])
        block.load_state_dict(unpickled(f"rank_{rank}.pt"))
        shares.append(block(RESULTS["x"]))
    torch.testing.assert_close(sum(shares), original()[1](RESULTS["x"]))


RUN_TUNED = """
import sys, warnings, torch, triton, moe_compiler
from tests.corpus.stored import CallsRouterAndExperts, HIDDEN
triton.__version__ = sys.argv[1]  # a result is only for the Triton that it was timed with
warnings.filterwarnings("error", "moe-compiler")
block, x = CallsRouterAndExperts().eval().requires_grad_(False), torch.randn(1, 9, HIDDEN)
want = block(x)
moe_compiler.rewrite(block, strict=True)
torch.testing.assert_close(block(x), want)
"""


def test_a_tuning_result_reaches_the_kernels(tmp_path):
    (file,) = shutil.copytree(FOLDER / "tuned", tmp_path / "tuned").iterdir()
    entry = json.loads(file.read_text())
    run_interpreted("-c", RUN_TUNED, entry["triton"], MOE_COMPILER_CACHE=str(tmp_path))
    launch = "num_warps={warps}, num_stages={stages}".format(**entry["up"])
    assert any(launch in path.read_text() for path in tmp_path.rglob("*.py"))


def test_a_dump_replaces_an_old_one_and_its_report_keeps_every_key(tmp_path):
    folder = shutil.copytree(FOLDER / "dump", tmp_path / "dump")
    old = json.loads((folder / "report.json").read_text())
    moe_compiler.dump(original().bfloat16(), folder, tokens=(1,))  # every file differs, so each must be known as ours
    assert all(json.loads(path.read_text())["dtype"] == "bfloat16" for path in folder.glob("*/spec.json"))
    moe_compiler.dump(original(), folder, tokens=(1,))
    new = json.loads((folder / "report.json").read_text())
    assert old.keys() <= new.keys() and old["files"].keys() <= new["files"].keys()
    assert all(new[key] == old[key] for key in ("format_version", "model", "target", "declined"))
    for ours, theirs in zip(new["fused"], old["fused"], strict=True):
        assert theirs.items() <= ours.items()
    for ours, theirs in zip(new["blocks"], old["blocks"], strict=True):
        assert theirs.keys() <= ours.keys() and theirs["cases"][0].items() <= ours["cases"][0].items()


def test_a_pickled_report():
    old, new = pickle.loads((FOLDER / "report.pickle").read_bytes()), moe_compiler.explain(original())
    assert "2 of 2 MoE blocks fused" in repr(old)
    assert old.fused == new.fused  # in every field but `bytes`, which that release did not count


def test_a_tuning_result_for_another_loop_over_packed_weights_gives_way(tmp_path, monkeypatch, recwarn):
    monkeypatch.setenv("MOE_COMPILER_CACHE", str(tmp_path))
    spec = quantized_spec(Layer(Case(hidden=256, inner=128), "meta").spec, make_format("int4", None, None, False))
    target, device = TARGETS["sm_90"], torch.device("cpu")
    default, earlier = choose_forward(spec, target, 16), PlainTile(16, 64, 128, warps=4, stages=3, group=1)
    stored = tuned.store(spec, device, replace(default, up=earlier, down=earlier))
    assert "loop" not in json.loads(stored.read_text())
    assert tuned.lookup(spec, device, target, default) == default and not recwarn.list
    tuned.store(spec, device, winner := next(neighbours(spec, target, default)))
    assert tuned.lookup(spec, device, target, default) == winner != default
