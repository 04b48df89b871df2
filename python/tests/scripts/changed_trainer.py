"""A fine-tune under Hugging Face's Trainer with one change: changed_trainer.py CHANGE [MICROBATCH SIZE]

Unchanged, it saves a checkpoint after step 4.
"""

import shutil
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, GPT2Config, Trainer, TrainingArguments, set_seed

change, size = sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 4
ARGUMENTS = {
    "none": {"save_strategy": "steps", "save_steps": 4},
    "clipping": {"max_grad_norm": 0.05},
    "evaluation": {"eval_strategy": "steps", "eval_steps": 4},
    "warm-up": {"warmup_steps": 2},
    "data-seed": {"data_seed": 1},
    "beta": {"adam_beta2": 0.95},
    "checkpointing": {"gradient_checkpointing": True},
    "logging": {"logging_steps": 1},
}


def collate(rows):
    ids = pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def damaged_checkpoint():
    folder = Path(shutil.copytree("out-none/checkpoint-4", f"{change}/checkpoint-4", dirs_exist_ok=True))
    if change == "resume-bfloat16":
        weights = load_file(folder / "model.safetensors")
        rounded = {name: each.bfloat16().float() for name, each in weights.items()}
        save_file(rounded, folder / "model.safetensors", {"format": "pt"})
    elif change == "resume-zeroed":
        saved = torch.load(folder / "optimizer.pt")
        for state in saved["state"].values():
            state["exp_avg"].zero_()
        torch.save(saved, folder / "optimizer.pt")
    elif change == "resume-no-optimizer":
        (folder / "optimizer.pt").unlink()
    elif change == "resume-no-generator":
        (folder / "rng_state.pth").unlink()
    return str(folder)


set_seed(0)
model = AutoModelForCausalLM.from_config(
    GPT2Config(vocab_size=64, n_positions=32, n_embd=16, n_layer=2, n_head=2)
)
rows = [{"input_ids": torch.randint(1, 64, (5 + index % 11,))} for index in range(32)]
arguments = {
    "max_steps": 8,
    "max_grad_norm": 0.1,
    "learning_rate": 1e-3,
    "per_device_train_batch_size": size,
    "gradient_accumulation_steps": 4 // size,
    "save_strategy": "no",
    "report_to": [],
    "use_cpu": True,
    "disable_tqdm": True,
}
arguments = TrainingArguments(f"out-{change}", **arguments | ARGUMENTS.get(change, {}))
trainer = Trainer(model, arguments, collate, train_dataset=rows, eval_dataset=rows[:2])
trainer.train(damaged_checkpoint() if change.startswith("resume") else None)
