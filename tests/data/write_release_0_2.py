"""Write the files in release_0_2 with commit b88fa26, on torch 2.16, transformers 5.27 and PEFT 0.22.

They stand for users' files: never renew them.

cd OLD_CHECKOUT && PYTHONPATH=. python THIS_CHECKOUT/tests/data/write_release_0_2.py
"""

import copy
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import peft
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import save_file
from torch.distributed.device_mesh import init_device_mesh

import moe_compiler
import moe_compiler.huggingface
from tests.corpus import stored
from tests.support.checkpoints import logits, tiny, write_checkpoint

SCRIPT = Path(__file__).resolve()
FOLDER = SCRIPT.parent / "release_0_2"
ROUNDED = ["fp8_block", "int8", "int4", "mxfp4", "nf4"]
# These four formats come only from checkpoints, here in these layouts.
LOADED = {"int4_asymmetric": "int4_zeros", "nvfp4": "nvfp4", "fp8_channel": "fp8_channel", "fp8_group": "fp8"}


def original():
    torch.manual_seed(0)
    return stored.both()


def language_model(family="qwen3_moe", width=32):
    torch.manual_seed(0)
    return tiny(family, hidden=width, inner=width)


def with_lora(model, **targets):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=3, init_lora_weights=False, **targets)).eval()


def export(model, x, name, decomposes=False):
    program = torch.export.export(model, (x,), dynamic_shapes=({1: torch.export.Dim.DYNAMIC},))
    program = program.run_decompositions() if decomposes else program
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it has this machine's paths
        node.meta.pop("from_node", None)  # and this holds addresses
    torch.export.save(program, f"{name}.pt2")


def write_rounded_formats(results):
    save_file(original().state_dict(), "float.safetensors")
    results["float"] = original()(results["x"])
    for form in ROUNDED:
        model = original()
        assert len(moe_compiler.quantize(model, form).fused) == 2
        results[form] = model(results["x"])
        save_file(model.state_dict(), f"{form}.safetensors")
        torch.save(model, f"{form}.pt")


def save_checkpoint(model, name, results):
    model.save_pretrained(f"saved_{name}")
    results[f"saved_{name}"] = logits(model)


def write_loaded_formats(results, scratch):
    """A model keeps the name that it was loaded by, so that name is a relative path."""
    for form, layout in LOADED.items():
        width = 64 if form == "int4_asymmetric" else 32  # that release cannot save zero points for a single group
        write_checkpoint(scratch / form, language_model(width=width), layout, others=False)
        os.chdir(scratch)
        model = moe_compiler.from_pretrained(form)
        os.chdir(FOLDER)
        assert model.model.layers[0].mlp.experts.fused_weights.form.name == form
        save_checkpoint(model, form, results)
        save_file(model.state_dict(), f"{form}.safetensors")
        torch.save(model, f"{form}.pt")
        if form == "nvfp4":  # its global scales need version 3 of the spec
            results[form] = (block := model.model.layers[0].mlp)(results["x"])
            export(block, results["x"], form)


def write_checkpoints(results):
    for form in ROUNDED:
        moe_compiler.quantize(model := language_model(), form, **({"group_size": 32} if form == "nf4" else {}))
        save_checkpoint(model, form, results)
    moe_compiler.quantize(model := language_model("gpt_oss"), "mxfp4")
    save_checkpoint(model, "gpt_oss", results)


def write_adapters(results):
    block = with_lora(original()[0], target_modules=r"experts\.\d\.[02]").get_base_model()
    results["lora"] = block(results["x"])
    moe_compiler.rewrite(block, strict=True)
    block(results["x"])
    export(block, results["x"], "lora")
    export(block, results["x"], "lora_decomposed", decomposes=True)  # its spec holds the adapters, in version 3

    moe_compiler.quantize(model := original(), "nf4")
    model = with_lora(model, target_modules=r"0\.experts\.\d\.[02]")
    results["qlora"] = model(results["x"])
    torch.save(model, "qlora.pt")


def write_model_before_its_first_call(results):
    results["not_called_yet"] = logits(plain := language_model())
    config = copy.deepcopy(plain.config)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="moe_compiler")
    model.load_state_dict(plain.state_dict())
    torch.save(model.eval(), "not_called_yet.pt")


def write_small_objects(results):
    model = original()
    model[0].forward = torch.nn.Identity().forward
    try:
        moe_compiler.rewrite(model, strict=True)
    except moe_compiler.NotFusedError as error:
        assert len(error.report.fused) == len(error.report.declined) == 1
        Path("error.pickle").write_bytes(pickle.dumps(error))
    rows = results["x"].flatten(0, 1)
    ids = torch.rand(len(rows), stored.EXPERTS).topk(2).indices
    torch.save(moe_compiler.permute(rows, ids, stored.EXPERTS), "permuted.pt")


def write_shards(rank, meeting):
    """A rank's optimiser state is from one step with gradients of `rank + 1`."""
    dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=2)
    for name in ("mxfp4", "float"):
        model = original()
        if name != "float":
            moe_compiler.quantize(model, name)
        moe_compiler.parallelize(model, init_device_mesh("cpu", (2,)), placement=[[0, 3], [1, 2]])
        dcp.save(model.state_dict(), checkpoint_id=f"sharded_{name}")
    optimizer = torch.optim.SGD(model[1].parameters(), lr=0.0, momentum=0.9)
    for parameter in model[1].parameters():
        parameter.grad = torch.full_like(parameter, rank + 1)
    optimizer.step()
    torch.save({"model": model[1].state_dict(), "optimizer": optimizer.state_dict()}, f"rank_{rank}.pt")
    dist.destroy_process_group()


@torch.no_grad()
def main():
    FOLDER.mkdir()
    os.environ |= {"PYTHONPATH": str(Path.cwd()), "GLOO_SOCKET_IFNAME": "lo"}
    os.chdir(FOLDER)
    torch.manual_seed(0)
    results = {"x": torch.randn(2, 9, stored.HIDDEN)}
    with tempfile.TemporaryDirectory() as scratch:
        write_rounded_formats(results)
        write_loaded_formats(results, Path(scratch))
        write_checkpoints(results)
        write_adapters(results)
        write_model_before_its_first_call(results)
        write_small_objects(results)
        save_file(results, "results.safetensors")
        ranks = [subprocess.Popen([sys.executable, SCRIPT, str(rank), f"{scratch}/meeting"]) for rank in range(2)]
        assert [rank.wait() for rank in ranks] == [0, 0]


if __name__ == "__main__":
    write_shards(int(sys.argv[1]), sys.argv[2]) if sys.argv[1:] else main()
