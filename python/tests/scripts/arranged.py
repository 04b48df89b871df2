"""The same documents in many arrangements, for the tests and the benchmark of --by-token."""

import torch
import transformers
from torch.nn.functional import cross_entropy


def tiny(kind="llama", **more):
    sizes = {
        "vocab_size": 200,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": None,
        "num_hidden_layers": 2,
    }
    sizes |= {"hidden_size": 32, "num_attention_heads": 4, "initializer_range": 0.1}
    if kind != "gpt2":
        sizes |= {"intermediate_size": 48, "num_key_value_heads": 2}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **sizes | more)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def documents(seed, count=4, vocabulary=200):
    draws = torch.Generator().manual_seed(seed)
    lengths = torch.randperm(3 * count, generator=draws)[:count] + 10
    return [torch.randint(2, vocabulary, (length,), generator=draws).tolist() for length in lengths]


def padded(texts, side="right"):
    length = max(map(len, texts))
    fill = lambda own: own + [0] * (length - len(own)) if side == "right" else [0] * (length - len(own)) + own  # noqa: E731
    mask = torch.tensor([fill([1] * len(text)) for text in texts])
    ids = torch.tensor([fill(text) for text in texts])
    return {"input_ids": ids, "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp_min(0)}


def batches(texts, way):
    """The calls of a teacher-forced pass."""
    if way == "single":
        return [padded([text]) for text in texts]
    if way == "halves":
        return [padded(texts[::2]), padded(texts[1::2], "left")]
    if way in ("packed", "leaking"):
        packed = transformers.DataCollatorWithFlattening()([{"input_ids": text} for text in texts])
        whole = {"attention_mask": torch.ones_like(packed["input_ids"])} if way == "leaking" else {}
        return [{"input_ids": packed["input_ids"], "position_ids": packed["position_ids"], **whole}]
    if way == "counting":
        batch = padded(texts, "left")
        return [
            batch | {"position_ids": torch.arange(batch["input_ids"].size(1)).expand_as(batch["input_ids"])}
        ]
    return [padded(texts, way)]


def train(model, way, steps=2, seed=0, autocast=False, edit=lambda texts: texts):
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for step in range(steps):
        texts = edit(documents(seed + step, vocabulary=model.config.vocab_size))
        for batch in batches(texts, way):
            with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                logits = model(**batch, use_cache=False).logits.float()
            ids, positions = batch["input_ids"], batch["position_ids"]
            is_next = (positions[:, 1:] == positions[:, :-1] + 1) & (ids[:, :-1] > 0) & (ids[:, 1:] > 0)
            loss = cross_entropy(logits[:, :-1][is_next], ids[:, 1:][is_next], reduction="sum")
            (loss / sum(map(len, texts))).backward()
        optimizer.step()
        optimizer.zero_grad()


@torch.no_grad()
def infer(model, way, texts, spoil_cache=lambda cache: None):
    if way == "generate":
        reply = 6
        start = max(map(len, texts)) - reply
        prompts = padded([text[:-reply] for text in texts], "left")
        del prompts["position_ids"]
        forced = lambda row, so_far: [texts[row][len(so_far) - start - reply]]  # noqa: E731
        model.generate(**prompts, max_new_tokens=reply, prefix_allowed_tokens_fn=forced, pad_token_id=0)
    elif way in ("chunks", "decoding"):
        for text in texts:
            cache, ends = None, range(4, len(text) + 4, 4) if way == "chunks" else range(5, len(text) + 1)
            for start, end in zip([0, *ends], ends, strict=False):
                ids = torch.tensor([text[start:end]])
                cache = model(
                    ids, position_ids=start + torch.arange(ids.size(1))[None], cache=cache
                ).past_key_values
                spoil_cache(cache)
    else:
        for batch in batches(texts, way):
            model(**batch, use_cache=False)
