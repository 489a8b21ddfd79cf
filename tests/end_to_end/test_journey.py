"""A quantised model goes the whole way on two ranks: load, add LoRA, train, stop, resume, merge, save and generate."""

import pytest
import torch

import moe_compiler
from tests.end_to_end.test_distributed import run_ranks

pytest.importorskip("peft")
pytest.importorskip("transformers", "5.17")

from tests.support import journey

pytestmark = pytest.mark.usefixtures("shared_analyses")


def relative_error(got, want):
    return float((got - want).norm() / want.norm())


def test_two_ranks_fine_tune_resume_merge_and_save_as_one_process_does(tmp_path, subtests):
    journey.write_base_model(tmp_path)
    run_ranks(2, tmp_path, ["journeys"], "tests.support.journey_ranks")
    for format in journey.FORMATS:
        with subtests.test(format), torch.no_grad():
            alone, ranks = journey.trainer_for(tmp_path, format, "alone"), torch.load(tmp_path / f"{format}.pt")
            untuned = alone.model.eval()(journey.PROMPT).logits
            with torch.enable_grad():
                alone.train()
            assert len(ranks["losses"]) == journey.STEPS
            assert ranks["losses"] == pytest.approx(journey.losses_of(alone), rel=1e-4)

            loaded = moe_compiler.from_pretrained(tmp_path / f"{format}-merged")
            assert [module.form.name for module in loaded.modules() if hasattr(module, "form")] == [format]
            torch.testing.assert_close(logits := loaded(journey.PROMPT).logits, ranks["logits"])
            moe_compiler.restore(alone.model)  # the reference merges into plain weights, and rounds them afterwards
            moe_compiler.quantize(reference := alone.model.merge_and_unload().eval(), format)
            assert relative_error(logits, reference(journey.PROMPT).logits) < 0.01
            assert relative_error(logits, untuned) > 0.1
            assert torch.equal(loaded.generate(journey.PROMPT, max_new_tokens=5, do_sample=False), ranks["tokens"])
            journey.assert_all_ran_fused(loaded)
