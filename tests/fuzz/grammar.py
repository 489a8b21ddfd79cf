"""This module holds the text that mutations are composed from.

A field such as `{size}` expands to one of its rules in `RULES`, or to a variable of the site: `self`, `x` (the tokens),
`whole` (the tokens with all their axes), `ids`, `w` (the routing weights), `out` (the sum), and inside the loop `e`,
`token` and `slot`. `{v}` is the expression being wrapped. `{n}` is a size, `{expert}` an expert's number, and `{axis}`
a token axis. A rule that needs a variable which the site lacks is passed over.

Rules whose names start with `plain_` leave a block that may rightly be fused. `{repeats}` and `{ties}` expand to
nothing. They mark rules that can name a token twice for one expert, or make weights equal. Such rules are passed over
in a block for which torch would then define no result.
"""

RULES = {
    # Numbers
    "factor": ["0.5", "1.5", "-1.0", "0.9", "2"],
    "level": ["0.1", "0.2", "0.3", "0.45", "0.6"],
    "step": ["2", "3", "4", "8"],
    "compare": ["<", ">", "<=", ">=", "==", "!=", "<", ">"],
    "count": [
        "len({token})", "{token}.shape[0]", "{token}.numel()", "int(({ids} == {e}).sum())",
        "({ids} == {e}).sum().item()",
    ],
    "tokens": [
        "len({x})", "{x}.shape[0]", "{x}.numel() // HIDDEN", "{ids}.numel()", "{whole}.shape[{axis}]",
        "{whole}.size({axis})",
    ],
    "size": ["{count}", "{tokens}"],
    "plain_limit": [
        "{n}", "{n}", "len({x}) // {step} + 1", "max({n}, len({x}) // {step})", "int({level} * len({x})) + 1",
    ],
    "limit": [
        "{plain_limit}", "{plain_limit}", "{tokens} // {step}", "min({n}, {tokens})", "{tokens} % {n}", "{n} + {e}",
        "{count} // {step} * {step}", "{count} // {n} * {n}", "{count} - 1", "({n} if {condition} else None)",
        "({n} if {condition} else {n})", "max({tokens} - {n}, 1)", "({tokens} + {n}) // {n} * {step}",
    ],
    "pair_weights": ["{w}[{token}, {slot}]"],
    "statistic": [
        "{count}", "{count}", "{pair_weights}.sum()", "{pair_weights}.square().sum()", "{out}.square().sum()",
        "{x}[{token}].square().sum()", "{token}.sum()", "({ids} == {e}).sum()", "{e} + 1", "{w}.square().sum()",
        "{tokens}",
    ],
    "number": [
        "{count}", "{pair_weights}.detach().sum()", "({ids} == {e}).sum()", "{out}.detach().square().sum()", "1",
    ],
    "kept": ["{statistic}", "{statistic}", "{token}", "{out}.clone()", "{out}", "{pair_weights}", "{ids}.clone()"],
    # Conditions
    "on_expert": ["{e} == {expert}", "{e} == {expert}", "{e} != {expert}", "{e} {compare} {expert}", "{e} % 2 == 1"],
    "on_size": [
        "{size} {compare} {n}", "{size} {compare} {n}", "{whole}.shape[{axis}] {compare} {n}", "{size} % {n} == 0",
        "{size} % {step} == 1", "{n} < {size} < {n}", "{whole}.shape[{axis}] > 1", "{size} == 1", "{size} == 0",
        "{count} > {tokens} // 2", "{count} == len({x})", "{whole}.shape[0] {compare} {whole}.shape[1]",
        "{size} in ({n}, {n})",
    ],
    "on_mode": [
        "{self}.training", "not {self}.training", "torch.is_grad_enabled()", "not torch.is_grad_enabled()",
        "{self}.flag", "not {self}.flag", "{x}.dtype == torch.float64", "{x}.requires_grad", "{x}.is_contiguous()",
    ],
    "on_value": ["({pair_weights} > {level}).all()", "({ids} == {expert}).any()", "{w}.sum() > {n}"],
    "simple_condition": ["{on_expert}", "{on_expert}", "{on_size}", "{on_size}", "{on_size}", "{on_mode}"],
    "condition": [
        *["{simple_condition}"] * 7, "{on_value}", "({simple_condition}) and ({simple_condition})",
        "({on_expert}) and ({on_size})", "({simple_condition}) or ({simple_condition})",
    ],
    # Indices into one expert's pairs
    "plain_selection": [":{plain_limit}", ":{plain_limit}", "{pair_weights} > {level}", ":"],
    "selection": [
        ":{limit}", ":{limit}", ":{limit}", "{limit}:", "-{n}:", ":-{n}", ":-1", "1:", "::{step}", "{n}:{n}",
        ":{n}:{step}", "{token} {compare} {n}", "{token} % {n} != 0", "{token} % {step} == 0", "{token} < {limit}",
        "{slot} == 0", "({slot} == 0) | ({token} < {n})", "{pair_weights} {compare} {level}", "{token} != {e}",
        "({pair_weights} > {level}) | ({token} > {n})", "torch.arange(len({token}), device={x}.device) != {n}",
        "torch.arange(len({token}), device={x}.device).flip(0)[:{limit}]", "{x}[{token}, 0] > -{level}",
        "{token} % {whole}.shape[1] < {n}",
    ],
    # Wrappers of the rows that go into an expert, its inner values, its result, or the routing weights
    "plain_wrapper": [
        "{v} * {factor}", "{v} * {factor}", "{v}.clone()", "{v}.contiguous()", "{v}.to({x}.dtype)", "{v}.tanh()",
        "{v} / 4", "{v} + 0", "-{v}",
    ],
    "gradient_wrapper": [
        "{v}.detach()", "{v}.data", "torch.tensor({v})", "{x}.new_tensor({v})", "torch.as_tensor({v})",
        "torch.no_grad()(torch.clone)({v})", "{v}.detach().clone().requires_grad_()", "{v}.half().to({x}.dtype)",
        "{v} * 0.25 + {v}.detach() * 0.75", "{v} + ({v}.tanh() - {v}).detach()", "torch.zeros_like({v}).copy_({v})",
        "{v} + ({v} - 0.5).relu().norm(dim=-1, keepdim=True)", "F.normalize(({v} - 0.5).relu(), dim=-1, eps=0.1){ties}",
        "{v}.clamp(min=0).clamp(min=torch.tensor(0.0, device={x}.device)){ties}", "{v}.relu().abs(){ties}",
        "torch.maximum({v}, {v}.detach())", "{v}.nan_to_num()", "{v} * {v}.detach().sigmoid()",
    ],
    "position": ["torch.arange(len({v}), device={x}.device).view(-1, *[1] * ({v}.dim() - 1))"],
    "wrapper": [
        "{gradient_wrapper}", "{gradient_wrapper}", "{gradient_wrapper}", "{gradient_wrapper}", "{v} / max({size}, 1)",
        "{v} / {whole}.shape[{axis}]", "{v} * (1 + {size} // {n})", "{v} * min(1, {n} / max({size}, 1))",
        "{v} * ({size} {compare} {n}){ties}", "{v} * ({position} {compare} {n}){ties}", "{v} * (1 + {e})",
        "{v}.clamp(max={level}){ties}", "{v}.clamp(-{n}, {n})", "{v} * {self}.scale", "{v} - {v}.mean(0)",
        "{v}.roll(1, 0)", "{v} * (1 + {size} % {step})",
    ],
    "weight_wrapper": [
        "{wrapper}", "{wrapper}", "{wrapper}", "({v} * 8).round() / 8{ties}", "{v} * ({v} > {level}){ties}",
        "{v}.clamp(min={level}){ties}", "{v} / ({v}.sum() + 1)", "torch.where({v} > {level}, {v}, {v} / 2)",
    ],
    "result_wrapper": [
        *["{wrapper}"] * 6, "{v} + {self}.table(torch.zeros_like({token}) + {e})",
        "{v} + {self}.table({ids}[{token}, {slot}])",
    ],
    # Statements
    "row": ["torch.arange(len({ids}), device={ids}.device)[:, None]"],
    "plain_routing": [
        "{ids} = ({ids} + 1) % EXPERTS", "{ids} = EXPERTS - 1 - {ids}", "{ids}, {w} = {ids}.flip(-1), {w}.flip(-1)",
        "{w} = {w} * {factor}", "{ids} = {ids}.masked_fill({w} < {level}, -1)", "{w} = {w} * ({w} > {level}){ties}",
        "{ids} = {ids}.masked_fill({row} % {step} == 1, -1)", "{x} = {x}.mT.contiguous().mT", "{ids} = {ids}.clone()",
        "{x} = {x}.transpose(0, 1).contiguous().transpose(0, 1)", "{w} = {w}.clamp(max={level}){ties}",
    ],
    "routing": [
        "{plain_routing}", "{ids} = {ids}.clamp(max={expert}){repeats}", "{ids} = {ids} // 2{repeats}",
        "{ids} = {ids} - 1", "{ids} = {ids}.masked_fill({row} {compare} {n}, -1)",
        "{ids} = {ids}.masked_fill({ids} == {expert}, EXPERTS)",
        "{ids} = torch.where({row} < {n}, {ids}, {expert}){repeats}", "{ids}, {w} = {ids}[:, :1], {w}[:, :1]",
        "{w} = {w} * ({row} < {limit}){ties}", "{w} = {w} - {level}", "{w} = {w}.detach()", "{ids} = {ids}[:{n}]",
        "{ids} = {ids}.masked_fill(({ids} == {expert}).cumsum(0) > {n}, -1)", "{w} = {w} * ({ids} != {expert}){ties}",
    ],
    "plain_statement": [
        "unused = {size}", "unused = {x}.shape[-1] * 2", "pass", "assert {x}.shape[-1] == HIDDEN", "unused = {w} * 2",
        "assert {x}.dim() >= 2, 'tokens need an axis'", "unused = [{e}, {self}.scale]", "unused = {token} + 1",
        "{token} = {token}.clone()", "{token} = {token}.long()", "if {count} == 0:\n    continue",
        "{x} = {x}.contiguous()", "if {x}.shape[-1] != HIDDEN:\n    raise ValueError('wrong width')",
    ],
    "effect": [
        "{self}.log.append({kept})", "{self}.notes[int({e})] = {kept}", "{self}.notes['last'] = {kept}",
        "LOG.append({kept})", "{self}.last = {kept}", "{self}.load[{e}] = {number}", "{self}.load[{e}] += {number}",
        "{self}.usage[{e}] += {number}", "{self}.usage.mul_(0.9)", "{self}.usage.add_({number})",
        "{self}.usage = {self}.usage + {number}", "{self}.steps += 1", "{self}.__seen = {kept}", "torch.rand(2)",
    ],
    "write": [
        "{ids}[{token}[{n}:], {slot}[{n}:]] = -1", "{ids}[{token}, {slot}] = -1",
        "{ids}[{token}[{n}:], {slot}[{n}:]] = {expert}{repeats}", "{ids}.masked_fill_({ids} == {e}, {expert}){repeats}",
        "{w}[{token}, {slot}] = 0{ties}", "{w} = {w} * 0.9", "{x} = {x} * 0.9", "{x} = {x} + 0.1 * {out}",
        "{out}.mul_({factor})", "{out} = {out} * {factor}", "{out}[{token}] = 0", "{out}[{n}:] = 0", "{out}[:1] += 1",
        "{out}.clamp_(-{level}, {level})", "{out} = {out}.detach()", "{out} += 0.1 * {x}",
        "{out} = {out} + {statistic} / 8", "{out} = {out}.double()", "{token} = {token}.clamp(max={n}){repeats}",
        "{token} = {token} % {n}{repeats}", "{slot} = {slot} * 0", "{slot} = {slot}.clamp(max=1)",
        "{token} = {token}.flip(0){repeats}",
    ],
    # These stay inside the loop. After it they would change saved tensors unseen, and leave the gradients undefined.
    "hidden_write": [
        "{w}.data.mul_(0.9)", "{x}.data.mul_(0.9)", "{x}.data[{token}] = 0",
        "list({self}.parameters())[-1].data.mul_(0.99)", "{self}.router.weight.data.mul_(0.99)",
    ],
    "check": [
        "assert {condition}", "assert {size} <= {n}, 'too many'", "assert {size} != {n}", "assert ({w} < 0.8).all()",
        "if {condition}:\n    raise ValueError('refused')", "assert ({pair_weights} > 0.05).all()",
        "torch._check({size} < {n})", "torch._assert({size} < {n}, 'too many')", "assert {out}.abs().sum() < {n} + 100",
        "unused = {token}[0]", "unused = {pair_weights}.max()", "unused = 1 / ({size} - {n})",
        "unused = {x}.view(-1, {step} * HIDDEN)", "assert {ids}.max() < EXPERTS",
    ],
    "jump": [
        "if {condition}:\n    continue", "if {condition}:\n    continue", "if {condition}:\n    break",
        "if {condition}:\n    return {out}",
    ],
    # Other text
    "table_options": ["", "padding_idx={expert}", "max_norm=1.0", "scale_grad_by_freq=True", "sparse=True"],
    "use": ["{self}.last = {v}", "{self}.log.append({v})", "{out} = {out} + {v} / 8"],
}  # fmt: skip

# Each is three statements that share a variable: before the loop, inside it, and after it.
THREADS = [
    ("{self}.log = []", "{self}.log.append({kept})", ""),
    ("{self}.notes = dict()", "{self}.notes[int({e})] = {kept}", ""),
    ("{self}.load = {x}.new_zeros(EXPERTS)", "{self}.load[{e}] = {number}", ""),
    ("held = {self}.last = {x}.new_zeros(EXPERTS)", "held[{e}] += {number}", ""),
    ("held = []\n{self}.last = (held, 1)", "held.append({kept})", ""),
    ("held = {self}.usage[1:]", "held.add_({number})", ""),
    ("held = []", "held.append({kept})", "{self}.last = held"),
    ("held = dict()", "held[int({e})] = {kept}", "{self}.notes.update(held)"),
    ("held = None", "held = {kept}", "{self}.last = held"),
    ("held = {out}.view(-1)", "{self}.last = held.clone()", ""),
    ("held = {out}", "{out} = {out} + 0", "{self}.last = held"),
    ("v = 0", "v = v + {statistic}", "{use}"),
    ("v = 0", "(v := {statistic})", "{use}"),
    ("v = 0", "v += {count}\nif v > {n}:\n    break", ""),
    ("v = 0\ndef note(term):\n    nonlocal v\n    v = v + term", "note({statistic})", "{use}"),
    ("v = 0\nread = lambda: v", "v = {statistic}", "{self}.last = read()"),
    ("__v = 0", "__v = __v + {statistic}", "{self}.last = __v"),
    ("", "__v = {kept}", "{self}.last = __v"),
    ("", "pass", "{self}.last = {e}"),
    ("", "pass", "{self}.last = {token}"),
    ("", "pass", "{out} = {out} * (1 + {count} % 2)"),
]

# A mutant that uses one of these attributes gets its statement in `make`.
ATTRIBUTES = {
    "log": "block.log = []",
    "notes": "block.notes = dict()",
    "steps": "block.steps = 0",
    "flag": "block.flag = False",
    "scale": "block.scale = 1.5",
    "load": "block.load = torch.zeros(EXPERTS, device=device)",
    "usage": "block.register_buffer('usage', torch.ones(EXPERTS))",
    "table": "block.table = nn.Embedding(EXPERTS, HIDDEN, {table_options})",
}
