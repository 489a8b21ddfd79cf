"""The numbers behind LoRA's dropout. tests/checks/low_rank.py shows that the kernels draw the same."""

import json

import pytest
import torch

from moe_compiler.lowering.ir.block import BlockSpec
from moe_compiler.runtime.dropout import draws, philox
from tests.support.cases import Case, Layer, terms_of


@pytest.mark.parametrize(
    ("key", "counter", "want"),
    [  # the known answers of Random123, by D. E. Shaw Research
        (0, [0] * 4, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        (-1, [0xFFFFFFFF] * 4, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
        (
            0x299F31D0A4093822,
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
            [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
        ),
    ],
)
def test_the_generator_is_philox(key, counter, want):
    assert [int(word) for word in philox(torch.tensor([key]), *counter)] == want


def test_each_feature_takes_the_bits_that_the_spec_gives_it():
    seed = torch.tensor([77])
    for feature, drawn in enumerate(draws(seed, range(5, 6), 70, 2, 1)[0]):
        word = philox(seed, feature // 32 * 4 + feature % 8 // 2, 5, 2, 1)[feature % 32 // 8]
        assert drawn == (word >> 16 * (feature % 2)) & 0xFFFF


def test_masks_have_their_rate_and_are_independent():
    seed, rows = torch.tensor([2**40 + 5]), range(400)
    sources = [(seed, rows, 0, 0), (seed, rows, 1, 0), (seed, rows, 0, 1), (seed + 1, rows, 0, 0)]
    masks = [draws(key, rows, 251, *rest) >= 0.3 * 2**16 for key, rows, *rest in sources]
    masks += [masks[0].roll(shift, axis) for axis, shift in [(0, 1), (1, 1), (1, 2), (1, 8), (1, 32)]]
    values = torch.stack(masks).flatten(1).double()
    assert (values.mean(1) - 0.7).abs().max() < 0.006  # four standard deviations, as below
    assert (values.corrcoef() - torch.eye(len(masks))).abs().max() < 0.013


@pytest.mark.parametrize("term", [(0,), (16, float("inf")), (16, 1.0, 1.5), (16, 1.0, -0.1)], ids=str)
def test_a_spec_refuses_an_impossible_term(term):
    spec = Layer(Case(), "meta").spec.with_terms(terms_of([[term], 16]))
    with pytest.raises(ValueError, match="LoRA needs a positive rank"):
        BlockSpec.parse(spec.text)


def test_a_spec_refuses_factors_that_no_term_uses():
    fields = json.loads(Layer(Case(ranks=(16, 16)), "meta").spec.text)
    with pytest.raises(ValueError, match="do not fit its operands"):
        BlockSpec.parse(json.dumps(fields | {"terms": [[], []]}))
