"""LoRA under Hugging Face's Trainer: adapters in float32 beside a frozen model in bfloat16."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, LlamaConfig, Trainer, TrainingArguments, set_seed

set_seed(0)
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
base = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=64, **sizes)).bfloat16()
model = get_peft_model(base, LoraConfig(r=4, lora_dropout=0.1, target_modules=["q_proj", "v_proj"]))
rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(64, (8, 16))]
arguments = TrainingArguments("out", max_steps=2, bf16=True, save_steps=1, report_to=[], use_cpu=True)
Trainer(model, arguments, train_dataset=rows).train()
