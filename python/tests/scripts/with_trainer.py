"""Hugging Face's Trainer, on the model that the argument names or else on a tiny one."""

import sys

import fault
import torch
from transformers import AutoModelForCausalLM, GPT2Config, Trainer, TrainingArguments, set_seed

set_seed(0)
if len(sys.argv) > 1:
    model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
else:
    model = AutoModelForCausalLM.from_config(
        GPT2Config(vocab_size=64, n_positions=32, n_embd=16, n_layer=2, n_head=2)
    )
fault.plant(model.transformer.h[1].mlp.c_fc.weight)
rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(64, (16, 32))]
arguments = TrainingArguments(
    "out",
    max_steps=3,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    gradient_checkpointing=True,
    eval_strategy="steps",
    eval_steps=2,
    save_strategy="no",
    report_to=[],
    use_cpu=True,
)
Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:2]).train()
