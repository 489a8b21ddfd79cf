"""The `moe-compiler` command."""

from __future__ import annotations

import argparse
import json
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Any

import torch

import moe_compiler

from ..api import find_blocks, lower_blocks
from ..findings import Findings
from ..lowering.ir.block import BlockSpec
from ..lowering.plan.block import Lowered
from ..offloading.api import needs_of
from ..runtime.cache import cache_directory
from ..runtime.loader import why_no_kernels
from ..runtime.rounding import make_format, roundable
from .bench import bench
from .dump import DEFAULT_TOKENS, MAX_TOKENS, TARGET_NAMES, check_options, distinct_blocks, report_data, write_dump
from .loading import BadModel, load
from .tune import Tuner

OK, NOT_ALL_FUSED, BAD_INPUT = 0, 1, 2

_EXIT_CODES = "exit status: 0 if all blocks fuse; 1 if one does not, or is wrong, or there is none; 2 for bad input"
_MODEL = (
    "a Hugging Face id, or a folder or config.json of transformers or diffusers (no weights are read); file.py:factory "
    "or module:factory, which returns a module or (module, example_inputs); or a .pt2 from torch.export.save"
)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the `moe-compiler` command with these arguments, or those of the process, and return its exit status."""
    options = _parser().parse_args(arguments)
    try:
        with redirect_stdout(sys.stderr):  # a factory's own prints must not spoil --json
            data, text, is_good = _run(options)
    except (BadModel, OSError, TypeError, ValueError, MemoryError, torch.OutOfMemoryError) as error:
        print(f"moe-compiler: {' '.join(str(error).split())}", file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        return 130
    print(json.dumps(data, indent=2) if options.json else text)
    return OK if is_good else NOT_ALL_FUSED


def _run(options: argparse.Namespace) -> tuple[dict[str, Any], str, bool]:
    """Carry out a subcommand, and return its JSON data, its text, and whether every block fused and was right."""
    if options.command == "dump":
        check_options(options.out, options.target, options.tokens)
    if options.command == "tune" and (obstacle := why_no_kernels(torch.float16, _device())):
        raise BadModel(f"tune needs a GPU that runs the kernels: {obstacle}")
    if not options.quantize and (options.group_size is not None or options.activations):
        raise BadModel("--group-size and --activations need --quantize")
    wanted = make_format(options.quantize, options.group_size, options.activations, False) if options.quantize else None
    with _progress(f"loading {options.model}", patience=30):
        loaded = load(options.model, options.dtype and getattr(torch, options.dtype), options.trust_remote_code)
    if loaded.is_graph and options.command == "bench":
        raise BadModel("bench needs the model's own code: an exported program holds the loop only as it was traced")
    name = Path(options.model).stem if loaded.is_graph else type(loaded.model).__name__
    with _progress(f"analysing {name}", patience=5):
        if isinstance(loaded.model, torch.fx.GraphModule) and loaded.is_graph:
            findings = lower_blocks(loaded.model, tuple(loaded.example_inputs or ()))[1]
        else:
            findings = find_blocks(loaded.model, loaded.example_inputs)
    if wanted and (loaded.scheme or findings.formats):
        raise BadModel(f"--quantize: {options.model} is quantised already")
    for finding in findings:
        if isinstance(lowered := finding.outcome, Lowered):
            form = loaded.scheme.expected(finding.path, lowered.spec.inner) if loaded.scheme else wanted
            if form and isinstance(lowered.spec, BlockSpec):
                findings.formats[finding.path] = form
            elif form:
                findings.decline({finding.path: "only experts of two layers can run quantised"})
    report, data = findings.report(), report_data(name, findings)
    text, is_good = (
        report.table(with_sizes=True) if findings.blocks else f"No MoE block found in {name}.",
        bool(report.fused and not report.declined and not report.waiting),
    )

    if options.command == "explain" and not loaded.is_graph and (needs := needs_of(loaded.model, findings)):
        data["memory"], text = needs.figures(), f"{text}\n\n{needs.table()}"
    if options.command == "dump" and findings.blocks:
        data = write_dump(name, findings, options.out, options.target, options.tokens)
        text += f"\n\nwrote {options.out / 'index.html'}"
    if options.command == "bench" and report.fused:
        data["timings"], table = _bench(findings, options.tokens)
        text, is_good = f"{text}\n\n{table}", is_good and all(row["ok"] for row in data["timings"])
    if options.command == "tune" and report.fused:
        data["tuning"], table = _tune(findings, options)
        text = f"{text}\n\n{table}"
    return data, text, is_good


def _device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def _tune(findings: Findings, options: argparse.Namespace) -> tuple[list[dict[str, Any]], str]:
    last_first = reversed(findings.blocks)  # so that the first of like blocks names them
    blocks = {findings.spec_of(f): (f.path, f.outcome) for f in last_first if isinstance(f.outcome, Lowered)}
    rows, lines = [], []
    for spec, (path, lowered) in reversed(blocks.items()):
        if not isinstance(spec, BlockSpec):
            lines.append(f"{path or '(model)'} is not tuned: its experts are not two-layer MLPs")
            continue
        if obstacle := why_no_kernels(spec.dtype, _device()):
            raise BadModel(f"cannot tune {path or 'the model'}: {obstacle}")
        print(f"tuning {path or 'the model'} ...", file=sys.stderr)
        lines += [path or "(model)", "  up to tokens  timed at  tried  default us  tuned us"]
        for row in Tuner(spec, lowered.routing_dtypes, _device()).run(options.tokens, options.seconds / len(blocks)):
            rows.append({"path": path, **row})
            lines.append("{max_tokens:14}{tokens:10}{tried:7}{default_us:12.1f}{tuned_us:10.1f}".format(**row))
    return rows, "\n".join([*lines, f"results are in {cache_directory()}"])


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) <= 86400:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected 0 to 86400 seconds, got {text!r}")


def _bench(findings: Findings, counts: list[int]) -> tuple[list[dict[str, Any]], str]:
    device = _device()
    gpu, rows, lines = torch.cuda.get_device_name() if device.type == "cuda" else "CPU", [], []
    for first, *_ in distinct_blocks(findings):
        lines += [f"{first.path or '(model)'} on the {gpu}", "  tokens  original ms  fused ms  speed-up    error"]
        print(f"timing {first.path or 'the model'} ...", file=sys.stderr)
        try:
            for row in bench(first, findings.formats.get(first.path), counts, device):
                rows.append(row | {"device": gpu})
                before, after = row["original_ms"], row["fused_ms"]
                figures = f"{row['tokens']:8}{before:13.3f}{after:10.3f}{before / after:9.2f}x{row['error']:9.0e}"
                lines.append(figures if row["ok"] else f"{figures}  WRONG")
        except RuntimeError as error:  # mostly memory; or the original refuses these sizes
            raise BadModel(f"cannot run {first.path or 'the model'} on the {gpu}: {str(error)[:300]}") from error
    return rows, "\n".join(lines)


@contextmanager
def _progress(message: str, patience: float) -> Iterator[None]:
    """Print a message on stderr during a `with` block: at once on a terminal, and in a log after `patience` seconds."""
    timer = threading.Timer(0 if sys.stderr.isatty() else patience, print, [f"{message} ..."], {"file": sys.stderr})
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()


def _counts(text: str) -> list[int]:
    """Parse the value of `--tokens`: token counts with commas between them."""
    counts = [int(part) if part.strip().isdecimal() else 0 for part in text.split(",")]
    if not all(0 < count <= MAX_TOKENS for count in counts):
        raise argparse.ArgumentTypeError(f"expected counts from 1 to {MAX_TOKENS}, as in 1,256; got {text!r}")
    return counts


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("moe-compiler", description="Fuse a model's MoE blocks.", epilog=_EXIT_CODES)
    parser.add_argument("--version", action="version", version=f"moe-compiler {moe_compiler.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in [
        ("explain", "say which blocks fuse, why others do not, and how much memory the model needs"),
        ("dump", "write each block's graphs, spec, schedules and kernels, and a page that shows them"),
        ("bench", "time each block against its original on this machine, and check the result"),
        ("tune", "compile each block's kernels for this GPU, search for quicker schedules, and store them"),
    ]:
        command = commands.add_parser(name, help=summary, description=summary, epilog=_EXIT_CODES)
        command.add_argument("model", metavar="MODEL", help=_MODEL)
        command.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], help="default: the model's own")
        command.add_argument(
            "--trust-remote-code", action="store_true", help="run a model's own code from its repository"
        )
        command.add_argument("--json", action="store_true", help="print JSON in place of a table")
        command.add_argument("--quantize", choices=roundable(), help="for the model quantised to this format")
        command.add_argument("--group-size", type=int, help="as for moe_compiler.quantize")
        command.add_argument("--activations", help="as for moe_compiler.quantize")
        if name == "tune":
            shown = "token counts, each for its bucket (default: every bucket)"
            command.add_argument("--tokens", type=_counts, help=shown)
            command.add_argument(
                "--seconds", type=_seconds, default=300, help="for the search; 0 only compiles (default: 300)"
            )
        elif name != "explain":
            default = list(DEFAULT_TOKENS if name == "dump" or torch.cuda.is_available() else DEFAULT_TOKENS[:-1])
            shown = f"token counts (default: {','.join(map(str, default))})"
            command.add_argument("--tokens", type=_counts, default=default, help=shown)
        if name == "dump":
            command.add_argument("--out", type=Path, required=True, metavar="DIR", help="the folder to write")
            command.add_argument("--target", choices=TARGET_NAMES, default="sm_90", help="default: sm_90")
    return parser
