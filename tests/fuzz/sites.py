"""This module finds the places where a block's source can be mutated, and what the variables there mean."""

import ast
from dataclasses import dataclass

# The corpus names its variables consistently, so a name gives the role. The first one that is defined is taken.
OUTER_ROLES = {
    "self": ["self", "block"],
    "x": ["rows", "x", "slabs"],
    "ids": ["ids"],
    "w": ["weights", "gates", "scores"],
    "out": ["out", "total", "slots", "y"],
}
LOOP_ROLES = {"e": ["e", "index"], "token": ["token", "pairs", "sequence"], "slot": ["slot"]}
PICKS = {"token", "slot", "pairs", "sequence"}  # index tensors with an entry for each of one expert's rows


@dataclass
class Site:
    """A site is a statement that runs, and so also the gap before it. With `statement` None, it is a loop's end."""

    function: ast.FunctionDef
    body: list
    statement: ast.stmt | None
    roles: dict
    loop: "Site | None"  # of the outermost loop around it

    @property
    def position(self):
        return self.body.index(self.statement) if self.statement else len(self.body)

    def insert(self, text, after=False):
        position = self.position + after
        self.body[position:position] = parse(text)


def parse(text):
    """Parse new statements. They get line 0, which counts as having run."""
    statements = ast.parse(text).body
    for statement in statements:
        for node in ast.walk(statement):
            node.lineno = 0
    return statements


def assigned(node):
    return [each.id for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)]


def expressions(statement):
    """List a statement's own nodes, without those of the statements nested in it."""
    children = [child for child in ast.iter_child_nodes(statement) if not isinstance(child, ast.stmt)]
    return [node for child in children for node in ast.walk(child)]


def is_live(statement, lines):
    """Tell whether a statement ran, and is not one of the switches by which the corpus mutates itself."""
    if statement.lineno and statement.lineno not in lines:
        return False
    names = {getattr(node, "attr", None) or getattr(node, "id", None) for node in expressions(statement)}
    return not names & {"mutation", "limits"}


def live_functions(tree, lines):
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    return [each for each in functions if any(statement.lineno in lines for statement in each.body)]


def holds_loop(function):
    return function.name == "mix" or any(isinstance(node, (ast.For, ast.ListComp)) for node in ast.walk(function))


def sites_of(function, lines):
    return list(_walk(function, function.body, {each.arg for each in function.args.args}, set(), None, lines))


def _walk(function, body, outer, inner, loop, lines):
    outer, inner = set(outer), set(inner)
    for statement in body:
        site = Site(function, body, statement, _roles(outer, inner), loop)
        is_docstring = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
        if is_live(statement, lines) and not is_docstring:
            yield site
            if isinstance(statement, ast.For):
                names = inner | set(assigned(statement.target))
                yield from _walk(function, statement.body, outer, names, loop or site, lines)
            elif isinstance(statement, (ast.If, ast.With)):
                yield from _walk(function, statement.body, outer, inner, loop, lines)
        (inner if loop or isinstance(statement, ast.For) else outer).update(assigned(statement))
    if loop:
        yield Site(function, body, None, _roles(outer, inner), loop)


def _roles(outer, inner):
    roles = {}
    for table, defined in ((OUTER_ROLES, outer), (LOOP_ROLES, inner)):
        for role, names in table.items():
            if found := [name for name in names if name in defined]:
                roles[role] = found[0]
    if "whole" in outer or ("x" in outer and ("capacity" in outer or "rows" in outer or "ids" not in outer)):
        roles["whole"] = "whole" if "whole" in outer else "x"  # the tokens before they were flattened
    return roles


def replace(statement, old, text):
    """Put the expression `text` in the place of the node `old`."""
    new = parse(f"({text})")[0].value
    for parent in ast.walk(statement):
        for field, value in ast.iter_fields(parent):
            if value is old:
                setattr(parent, field, new)
            elif isinstance(value, list) and old in value:
                value[value.index(old)] = new
