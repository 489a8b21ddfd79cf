"""Dumps and the command."""

import html
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import moe_compiler
from moe_compiler.offline import command
from tests.corpus import idioms
from tests.support.interpreter import require_interpreter

ROOT = Path(__file__).parents[2]
FACTORY = f"{ROOT / 'examples' / 'blocks.py'}:build"
CONFIG = {
    "model_type": "mixtral",
    "hidden_size": 64,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
}


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def python(*arguments, **environment):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHONPATH": str(ROOT)} | environment,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return lambda *arguments: (command.main(list(map(str, arguments))), *capsys.readouterr())


def test_one_folder_for_each_distinct_block_and_names_stay_text(tmp_path):
    name = '<script>alert(1)</script>/"""\''
    blocks = {
        name: idioms.LoopOverHit(),
        "b": idioms.LoopOverHit(),
        "c": idioms.InterleavedClamped(),
        "<i>": idioms.Overwrites(),
    }
    report = moe_compiler.dump(nn.ModuleDict(blocks), tmp_path, tokens=[1, 64])
    files, data = contents(tmp_path), json.loads((tmp_path / "report.json").read_text())
    assert len(report.fused) == 3 and type(blocks["b"]) is idioms.LoopOverHit
    assert data["format_version"] == 1 and data["files"].keys() == files.keys() - {"report.json"}
    assert [block["paths"] for block in data["blocks"]] == [[name, "b"], ["c"]]
    assert {path for path in files if path.startswith("1-c/")} == {
        f"1-c/{file}"
        for file in [
            "graph_before.txt",
            "graph_after.txt",
            "spec.json",
            "schedule_1.json",
            "schedule_64.json",
            "kernels_1.py",
            "kernels_64.py",
        ]
    }
    case = data["blocks"][0]["cases"][0]
    assert (case["flops"], case["bytes"]) == (2 * 2 * 3 * 32 * 48, 4 * (2 * 3 * 32 * 48 + 2 * 32))
    page = files["index.html"].decode()
    assert "<script" not in page and "<i>" not in page and "&lt;script&gt;" in page and "http" not in page
    assert "a token loses an expert" in page


def test_a_block_that_reads_counts_into_python_dumps_from_the_meta_device(tmp_path):
    with torch.device("meta"):
        block = idioms.SortSplit()
    assert moe_compiler.dump(block, tmp_path).fused
    assert "tolist" in (tmp_path / "0-model" / "graph_before.txt").read_text()
    assert "tolist" not in (tmp_path / "0-model" / "graph_after.txt").read_text()


def test_the_same_input_gives_the_same_bytes(tmp_path):
    for seed in "12":
        python(ROOT / "examples" / "dump_model.py", tmp_path / seed, PYTHONHASHSEED=seed)
    assert contents(tmp_path / "1") == contents(tmp_path / "2")


@pytest.mark.parametrize("block", [idioms.PlainMlpWithBias, idioms.InterleavedClamped, idioms.WeightOnInput])
def test_kernel_files_check_themselves(block, tmp_path):
    if not (on_gpu := torch.cuda.is_available()):
        require_interpreter()
    moe_compiler.dump(block().half().eval(), tmp_path, target="sm_80", tokens=[1, 20])
    for file in tmp_path.glob("*/kernels_*.py"):
        assert "moe_compiler" not in file.read_text()
        assert python(file, TRITON_INTERPRET="0" if on_gpu else "1").startswith("ok")
    if block is idioms.WeightOnInput:
        file.write_text(file.read_text().replace("gate *= weight", "pass"))
        with pytest.raises(AssertionError, match="WRONG"):
            python(file, TRITON_INTERPRET="0" if on_gpu else "1")


def test_a_dump_replaces_only_its_own_files(tmp_path):
    model = idioms.InterleavedClamped()
    (tmp_path / "notes.txt").write_text("mine")
    moe_compiler.dump(model, tmp_path, tokens=[1])
    moe_compiler.dump(model, tmp_path, tokens=[2])
    assert [path.name for path in tmp_path.glob("*/kernels_*")] == ["kernels_2.py"] and (
        tmp_path / "notes.txt"
    ).exists()
    for name in ("index.html", "report.json"):
        (tmp_path / name).write_text("mine")
        before = contents(tmp_path)
        with pytest.raises(FileExistsError, match="is in the way"):
            moe_compiler.dump(model, tmp_path, tokens=[3])
        assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("options", "name"), [({"target": "sm_1"}, "target"), ({"tokens": [0]}, "tokens"), ({"tokens": 4}, "tokens")]
)
def test_bad_dump_options(options, name, tmp_path):
    with pytest.raises(ValueError, match=f"^{name}: expected"):
        moe_compiler.dump(nn.ReLU(), tmp_path, **options)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_config_as_editors_save_it(encoding, run, tmp_path):
    pytest.importorskip("transformers")
    (tmp_path / "config.json").write_text(json.dumps(CONFIG, indent=2), encoding, newline="\r\n")
    status, out, _ = run("explain", tmp_path if encoding == "utf-8" else "config.json", "--json", "--dtype", "float16")
    assert status == 0 and [(b["inner"], b["dtype"]) for b in json.loads(out)["fused"]] == [(48, "float16")] * 2


@pytest.mark.parametrize(("architectures", "prefix"), [(None, "model.layers."), (["MixtralModel"], "layers.")])
def test_the_class_that_a_config_names_is_analysed(architectures, prefix, run, tmp_path):
    pytest.importorskip("transformers")
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"architectures": architectures}))
    status, out, _ = run("explain", tmp_path, "--json")
    assert status == 0 and json.loads(out)["fused"][0]["path"].startswith(prefix)


def test_bench_times_and_checks(run, tmp_path):
    pytest.importorskip("transformers")
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    for model in (FACTORY, tmp_path):
        status, out, _ = run("bench", model, "--tokens", "1,9", "--json")
        rows = json.loads(out)["timings"]
        assert status == 0 and [row["tokens"] for row in rows] == [1, 9]
        assert all(row["ok"] and row["fused_ms"] > 0 < row["original_ms"] for row in rows)


def test_exported_program(run, tmp_path):
    torch.export.save(torch.export.export(idioms.WhereIndexAdd().eval(), (torch.randn(3, 11, 32),)), tmp_path / "m.pt2")
    status, out, _ = run("dump", "m.pt2", "--out", "out", "--target", "gfx942")
    assert status == 0 and "1 of 1" in out and (tmp_path / "out" / "0-graph_0" / "kernels_1.py").exists()


def test_exit_status_says_whether_all_fused(run):
    assert run("explain", "tests.corpus.idioms:SortSplit")[0] == 0
    assert run("explain", "tests.corpus.idioms:Overwrites")[0] == 1
    assert run("dump", "torch.nn:ReLU", "--out", "out")[:2] == (1, "No MoE block found in ReLU.\n")


def test_remote_code_runs_only_when_trusted(run, tmp_path):
    pytest.importorskip("transformers")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mine", "auto_map": {"AutoConfig": "own.Config"}}))
    (tmp_path / "own.py").write_text("raise RuntimeError('the code ran')\n")
    assert "pass --trust-remote-code" in run("explain", tmp_path)[2]
    assert "the code ran" in run("explain", tmp_path, "--trust-remote-code")[2]


@pytest.mark.parametrize(
    ("model", "text", "message"),
    [
        ("./missing", None, "no such file or folder"),
        ("missing.py:build", None, "no such file"),
        ("no_such_module:build", None, "No module named"),
        ("m.py:build", "x = 1", "no function or class named build"),
        ("m.py:build", "def build(): return 3", "returned a int"),
        ("m.py:build", "def build(:", "SyntaxError"),
        ("m.py", "", "name the function"),
        ("m.pt2", "text", "not a program saved by"),
        (".", None, "has no config.json"),
        ("config.json", "{", "not valid JSON"),
        ("config.json", "[]", "expected a JSON object"),
        ("config.json", "{}", "does not know the model_type None"),
        ("config.json", '{"model_type": "mixtral", "hidden_size": "big"}', "cannot load"),
    ],
)
def test_bad_model_gets_one_line(model, text, message, run, tmp_path):
    pytest.importorskip("transformers")
    if text is not None:
        (tmp_path / model.partition(":")[0]).write_text(text)
    status, out, error = run("explain", model)
    assert (status, out, error.count("\n")) == (2, "", 1) and message in error


def test_missing_extra(run, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    status, _, error = run("explain", tmp_path)
    assert status == 2 and "need transformers" in error


def test_the_page_draws_the_kernels_that_the_largest_case_launches(tmp_path):
    cases = [(1, "up_matvec down_matvec sum_pairs"), (4096, "count_pairs sort_pairs up_matmul down_matmul combine")]
    for tokens, names in cases:
        moe_compiler.dump(idioms.InterleavedClamped(), tmp_path, tokens=[tokens])
        assert re.findall(r'"box kernel"><b>(\w+)', (tmp_path / "index.html").read_text()) == names.split()


def loop_on_page(folder):
    """Return the lines in the box of the page's first expert loop."""
    box = (folder / "index.html").read_text().split('"box loop">')[1].split('class="box')[0]
    return [html.unescape(line) for line in re.findall(r"<code[^>]*>(.*?)</code>", box)]


def test_the_page_shows_the_loop_as_it_was_written(run, tmp_path):
    assert run("dump", FACTORY, "--out", "out", "--tokens", "1")[0] == 0
    assert loop_on_page(tmp_path / "out") == [
        "def forward(self, x: torch.Tensor) -> torch.Tensor:",
        "    out = torch.zeros_like(tokens)",
        "    for index, expert in enumerate(self.experts):",
        "        token, slot = torch.where(ids == index)",
        "        out.index_add_(0, token, expert(tokens[token]) * weights[token, slot, None])",
        "def forward(self, x: torch.Tensor) -> torch.Tensor:",
        "    return self.down(F.silu(self.gate(x)) * self.up(x))",
    ]
    (block,) = json.loads((tmp_path / "out" / "report.json").read_text())["blocks"]
    assert block.keys() == {"folder", "paths", "steps", "cases"}
    assert block["steps"][1] == {"stage": "experts", "code": "token, slot = torch.where(ids == index)", "ops": 32}


def test_the_page_finds_the_loop_in_a_decorated_forward(run, tmp_path):
    pytest.importorskip("transformers")
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    assert run("dump", tmp_path, "--out", "out", "--tokens", "1")[0] == 0
    assert re.search(
        r"^    for .*:\n(        .*\n)*        .*index_add_", "\n".join(loop_on_page(tmp_path / "out")), re.M
    )


class LoopWithBranches(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(16, 4)
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(16, 8), nn.ReLU(), nn.Linear(8, 16)) for _ in range(4))

    def forward(self, x):
        weights, ids = self.router(x).softmax(-1).topk(2)
        out = torch.zeros_like(x)
        for index in range(4):  # <script>alert(1)</script>
            token, slot = torch.where(ids == index)
            if index < 0:
                continue
            else:
                out.index_add_(0, token, self.experts[index](x[token]) * weights[token, slot, None])
        return out


def test_the_page_keeps_the_loops_branches_and_escapes_them(tmp_path):
    assert moe_compiler.dump(LoopWithBranches(), tmp_path, (torch.randn(5, 16),), tokens=[1]).fused
    assert loop_on_page(tmp_path)[2:8] == [
        "    for index in range(4):  # <script>alert(1)</script>",
        "        token, slot = torch.where(ids == index)",
        "        if index < 0:",
        "            continue",
        "        else:",
        "            out.index_add_(0, token, self.experts[index](x[token]) * weights[token, slot, None])",
    ]
    assert "<script" not in (tmp_path / "index.html").read_text()


@pytest.mark.parametrize(
    ("options", "heading", "ending"),
    [
        ("--tokens 1", "After, for 1 token", "float32"),
        ("--tokens 4096,1 --quantize int4", "After, for 4,096 tokens", "quantised to int4, groups of 32"),
    ],
)
def test_the_page_names_the_token_count_and_the_format(options, heading, ending, run, tmp_path):
    assert run("dump", FACTORY, "--out", "out", *options.split())[0] == 0
    page = (tmp_path / "out" / "index.html").read_text()
    assert f"<h3>{heading}</h3>" in page and f"{ending}</p>" in page


@pytest.mark.parametrize("name", ["dump", "bench", "tune"])
def test_token_counts_are_separated_only_by_commas(name, run, capsys):
    with pytest.raises(SystemExit, match="2"):
        run(name, FACTORY, *(["--out", "out"] if name == "dump" else []), "--tokens", "1", "9")
    assert "unrecognized arguments: 9" in capsys.readouterr().err


def test_the_command_prints_the_packages_version(run, capsys):
    with pytest.raises(SystemExit, match="0"):
        run("--version")
    assert capsys.readouterr().out == f"moe-compiler {moe_compiler.__version__}\n"
