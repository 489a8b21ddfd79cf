"""Readers and writers of other libraries' layouts, a matrix at a time, and against those libraries."""

from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("transformers")

import moe_compiler
from moe_compiler.checkpoints.readers import reader_for
from moe_compiler.checkpoints.schemes import scheme_of
from moe_compiler.checkpoints.writers import writers_for
from moe_compiler.quantization.coded import each_expert
from tests.corpus.idioms import WhereIndexAdd
from tests.support.checkpoints import LAYOUTS, compressed
from tests.support.quantized import dequantized_as

KEY, SHAPE = "layer.weight", torch.Size((144, 256))


def read(tensors, settings):
    scheme = scheme_of(settings)
    return reader_for(tensors, KEY, scheme)(tensors, KEY, scheme)


def written(layout):
    """A matrix's weights, and its tensors and config after a trip through a store's layout."""
    _, encode, settings = LAYOUTS[layout]
    tensors, weights = encode(KEY, SHAPE)
    form = (reader := read(tensors, settings)).form
    stored = {f"w2{kind}": part[None] for kind, part in reader.read(None, "cpu").stored(form).items()}
    config = SimpleNamespace(model_type="", expert_dtype=layout.partition("_")[2])
    writer = writers_for(form, torch.float32, config, None)[0]
    return weights.float(), writer.tensors(KEY, *each_expert(stored, "w2", form, SHAPE[1])), writer.config([])


def assert_same_weights(got, want, tolerance=1e-6):
    torch.testing.assert_close(got.float(), want.float(), rtol=tolerance, atol=0)


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name != "gpt_oss"])
def test_a_layout_is_read_and_written_again(layout):
    name, encode, settings = LAYOUTS[layout]
    tensors, weights = encode(KEY, SHAPE)
    reader = read(tensors, settings)
    assert reader.form.name == name and reader.shape == SHAPE
    assert_same_weights(reader.weights(None), weights)
    weights, tensors, settings = written(layout)
    assert_same_weights(read(tensors, settings).weights(None), weights)


@pytest.mark.parametrize("layout", ["fp8_channel", "mxfp4", "int4", "awq", "modelopt"])
def test_compressed_tensors_reads_what_is_written_and_writes_what_is_read(layout):
    library = pytest.importorskip("compressed_tensors")
    weights, tensors, settings = written(layout)
    scheme = library.QuantizationConfig.model_validate(settings).config_groups["group_0"]
    compressor = library.BaseCompressor.get_value_from_registry(settings["format"])
    theirs = compressor.decompress({key.removeprefix("layer."): each for key, each in tensors.items()}, scheme)
    assert_same_weights(theirs["weight"], weights, 2**-7)  # it expands into 16 bits
    again = {f"layer.{key}": each for key, each in compressor.compress(theirs, scheme).items()}
    assert_same_weights(read(again, settings).weights(None), weights)


def test_int8_in_the_words_of_compressed_tensors():
    library = pytest.importorskip("compressed_tensors")
    settings = compressed("pack", num_bits=8, strategy="channel")
    scheme = library.QuantizationConfig.model_validate(settings).config_groups["group_0"]
    weights, scales = torch.randint(-127, 128, (8, 30)) / 64, torch.full((8, 1), 1 / 64)
    compressor = library.BaseCompressor.get_value_from_registry("pack-quantized")
    theirs = {
        f"layer.{k}": v for k, v in compressor.compress({"weight": weights, "weight_scale": scales}, scheme).items()
    }
    reader = read(theirs, settings)
    assert torch.equal(reader.weights(None), weights)
    ours = writers_for(reader.form, torch.float32, None, None)[0].tensors(KEY, reader.read(None, "cpu"))
    assert torch.equal(ours[f"{KEY}_packed"][:, :-1], theirs[f"{KEY}_packed"][:, :-1])


@pytest.mark.parametrize(
    ("shape", "nested"), [((24, 128), False), ((300, 96), True), ((3, 40, 160), True), ((9, 50), False)]
)
def test_nf4_is_read_as_bitsandbytes_reads_it(shape, nested):
    functional = pytest.importorskip("bitsandbytes.functional")
    packed, state = functional.quantize_4bit(
        torch.randn(shape), blocksize=64, compress_statistics=nested, quant_type="nf4"
    )
    tensors = {KEY: packed} | {f"{KEY}.{name}": each for name, each in state.as_dict(packed=True).items()}
    reader = read(tensors, LAYOUTS["nf4"][2])
    got = torch.stack([reader.weights(n) for n in range(3)]) if len(shape) == 3 else reader.weights(None)
    torch.testing.assert_close(got, functional.dequantize_4bit(packed, state), rtol=1e-6, atol=1e-6)
    assert reader.fits_kernels == (shape[-1] % 32 == 0)


def test_nf4_is_rounded_and_written_as_bitsandbytes_does():
    functional = pytest.importorskip("bitsandbytes.functional")
    weights, tensors, _ = written("nf4")
    state = functional.QuantState.from_dict({k[len(KEY) + 1 :]: v for k, v in tensors.items() if k != KEY}, "cpu")
    assert_same_weights(functional.dequantize_4bit(tensors[KEY], state), weights)
    original = torch.randn(1, 16, 128)
    theirs = functional.dequantize_4bit(*functional.quantize_4bit(original, blocksize=64, quant_type="nf4"))
    ours = dequantized_as("nf4", 128, None, *moe_compiler.quantize(original, "nf4"))
    assert (~torch.isclose(ours.float(), theirs)).float().mean() < 0.01  # those close to a tie


def test_mxfp4_rounds_to_the_nearest_and_keeps_what_it_can_hold():
    original = torch.randn(2, 16, 160) * torch.logspace(-6, 3, 16)[:, None]
    once = dequantized_as("mxfp4", 160, None, *moe_compiler.quantize(original, "mxfp4"))
    assert ((once - original).norm(dim=2) < 0.15 * original.norm(dim=2)).all()
    assert torch.equal(dequantized_as("mxfp4", 160, None, *moe_compiler.quantize(once.float(), "mxfp4")), once)


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
def test_rewrite_takes_experts_of_bitsandbytes_layers_or_says_why_not(kind):
    bnb = pytest.importorskip("bitsandbytes")
    model, plain, x = WhereIndexAdd().eval(), WhereIndexAdd().eval(), torch.randn(2, 9, 32)
    for each in (model, plain):
        for expert in each.experts:
            expert.a, expert.b, expert.c = (torch.nn.Linear(*sizes, False) for sizes in [(32, 64), (32, 64), (64, 32)])
    plain.load_state_dict(model.state_dict())
    for path, layer in [(path, layer) for path, layer in plain.named_modules() if path[-2:] in (".a", ".b", ".c")]:
        packed = bnb.nn.Linear4bit(layer.in_features, layer.out_features, bias=False, quant_type=kind)
        packed.load_state_dict(layer.state_dict())
        model.set_submodule(path, packed.to("cpu"))
        layer.weight.data = bnb.functional.dequantize_4bit(packed.weight.data, packed.weight.quant_state)
    report = moe_compiler.rewrite(model)
    if kind == "fp4":
        assert "bitsandbytes" in report.declined[0].reason and "'fp4' is not supported" in report.declined[0].reason
        assert isinstance(model.experts[0].a, bnb.nn.Linear4bit)
    else:
        assert [block.format for block in report.fused] == ["nf4, groups of 32"]
        torch.testing.assert_close(model(x), plain(x))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "hqq"}, "quant_method 'hqq' is not one of"),
        ({"quant_method": "awq", "version": "gemv"}, "version='gemv'"),
        ({"quant_method": "gptq", "bits": 3}, "bits=3"),
        ({"quant_method": "gptq", "group_size": 16}, "group_size=16"),
        ({"load_in_8bit": True}, "load_in_8bit=True"),
        (compressed("pack", strategy="group", group_size=32, actorder="group"), "actorder='group'"),
        (compressed("pack", strategy="channel") | {"transform_config": {"R1": 1}}, "transform_config="),
        ({"quant_method": "compressed-tensors"}, "no valid compressed-tensors config"),
        ("fp8", "expected an object"),
    ],
)
def test_a_variant_is_refused_by_name(settings, message):
    with pytest.raises(ValueError, match=message):
        scheme_of(settings)
