"""The package as users get it: installed elsewhere, and beside modules of theirs with our folders' names."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import moe_compiler

ROOT = Path(__file__).parents[2]
SOURCES = ["pyproject.toml", "README.md", "moe_compiler", "lowering", "codegen"]
PROVENANCE = {"RECORD", "direct_url.json"}


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(way, folder):
    """Install a copy of the sources from a wheel or from git, and return the folder that it went into."""
    source, site = folder / "source", folder / "site"
    source.mkdir(parents=True)
    for name in SOURCES:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, source / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / name, source)
    if way == "wheel":  # by way of the sdist
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, source)
        (requirement,) = folder.glob("*.whl")
    else:
        for command in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=t", "-c", "user.email=t@example.com", "commit", "-m", "t"],
        ):
            run("git", *command, cwd=source)
        requirement = f"git+{source.as_uri()}"
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
        "--target",
        site,
        requirement,
    )
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} <= {"moe_compiler", "bin"}
    assert [path.name for path in site.glob("*.dist-info")] == [f"moe_compiler-{moe_compiler.__version__}.dist-info"]
    return site


def contents(site):
    """Return an installation's files, but for bytecode and the records of where they came from."""
    files = (path for path in site.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {path.relative_to(site): path.read_bytes() for path in files if path.name not in PROVENANCE}


def test_a_wheel_and_git_install_the_same_files_which_run_the_main_job(tmp_path):
    site, project = install("wheel", tmp_path / "wheel"), tmp_path / "project"
    assert contents(install("git", tmp_path / "git")) == contents(site)

    project.mkdir()
    for name in ("codegen", "lowering", "transformers"):
        (project / f"{name}.py").write_text("raise ImportError('the wrong module was imported')\n")
    for name in ("rewrite_model.py", "blocks.py"):
        shutil.copy(ROOT / "examples" / name, project)
    options = {"cwd": project, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert run(sys.executable, "-c", "import moe_compiler.codegen as c; print(c.__file__)", **options).startswith(
        str(site)
    )
    output = run(sys.executable, "rewrite_model.py", **options)
    assert "1 of 1 MoE block fused" in output
    script = (
        "import sys, torch; from blocks import MoE; assert 'moe_compiler' not in sys.modules; "
        "model = MoE(16, 16, 4, 2); torch.compile(model, backend='moe_compiler'); assert type(model) is not MoE"
    )
    run(sys.executable, "-c", script, **options)
    version = moe_compiler.__version__
    assert run(sys.executable, site / "bin" / "moe-compiler", "--version", **options) == f"moe-compiler {version}\n"
    assert float(output.split("relative error")[1].split()[0]) < 1e-2


def test_works_without_triton():
    script = "import sys; sys.modules['triton'] = None; from rewrite_model import main; main()"
    environment = os.environ | {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}
    assert "1 of 1 MoE block fused" in run(sys.executable, "-c", script, cwd=ROOT / "examples", env=environment)
