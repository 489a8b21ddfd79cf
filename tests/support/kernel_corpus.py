"""The generated files whose text is pinned: many specs, formats, cards and buckets. No analysis, Triton or GPU."""

from dataclasses import replace
from functools import partial

import torch

from moe_compiler.codegen import generate
from moe_compiler.lowering.ir.block import Routing
from moe_compiler.lowering.ir.matmuls import down_matmul, up_matmul
from moe_compiler.lowering.ir.operands import Operand
from moe_compiler.lowering.ir.pointwise import GATE, UP, call, number
from moe_compiler.lowering.ir.router import RouterGraph, RowOp, symbol
from moe_compiler.lowering.lift.formulas import FORMULAS
from moe_compiler.lowering.schedule import block_programs, choose, dense, row_programs
from moe_compiler.lowering.schedule.block_programs import forward_program
from moe_compiler.lowering.schedule.choose import choose_forward, choose_training, token_buckets
from moe_compiler.lowering.schedule.program import Needs
from moe_compiler.lowering.schedule.target import INTERPRETER, TARGETS
from moe_compiler.ops import rows as row_ops
from moe_compiler.quantization.convert import quantized_spec
from moe_compiler.runtime.rounding import make_format
from tests.support.cases import CASES, Case, Layer, terms_of

CARDS = TARGETS | {"interpreter": INTERPRETER}
_SOME_CARDS = ("sm_86", "sm_90", "gfx942")
_QWEN = Case(experts=128, top_k=8, hidden=2048, inner=768, dtype=torch.bfloat16)
_MODELS = {
    "qwen3": _QWEN,
    "mixtral": Case("modules", 8, 2, 4096, 14336, torch.bfloat16),
    "gpt_oss": Case("interleaved_transposed", 32, 4, 2880, 2880, torch.bfloat16, activation="clamped", bias=True),
    "dsv3_tp8": replace(_QWEN, experts=256, hidden=7168, inner=256),
    "llama4": Case("transposed", 16, 1, 5120, 8192, torch.bfloat16, weight_at="input"),
    "odd_fp16": Case(experts=5, top_k=3, hidden=125, inner=72, bias=True),
    "qwen3_fp32": replace(_QWEN, dtype=torch.float32),
    "qwen3_autocast": replace(_QWEN, stored=torch.float32),
    "qwen3_shared": replace(_QWEN, shared=True),
}
_FORMATS = {  # the format, its group size, its activations, and whether scales are powers of two
    "fp8": ("fp8_block", None, None, False),
    "int8": ("int8", None, None, False),
    "int4": ("int4", None, None, False),
    "fp8_float": ("fp8_block", None, "float", False),
    "fp8_ue8m0": ("fp8_block", None, None, True),
    "int8_int8": ("int8", None, "int8", False),
    "int4_g128": ("int4", 128, None, False),
    "int4_rows": ("int4", -1, None, False),
    "mxfp4": ("mxfp4", None, None, False),
    "mxfp4_fp8": ("mxfp4", None, "fp8", False),
    "nf4": ("nf4", None, None, False),
}


def groups():
    """Pairs of a group's name and a function for each of its files, keyed by the bucket or the options."""
    for name, spec, cards in _specs():
        for card in cards:
            yield f"forward {name} {card}", _forward(spec, CARDS[card])
            if card in _SOME_CARDS and not spec.shared:
                yield from _training(name, spec, card)
    for card, target in CARDS.items():
        yield from _row_ops(card, target)
    yield "dense", _dense()
    for name, program in {"softmax": _softmax_router(), "grouped": _grouped_router()}.items():
        cards = {"plain": CARDS["sm_80"], "dependent": CARDS["sm_90"]}
        yield f"router {name}", {key: _writer(row_programs.router_program(on, program)) for key, on in cards.items()}


def _writer(*arguments):
    """Writing the text takes most of the time, and not every test reads every file."""
    return partial(generate, *arguments)


def _specs():
    models = {name: Layer(case, "meta").spec for name, case in _MODELS.items()}
    for name, spec in models.items():
        yield name, spec, CARDS
    yield "qwen3_sparse", replace(models["qwen3"], sparsity=8), ["sm_90"]
    yield "qwen3_lora", models["qwen3"].with_terms(terms_of((32, 16))), ["sm_80", "sm_90"]
    yield "qwen3_dropout", models["qwen3"].with_terms(terms_of([[(16, 2, 0.05)] * 2, [(16, 2, 0.05)]])), ["sm_90"]
    packed = quantized_spec(models["qwen3"], make_format(*_FORMATS["nf4"]))
    yield "qwen3_qlora", packed.with_terms(terms_of((32, 16))), ["sm_86", "sm_90"]
    yield "all_functions", replace(models["odd_fp16"], activation=_all_functions()), ["sm_90"]
    for case in CASES:
        yield str(case), Layer(case, "meta").spec, ["sm_90"]
    for index, (label, options) in enumerate(_FORMATS.items()):
        for name in ("qwen3", "gpt_oss", "dsv3_tp8", "odd_fp16", "qwen3_fp32") if index < 3 else ("qwen3", "odd_fp16"):
            cards = CARDS if name == "qwen3" and index < 3 else ["sm_80", "sm_90"]
            yield f"{name}_{label}", quantized_spec(models[name], make_format(*options)), cards


def _all_functions():
    names = "abs cos erf exp expm1 gelu_tanh log log1p relu sigmoid sin sqrt tanh"
    terms = [call(name, GATE) for name in names.split()] + [call("gelu", UP), FORMULAS["hardswish"](UP)]
    return sum(terms) + call("greatest", GATE, UP) + call("least", UP, 2) + call("maximum", UP, GATE) / (UP + 2) ** 2


def _variants(spec, target):
    """A label, and the options of a schedule."""
    yield "", {}
    if spec.dtype == torch.float32 and target.tf32:
        yield "_tf32", {"tf32": True}
    if target.name == "sm_90" and not spec.format and spec.hidden > 1000:
        yield "_unaligned", {"aligned": False}


def _forward(spec, target):
    files = {
        f"{tokens}{label}": _writer(forward_program(spec, choose_forward(spec, target, tokens, **options)))
        for label, options in _variants(spec, target)
        for tokens in token_buckets(spec)
    }
    older = replace(target, spreads_backwards=False, fences_matmuls=False)
    files["older_triton"] = _writer(forward_program(spec, choose_forward(spec, older, 1)))
    if spec.format:
        files["older_triton_few_rows"] = _writer(forward_program(spec, choose_forward(spec, older, 16)))
    if spec.format and spec.format.quantizes_tokens and not spec.format.storage.is_packed and target.specializes_warps:
        schedule = choose_forward(spec, replace(target, has_gluon=False), 4096)
        files["without_gluon"] = _writer(forward_program(spec, schedule))
    return files | {"selfcheck": _writer(forward_program(spec, choose_forward(spec, target, 16)), 16)}


def _training(name, spec, card):
    first, second = (() if spec.format else tuple(half(spec).operands) for half in (up_matmul, down_matmul))
    on_input, buckets = spec.weight_at == "input", token_buckets(spec)
    stages = {
        "up": (block_programs.up_program,),
        "down": (block_programs.down_program,),
        "up_backward": (block_programs.up_backward_program, Needs(True, on_input, first)),
        "down_backward": (block_programs.down_backward_program, Needs(True, not on_input, second)),
    }
    if name in ("qwen3", "gpt_oss"):
        stages["tokens_only"] = (block_programs.up_backward_program, Needs(True, False, ()))
        stages["routing_only"] = (block_programs.down_backward_program, Needs(False, True, ()))
    if name in ("qwen3", "gpt_oss") or any(spec.terms):
        stages["training"] = (block_programs.training_program,)
    if any(spec.terms):
        stages |= {f"{stage}_kept": (*stages[stage], True) for stage in ("up_backward", "down_backward")}
    schedules = {
        f"{tokens}{label}": choose_training(spec, CARDS[card], tokens, **options)
        for label, options in _variants(spec, CARDS[card])
        for tokens in (buckets[1:] if card == "sm_90" and name in _MODELS else (buckets[1], buckets[-1]))
    }
    for stage, (write, *needs) in stages.items():
        yield (
            f"{stage} {name} {card}",
            {key: _writer(write(spec, chosen, *needs)) for key, chosen in schedules.items()},
        )


def _dense():
    files, card = {}, CARDS["sm_90"]
    plain = Case("modules", 2, 2, 768, 3072, torch.bfloat16, activation="relu2", bias=True)
    gated = Case("modules", 3, 3, 125, 72, weight_at="inner", scale=2.0)
    for name, case, is_short in [("plain", plain, False), ("gated", gated, False), ("short", plain, True)]:
        spec = Layer(case, "meta").spec
        files[name] = _writer(dense.forward_program(spec, card, is_short))
        for label, trained in {"all": tuple(range(len(spec.operands))), "first_matrix": (0,)}.items():
            files[f"{name}_{label}"] = _writer(dense.backward_program(spec, card, is_short, Needs(True, True, trained)))
    spec = Layer(replace(plain, experts=16), "meta").spec
    for name, has_few_tokens in {"inference": False, "inference_few": True}.items():
        files[name] = _writer(dense.inference_program(spec, card, True, True, has_few_tokens))
    return files


def _row_ops(card, target):
    def file(name, *options):
        return _writer(getattr(row_programs, f"{name}_program")(target, *options))

    for experts, top_k, width in [(128, 8, 2048), (5, 3, 67)]:
        routing = Routing(experts, top_k)
        files = {
            f"sort_{tokens}_{multiple}": file("sort", routing, choose.unchunked_bucket(routing, tokens), multiple)
            for tokens in (16, 4096)
            for multiple in (1, 16)
        }
        for label, flag in [("", False), ("_weighted", True)]:
            files[f"spread{label}"] = file("spread", top_k, width, flag, not flag)
            files[f"combine{label}"] = file("combine", top_k, width, flag)
        files["row_dots"] = file("row_dots", top_k, width)
        files["transpose"] = file("transpose", 16 * width, experts)
        yield f"rows e{experts} {card}", files

        for dtype in (torch.bfloat16, torch.float32):
            weight, files = torch.empty(experts, 3 * width // 4, width, dtype=dtype, device="meta"), {}
            for label, tf32 in [("", False), ("_tf32", True)][: 1 + (dtype == torch.float32 and target.tf32)]:
                for count in (64, 2**17):
                    rows = row_ops._max_rows(weight, count)
                    files[f"{count}{label}"] = file("grouped_gemm", Operand.of(weight), rows, True, tf32)
                    files[f"back_{count}{label}"] = file("grouped_gemm", Operand.of(weight.mT), rows, True, tf32)
                    files[f"outer_{count}{label}"] = file("grouped_outer", Operand.of(weight), rows, tf32)
            yield f"grouped_gemm e{experts}_{str(dtype).removeprefix('torch.')} {card}", files


def _softmax_router():
    """The top 8 of 128 by softmax, with weights that sum to one."""
    wide = torch.float32
    steps = (
        RowOp("input", (1, 128), torch.bfloat16, (), (0, True)),
        RowOp("softmax", (1, 128), wide, (0,), None),
        RowOp("top", (1, 8), torch.int64, (1,), None),
        RowOp("gather", (1, 8), wide, (1, 2), None),
        RowOp("sum", (1, 1), wide, (3,), None),
        RowOp("formula", (1, 8), torch.bfloat16, (3, 4), symbol(3) / symbol(4)),
    )
    return RouterGraph(steps, ((5, (8,), False), (2, (8,), False)), 1)


def _grouped_router():
    """The top 3 of 12 by sigmoid and bias, within the best 2 of 3 groups."""
    wide, index = torch.float32, torch.int64
    steps = (
        RowOp("input", (1, 12), torch.float16, (), (0, True)),
        RowOp("input", (1, 12), wide, (), (1, False)),
        RowOp("formula", (1, 12), wide, (0, 1), call("sigmoid", symbol(0)) + symbol(1)),
        RowOp("take", (3, 4), wide, (2,), (0, 4, 1)),
        RowOp("sum", (3, 1), wide, (3,), None),
        RowOp("take", (1, 3), wide, (4,), (0, 0, 1)),
        RowOp("top", (1, 2), index, (5,), None),
        RowOp("formula", (1, 3), wide, (), number(0)),
        RowOp("formula", (1, 2), wide, (), number(1)),
        RowOp("scatter", (1, 3), wide, (7, 6, 8), None),
        RowOp("take", (3, 4), wide, (9,), (0, 1, 0)),
        RowOp("formula", (3, 4), torch.bool, (10,), symbol(10)),
        RowOp("formula", (3, 4), wide, (11, 3), call("where", symbol(11), symbol(3), float("-inf"))),
        RowOp("take", (1, 12), wide, (12,), (0, 0, 1)),
        RowOp("top", (1, 3), index, (13,), None),
        RowOp("gather", (1, 3), wide, (2, 14), None),
    )
    return RouterGraph(steps, ((15, (3,), True), (14, (3,), True)), 2)
