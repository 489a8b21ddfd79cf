"""Write what the compiler makes of a model into a folder."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..api import ExampleInputs, find_blocks
from ..codegen import generate
from ..codegen.cpu import generate_experts, generate_matmuls
from ..findings import Findings
from ..lowering.ir.block import BlockSpec
from ..lowering.ir.groups import AnySpec
from ..lowering.ir.summary import Summary
from ..lowering.plan.block import Lowered, Plan
from ..lowering.schedule.block_programs import forward_program
from ..lowering.schedule.choose import choose_forward
from ..lowering.schedule.cpu import choose_for_cpu, has_reader, rounds_on_cpu
from ..lowering.schedule.target import TARGETS, Target
from ..migrations import DUMP_REPORT
from ..report import Report
from ..runtime.cpu_libraries import instruction_set
from ..search import Finding
from .excerpt import loop_excerpt

DEFAULT_TOKENS = (1, 16, 256, 4096)
MAX_TOKENS = 2**24
TARGET_NAMES = (*TARGETS, "cpu")


def dump(
    model: nn.Module,
    out_dir: str | os.PathLike[str],
    example_inputs: ExampleInputs = None,
    *,
    target: str = "sm_90",
    tokens: Sequence[int] = DEFAULT_TOKENS,
) -> Report:
    """Write each distinct block's graphs, spec, schedules and kernels, with `report.json` and `index.html`.

    Needs no GPU and no weights, and does not change the model. Raises `FileExistsError`, before writing anything,
    rather than overwrite a file that an earlier dump did not write.
    """
    check_options(out_dir, target, tokens)
    findings = find_blocks(model, example_inputs)
    write_dump(type(model).__name__, findings, Path(out_dir), target, tokens)
    return findings.report()


def check_options(out_dir: object, target: str, tokens: Sequence[int]) -> None:
    """Raise if the folder, the target or the token counts that were given for a dump are not valid."""
    if not isinstance(out_dir, (str, os.PathLike)):
        raise TypeError(f"out_dir: expected a path, got {type(out_dir).__name__}")
    if Path(out_dir).exists() and not Path(out_dir).is_dir():
        raise NotADirectoryError(f"out_dir: expected a folder, and {out_dir} is a file")
    if target not in TARGET_NAMES:
        raise ValueError(f"target: expected one of {', '.join(TARGET_NAMES)}, got {target!r}")
    if (
        not isinstance(tokens, Sequence)
        or not tokens
        or not all(type(n) is int and 0 < n <= MAX_TOKENS for n in tokens)
    ):
        raise ValueError(f"tokens: expected a list of counts from 1 to {MAX_TOKENS:,}, got {tokens!r}")


def report_data(name: str, findings: Findings) -> dict[str, Any]:
    """Return the part of `report.json` that all subcommands share: the model's name, and the report on its blocks."""
    return {"format_version": DUMP_REPORT.version, "model": name, **dataclasses.asdict(findings.report())}


def distinct_blocks(findings: Findings) -> list[list[Finding]]:
    """Group the fused blocks that have the same spec and the same code around their experts."""
    groups: dict[tuple[str, str], list[Finding]] = defaultdict(list)
    for finding in findings:
        if isinstance(lowered := finding.outcome, Lowered):
            # The code around one of a graph's blocks is the whole graph, which never repeats.
            groups[findings.spec_of(finding).text, _code(lowered) if isinstance(lowered, Plan) else ""].append(finding)
    return list(groups.values())


def write_dump(name: str, findings: Findings, folder: Path, target: str, tokens: Sequence[int]) -> dict[str, Any]:
    """Write the dump of an analysed model into a folder, and return the content of its `report.json`."""
    from .page import render  # Pygments takes a while to import

    files: dict[str, str] = {}
    data: dict[str, Any] = report_data(name, findings) | {"target": target, "blocks": []}
    groups = distinct_blocks(findings)
    for index, group in enumerate(groups):
        data["blocks"].append(_block(index, group, findings.spec_of(group[0]), target, sorted(set(tokens)), files))
    files["index.html"] = render(data, files, [loop_excerpt(_lowered(group).original) for group in groups])
    data["files"] = {path: _digest(text.encode()) for path, text in sorted(files.items())}
    _write(folder, files | {"report.json": _json(data)})
    return data


def _lowered(group: list[Finding]) -> Lowered:
    lowered = group[0].outcome
    assert isinstance(lowered, Lowered)
    return lowered


def _block(
    index: int, group: list[Finding], spec: AnySpec, target: str, counts: list[int], files: dict[str, str]
) -> dict[str, Any]:
    """Add the files for one group of like blocks to `files`, and return the group's entry in `report.json`."""
    lowered = _lowered(group)
    folder = f"{index}-{re.sub(r'[^A-Za-z0-9]+', '_', group[0].path)[:80] or 'model'}"
    files[f"{folder}/graph_before.txt"] = lowered.original.graph
    files[f"{folder}/graph_after.txt"] = _code(lowered)
    steps = [{"stage": step.stage, "code": step.code, "ops": step.ops} for step in lowered.original.steps]
    cases: list[dict[str, Any]] = []
    block = {"folder": folder, "paths": [finding.path for finding in group], "steps": steps, "cases": cases}
    # A generic expert graph has no kernels of its own: it runs on those of `permute`, `grouped_gemm` and `unpermute`.
    if not isinstance(spec, BlockSpec):
        return block
    files[f"{folder}/spec.json"] = _json(json.loads(spec.text))
    if target == "cpu":
        return block | {"sources": _cpu_sources(spec, folder, files)}
    gpu = TARGETS[target]
    for tokens in counts if spec.dtype != torch.float64 else ():
        schedule, path = choose_forward(spec, gpu, tokens), f"{folder}/kernels_{tokens}.py"
        program, form = forward_program(spec, schedule), type(schedule).__name__
        launches = [launch.kernel for launch in program.launches]
        files[path] = generate(program, check_tokens=min(tokens, schedule.max_tokens))
        files[f"{folder}/schedule_{tokens}.json"] = _json({"form": form, **dataclasses.asdict(schedule)})
        cases.append(
            {"tokens": tokens, "form": form, "kernels": path, "launches": launches, **_roofline(spec, gpu, tokens)}
        )
    return block


def _cpu_sources(spec: BlockSpec, folder: str, files: dict[str, str]) -> list[str]:
    """Add a block's C++ for this machine's CPU to `files`, and return the paths. It serves every token count."""
    if not has_reader(spec):
        return []
    inference = dataclasses.replace(spec, rounds_on_cpu=bool(spec.format and rounds_on_cpu(spec.dtype, spec.format)))
    sources = {f"{folder}/kernels.cpp": generate_experts(inference, choose_for_cpu(inference, instruction_set()))}
    if spec.format:
        sources[f"{folder}/matmuls.cpp"] = generate_matmuls(spec, choose_for_cpu(spec, instruction_set()))
    files |= sources
    return list(sources)


def _roofline(spec: BlockSpec, target: Target, tokens: int) -> dict[str, float]:
    """Return the least FLOPs and bytes that a call needs, and the time that each takes at the GPU's peak rate.

    Each expert that uniform routing reaches is read once, and each token is read and written once.
    """
    assert target.peaks
    per_expert = spec.inner * (len(spec.branches) * spec.hidden + spec.out_features)
    reached = spec.experts * (1 - (1 - spec.top_k / spec.experts) ** tokens)
    flops = 2 * tokens * spec.top_k * per_expert
    one_expert = per_expert * spec.operands[spec.down.weight.operand].dtype.itemsize
    weight_bytes = reached * (Summary.of(spec).bytes / spec.experts if spec.format else one_expert)
    moved = round(
        weight_bytes + tokens * (spec.hidden * spec.dtype.itemsize + spec.out_features * spec.out_dtype.itemsize)
    )
    rate = target.peaks.tflops_16_bit if spec.dtype.itemsize == 2 else target.peaks.tflops_fp32
    compute_us, memory_us = flops / rate / 1e6, moved / target.peaks.terabytes_per_second / 1e6
    return {"flops": flops, "bytes": moved, "compute_us": round(compute_us, 3), "memory_us": round(memory_us, 3)}


def _code(lowered: Lowered) -> str:
    """Return a block's fused FX graph as readable Python, with `spec` in place of the spec's JSON."""
    source = lowered.graph.python_code("module").src.replace("(self, ", "(", 1).replace(repr(lowered.spec.text), "spec")
    return re.sub(r";  (\w+ = )+None$", "", source.strip(), flags=re.MULTILINE) + "\n"


def _json(data: Any) -> str:
    return json.dumps(data, indent=2) + "\n"


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _written_before(folder: Path) -> set[str]:
    """Return the files that an earlier dump wrote into a folder, and that nobody has changed since."""
    try:
        earlier = json.loads((folder / "report.json").read_bytes())
        earlier = DUMP_REPORT.upgrade(earlier["format_version"], earlier)
        paths = [
            path
            for path in earlier["files"]
            if re.fullmatch(r"(\d+-\w+/)?\w+\.\w+", path) and (folder / path).is_file()
        ]
        return {
            "report.json",
            *(path for path in paths if _digest((folder / path).read_bytes()) == earlier["files"][path]),
        }
    except (OSError, ValueError, LookupError, TypeError):
        return set()


def _write(folder: Path, files: dict[str, str]) -> None:
    """Replace an earlier dump by `files`. Raises `FileExistsError`, with no change, if another file is in the way."""
    ours = _written_before(folder)
    for name, text in files.items():
        path = folder / name
        is_same = path.is_file() and path.read_bytes() == text.encode()
        is_blocked = path.parent != folder and (path.parent.is_symlink() or path.parent.is_file())
        if path.is_symlink() or is_blocked or (path.exists() and name not in ours and not is_same):
            raise FileExistsError(f"{path} is in the way, and no dump wrote it as it is; choose another folder")
    for name in ours - files.keys():
        if not (folder / name).parent.is_symlink():
            (folder / name).unlink()
            if not any((folder / name).parent.iterdir()):
                (folder / name).parent.rmdir()
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())
