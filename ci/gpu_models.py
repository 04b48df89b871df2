"""The models of `gpu_cases.py`. They need nothing but torch."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional


def convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)
    )


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            convolution(inputs, width, 1),
            nn.ReLU(inplace=True),
            convolution(width, width, 3, stride),
            nn.ReLU(inplace=True),
            convolution(width, 4 * width, 1),
        )
        self.shortcut = nn.Identity() if inputs == 4 * width else convolution(inputs, 4 * width, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return functional.relu(self.branch(x) + self.shortcut(x))


class ResNet50(nn.Module):
    """The original has a width of 64."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.stem = nn.Sequential(convolution(3, width, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1))
        self.blocks, inputs = nn.Sequential(), width
        for stage, count in enumerate([3, 4, 6, 3]):
            for block in range(count):
                self.blocks.append(Bottleneck(inputs, width << stage, 2 if stage > 0 and block == 0 else 1))
                inputs = 4 * width << stage
        self.fc = nn.Linear(inputs, 1000)

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.fc(self.blocks(self.stem(images)).mean((2, 3)))
        return logits


class Cast(nn.Module):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def forward(self, x: Tensor) -> Tensor:
        return x.to(self.dtype)


class LanguageModel(nn.Module):
    """One layer of causal attention, with a real token's result the same on either side of the padding."""

    def __init__(self, is_fused: bool, sees_padding: bool) -> None:
        super().__init__()
        self.is_fused, self.sees_padding = is_fused, sees_padding
        self.embed, self.positions = nn.Embedding(200, 32), nn.Embedding(16, 32)
        self.qkv, self.out, self.lm_head = (
            nn.Linear(32, 96, bias=False),
            nn.Linear(32, 32),
            nn.Linear(32, 200),
        )

    def forward(self, input_ids: Tensor, attention_mask: Tensor, position_ids: Tensor) -> Tensor:
        x = self.embed(input_ids) + self.positions(position_ids)
        query, key, value = self.qkv(x)[:, None].chunk(3, -1)
        itself = torch.eye(x.shape[1], dtype=torch.bool, device=x.device)
        is_seen = ((attention_mask.bool() | self.sees_padding)[:, None, None] | itself).tril()
        if self.is_fused:
            attended = functional.scaled_dot_product_attention(query, key, value, is_seen)
        else:
            attended = (query @ key.mT / 32**0.5).masked_fill(~is_seen, -torch.inf).softmax(-1) @ value
        logits: Tensor = self.lm_head(x + self.out(attended[:, 0]))
        return logits
