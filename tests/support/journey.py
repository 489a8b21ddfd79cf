"""Provides the steps of a QLoRA fine-tune, which one process and each of two ranks run alike."""

import os
from pathlib import Path

import peft
import torch
import transformers

import moe_compiler

FORMATS = ("nf4", "mxfp4", "fp8_block")
STEPS, BATCH = 4, 4
DATA = [{"input_ids": ids, "labels": ids} for ids in torch.randint(32, (16, 9), generator=torch.manual_seed(1))]
PROMPT = DATA[0]["input_ids"][None]


def write_base_model(folder):
    sizes = {"vocab_size": 32, "hidden_size": 128, "moe_intermediate_size": 128, "head_dim": 32}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "num_experts": 4}
    config = transformers.Qwen3MoeConfig(**sizes, **counts, num_experts_per_tok=2, initializer_range=0.1)
    transformers.Qwen3MoeForCausalLM(config).save_pretrained(Path(folder, "base"))


class StopHalfway(transformers.TrainerCallback):
    def on_save(self, args, state, control, **_):
        control.should_training_stop = True


def trainer_for(folder, format, name, callbacks=()):
    """Load the base model quantised, add LoRA, and return its trainer. A step takes `BATCH` samples over all ranks."""
    model = moe_compiler.from_pretrained(Path(folder, "base"), quantize=format)
    experts = ["experts.gate_up_proj", "experts.down_proj"]
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj"], target_parameters=experts))
    world = int(os.environ.get("WORLD_SIZE", 1))
    arguments = transformers.TrainingArguments(
        str(Path(folder, f"{format}-{name}")),
        max_steps=STEPS,
        save_steps=STEPS // 2,
        logging_steps=1,
        learning_rate=2e-2,
        per_device_train_batch_size=BATCH // world,
        ddp_backend="gloo" if world > 1 else None,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    return transformers.Trainer(model, arguments, train_dataset=DATA, callbacks=list(callbacks))


def losses_of(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def assert_all_ran_fused(model):
    (block,) = moe_compiler.status(model).values()
    assert block.fused and not block.unfused, block
