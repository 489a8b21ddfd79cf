"""Imports run one way: each part of the source imports only itself and the parts before it."""

import ast
import graphlib
import importlib.util
from pathlib import Path

ROOT = Path(__file__).parents[2]
LOWERING = (
    "decline paths budget privates thread_state ir schedule size_expressions example marks peft zero3 diffusers "
    "capture detect lift replace guards verify plan outline"
)
ABOVE = (
    "codegen report strict arguments registration runtime ops stores analysis quantization.coded "
    "checkpoints.config_keys checkpoints.schemes "
    "checkpoints.readers checkpoints.experts checkpoints.state_dicts quantization checkpoints offloading moving "
    "calls dispatch "
    "install search findings api status backend functional permutation quantization.api offloading.api "
    "huggingface pretrained "
    "parallel offline __init__ __main__"
)
ORDER = ["migrations", "lowering.__init__", *(f"lowering.{part}" for part in LOWERING.split()), *ABOVE.split()]


def modules():
    """Each file, by its module's name within the package."""
    for folder, prefix in [("lowering", ["lowering"]), ("codegen", ["codegen"]), ("moe_compiler", [])]:
        for file in (ROOT / folder).rglob("*.py"):
            parts = file.relative_to(ROOT / folder).with_suffix("").parts
            if parts[0] not in ("lowering", "codegen"):
                yield ".".join([*prefix, *parts]), file


MODULES = dict(modules())


def imports(name, with_types=True):
    tree = ast.parse(MODULES[name].read_text())
    if not with_types:
        tree.body = [each for each in tree.body if not ast.unparse(each).startswith("if TYPE_CHECKING")]
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            package = f"moe_compiler.{name}".rpartition(".")[0]
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            if source.startswith("moe_compiler"):
                yield from (f"{source}.{each.name}".removeprefix("moe_compiler.") for each in node.names)


def rank(name):
    return ORDER.index(max((part for part in ORDER if f"{name}.".startswith(f"{part}.")), key=len))


def test_imports_run_one_way():
    edges = [(name, other) for name in MODULES for other in imports(name)]
    assert len(edges) > len(MODULES)
    assert [(name, other) for name, other in edges if rank(other) > rank(name)] == []


def test_no_modules_import_each_other_in_a_cycle():
    def module_of(name):
        return next((each for each in (name, name.rpartition(".")[0]) if each in MODULES), None)

    graph = {name: set(filter(None, map(module_of, imports(name, with_types=False)))) for name in MODULES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_only_the_loader_and_the_dump_print_programs():
    users = {name for name in MODULES if any(other.startswith("codegen") for other in imports(name))}
    assert {name for name in users if not name.startswith("codegen")} == {
        "runtime.loader",
        "runtime.cpu_runner",
        "runtime.cpu_libraries",
        "offline.dump",
    }
