"""Files that release 0.2 wrote still load, and give its results. Only the public API is used."""

import importlib.metadata
import pickle
import pickletools
import zipfile
from pathlib import Path
from traceback import extract_tb

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

import moe_compiler
from tests.corpus import stored
from tests.support.helpers import fused_calls, no_fallback

pytestmark = pytest.mark.usefixtures("shared_analyses")

FOLDER = Path(__file__).parents[1] / "data" / "release_0_2"
RESULTS = load_file(FOLDER / "results.safetensors")
ROUNDED = ["fp8_block", "int8", "int4", "mxfp4", "nf4"]
LOADED = ["int4_asymmetric", "nvfp4", "fp8_channel", "fp8_group"]  # these come only from checkpoints
NAMED_IN_PICKLES = {
    "checkpoints.saving": ["save_pretrained"],
    "dispatch": ["load_state"],
    "huggingface.implementation": ["rewrite_once"],
    "install": ["load_module"],
    "parallel.checkpoints": ["Pieces"],
    "permutation": ["Permuted"],
    "quantization.adapters": ["inject_adapter", "stand_in", "refuse_to_run", "refuse_to_merge"],
    "quantization.convert": ["load_original_keys"],
    "quantization.store": ["QuantizedWeights"],
    "report": ["Report", "FusedBlock", "DeclinedBlock", "NotFusedError"],
}


@pytest.fixture(autouse=True)
def other_weights(seeded):
    """Change the seed, since the writer's would give a new model the stored weights before anything is loaded."""
    torch.manual_seed(1)


@pytest.fixture
def logits():
    pytest.importorskip("transformers", minversion="5.17")
    from tests.support.checkpoints import logits

    return logits


def unpickled(name):
    return torch.load(FOLDER / name, weights_only=False)


def assert_is_stored(result, name):
    torch.testing.assert_close(result, RESULTS[name], rtol=1e-4, atol=1e-5)


@torch.no_grad()
def assert_runs_fused_and_gives(name, model, blocks=2):
    with no_fallback():
        assert_is_stored(model(RESULTS["x"]), name)
        assert fused_calls(model, RESULTS["x"]) == blocks


def assert_same_tensors(got, want):
    assert got.keys() == want.keys()
    assert all(got[key].dtype == want[key].dtype and torch.equal(got[key].float(), want[key].float()) for key in want)


def test_the_pickles_name_every_function_and_class_that_a_pickle_can_name():
    streams = [(FOLDER / "error.pickle").read_bytes()]
    for path in FOLDER.glob("*.pt"):
        with zipfile.ZipFile(path) as archive:
            streams.append(archive.read(f"{path.stem}/data.pkl"))
    opcodes = [(opcode.name, argument) for stream in streams for opcode, argument, _ in pickletools.genops(stream)]
    found = {argument for opcode, argument in opcodes if opcode == "GLOBAL" and argument.startswith("moe_compiler")}

    class Recorder(pickle.Unpickler):  # this file's protocol passes names on the stack
        def find_class(self, module, name):
            found.add(f"{module} {name}")
            return super().find_class(module, name)

    with (FOLDER / "error.pickle").open("rb") as file:
        Recorder(file).load()
    assert found == {f"moe_compiler.{module} {name}" for module, names in NAMED_IN_PICKLES.items() for name in names}


@pytest.mark.parametrize("form", ["mxfp4", "nf4"])  # the files of release 0.1 take this way in the other formats
def test_a_state_dict_loads_into_a_model_on_the_meta_device(form):
    with torch.device("meta"):
        model = stored.both()
    moe_compiler.quantize(model, form)
    model.load_state_dict(load_file(FOLDER / f"{form}.safetensors"), assign=True)
    assert_runs_fused_and_gives(form, model)


@pytest.mark.parametrize("form", ROUNDED)
@torch.no_grad()
def test_a_quantised_pickle_runs_saves_and_loads(form):
    assert_runs_fused_and_gives(form, model := unpickled(f"{form}.pt"))
    assert_same_tensors(model.state_dict(), load_file(FOLDER / f"{form}.safetensors"))
    for name in (form, "float"):
        model.load_state_dict(stored.both().state_dict())
        assert not torch.allclose(model(RESULTS["x"]), RESULTS[form], atol=1e-2)
        model.load_state_dict(load_file(FOLDER / f"{name}.safetensors"))
        assert_runs_fused_and_gives(form, model)


@pytest.mark.parametrize("name", [*ROUNDED, "gpt_oss"])
def test_a_saved_checkpoint(name, logits):
    with no_fallback():
        model = moe_compiler.from_pretrained(FOLDER / f"saved_{name}")
        assert_is_stored(logits(model), f"saved_{name}")
    assert any("fused_weights" in key for key in model.state_dict())


@pytest.mark.parametrize("form", LOADED)
def test_the_checkpoint_and_the_state_dict_of_a_loaded_format(form, logits):
    with no_fallback():
        model = moe_compiler.from_pretrained(FOLDER / f"saved_{form}")
        assert_is_stored(logits(model), f"saved_{form}")
        state = model.state_dict()
        model.load_state_dict({key: each if "format" in key else torch.zeros_like(each) for key, each in state.items()})
        assert not logits(model).any()
        model.load_state_dict(load_file(FOLDER / f"{form}.safetensors"))
        assert_is_stored(logits(model), f"saved_{form}")


def unpickled_language_model(name):
    """Load a pickle of transformers' own objects. Skip if another release than the writer's cannot rebuild those."""
    try:
        return unpickled(name)
    except Exception as error:
        version = importlib.metadata.version("transformers")
        in_our_code = any("moe_compiler" in Path(each.filename).parts for each in extract_tb(error.__traceback__))
        if version.startswith("5.27.") or in_our_code or "moe_compiler" in str(error):
            raise
        pytest.skip(f"transformers {version} cannot load the objects that 5.27 pickled: {error!r}")


@pytest.mark.parametrize("form", LOADED)
def test_the_pickle_of_a_loaded_format_runs_and_saves(form, logits, tmp_path):
    model = unpickled_language_model(f"{form}.pt")
    with no_fallback():
        assert_is_stored(logits(model), f"saved_{form}")
    model.save_pretrained(tmp_path)
    saved, released = (load_file(each / "model.safetensors") for each in (tmp_path, FOLDER / f"saved_{form}"))
    assert_same_tensors(saved, {key: each for key, each in released.items() if each.numel()})  # without its markers


def test_a_model_that_was_pickled_before_its_first_call(logits):
    model = unpickled_language_model("not_called_yet.pt")
    with no_fallback():
        assert_is_stored(logits(model), "not_called_yet")
    assert [(block.fused, block.unfused) for block in moe_compiler.status(model).values()] == [(1, 0)]


def test_a_pickle_with_adapters_on_quantised_experts_runs_and_takes_another():
    peft = pytest.importorskip("peft")
    model = unpickled("qlora.pt")
    assert_runs_fused_and_gives("qlora", model)
    model.add_adapter("new", peft.LoraConfig(r=2, target_modules=r"0\.experts\.\d\.0"))
    model.set_adapter("new")  # it starts at zero
    assert_runs_fused_and_gives("nf4", model)


@pytest.mark.parametrize(
    ("file", "name", "in_graph"),
    [
        ("lora", "lora", "adapted_experts"),
        ("lora_decomposed", "lora", '"version":3,'),
        ("nvfp4", "nvfp4", '"version":3,'),
    ],
)
def test_an_exported_program(file, name, in_graph):
    program = torch.export.load(FOLDER / f"{file}.pt2")
    assert in_graph in str(program.graph)
    with torch.no_grad():
        assert_is_stored(program.module()(RESULTS["x"]), name)


def test_a_pickled_error_with_its_report():
    error = pickle.loads((FOLDER / "error.pickle").read_bytes())
    assert isinstance(error, moe_compiler.NotFusedError) and "1 of 2 MoE blocks fused" in str(error)
    assert error.report.fused == moe_compiler.explain(stored.both()).fused[1:]
    assert [(each.path, each.reason) for each in error.report.declined] == [
        ("0", "its forward was replaced on the instance")
    ]


def test_pickled_permuted_rows():
    permuted = unpickled("permuted.pt")
    torch.testing.assert_close(moe_compiler.unpermute(permuted.rows, permuted.row_map), 2 * RESULTS["x"].flatten(0, 1))


@pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
@pytest.mark.skipif(torch.__version__ < "2.16", reason="an older torch cannot unpickle the metadata that 2.16 writes")
@pytest.mark.parametrize("name", ["float", "mxfp4"])
def test_a_checkpoint_of_two_ranks_loads_into_the_whole_model(name):
    model = stored.both()
    moe_compiler.rewrite(model) if name == "float" else moe_compiler.quantize(model, name)
    dcp.load(state := model.state_dict(), checkpoint_id=FOLDER / f"sharded_{name}", no_dist=True)
    model.load_state_dict(state)
    assert_runs_fused_and_gives(name, model)


@torch.no_grad()
def test_the_pickled_weights_and_optimiser_state_of_each_rank(as_rank):
    shares, whole = [], stored.both()
    whole.load_state_dict(load_file(FOLDER / "float.safetensors"))
    for rank in range(2):
        block, state = stored.CallsRouterAndExperts(), unpickled(f"rank_{rank}.pt")
        moe_compiler.parallelize(block, as_rank(rank, 2), mode="replicated", placement=[[0, 3], [1, 2]])
        block.load_state_dict(state["model"])
        shares.append(block(RESULTS["x"]))
        (optimizer := torch.optim.SGD(block.parameters(), lr=1.0)).load_state_dict(state["optimizer"])
        for parameter in block.parameters():
            assert torch.equal(optimizer.state[parameter]["momentum_buffer"], torch.full_like(parameter, rank + 1))
    torch.testing.assert_close(sum(shares), whole[1](RESULTS["x"]))


@pytest.mark.parametrize("packing", ["avx512", "avx2", "default"])
@pytest.mark.filterwarnings("ignore:moe-compiler converts these int4 experts")
def test_a_program_whose_int4_weights_were_laid_out_for_one_cpu_runs_on_any(packing):
    program = torch.export.load(FOLDER / f"int4_{packing}.pt2").module()
    torch.testing.assert_close(program(program.x), program.y, rtol=1e-4, atol=1e-5)
