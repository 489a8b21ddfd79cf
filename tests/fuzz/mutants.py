"""This module makes the mutant of a seed, and loads its source as a module."""

import ast
import contextlib
import difflib
import importlib.util
import itertools
import random
import re
import sys
from dataclasses import dataclass

import torch

from tests.fuzz import mutations
from tests.fuzz.bases import choose_base
from tests.fuzz.calls import Call, arguments
from tests.fuzz.draft import DoesNotFit, Draft
from tests.fuzz.grammar import ATTRIBUTES
from tests.fuzz.sites import expressions, is_live, parse

PLAIN_SHARE = 0.3
_file_numbers = itertools.count()


@dataclass(frozen=True)
class Mutant:
    """A mutant is the source of a file whose `make(device)` builds a block, with what is needed to test it."""

    seed: int
    source: str
    base_source: str = ""
    name: str = ""
    sizes: tuple = ()  # the whole numbers in the statements that run
    named_experts: tuple = ()
    max_tokens: int = 600
    axes: int = 2  # of the tokens
    weights_at_rewrite: str = "real"  # or "meta" or "zero", which blind a numeric check
    gives_example: bool = True

    @property
    def diff(self):
        lines = difflib.unified_diff(self.base_source.splitlines(), self.source.splitlines(), lineterm="", n=2)
        return "\n".join(list(lines)[2:])

    @property
    def added(self):
        return "\n".join(line for line in self.diff.splitlines() if line.startswith("+"))

    def __str__(self):
        example = "an example" if self.gives_example else "no example"
        return f"{self.name}, {self.axes} token axes, rewritten with {self.weights_at_rewrite} weights and {example}"


@contextlib.contextmanager
def built(source, seed, folder, device="cpu"):
    """Write the source to a new file, import it, and give its block. Each block so has globals of its own."""
    path = folder / f"mutant_{next(_file_numbers)}.py"
    path.write_text(source)
    module = importlib.util.module_from_spec(importlib.util.spec_from_file_location(path.stem, path))
    sys.modules[path.stem] = module
    try:
        exec(compile(source, str(path), "exec"), vars(module))
        torch.manual_seed(seed)
        yield module.make(device)
    finally:
        del sys.modules[path.stem]
        path.unlink()


def example_call(axes):
    return Call((2, 3, 5) if axes == 3 else (2, 9))


def _lines_that_run(base, seed, folder):
    lines = set()

    def note(frame, event, _):
        if frame.f_code.co_filename != file:
            return None
        if event == "line":
            lines.add(frame.f_lineno)
        return note

    with built(base.source, seed, folder) as block:
        file, previous = sys.modules[type(block).__module__].__file__, sys.gettrace()
        inputs = [arguments(block, call) for call in (example_call(2), Call((1, 30), crowded=(0, 1)))]
        sys.settrace(note)
        try:
            for each in inputs:
                block(*each)
        finally:
            sys.settrace(previous)
    return lines


def _mutate(draft, table):
    rng, count = draft.rng, draft.rng.choices([1, 2, 3], [55, 30, 15])[0]
    if rng.random() < 0.7:
        mutations.unroll_comprehensions(draft)
    if table is mutations.ANY and rng.random() < 0.5:
        mutations.pass_whole_tokens(draft)
    while count:
        with contextlib.suppress(DoesNotFit):
            rng.choices([mutation for _, mutation in table], [weight for weight, _ in table])[0](draft)
            count -= 1
            if rng.random() < 0.6:  # of several hard mutations, one may have the block declined and hide the rest
                table = mutations.PLAIN
    text = "\n".join(map(ast.unparse, draft.functions))
    for name, statement in ATTRIBUTES.items():
        if re.search(rf"(self|block)\.{name}\b", text):
            draft.make.body[-1:-1] = parse(draft.expand(statement, {}))


def _sizes(draft):
    statements = [node for node in ast.walk(draft.tree) if isinstance(node, ast.stmt) and is_live(node, draft.lines)]
    constants = [node.value for each in statements for node in expressions(each) if isinstance(node, ast.Constant)]
    return tuple(sorted({value for value in constants if type(value) is int and value > 1}))


def _runs(source, seed, folder, axes):
    with built(source, seed, folder) as block:
        try:
            block(*arguments(block, example_call(axes)))
        except Exception:
            return False
    return True


def make_mutant(seed, folder):
    """Make the seed's mutant. Mutations are drawn again until the block runs on its example."""
    rng = random.Random(seed)
    base = choose_base(rng, seed)
    lines = _lines_that_run(base, seed, folder)
    table = mutations.PLAIN if rng.random() < PLAIN_SHARE else mutations.ANY
    weights = rng.choices(["real", "meta", "zero"], [45, 45, 10])[0]
    for attempt in range(200):
        rng = random.Random(f"{seed} {attempt}")
        draft = Draft(base, lines, rng, axes=3 if rng.random() < 0.2 else 2)
        _mutate(draft, table)
        source = ast.unparse(draft.tree)
        if source != base.source and _runs(source, seed, folder, draft.axes):
            return Mutant(
                seed,
                source,
                base_source=base.source,
                name=base.constructor,
                sizes=_sizes(draft),
                named_experts=tuple(draft.named_experts),
                max_tokens=base.max_tokens,
                axes=draft.axes,
                weights_at_rewrite=weights,
                gives_example=draft.axes == 3 or rng.random() < 0.85,
            )
    raise RuntimeError(f"no mutant of {base.constructor} runs, for seed {seed}")
