"""TRL's GRPO on a pretrained model: with_trl.py NAME"""

import sys

import datasets
import transformers
import trl

NAME = sys.argv[1]
PROMPTS = ["The cat sat on the", "The dog", "In the middle of the long cold winter the", "One and one and"]

settings = trl.GRPOConfig(
    "out",
    max_steps=3,
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    num_generations=4,
    max_completion_length=8,
    learning_rate=1e-4,
    beta=0.02,
    disable_dropout=True,
    use_cpu=True,
    bf16=False,
    report_to="none",
    save_strategy="no",
)
trl.GRPOTrainer(
    transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype="float32"),
    reward_funcs=lambda completions, **_: [float(len(each)) for each in completions],
    args=settings,
    train_dataset=datasets.Dataset(
        datasets.table.InMemoryTable.from_pydict({"prompt": PROMPTS * 2}), fingerprint="0"
    ),
    processing_class=transformers.AutoTokenizer.from_pretrained(NAME, pad_token="<|endoftext|>"),
).train()
