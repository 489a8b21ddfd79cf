"""Each mutation here changes a draft in place, or raises `DoesNotFit` before it has changed anything."""

import ast
import re
import textwrap
from functools import partial

from tests.fuzz.grammar import THREADS
from tests.fuzz.sites import LOOP_ROLES, PICKS, assigned, expressions, parse, replace, sites_of

# These match the source of an expression that holds one kind of value.
VALUES = {
    "rows": r"(x|rows|copies|ordered)\[[^]]*\]$|(part|group|slab)$",
    "weights": r"(weights|gates|scores)\[[^]]*\]$|weights?$",
    "result": r"(expert|layer|self\.experts\[e\]|block\.run|self\.run_expert)\(.*\)$|.* @ self\.down\[e\]$",
    "inner": r"(F\.silu|F\.gelu|self\.activation)\(.*\)$",
}


def _sometimes_guarded(draft, text, roles, chance):
    if draft.rng.random() >= chance:
        return text
    return draft.expand("if {condition}:\n", roles) + textwrap.indent(text, "    ")


def insert_in_loop(draft, rule, guarded=0.0):
    site = draft.pick(site for site in draft.sites() if site.loop)
    site.insert(_sometimes_guarded(draft, draft.expand(rule, site.roles), site.roles, guarded))


def insert_outside_loop(draft, rule, guarded=0.0):
    """Insert a statement behind the router, so that it cannot make the router's scores tie."""
    site = draft.pick(site for site in draft.sites() if not site.loop and site.roles.keys() & {"ids", "w"})
    roles = {role: name for role, name in site.roles.items() if role not in LOOP_ROLES}
    site.insert(_sometimes_guarded(draft, draft.expand(rule, roles), roles, guarded))


def thread_through_loop(draft):
    """Set a variable or an attribute before the loop, change it inside, and read it afterwards."""
    site = draft.pick(site for site in draft.sites() if site.loop)
    before, inside, after = draft.pick(THREADS)
    roles = site.roles | {"v": "v"}
    before, after = draft.expand(before, site.loop.roles), draft.expand(after, roles)
    site.insert(_sometimes_guarded(draft, draft.expand(inside, roles), roles, 0.3))
    site.loop.insert(after, after=True)
    earlier = [each for each in draft.sites() if each.body is site.loop.body and each.position < site.loop.position]
    is_movable = earlier and "out" not in before and "total" not in before
    (earlier[-1] if is_movable and draft.rng.random() < 0.5 else site.loop).insert(before)


def select_pairs(draft, rule, guarded=0.0):
    """Slice or mask one expert's pairs, where they are found or behind an earlier selection."""

    def finds_pairs(site):
        is_assignment = site.loop and isinstance(site.statement, ast.Assign)
        names = set(assigned(site.statement.targets[0])) if is_assignment else set()
        return names and names <= PICKS and ".any(" not in ast.unparse(site.statement)

    site = draft.pick(filter(finds_pairs, draft.sites()))
    names = assigned(site.statement.targets[0])
    roles = site.roles | {"slot" if name == "slot" else "token": name for name in names}
    selection = draft.expand(rule, roles)
    text = f"{', '.join(names)} = {', '.join(f'{name}[{selection}]' for name in names)}"
    site.insert(_sometimes_guarded(draft, text, roles, guarded), after=True)


def select_twice(draft):
    select_pairs(draft, "{plain_selection}")
    select_pairs(draft, draft.pick(["{plain_selection}", "{selection}"]))


def wrap_value(draft, kind, rule, guarded=0.0):
    if kind == "inner":  # it lies in an expert's own function, whose `self` may not be the block
        sites = [site for function in draft.functions for site in sites_of(function, draft.lines)]
    else:
        sites = draft.sites()
    site, node = draft.pick(
        (site, node)
        for site in sites
        if site.statement
        for node in expressions(site.statement)
        if isinstance(node, (ast.Call, ast.BinOp)) or isinstance(getattr(node, "ctx", None), ast.Load)
        if re.match(VALUES[kind], ast.unparse(node))
    )
    value = f"({ast.unparse(node)})"
    roles = {"v": value} | (site.roles if site.function in draft.loops else {"x": value})
    text = draft.expand(rule, roles)
    if draft.rng.random() < guarded:
        text = f"({text}) if {draft.expand('{condition}', roles)} else {value}"
    replace(site.statement, node, text)


def wrap_statement(draft, header):
    """Put a statement of the loop under a condition or a context."""
    site = draft.pick(site for site in draft.sites() if site.loop and site.statement)
    (wrapper,) = parse(draft.expand(header, site.roles) + "\n    pass")
    site.body[site.position], wrapper.body = wrapper, [site.statement]


def change_constant(draft):
    nodes = [node for site in draft.sites() if site.statement for node in expressions(site.statement)]
    numbers = [node for node in nodes if isinstance(node, ast.Constant) and type(node.value) in (int, float)]
    node = draft.pick(node for node in numbers if isinstance(node.value, float) or node.value > 1)  # not an axis
    if isinstance(node.value, float):
        node.value = draft.pick([node.value / 2, node.value * 1.5, node.value + 0.125])
    else:
        node.value = draft.pick([node.value - 1, node.value + 1, draft.size(), draft.size()])


def widen_router(draft, extra=0):
    """Give the router ids that no expert has."""
    extra = extra or draft.pick([1, 2, 12])
    draft.make.body[-1:-1] = parse(f"block.router = nn.Linear(HIDDEN, EXPERTS + {extra})")


def renumber_experts(draft):
    """Give the experts other ids than their places, as after pruning."""
    site, node = draft.pick(
        (site, node)
        for site in draft.sites()
        if site.statement
        for node in expressions(site.statement)
        if isinstance(node, ast.Compare) and ast.unparse(node.comparators[0]) == site.roles.get("e")
    )
    extra = draft.pick([0, 1, 12, 40])
    numbers = draft.rng.sample(range(draft.base.experts + extra), draft.base.experts)
    if draft.rng.random() < 0.6:  # only the last expert has moved
        numbers = [*range(draft.base.experts - 1), draft.base.experts - 1 + extra]
    replace(site.statement, node.comparators[0], f"{tuple(numbers)}[{site.roles['e']}]")
    draft.named_experts.append(numbers[-1])
    if extra:
        widen_router(draft, extra)


def unroll_comprehensions(draft):
    """Turn a comprehension over the experts into a loop, so that statements can go into it."""
    for site in draft.sites():
        nodes = expressions(site.statement) if site.statement and not site.loop else []
        for node in [node for node in nodes if isinstance(node, ast.ListComp)][:1]:
            target, source = ast.unparse(node.generators[0].target), ast.unparse(node.generators[0].iter)
            if "enumerate" not in source:
                target, source = f"e, ({target})", f"enumerate({source})"
            site.insert(f"pieces = []\nfor {target} in {source}:\n    pieces.append({ast.unparse(node.elt)})")
            replace(site.statement, node, "pieces")


def pass_whole_tokens(draft):
    """Hand the unflattened tokens to a loop that sees only rows, so that it can ask for the size of each axis."""
    forwards = [function for function in draft.functions if function.name == "forward"]
    calls = [
        node
        for function in forwards
        if "x" in [each.arg for each in function.args.args]
        for node in ast.walk(function)
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("self.mix", "self.dispatch")
    ]
    if len(calls) == len(draft.loops) == 1 and not draft.loops[0].decorator_list:
        calls[0].keywords.append(ast.keyword("whole", ast.Name("x", ast.Load())))
        draft.loops[0].args.args.append(ast.arg("whole"))


# Each mutation comes with how often it is drawn. A block with plain ones alone may rightly be fused.
PLAIN = [
    (3, partial(insert_in_loop, rule="{plain_statement}")),
    (3, partial(insert_outside_loop, rule="{plain_routing}")),
    (2, partial(insert_outside_loop, rule="{effect}", guarded=0.3)),
    (1, partial(insert_outside_loop, rule="{check}")),
    (3, partial(select_pairs, rule="{plain_selection}")),
    *[(1, partial(wrap_value, kind=kind, rule="{plain_wrapper}")) for kind in VALUES],
    (1, change_constant),
    (1, widen_router),
]
ANY = [
    *[(weight / 3, mutation) for weight, mutation in PLAIN],
    (3, partial(insert_in_loop, rule="{effect}", guarded=0.4)),
    (4, partial(insert_in_loop, rule="{write}", guarded=0.5)),
    (1, partial(insert_in_loop, rule="{hidden_write}", guarded=0.3)),
    (3, partial(insert_in_loop, rule="{check}", guarded=0.2)),
    (3, partial(insert_in_loop, rule="{jump}")),
    (3, partial(insert_outside_loop, rule="{routing}", guarded=0.3)),
    (1, partial(insert_outside_loop, rule="{write}", guarded=0.3)),
    (9, thread_through_loop),
    (6, partial(select_pairs, rule="{selection}", guarded=0.3)),
    (5, partial(select_pairs, rule="{plain_selection}", guarded=1)),
    (2, select_twice),
    (2, partial(wrap_value, kind="rows", rule="{wrapper}", guarded=0.3)),
    (1, partial(wrap_value, kind="inner", rule="{gradient_wrapper}")),
    (3, partial(wrap_value, kind="weights", rule="{weight_wrapper}", guarded=0.3)),
    (3, partial(wrap_value, kind="result", rule="{result_wrapper}", guarded=0.3)),
    (2, partial(wrap_value, kind="result", rule="{plain_wrapper}", guarded=1)),
    (2, partial(wrap_statement, header="if {condition}:")),
    (0.5, partial(wrap_statement, header="with torch.no_grad():")),
    (0.5, partial(wrap_statement, header="with torch.set_grad_enabled(bool({condition})):")),
    (1.5, renumber_experts),
]
