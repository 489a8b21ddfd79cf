"""Made-up inputs that a real call would refuse are refused by the analysis too, on every release of torch."""

import pytest
import torch
from torch import nn

from moe_compiler.analysis.inputs import invent
from moe_compiler.lowering.decline import CannotRun


def test_floats_are_not_taken_for_token_ids():
    """They would make a token of each feature, and the trace of a real-sized model would take over a gigabyte."""

    class TakesIds(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Embedding(10, 32), nn.Linear(32, 10)

        def forward(self, ids):
            return self.head(torch.relu(self.embed(ids)))

    with pytest.raises(CannotRun, match="integer ids"):
        invent(TakesIds(), None)
