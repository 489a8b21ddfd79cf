"""Weight containers follow changes to their tensors, nest, and upgrade what earlier versions stored."""

import copy
import dataclasses
import pickle

import pytest
import torch
from torch import nn

import moe_compiler
from moe_compiler import migrations
from moe_compiler.quantization import tensors as quantized_tensors
from moe_compiler.stores import PlainWeights
from tests.corpus.idioms import WhereIndexAdd

pytestmark = pytest.mark.usefixtures("shared_analyses")


def quantized(seed=0):
    torch.manual_seed(seed)
    moe_compiler.quantize(block := WhereIndexAdd(experts=2).eval(), "int8")
    return block


def with_other_strides(tensor):
    return tensor.mT.contiguous().mT


@torch.no_grad()
def test_a_repeated_call_keeps_its_spec_until_a_layout_changes(monkeypatch):
    block, other, x = quantized(), quantized(seed=1), torch.randn(1, 3, 32)
    want, others = block(x), other(x)
    with monkeypatch.context() as patch:
        patch.setattr(quantized_tensors, "_spec_text", None)
        assert torch.equal(block(x), want)
    twin, store = copy.deepcopy(block), block.fused_weights
    store.w2.data = with_other_strides(store.w2.data)  # as accelerate and FSDP do, with no word to the module
    torch.testing.assert_close(block(x), want)
    state = other.state_dict()
    block.load_state_dict(state | {"fused_weights.w13": with_other_strides(state["fused_weights.w13"])}, assign=True)
    torch.testing.assert_close(block(x), others)
    assert torch.equal(twin(x), want)
    store.w2 = nn.Parameter(store.w2.to("meta"), requires_grad=False)
    with pytest.raises(RuntimeError, match="on both cpu and meta"):
        block(x)


@pytest.mark.parametrize("form", [None, "int8"])
@torch.no_grad()
def test_a_shard_is_a_container_inside_the_sharded_one(form, as_rank):
    block, x = quantized() if form else WhereIndexAdd(experts=2).eval(), torch.randn(1, 3, 32)
    want, keys = block(x), block.state_dict().keys()
    report = moe_compiler.parallelize(block, as_rank(0, 1), mode="replicated")
    assert report.fused[0].format == form and block.state_dict().keys() == keys
    assert type(block.fused_weights.local) is (quantized_tensors.QuantizedTensors if form else PlainWeights)
    assert not any("format" in name for name, _ in block.named_parameters())  # optimisers' states count them
    torch.testing.assert_close(torch.compile(block, backend="eager", fullgraph=True)(x), want)
    torch.testing.assert_close(copy.deepcopy(block).double()(x.double()).float(), want)


@torch.no_grad()
def test_a_later_version_upgrades_a_state_dict_and_a_pickle(monkeypatch):
    block, x = quantized(), torch.randn(1, 3, 32)
    want, state, pickled = block(x), copy.deepcopy(block.state_dict()), pickle.dumps(block)

    def add_step(name, step):
        history = getattr(migrations, name)
        monkeypatch.setitem(vars(history), "steps", (*history.steps, step))

    add_step("QUANTIZED_TENSORS", lambda tensors: tensors | {"w2_scale": 2 * tensors["w2_scale"]})
    block.load_state_dict(state)
    torch.testing.assert_close(block(x), 2 * want)
    block.load_state_dict(block.state_dict())  # this one is in the later version already
    torch.testing.assert_close(block(x), 2 * want)

    add_step("STORE_PICKLE", lambda attributes: attributes | {"is_upgraded": True})
    store = pickle.loads(pickled).fused_weights
    assert (store.is_upgraded, store.version) == (True, 2)


def test_a_report_from_before_formats_gets_their_defaults():
    (block,) = moe_compiler.explain(WhereIndexAdd(experts=2)).fused
    want = dataclasses.asdict(block) | {"format": None, "bytes": 0}
    del vars(block)["format"], vars(block)["bytes"]
    assert dataclasses.asdict(pickle.loads(pickle.dumps(block))) == want
