"""Trains the Python original of each case in cases.json, and saves its start and every tensor on the way."""

import json
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import save_file
from torch import nn
from torchvision.models import resnet


class Lstm(nn.Module):
    def __init__(self, input_size, hidden_size, num_layers, bidirectional, num_classes):
        super().__init__()
        self.lstm = nn.LSTM(
            input_size, hidden_size, num_layers, batch_first=True, bidirectional=bidirectional
        )
        self.classifier = nn.Linear(hidden_size * (1 + bidirectional), num_classes)

    def forward(self, x):
        return self.classifier(self.lstm(x)[0][:, -1])


class LeNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(1, 6, 5, padding=2), nn.Conv2d(6, 16, 5)
        self.fc1, self.fc2, self.fc3 = nn.Linear(400, 120), nn.Linear(120, 84), nn.Linear(84, 10)

    def forward(self, x):
        x = F.max_pool2d(self.conv2(F.max_pool2d(self.conv1(x).relu(), 2)).relu(), 2)
        return self.fc3(self.fc2(self.fc1(x.flatten(1)).relu()).relu())


def classifier(folder, model_type, **options):
    if model_type == "torchvision-resnet":
        block = resnet.Bottleneck if options["bottleneck"] else resnet.BasicBlock
        model = resnet.ResNet(block, options["layers"], options["num_classes"])
    else:
        model = Lstm(**options) if model_type == "lstm" else LeNet()
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"model_type": model_type, **options}))
    save_file(model.state_dict(), folder / "model.safetensors")

    def run(inputs, labels):
        logits = model(inputs.float())
        return logits, F.cross_entropy(logits, labels)

    return model, run


def transformer(folder, model_type, **options):
    config = transformers.AutoConfig.for_model(model_type, **options)
    family = transformers.AutoModelForMaskedLM if model_type == "bert" else transformers.AutoModelForCausalLM
    kernels = {"experts_implementation": "eager"} if model_type == "mixtral" else {}
    model = family.from_config(config, attn_implementation="eager", **kernels).eval()  # No dropout.
    model.save_pretrained(folder, max_shard_size="200KB")

    def run(inputs, labels):
        ids = inputs.long()
        output = (
            model(ids, labels=labels) if model_type == "bert" else model(ids, labels=ids, use_cache=False)
        )
        return output.logits, output.loss

    return model, run


torch.set_num_threads(1)
torch.use_deterministic_algorithms(True)
for name, case in json.loads(Path("cases.json").read_text()).items():
    torch.manual_seed(0)
    build = transformer if "vocab_size" in case["config"] else classifier
    model, run = build(Path(name), **case["config"])
    if "sgd" in case["flags"]:
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9, weight_decay=0.01)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    kept = {}
    for step, batch in enumerate(case["batches"], start=1):
        inputs, labels = (torch.tensor(values, dtype=torch.float64).view(shape) for shape, values in batch)
        logits, loss = run(inputs, labels.long())
        loss.backward()
        kept |= {f"{step}/logits": logits.detach(), f"{step}/loss": loss.detach()}
        kept |= {f"{step}/{key}.grad": each.grad.clone() for key, each in model.named_parameters()}
        if "clip" in case["flags"]:
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
    state = dict(model.named_parameters()) | (dict(model.named_buffers()) if build is classifier else {})
    save_file(kept | {f"{step}/{key}": each.detach() for key, each in state.items()}, f"{name}.safetensors")
