"""Tiny checkpoints in other libraries' layouts, with random codes. No code of the product's."""

import copy
import json
import re

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.quantized import E2M1, NF4

E4M3 = torch.float8_e4m3fn
TOKENS = torch.tensor([[3, 14, 15, 9, 26, 5, 35, 8, 9, 7, 9, 32]])
SIZES = {"vocab_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}


def tiny(family="qwen3_moe", hidden=128, inner=128, **settings):
    settings = SIZES | {"hidden_size": hidden, "intermediate_size": inner, "num_experts_per_tok": 2} | settings
    if family == "qwen3_moe":
        settings |= {"num_experts": 4, "moe_intermediate_size": inner}
    else:
        settings |= {"num_local_experts": 4}
    config = transformers.AutoConfig.for_model(family, head_dim=hidden // 2, pad_token_id=0, **settings)
    return randomised(transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32))


@torch.no_grad()
def randomised(model):
    for name, parameter in model.named_parameters():
        if "experts" in name or "router" in name or "gate" in name:
            parameter.normal_(std=0.1)
    return model.eval()


@torch.no_grad()
def logits(model):
    return model(TOKENS.to(model.device)).logits.float().cpu()


def assert_same_logits(model, other, tolerance=1e-4):
    ours, theirs = logits(model), logits(other)
    assert (ours - theirs).norm() < tolerance * theirs.norm()


def _words(codes, order=range(8)):
    """Eight codes of the last axis in each int32, from the low bits up in this order."""
    parts = codes.long().unflatten(-1, (-1, 8))
    return sum(parts[..., index] << 4 * place for place, index in enumerate(order)).to(torch.int32)


def _bytes(codes):
    return (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)


def _spread(grid, rows, columns, shape):
    return grid.double().repeat_interleave(rows, -2).repeat_interleave(columns, -1)[..., : shape[-2], : shape[-1]]


def _scales(*shape, size):
    return (0.5 + torch.rand(*shape)) * 0.1 / size


def fp8(scale_dtype=torch.float32, block=(128, 128), suffix="_scale_inv", flat=False):
    def encode(key, shape):
        rows, columns = (size or whole for size, whole in zip(block, shape[-2:], strict=True))
        values = (64 * torch.randn(shape)).to(E4M3)
        scales = _scales(*shape[:-2], -(-shape[-2] // rows), -(-shape[-1] // columns), size=64).to(scale_dtype)
        tensors = {key: values, key + suffix: scales.flatten() if flat else scales}
        return tensors, values.double() * _spread(scales.float(), rows, columns, shape)

    return encode


def mxfp4(spelling):
    def encode(key, shape):
        shape = (shape[0], shape[2], shape[1]) if spelling == "gpt_oss" and len(shape) == 3 else shape
        codes, scales = torch.randint(16, shape), torch.randint(121, 124, (*shape[:-1], shape[-1] // 32)).byte()
        weights = torch.tensor(E2M1).double()[codes] * _spread(2.0 ** (scales.double() - 127), 1, 32, shape)
        if spelling == "gpt_oss":
            return {f"{key}_blocks": _bytes(codes).unflatten(-1, (-1, 16)), f"{key}_scales": scales}, weights.mT
        if spelling == "deepseek":
            scale = key.removesuffix("weight") + "scale"
            return {key: _bytes(codes).view(torch.int8), scale: scales.view(torch.float8_e8m0fnu)}, weights
        return {f"{key}_packed": _bytes(codes), f"{key}_scale": scales}, weights

    return encode


def nvfp4(divides):
    def encode(key, shape):
        codes, scales = torch.randint(16, shape), (100 + 200 * torch.rand(shape[0], shape[1] // 16)).to(E4M3)
        factor = _scales(1, size=600)
        weights = torch.tensor(E2M1).double()[codes] * _spread(scales.float(), 1, 16, shape) * factor
        layer = key.removesuffix("weight")
        if divides:
            tensors = {f"{key}_packed": _bytes(codes), f"{key}_global_scale": 1 / factor}
            return tensors | {f"{key}_scale": scales, f"{layer}input_global_scale": torch.ones(1)}, weights
        tensors = {key: _bytes(codes), f"{key}_scale_2": factor[0]}
        return tensors | {f"{key}_scale": scales, f"{layer}input_scale": torch.ones(())}, weights

    return encode


def stacked_nvfp4(key, shape):
    """ModelOpt's layout for Llama 4, whose stacks are [experts, inputs, outputs]."""
    experts, inputs, outputs = shape
    tensors, weights = nvfp4(divides=False)("weight", (experts * outputs, inputs))
    codes, scales, weights = (
        each.unflatten(0, (experts, outputs)).mT for each in (tensors["weight"], tensors["weight_scale"], weights)
    )
    beside = {"weight_scale": scales, "weight_scale_2": tensors["weight_scale_2"], "input_scale": torch.ones(())}
    return {key: codes} | {f"{key}_{name}": tensor for name, tensor in beside.items()}, weights


def gptq(bits=4, group=128, symmetric=True, version=1):
    """GPTQModel's layout. Version 1 lowers all the zero points of a word with one subtraction, so a 0 borrows."""

    def words(codes):
        return (codes.unflatten(-1, (-1, 32 // bits)) << torch.arange(0, 32, bits)).sum(-1)

    def encode(key, shape):
        codes, grid = torch.randint(2**bits, shape), (shape[0], shape[1] // group)
        scales, zeros = _scales(*grid, size=2**bits / 3).half(), torch.full(grid, 2 ** (bits - 1))
        if not symmetric:
            zeros[2::5] = 0
        stored = words(zeros.T) - (version == 1) * words(torch.ones_like(zeros.T))
        tensors = {"qweight": words(codes).int().T, "qzeros": stored.int(), "scales": scales.T}
        weights = (codes - _spread(zeros, 1, group, shape)) * _spread(scales, 1, group, shape)
        return {key.removesuffix("weight") + name: tensor for name, tensor in tensors.items()}, weights

    return encode


def int4(spelling, group=32, symmetric=True):
    def encode(key, shape):
        codes, grid, layer = torch.randint(16, shape), (shape[0], shape[1] // group), key.removesuffix("weight")
        scales, zeros = _scales(*grid, size=6).half(), torch.full(grid, 8) if symmetric else torch.randint(16, grid)
        weights = (codes - _spread(zeros, 1, group, shape)) * _spread(scales, 1, group, shape)
        if spelling == "gptq":
            tensors = {"qweight": _words(codes).T, "qzeros": _words((zeros.T - 1) % 16), "scales": scales.T}
            tensors["g_idx"] = torch.arange(shape[1], dtype=torch.int32) // group
        elif spelling == "awq":
            order = (0, 2, 4, 6, 1, 3, 5, 7)
            tensors = {"qweight": _words(codes.T, order), "qzeros": _words(zeros.T, order), "scales": scales.T}
        else:
            tensors = {"weight_packed": _words(codes), "weight_scale": scales, "weight_shape": torch.tensor(shape)}
            tensors |= {} if symmetric else {"weight_zero_point": _words(zeros.T).T}
        return {layer + name: tensor for name, tensor in tensors.items()}, weights

    return encode


def nf4(key, shape):
    codes, scales = torch.randint(16, (shape.numel(),)), _scales(shape.numel() // 64, size=0.5)
    state = json.dumps({"quant_type": "nf4", "blocksize": 64, "dtype": "float32", "shape": list(shape)})
    tensors = {
        key: (16 * codes[::2] + codes[1::2]).byte()[:, None],
        f"{key}.absmax": scales,
        f"{key}.quant_map": torch.tensor(NF4),
        f"{key}.quant_state.bitsandbytes__nf4": torch.tensor(list(state.encode()), dtype=torch.uint8),
    }
    return tensors, (torch.tensor(NF4).double()[codes] * scales.repeat_interleave(64)).view(shape)


def compressed(packing, **weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "type": "int", "symmetric": True} | weights}
    settings = {"format": f"{packing}-quantized", "quantization_status": "compressed", "ignore": ["lm_head"]}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, **settings}


_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_FLOAT8 = {"num_bits": 8, "type": "float"}
_BNB = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
LAYOUTS = {  # the format that it loads as, how it is written, and its config
    "fp8": ("fp8_block", fp8(), _FP8),
    "fp8_bf16_scales": ("fp8_block", fp8(torch.bfloat16), _FP8),
    "fp8_e8m0_scales": ("fp8_block", fp8(torch.float8_e8m0fnu), _FP8 | {"scale_fmt": "ue8m0"}),
    "fp8_channel": (
        "fp8_channel",
        fp8(block=(1, 0), suffix="_scale"),
        compressed("float", **_FLOAT8, strategy="channel"),
    ),
    "fp8_tensor": (
        "fp8_channel",
        fp8(block=(0, 0), suffix="_scale", flat=True),
        compressed("float", **_FLOAT8, strategy="tensor"),
    ),
    "gpt_oss": ("mxfp4", mxfp4("gpt_oss"), {"quant_method": "mxfp4"}),
    "deepseek_fp4": ("mxfp4", mxfp4("deepseek"), _FP8 | {"scale_fmt": "ue8m0"}),
    "mxfp4": ("mxfp4", mxfp4(""), compressed("mxfp4-pack", type="float", strategy="group", group_size=32)),
    "int4": ("int4", int4(""), compressed("pack", strategy="group", group_size=32)),
    "int4_zeros": (
        "int4_asymmetric",
        int4("", symmetric=False),
        compressed("pack", strategy="group", group_size=32, symmetric=False),
    ),
    "gptq": ("int4", int4("gptq", 64), {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": True}),
    "gptq_zeros": (
        "int4_asymmetric",
        int4("gptq", 64, symmetric=False),
        {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": False, "desc_act": False},
    ),
    "awq": (
        "int4_asymmetric",
        int4("awq", 64, symmetric=False),
        {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM", "zero_point": True},
    ),
    "nvfp4": ("nvfp4", nvfp4(True), compressed("nvfp4-pack", type="float", strategy="tensor_group", group_size=16)),
    "modelopt": ("nvfp4", nvfp4(False), {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
    "nf4": ("nf4", nf4, _BNB | {"llm_int8_skip_modules": ["lm_head", "k_proj", "v_proj", "o_proj"]}),
}
_EXPERTS = r"(experts\.\d+\.\w+|put_linear)\.weight$|experts\.\w+_proj$"


def write_checkpoint(folder, model, layout, shards=1, change=lambda tensors, config: None, others=True):
    """Quantise the experts and one of the `others`. Returns a plain model with the values that the codes stand for."""
    _, encode, settings = LAYOUTS[layout]
    pattern = _EXPERTS + (r"|q_proj\.weight$" if others and layout != "gpt_oss" else "")
    return write_encoded(folder, model, {pattern: encode}, shards, change, quantization_config=dict(settings))


def write_encoded(folder, model, encoders, shards=1, change=lambda tensors, config: None, **settings):
    """Encode the weights that match each pattern, and add `settings` to the config. Returns as `write_checkpoint`."""
    model.save_pretrained(folder)
    plain, tensors = {key: each.clone() for key, each in load_file(folder / "model.safetensors").items()}, {}
    for key, tensor in plain.items():
        if encode := next((each for pattern, each in encoders.items() if re.search(pattern, key)), None):
            parts, weights = encode(key, tensor.shape)
            tensors, plain[key] = tensors | parts, weights.float().contiguous()
        else:
            tensors[key] = tensor
    config = json.loads((folder / "config.json").read_text()) | settings
    change(tensors, config)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors").unlink()
    names = [f"model-{index}.safetensors" for index in range(shards)] if shards > 1 else ["model.safetensors"]
    files = {key: names[index % shards] for index, key in enumerate(tensors)}
    for file in set(files.values()):
        save_file({key: tensors[key].contiguous() for key in tensors if files[key] == file}, folder / file)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return type(model).from_pretrained(None, config=copy.deepcopy(model.config), state_dict=plain)
