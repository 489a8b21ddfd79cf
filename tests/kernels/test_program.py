"""A program holds every decision, and its file is what the program says, printed for a reader."""

import ast
import math
import re
from dataclasses import replace

import pytest

from moe_compiler.codegen import generate
from moe_compiler.codegen.parts import source
from moe_compiler.lowering.ir.matmuls import up_matmul
from moe_compiler.lowering.ir.names import with_names
from moe_compiler.lowering.schedule.block_programs import (
    down_backward_program,
    forward_program,
    training_program,
    up_backward_program,
)
from moe_compiler.lowering.schedule.choose import choose_forward, choose_training, token_buckets
from moe_compiler.lowering.schedule.program import Allocate, Free, KernelStep, Needs
from moe_compiler.lowering.schedule.steps import Down, Sort
from moe_compiler.lowering.schedule.target import TARGETS
from moe_compiler.quantization.convert import quantized_spec
from moe_compiler.runtime.rounding import make_format
from tests.support import kernel_corpus
from tests.support.cases import CASES, Case, Layer

QWEN = Case(experts=128, top_k=8, hidden=2048, inner=768)


def program_for(spec, tokens):
    return forward_program(spec, choose_forward(spec, TARGETS["sm_90"], tokens))


@pytest.mark.parametrize("name", [None, "fp8_block", "int4"])
def test_a_file_launches_what_its_program_lists(name):
    plain = Layer(QWEN, "meta").spec
    spec = quantized_spec(plain, make_format(name, None, None, False)) if name else plain
    for tokens in token_buckets(spec):
        program = program_for(spec, tokens)
        lines = [line.value for line in ast.parse(generate(program)).body[-1].body if isinstance(line, ast.Expr)]
        calls = [call for call in lines if isinstance(call, ast.Call)]
        options = [{keyword.arg: keyword.value.value for keyword in call.keywords} for call in calls]
        assert [call.func.value.id for call in calls] == [launch.kernel for launch in program.launches]
        assert [(each["num_warps"], each.get("num_stages", 0)) for each in options] == [
            (launch.warps, launch.stages) for launch in program.launches
        ]


@pytest.mark.parametrize("name", ["fp8_block", "mxfp4"])
def test_kernels_that_overlap_follow_the_sort_and_end_by_waiting_for_it(name):
    """Later, they might get memory that a running kernel reads. Without the wait, the matmul would not wait either."""
    spec = quantized_spec(Layer(QWEN, "meta").spec, make_format(name, None, "fp8", False))
    program = program_for(spec, 1024)
    steps = [step for step in program.steps if isinstance(step, (KernelStep, Free))]
    overlapping = [step for step in steps if isinstance(step, KernelStep) and step.overlaps_previous]
    assert type(steps[0]) is Sort and steps[1 : 1 + len(overlapping)] == overlapping != []
    bodies = {each.name: each.body for each in ast.parse(generate(program)).body if isinstance(each, ast.FunctionDef)}
    assert {ast.unparse(bodies[step.launch.kernel][-1]) for step in overlapping} == {"gdc_wait()"}


@pytest.mark.parametrize(("target", "count"), [("sm_90", 3), ("sm_89", 0)])
def test_gradient_kernels_overlap_only_each_other(target, count):
    """The first waits for all that came before, and nothing is allocated or freed until the last has started."""
    spec = Layer(replace(QWEN, layout="modules", bias=True), "meta").spec
    needs = Needs(True, False, tuple(up_matmul(spec).operands))
    program = up_backward_program(spec, choose_training(spec, TARGETS[target], 8192), needs)
    first, *others = program.steps[-4:]
    assert sum(step.overlaps_previous for step in program.kernels) == count
    functions = [each for each in ast.parse(generate(program)).body if isinstance(each, ast.FunctionDef)]
    bodies = {each.name: list(map(ast.unparse, each.body)) for each in functions}
    assert ("gdc_wait()\ngdc_launch_dependents()" in "\n".join(bodies[first.launch.kernel])) == bool(count)
    assert [bodies[step.launch.kernel][-1] for step in others].count("gdc_wait()") == count


@pytest.mark.parametrize("activation", ["swiglu", "relu2"])
@pytest.mark.parametrize(("hidden", "inner"), [(2048, 768), (2880, 2880), (5120, 8192)])
def test_transposed_weights_are_read_in_runs_of_128_bytes(hidden, inner, activation):
    spec = Layer(Case("transposed", 16, 1, hidden, inner, activation=activation), "meta").spec
    for tokens in token_buckets(spec)[1:]:
        schedule = choose_forward(spec, TARGETS["sm_90"], tokens)
        assert min(schedule.up.block_n, schedule.down.block_n) * spec.dtype.itemsize >= 128, tokens


@pytest.mark.parametrize(
    ("layout", "needs_rows", "has_own_memory"),
    [
        ("stacked", True, False),
        ("modules", True, False),
        ("stacked", False, True),
        ("interleaved_transposed", True, True),
    ],
)
def test_the_activations_gradient_waits_in_the_next_ones_memory_where_it_can(layout, needs_rows, has_own_memory):
    spec = Layer(replace(QWEN, layout=layout), "meta").spec
    program = down_backward_program(spec, choose_training(spec, TARGETS["sm_90"], 8192), Needs(needs_rows, True, ()))
    assert ("d_h" in [step.name for step in program.steps if isinstance(step, Allocate)]) == has_own_memory


def test_a_changed_step_changes_the_file():
    program = program_for(Layer(QWEN, "meta").spec, 64)
    steps = [replace(step, tile=replace(step.tile, stages=7)) if type(step) is Down else step for step in program.steps]
    assert "num_stages=7" not in generate(program) and "num_stages=7" in generate(replace(program, steps=tuple(steps)))


@pytest.mark.parametrize("case", [*CASES, Case(shared=True)], ids=str)
def test_names_are_distinct_and_leave_the_spec_as_it_was(case):
    named = with_names(spec := Layer(case, "meta").spec)
    assert named == spec and named.text == spec.text
    assert len(set(named.names)) == len(spec.operands) and all(map(str.isidentifier, named.names))


def test_every_file_is_tidy_and_wrapping_changes_no_meaning(monkeypatch):
    groups = [list(files.values()) for name, files in kernel_corpus.groups()]
    writers = {write(): write for files in groups for write in (files[0], files[-1])}
    monkeypatch.setattr(source, "_WIDTH", 10**6)
    residue = re.compile(
        r"^ *(\w+) = \1$|(\*|//|%) 1(?![\d.e])|\b1 columns|\bw\d\b|<[A-Z_]+[=:]|\+ -\d|\bv\d", re.MULTILINE
    )
    for text, write_unwrapped in writers.items():
        assert not residue.search(text)
        assert max(map(len, text[text.index("\nimport ") :].splitlines())) <= 120
        tree = ast.parse(text)
        assert ast.dump(tree) == ast.dump(ast.parse(write_unwrapped()))
        assert_has_nothing_needless(tree)


def assert_has_nothing_needless(tree):
    """No function, constant or variable goes unread, and no loop with literal bounds has a single turn."""

    def read_in(node):
        return {each.id for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Load)}

    functions = [each for each in tree.body if isinstance(each, ast.FunctionDef)]
    constants = {each.targets[0].id for each in tree.body if isinstance(each, ast.Assign)}
    assert (constants | {each.name for each in functions}) - read_in(tree) <= {"run", "empty"}
    for function in functions:
        read = read_in(function)
        for node in ast.walk(function):
            if isinstance(node, (ast.Assign, ast.AnnAssign)):
                targets = ast.walk(node.targets[0] if isinstance(node, ast.Assign) else node.target)
                assert read & {each.id for each in targets if isinstance(each, ast.Name)}, ast.unparse(node)
            if isinstance(node, ast.For) and (bounds := getattr(node.iter, "args", None)):
                is_literal = all(isinstance(each, ast.Constant) for each in bounds)
                assert not is_literal or len(range(*(each.value for each in bounds))) > 1, ast.unparse(node.iter)


@pytest.mark.parametrize("card", TARGETS)
@pytest.mark.parametrize(("name", "most"), [("nf4", 0), ("mxfp4", 0), ("int8", 2**29)])
def test_no_program_copies_packed_weights_or_over_512_mib_of_others(name, most, card):
    sizes = replace(QWEN, hidden=2880, inner=2880)  # GPT-OSS-120B's
    spec, target = quantized_spec(Layer(sizes, "meta").spec, make_format(name, None, None, False)), TARGETS[card]
    for tokens in token_buckets(spec):
        training = choose_training(spec, target, tokens)
        programs = [forward_program(spec, choose_forward(spec, target, tokens)), training_program(spec, training)]
        for backward in (up_backward_program, down_backward_program):
            programs.append(backward(spec, training, Needs(True, False, ())))
        buffers = [step for each in programs for step in each.steps if isinstance(step, Allocate)]
        copies = [step for step in buffers if "dense" in step.name]
        assert bool(copies) == bool(most) and all(2 * math.prod(step.shape) <= most for step in copies)
