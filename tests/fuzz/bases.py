"""This module picks the block of the corpus that a mutant starts from."""

import ast
import functools
import inspect
from dataclasses import dataclass

from tests.corpus import composed, dropping, forms, idioms, kinds, own_rows, routed

HIDDEN, INNER = 8, 6

# How often each family of blocks is drawn.
FAMILIES = {"idioms": 36, "kinds": 28, "unflattened": 6, "own_rows": 6, "routed": 5, "dropping": 7, "composed": 12}
FIRST_SEED_OF_FORMS = 200  # from here on, every fourth seed draws on `forms`. Tests name the mutants of earlier ones
# These edits remove what would let two right models differ, and make the analysis cheaper.
EDITS = {
    "nn.Dropout(dropout)": "nn.Identity()",
    "nn.Dropout(0.1)": "nn.Identity()",
    "torch.empty_like": "torch.zeros_like",  # a mutant may leave rows unwritten
    ".argsort()": ".argsort(stable=True)",
    "sorted=False": "sorted=True",
    "choose([16, 24]), choose([8, 20]), choose([6, 8]), choose([1, 2, 3])": "HIDDEN, INNER, EXPERTS, choose([1, 2, 2])",
    "from tests.corpus.kinds import EXPERTS, HIDDEN, _Block": "",
    "from tests.corpus.kinds import EXPERTS, HIDDEN, TOP_K, _Block": "",
    "from tests.corpus.kinds import BALANCE_TERMS, EXPERTS, HIDDEN, INNER, TOP_K, _Block": "",
}
# The first two are random or round inside the experts, and `.to()` does not reach the third one's experts.
LEFT_OUT = (kinds.DropoutInExperts, kinds.HalfPrecisionResults, kinds.ExpertsInPlainList)
# These take seconds to analyse, so they are drawn less often.
SLOW = {"buffered", "one_hot_tensors", "spare_row", "SlabsEndToEnd"}
# These loop over chunks of tokens, need memory for the square of their number, or rank them, where ties become likely.
FEW_TOKENS = SLOW | {"OneHotPlaces", "RoutesInChunks", "heaviest", "ExpertsChooseTokens", "OneHotRouterReportsLoss"}


@dataclass(frozen=True)
class Base:
    """A base is the source of a corpus file, with the expression that builds one of its blocks."""

    source: str
    constructor: str
    experts: int
    max_tokens: int


@functools.cache
def _source(*modules):
    text = "\n".join(inspect.getsource(module) for module in modules)
    for old, new in EDITS.items():
        text = text.replace(old, new)
    return ast.unparse(ast.parse(text))


def _pick(rng, options):
    names = [option.__name__ for option in options]
    return rng.choices(names, [0.15 if name in SLOW else 1 for name in names])[0]


def choose_base(rng, seed):
    """Draw a block that fuses when it is not mutated."""
    family = rng.choices(list(FAMILIES), list(FAMILIES.values()))
    family = ["forms"] if seed >= FIRST_SEED_OF_FORMS and seed % 4 == 0 else family
    experts = rng.choices([4, 6, 16], [90, 8, 2])[0]
    match family[0]:
        case "idioms":
            name = _pick(rng, idioms.FUSABLE + idioms.CAPACITIES + [idioms.WhereIndexAdd] * 4)
            source, arguments = _source(idioms), f"HIDDEN, INNER, EXPERTS, {rng.choice([1, 2, 2, 2, 3])}"
        case "kinds":
            name = _pick(rng, [kind for kind in kinds.KINDS if kind not in LEFT_OUT])
            source, arguments = _source(kinds), ""
        case "unflattened":
            name = _pick(rng, [kinds.ThresholdOnScores, kinds.CopiesByMask, kinds.RoutesWholeSequences])
            source, arguments = _source(kinds), ""
        case "own_rows":
            name = _pick(rng, own_rows.BLOCKS)
            source, arguments = _source(kinds, own_rows), ""
        case "routed":
            name = _pick(rng, routed.BLOCKS)
            source, arguments = _source(kinds, routed), ""
        case "forms":
            name, experts = _pick(rng, forms.ARRANGED + forms.OTHERS), min(experts, 6)
            source, arguments = _source(kinds, forms), ""
        case "dropping":
            name, expert = _pick(rng, dropping.SPELLINGS), rng.choice(["mlp"] * 9 + list(dropping.EXPERT_KINDS))
            source, arguments = _source(dropping), f"{rng.randrange(100)}, {name}, {expert!r}"
            experts = min(experts, 6)
        case "composed":
            name, experts = "Composed", min(experts, 6)
            source, arguments = _source(composed), str(rng.randrange(1000))
    constructor = f"{'Dropping' if family[0] == 'dropping' else name}({arguments})"
    source += f"\nHIDDEN, INNER, EXPERTS = ({HIDDEN}, {INNER}, {experts})\nLOG = []\n"
    source += f"\ndef make(device):\n    block = {constructor}\n    return block.to(device)"
    return Base(source, constructor, experts, 600 if name in FEW_TOKENS or "Slabs" in name else 70_000)
