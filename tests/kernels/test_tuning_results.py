"""Tuning results of every format select the tiles that they were stored with."""

import dataclasses
import json
from pathlib import Path

import pytest
import torch

triton = pytest.importorskip("triton")

from moe_compiler.lowering.ir.block import BlockSpec
from moe_compiler.lowering.schedule.choose import choose_forward
from moe_compiler.lowering.schedule.legal import neighbours
from moe_compiler.lowering.schedule.loops import TILES
from moe_compiler.lowering.schedule.target import TARGETS
from moe_compiler.migrations import TUNING_RESULT
from moe_compiler.runtime import tuned

DATA = Path(__file__).parents[1] / "data"
(OF_RELEASE_0_1,) = (DATA / "release_0_1" / "tuned").iterdir()
# Files as `tuned.store` wrote them in format 1, each with the main loops that its two matmuls had then.
STORED = [
    *json.loads((DATA / "kernels" / "tuning_results_1.json").read_text()),
    {"file": OF_RELEASE_0_1.name, "loops": ["plain", "plain"], "entry": json.loads(OF_RELEASE_0_1.read_text())},
]
RENAMED = {"rows": "block_m", "columns": "block_n", "depth": "block_k", "pieces": "epilogue_subtiles"}
CPU, HOPPER = torch.device("cpu"), TARGETS["sm_90"]


@pytest.fixture
def installed(request, tmp_path, monkeypatch):
    """Puts a stored file into the cache, and returns its record, its path and the arguments of `lookup`."""
    entry, path = request.param["entry"], tmp_path / "tuned" / request.param["file"]
    monkeypatch.setenv("MOE_COMPILER_CACHE", str(tmp_path))
    monkeypatch.setattr(triton, "__version__", entry["triton"])
    path.parent.mkdir()
    path.write_text(json.dumps(entry))
    spec = BlockSpec.parse(json.dumps(entry["spec"]))
    return request.param, path, (spec, CPU, HOPPER, choose_forward(spec, HOPPER, entry["max_tokens"]))


def test_the_stored_files_cover_every_main_loop_of_format_1():
    later = {"plain_unrolled", "8_bit_specialized"}
    assert {loop for each in STORED for loop in each["loops"]} == {None, *TILES} - later


@pytest.mark.parametrize("installed", STORED, indirect=True, ids=lambda each: str(each["loops"]))
def test_a_result_of_format_1_keeps_its_loops_and_sizes_and_is_rewritten_in_place(installed):
    stored, path, arguments = installed
    found = tuned.lookup(*arguments)
    assert found != arguments[-1]
    for side, loop in zip(("up", "down"), stored["loops"], strict=True):
        old = {RENAMED.get(name, name): value for name, value in stored["entry"][side].items()}
        new = dict(vars(getattr(found, side)))
        assert getattr(getattr(found, side), "loop", None) == loop
        assert new.items() - {("loop", loop)} <= old.items()
    assert tuned.store(arguments[0], CPU, found) == path
    assert json.loads(path.read_text())["format_version"] == 2 and tuned.lookup(*arguments) == found


@pytest.mark.parametrize("installed", STORED[-1:], indirect=True, ids=["plain"])
@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"format_version": 2', '"format_version": 3', "it has format 3"),
        ('"plain"', '"8_bit"', "do not fit"),
        ('"plain"', '"print(1)"', "print"),
    ],
)
def test_a_later_format_or_a_wrong_loop_is_ignored_with_a_warning(installed, old, new, cause):
    _, path, arguments = installed
    tuned.store(arguments[0], CPU, tuned.lookup(*arguments))
    path.write_text(path.read_text().replace(old, new))
    with pytest.warns(UserWarning, match=f"ignores the tuning result.*{cause}"):
        assert tuned.lookup(*arguments) == arguments[-1]


def test_a_tile_of_format_1_may_lack_the_options_that_it_leaves_off():
    entry = STORED[-1]["entry"]
    short = entry | {"up": {name: value for name, value in entry["up"].items() if name not in ("halves", "sweep")}}
    short, entry = (each | {"in_8_bits": False} for each in (short, entry))
    assert short != entry and TUNING_RESULT.upgrade(1, short) == TUNING_RESULT.upgrade(1, entry)


def test_the_tuner_tries_other_main_loops():
    (entry, *_) = (each["entry"] for each in STORED if each["loops"][1] == "8_bit_halves")
    spec = BlockSpec.parse(json.dumps(entry["spec"]))
    card = dataclasses.replace(HOPPER, has_gluon=False)
    candidates = neighbours(spec, card, choose_forward(spec, card, entry["max_tokens"]))
    assert {"8_bit_halves", "8_bit_late"} <= {each.down.loop for each in candidates}
