"""This module holds a mutant while it is being written, and expands the grammar at its sites."""

import ast
import re

from tests.fuzz.grammar import RULES
from tests.fuzz.sites import holds_loop, live_functions, sites_of

# The analysis probes up to 16,384 tokens, so some sizes lie beyond that.
SIZES = {(2, 12): 35, (13, 70): 30, (71, 600): 20, (601, 9000): 8, (16_000, 34_000): 7}


class DoesNotFit(Exception):
    """A mutation needs something that the block or the site does not have."""


class Draft:
    """A draft is the syntax tree of a base, which mutations change in place. `lines` are those that a call runs."""

    def __init__(self, base, lines, rng, axes):
        self.base, self.lines, self.rng, self.axes = base, lines, rng, axes
        self.tree = ast.parse(base.source)
        self.functions = live_functions(self.tree, lines)
        self.loops = [function for function in self.functions if holds_loop(function)]
        self.make = self.tree.body[-1]
        self.named_experts = []
        text = "\n".join(map(ast.unparse, self.loops))
        ranks_weights = re.search(r"\.topk\((places|max)", text)
        overwrites = re.search(r"\[token(, slot)?\] \+?=|\.scatter\(", text)
        self.marks = {"ties": not ranks_weights, "repeats": not ranks_weights and not overwrites}

    def sites(self):
        return [site for function in self.loops for site in sites_of(function, self.lines)]

    def pick(self, options):
        if not (options := list(options)):
            raise DoesNotFit
        return self.rng.choice(options)

    def size(self):
        ranges = [each for each in SIZES if each[1] <= self.base.max_tokens]
        low, high = self.rng.choices(ranges, [SIZES[each] for each in ranges])[0]
        size = self.rng.randint(low, high)
        return 2 ** (size.bit_length() - 1) if self.rng.random() < 0.25 else size

    def expand(self, template, roles):
        """Fill in each field of the template, as `grammar` describes."""
        return re.sub(r"\{(\w+)\}", lambda match: self._field(match[1], roles), template)

    def _field(self, name, roles):
        if name in roles:
            return roles[name]
        if name == "n":
            return str(self.size())
        if name == "axis":
            return str(self.rng.randrange(self.axes))
        if name == "expert":
            self.named_experts.append(self.rng.randrange(self.base.experts))
            return str(self.named_experts[-1])
        if self.marks.get(name):
            return ""
        rules = RULES.get(name, [])
        for rule in self.rng.sample(rules, len(rules)):
            try:
                return self.expand(rule, roles)
            except DoesNotFit:
                continue
        raise DoesNotFit
