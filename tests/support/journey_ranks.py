"""Runs one of two ranks that fine-tune a quantised model under `Trainer`, stop, resume, merge and save."""

import os
from pathlib import Path

import torch

from tests.support import journey
from tests.support.gloo import FOLDER, RANK, WORLD, run_checks


def check_journeys():
    for format in journey.FORMATS:
        stopped = journey.trainer_for(FOLDER, format, "ranks", [journey.StopHalfway()])
        stopped.train()
        assert stopped.state.global_step == journey.STEPS // 2
        assert isinstance(stopped.model_wrapped, torch.nn.parallel.DistributedDataParallel)
        torch.distributed.barrier()
        resumed = journey.trainer_for(FOLDER, format, "ranks")
        resumed.train(resume_from_checkpoint=True)
        journey.assert_all_ran_fused(resumed.model)
        merged = resumed.model.merge_and_unload().eval()
        merged.save_pretrained(Path(FOLDER, f"{format}-merged"))  # every rank calls it, and the first writes
        if RANK == 0:
            with torch.no_grad():
                results = {"losses": journey.losses_of(resumed), "logits": merged(journey.PROMPT).logits}
            results["tokens"] = merged.generate(journey.PROMPT, max_new_tokens=5, do_sample=False)
            torch.save(results, Path(FOLDER, f"{format}.pt"))


if __name__ == "__main__":
    os.environ |= {"RANK": str(RANK), "LOCAL_RANK": str(RANK), "WORLD_SIZE": str(WORLD), "LOCAL_WORLD_SIZE": str(WORLD)}
    os.environ |= {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "0",
    }  # accelerate asks for these, but uses our group
    run_checks(globals())
