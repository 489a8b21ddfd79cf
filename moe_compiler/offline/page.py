"""Renders a dump's `index.html`: one file with no scripts and no outside resources. All users' text is escaped."""

from __future__ import annotations

from html import escape
from importlib import resources
from typing import Any

from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import CppLexer, PythonLexer

from ..lowering.schedule.target import TARGETS
from ..report import WAITS, DeclinedBlock, FusedBlock, WaitingBlock, folded

_MAX_ROWS = 24  # in one box

_KERNELS = {
    "count_pairs": "counts each expert's pairs",
    "sort_pairs": "sorts the (token, expert) pairs by expert",
    "quantize_tokens": "rounds the tokens to 8 bits",
    "quantize_x": "rounds the tokens to 8 bits",
    "quantize_h": "rounds the activations to 8 bits",
    **dict.fromkeys(("up_scale_ranges", "down_scale_ranges"), "finds each output's largest scale"),
    "spread": "copies the tokens into that order",
    "select_tiles": "lists the tiles of the few experts whose weights are converted at a time",
    "up_dequantize": "converts the first weights",
    "up_matmul": "multiplies each expert's tokens, and applies {activation}",
    "down_dequantize": "converts the second weights",
    "down_matmul": "multiplies each expert's rows",
    "combine": "sums each token's rows in fp32",
    "up_matvec": "multiplies, and applies {activation}",
    "down_matvec": "multiplies by the second matrix",
    "sum_pairs": "sums each token's experts",
    "run_experts": "sorts the pairs, multiplies, applies {activation}, multiplies again, and sums each token's rows",
}


def render(data: dict[str, Any], files: dict[str, str], loops: list[list[tuple[str, int]]]) -> str:
    """Return a dump's page as HTML.

    `data` is the content of `report.json`, and `files` has the dump's other files by path. `loops` has the result of
    `loop_excerpt` for each of the report's `blocks`.
    """
    style = resources.files(__package__).joinpath("page.css").read_text() + HtmlFormatter().get_style_defs(".highlight")
    fused, name = {block["path"]: FusedBlock(**block) for block in data["fused"]}, escape(data["model"])
    total = len(fused) + len(data["declined"]) + len(data["waiting"])
    parts = [
        f'<!doctype html>\n<html lang="en"><meta charset="utf-8"><title>{name} - moe-compiler</title>',
        f'<meta name="viewport" content="width=device-width"><style>\n{style}</style>\n<h1>{name}</h1>',
        f'<p class="note">{len(fused)} of {total} MoE blocks fused, for {escape(data["target"])}</p>',
    ]
    for paths, block in folded([DeclinedBlock(**block) for block in data["declined"]]):
        text = (
            f"<b>{escape(paths)}</b> is declined: {escape(block.reason)}<br><code>{escape(block.source or '')}</code>"
        )
        parts.append(f'<p class="box declined">{text}</p>')
    for paths, _ in folded([WaitingBlock(**block) for block in data["waiting"]]):
        parts.append(f'<p class="box declined"><b>{escape(paths)}</b> {WAITS}</p>')
    for block, loop in zip(data["blocks"], loops, strict=True):
        members = [fused[path] for path in block["paths"]]
        parts.append(f"<h2>{escape(', '.join(paths for paths, _ in folded(members)))}</h2>")
        parts.append(_picture(block, members[0], loop))
        if data["target"] in TARGETS:
            parts.append(_roofline(block["cases"], data["target"]))
        parts.append(_sources(block, files))
    return "\n".join(parts) + "\n</html>\n"


def _box(title: str, rows: list[tuple[str, str]], kind: str = "") -> str:
    if len(rows) > _MAX_ROWS:
        rows = [*rows[:_MAX_ROWS], (f"... and {len(rows) - _MAX_ROWS} more", "")]
    lines = "".join(f"<div>{_code(code)}<span>{escape(note)}</span></div>" for code, note in rows)
    return f'<div class="box {kind}"><b>{escape(title)}</b>{lines}</div>'


def _code(line: str) -> str:
    """Return a line of code as HTML. An indented line that wraps goes on to the right of where it began."""
    indentation = len(line) - len(line.lstrip(" "))
    style = f' style="--hang:{indentation + 2}ch"' if indentation else ""
    return f"<code{style}>{escape(line)}</code>"


def _op_count(ops: int) -> str:
    return {0: "", 1: "1 op"}.get(ops, f"{ops:,} ops")


def _picture(block: dict[str, Any], sizes: FusedBlock, loop_lines: list[tuple[str, int]]) -> str:
    """Return a block's "Before" and "After" columns. "After" shows the kernels for the largest token count."""

    def steps(stage: str) -> list[tuple[str, str]]:
        return [(step["code"], _op_count(step["ops"])) for step in block["steps"] if step["stage"] == stage]

    head = _box(
        "Routing, kept as it is" if steps("before") else "Tokens, expert ids and routing weights", steps("before")
    )
    tail = _box("The rest, kept as it is" if steps("after") else "Result", steps("after"))
    rows = [(code, _op_count(ops)) for code, ops in loop_lines]
    loop = _box(f"The loop over {sizes.experts} experts, folded", rows, "loop")
    kernels, tokens = [("Steps on sorted rows", "{activation}")], "any number of tokens"
    if sizes.dtype == "float64":
        kernels = [("PyTorch ops", "float64 has no kernels")]
    if block.get("sources"):
        kernels = [("run_experts", _KERNELS["run_experts"])]
    if block["cases"]:
        largest = block["cases"][-1]
        kernels = [(name, _KERNELS[name]) for name in largest["launches"]]
        tokens = "1 token" if largest["tokens"] == 1 else f"{largest['tokens']:,} tokens"
    fused = "".join(_box(name, [(text.format(activation=sizes.activation), "")], "kernel") for name, text in kernels)
    facts = f"{sizes.experts} experts, top {sizes.top_k}, hidden {sizes.hidden}, inner {sizes.inner}, {sizes.dtype}"
    if sizes.format:
        facts += f"; the experts are quantised to {sizes.format}"
    return (
        f'<p class="note">{escape(facts)}</p><div class="sides"><div><h3>Before</h3>{head}{loop}{tail}</div>'
        f"<div><h3>After, for {tokens}</h3>{head}{fused}{tail}</div></div>"
    )


def _roofline(cases: list[dict[str, Any]], target: str) -> str:
    peaks, rows = TARGETS[target].peaks, []
    assert peaks
    for case in cases:
        floor = max(case["compute_us"], case["memory_us"], 1e-3)
        bars = "".join(
            f'<div class="bar {kind}" title="{kind}" style="width:{100 * case[f"{kind}_us"] / floor:.0f}%"></div>'
            for kind in ("compute", "memory")
        )
        bound = "arithmetic" if case["compute_us"] > case["memory_us"] else "memory"
        cells = [
            f"{case['tokens']:,}",
            case["form"].lower(),
            f"{case['flops'] / 1e9:,.2f}",
            f"{case['bytes'] / 1e6:,.1f}",
        ]
        cells += [f"{case['flops'] / case['bytes']:,.1f}", f"{floor:,.1f} us", bound, bars]
        rows.append("<tr>" + "".join(f"<td>{cell}</td>" for cell in cells))
    headings = ["Tokens", "Form", "GFLOP", "MB", "FLOP/byte", "Floor", "Bound by", "Arithmetic (blue), memory (orange)"]
    head = "".join(f"<th>{heading}</th>" for heading in headings)
    return (
        f'<h3>Roofline</h3><p class="note">Calculated for uniform routing from the data sheet of the '
        f"{peaks.gpu}, and not measured.</p><table><tr>{head}{''.join(rows)}</table>"
    )


def _sources(block: dict[str, Any], files: dict[str, str]) -> str:
    parts = ["<h3>Generated code</h3>"]
    kernels = block.get("sources") or [case["kernels"] for case in block["cases"]]
    for name in [f"{block['folder']}/graph_after.txt", *kernels]:
        code = highlight(files[name], CppLexer() if name.endswith(".cpp") else PythonLexer(), HtmlFormatter())
        parts.append(f"<details><summary><code>{escape(name)}</code></summary>{code}</details>")
    return "\n".join(parts)
